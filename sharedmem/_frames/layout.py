"""A picture's planes inside the memory of a camera or decoder, and the colours that it says they have."""

import warnings
from typing import NamedTuple

import numpy as np

# The bytes of a pixel, in the formats that have one plane.
PIXEL_BYTES = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "gray": 1, "yuyv": 2, "uyvy": 2}
RGB_FORMATS = ("rgb", "bgr", "rgba", "bgra")


class Picture(NamedTuple):
    """The arguments of a `Frame`."""

    data: list[np.ndarray]
    format: str
    matrix: str
    full_range: bool
    size: tuple[int, int]
    timestamp: float | None
    sequence: int | None


def plane_shapes(format: str, size: tuple[int, int]) -> list[tuple[int, int]]:
    """Return each plane's rows, and the bytes of a row without its padding."""
    width, height = size
    half_width, half_height = (width + 1) // 2, (height + 1) // 2
    if format in ("yuyv", "uyvy"):
        return [(height, 4 * half_width)]
    if format in PIXEL_BYTES:
        return [(height, width * PIXEL_BYTES[format])]
    if format == "i420":
        return [(height, width), (half_height, half_width), (half_height, half_width)]
    return [(height, width), (half_height, 2 * half_width)]


def plane_in(memory: np.ndarray, shape: tuple[int, int], offset: int, pitch: int) -> np.ndarray:
    """Return a view of rows of bytes, the first of them at `offset`. A negative pitch has them run upwards."""
    rows, row_bytes = shape
    last = offset + (rows - 1) * pitch
    if abs(pitch) < row_bytes or min(offset, last) < 0 or max(offset, last) + row_bytes > memory.nbytes:
        raise ValueError(
            f"{rows} rows of {row_bytes} bytes, {pitch} apart from offset {offset}, "
            f"do not fit in the frame's {memory.nbytes} bytes"
        )
    return np.ndarray(shape, np.uint8, memory, offset, (pitch, 1))


def colours(format: str, matrix: str, full_range: bool) -> tuple[str, bool]:
    """Return a `Frame`'s `matrix` and `full_range` for those of a source, with a warning if it has none such."""
    if format in (*RGB_FORMATS, "gray"):
        if not full_range and format != "gray":
            _warn(f"the {format} frames span 16 to 235, and will be read as if they spanned 0 to 255")
        return "bt601", full_range
    if matrix not in ("bt601", "bt709"):
        _warn(f"the frames' colour matrix is {matrix}, and will be read as bt709, so their colours will be off")
        matrix = "bt709"
    return matrix, full_range


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=5)


class _Lent:
    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (address, True)}
        self._owner = owner


def lent(address: int, nbytes: int, owner: object) -> np.ndarray:
    """Return bytes whose views keep `owner` alive. They are read-only, since a decoder predicts from its frames."""
    return np.asarray(_Lent(address, nbytes, owner))
