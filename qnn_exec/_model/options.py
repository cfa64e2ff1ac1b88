"""The options of a compile. Each is declared here alone, and reaches the compiler and the cache's key from here."""

import dataclasses
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

# By input name a shape, and by dimension name a size.
Shapes = Mapping[str, int | Sequence[int]]
# The bits of the weights and of the activations.
SCHEMES = ("w8a16", "w8a8")


def names_in(given: Iterable[str] | None, option: str) -> tuple[str, ...]:
    """Return one name, several or none as a sorted tuple."""
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable | None) else list(given or ())
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise TypeError(f"{option} takes names, and {wrong[0]!r} is not one")
    return tuple(sorted(set(names)))


@dataclasses.dataclass(frozen=True)
class CompileOptions:
    """What `compile` and `compile_onnx` take and describe, under the same names."""

    vtcm_mb: int | None = None
    optimization: int | None = None
    io_handles: bool = False
    weight_sharing: bool | None = None
    dump: bool | Iterable[str] = False
    cache: bool = True
    # Each `OnnxModel` has its own of these.
    shapes: Shapes | None = None
    cpu_fallback: bool = False
    quantized_io: bool = False
    cpu_nodes: Iterable[str] = ()
    channels_last: Collection[str] = ()
    half_io: bool = False
    quantize: str | None = None

    def __post_init__(self) -> None:
        for name, allowed in (("vtcm_mb", range(1, 1025)), ("optimization", range(1, 4))):
            if (value := getattr(self, name)) is None:
                continue
            if not hasattr(value, "__index__") or operator.index(value) not in allowed:
                raise ValueError(f"{name} must be an integer from {allowed[0]} to {allowed[-1]}, not {value!r}")
            object.__setattr__(self, name, operator.index(value))
        for name in (field.name for field in dataclasses.fields(self) if field.type is bool):
            object.__setattr__(self, name, bool(getattr(self, name)))
        if self.quantize not in (None, *SCHEMES):
            raise ValueError(f"quantize must be one of {list(SCHEMES)}, not {self.quantize!r}")
        if not isinstance(self.dump, bool):
            object.__setattr__(self, "dump", names_in(self.dump, "dump"))
        for name in ("cpu_nodes", "channels_last"):
            object.__setattr__(self, name, names_in(getattr(self, name), name))

    def updated(self, arguments: Mapping[str, Any]) -> Self:
        """Return a copy with those of a function's or a command's arguments that are options."""
        names = arguments.keys() & {field.name for field in dataclasses.fields(self)}
        return dataclasses.replace(self, **{name: arguments[name] for name in names})

    @property
    def key(self) -> dict[str, object]:
        """What the cache's key must cover."""
        return {**vars(self), "cache": None}
