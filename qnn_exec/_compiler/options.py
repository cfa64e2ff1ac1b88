"""The choices that shape a compiled binary, and so belong in its cache key."""

import dataclasses
import operator


@dataclasses.dataclass(frozen=True)
class CompileOptions:
    soc: int
    vtcm_mb: int | None = None
    optimization: int | None = None
    io_handles: bool = False
    weight_sharing: bool = False

    def __post_init__(self) -> None:
        for field, allowed in (("vtcm_mb", range(1, 1025)), ("optimization", range(1, 4))):
            if (value := getattr(self, field)) is None:
                continue
            if not hasattr(value, "__index__") or operator.index(value) not in allowed:
                raise ValueError(f"{field} must be an integer from {allowed[0]} to {allowed[-1]}, not {value!r}")
            object.__setattr__(self, field, operator.index(value))
