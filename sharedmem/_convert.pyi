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
def takes(array: NDArray[Any], /) -> bool: ...
def report_overflow() -> None: ...
def paths() -> list[str]: ...
def use_path(name: str, /) -> None: ...
