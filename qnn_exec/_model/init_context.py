"""What a model needs from its surroundings when it is loaded."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import sharedmem as sm


@dataclasses.dataclass(frozen=True)
class InitContext:
    """Supplies what a model needs while it is loaded. Pass it as `init=` to `load` and the compile functions.

    Attributes:
        allocator: Called with a size in bytes, it returns the `sm.Buffer` for a tensor that lives as long as the
            model: what `bind` allocates, and the staging buffers of converted tensors. By default `sm.Buffer`.
        tracer: Called with each `sm.Event` of this model. An `sm.Profile` is such a callable.
        method_name: The one graph to load, which `Context.graph()` then returns.
        named_data: A mapping, or a safetensors file, with the constants that a program names but does not contain.
    """

    allocator: Callable[[int], sm.Buffer] | None = None
    tracer: Callable[[sm.Event], object] | None = None
    method_name: str | None = None
    named_data: Mapping[str, Any] | str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        for field, expected, is_right in (
            ("allocator", "a callable", callable(self.allocator)),
            ("tracer", "a callable", callable(self.tracer)),
            ("method_name", "a graph's name", isinstance(self.method_name, str)),
            ("named_data", "a mapping or a path", isinstance(self.named_data, Mapping | str | os.PathLike)),
        ):
            if getattr(self, field) is not None and not is_right:
                raise TypeError(f"{field} must be {expected}, not a {type(getattr(self, field)).__name__}")
