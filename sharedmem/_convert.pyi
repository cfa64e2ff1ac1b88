from typing import Any

from numpy.typing import NDArray

CAST: int
AFFINE: int
QUANTIZE: int
DEQUANTIZE: int
FIND_NAN: int

NAN: int
OVERFLOW: int
UNDERFLOW: int
INVALID: int
OPERANDS_MAY_OVERLAP: int
TARGET_MAY_REPEAT: int
IN_PLACE: int
UNSUITABLE: int

def run(formula: int, source: Any, target: Any, scale: Any, bias: Any, waived: int, /) -> int: ...
def run_frame(
    components: tuple[NDArray[Any], ...],
    is_yuv_and_halves: tuple[bool, bool, bool],
    red_and_blue_shares: tuple[float, float],
    is_full_range: bool,
    source: tuple[int, int, int, int],
    channels: NDArray[Any],
    is_bgr: bool,
    target: tuple[int, int, int, int],
    scale: tuple[float, ...],
    bias: tuple[float, ...],
    fill: tuple[float, ...],
    /,
) -> None: ...
def takes(array: NDArray[Any], /) -> bool: ...
def report_overflow() -> None: ...
def paths() -> list[str]: ...
def use_path(name: str, /) -> None: ...
