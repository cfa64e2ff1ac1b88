"""An ONNX model as `qe.compile` takes it."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from .builder import checked_name
from .options import CompileOptions, names_in


class Example(dict[str, Any]):
    """A feed that the user gave for another purpose, in the source model's own layout. No cache key covers it."""


def feeds_in(samples: Iterable[Mapping[str, Any]] | None) -> Iterator[Mapping[str, Any]]:
    """Yield the feeds of the `samples` option. One feed may stand for a list of it."""
    for feed in samples if isinstance(samples, Iterable) and not isinstance(samples, Mapping) else (samples,):
        if not isinstance(feed, Mapping | None):
            raise TypeError(f"samples is a list of dicts of arrays by input name, and not of {type(feed).__name__}s")
        if feed is not None:
            yield feed


@dataclasses.dataclass(frozen=True, eq=False)
class OnnxModel:
    """An ONNX model that `compile` makes into one graph of a context.

    Attributes:
        source: A path, bytes or a `ModelProto`. It is read when it is compiled.
        name: The graph's name. By default the file's without its suffix, or else the one that the model gives.
        shapes: As for `compile_onnx`.
        cpu_fallback: As for `compile_onnx`.
        quantized_io: As for `compile_onnx`.
        cpu_nodes: As for `compile_onnx`.
        samples: As for `compile_onnx`.
        channels_last: As for `compile_onnx`.
        half_io: As for `compile_onnx`.
        quantize: As for `compile_onnx`.
    """

    source: Any = dataclasses.field(repr=False)
    name: str | None = None
    shapes: Mapping[str, Any] | None = None
    _: dataclasses.KW_ONLY
    cpu_fallback: bool = False
    quantized_io: bool = False
    cpu_nodes: Iterable[str] = ()
    samples: Iterable[Mapping[str, Any]] | None = dataclasses.field(default=None, repr=False)
    channels_last: Iterable[str] = ()
    half_io: bool = False
    quantize: str | None = None

    @classmethod
    def _with_options(cls, source: Any, options: CompileOptions, samples: Any) -> Self:
        own = {field.name for field in dataclasses.fields(cls)} & vars(options).keys()
        return cls(source, samples=samples, **{name: getattr(options, name) for name in own})

    def __post_init__(self) -> None:
        if self.name is not None:
            checked_name(self.name, "a graph's name")
        for name in ("cpu_nodes", "channels_last"):
            object.__setattr__(self, name, names_in(getattr(self, name), name))
        if not self.quantize:  # A calibration's samples may not fit in memory.
            object.__setattr__(self, "samples", tuple(feeds_in(self.samples)))
        if isinstance(self.shapes, Mapping):
            object.__setattr__(self, "shapes", dict(self.shapes))  # A loop may go on to change the caller's.
