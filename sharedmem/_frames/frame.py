"""A picture's planes, with what is needed to read their colours."""

import operator
from typing import Any, Self

import numpy as np

from .._interop.views import view_of
from .._os import system
from .layout import PIXEL_BYTES

_PLANE_COUNTS = {**dict.fromkeys(PIXEL_BYTES, 1), "nv12": 2, "nv21": 2, "i420": 3}
FORMATS = tuple(_PLANE_COUNTS)
MATRICES = ("bt601", "bt709")

Planes = tuple[np.ndarray, ...]


class Frame:
    """A picture of 8-bit samples, viewed where it lies. It keeps that memory alive, and never copies or writes it.

    | Format | `planes` | Also taken |
    | --- | --- | --- |
    | "rgb", "bgr" | (H, W, 3) | |
    | "rgba", "bgra" | (H, W, 4) | |
    | "gray" | (H, W) | |
    | "yuyv", "uyvy" | (H, W, 2), with W rounded up to even | |
    | "nv12", "nv21" | (H, W) and (H/2, W/2, 2), halves rounded up | one array of (H * 3/2, W) |
    | "i420" | (H, W), (H/2, W/2) and (H/2, W/2) | one array of (H * 3/2, W), with no padding |

    A plane of three axes may also be given as rows of bytes, such as (H, W * 3).

    Args:
        data: A uint8 array, or a tuple of planes. They may have any strides, and be read-only.
        format: One of the table's.
        matrix: "bt601" or "bt709", for the YUV formats.
        full_range: Whether YUV spans 0 to 255, as in JPEG. Otherwise Y spans 16 to 235. RGB and gray always span all.
        size: The picture's (width, height), if the planes go on past its right or lower edge.
        timestamp: When it was captured, or is to be shown, in seconds.
        sequence: Its number in the stream.
    """

    def __init__(
        self,
        data: Any,
        format: str,
        matrix: str = "bt601",
        full_range: bool = False,
        *,
        size: tuple[int, int] | None = None,
        timestamp: float | None = None,
        sequence: int | None = None,
    ) -> None:
        check_choice("format", format, FORMATS)
        check_choice("matrix", matrix, MATRICES)
        if not isinstance(full_range, bool | np.bool_):
            raise TypeError(f"full_range must be True or False, not {full_range!r}")
        planes = _planes_of(data, format)
        height, width = planes[0].shape[:2]
        if size is not None:
            width, height = _checked_size(size, width, height)
        self._planes = _trimmed(planes, format, width, height, is_exact=size is None)
        self._size, self._format, self._matrix, self._full_range = (width, height), format, matrix, bool(full_range)
        self._timestamp, self._sequence = timestamp, sequence

    @classmethod
    def from_gst(cls, sample: Any) -> Self:
        """View the raw video in a `Gst.Sample`, with its own pitches, offsets, colours and presentation time.

        The planes are read-only, and the buffer returns to its pool when their last view has gone. They are shared
        memory if the buffer is a dma-buf or a memfd, as after `offer_gst_pool`. This needs PyGObject, and Linux.
        """
        system.require("gstreamer")
        from . import gstreamer

        return cls(**gstreamer.picture_of(sample)._asdict())

    @classmethod
    def from_av(cls, frame: Any) -> Self:
        """View a `VideoFrame` of PyAV's, with its own pitches, colours and presentation time.

        The planes are read-only, and keep the decoder's memory alive. That is ordinary memory, and not shared.
        """
        from . import pyav

        return cls(**pyav.picture_of(frame)._asdict())

    @property
    def planes(self) -> Planes:
        """The numpy views of its memory, shaped as in the table."""
        return self._planes

    @property
    def format(self) -> str:
        """The name of its pixel format."""
        return self._format

    @property
    def size(self) -> tuple[int, int]:
        """Its (width, height) in pixels."""
        return self._size

    @property
    def matrix(self) -> str:
        """The name of the matrix between its YUV and RGB."""
        return self._matrix

    @property
    def full_range(self) -> bool:
        """Whether its YUV spans 0 to 255."""
        return self._full_range

    @property
    def timestamp(self) -> float | None:
        """The time in seconds that a camera or decoder gave it, or None."""
        return self._timestamp

    @property
    def sequence(self) -> int | None:
        """The number that a camera or decoder gave it, or None."""
        return self._sequence

    def __repr__(self) -> str:
        return f"<Frame {self._size[0]}x{self._size[1]} {self._format}>"


def offer_gst_pool(appsink: Any, *, padded: bool = False) -> None:
    """Offer a GStreamer pipeline shared memory for the frames that it gives to this appsink.

    The pool grows as the pipeline needs, inside the budget, and each buffer has a file descriptor of its own. An
    element may decline the offer, so check a frame's plane with `is_shared`. If the pipeline is still running
    at exit, it is stopped. This needs PyGObject, and Linux.

    Args:
        appsink: The element at the pipeline's end.
        padded: Let elements lay out the planes as they like. That saves a decoder a copy, but it may then give
            its own memory instead of the pool's.
    """
    system.require("gstreamer")
    from . import gstreamer

    gstreamer.offer_pool(appsink, padded)


def check_choice(name: str, given: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {given!r}")


def parsed_size(size: Any) -> tuple[int, int]:
    try:
        width, height = map(operator.index, size)
    except (TypeError, ValueError):
        raise TypeError(f"size must be two integers, (width, height), not {size!r}") from None
    return width, height


def _checked_size(size: Any, most_width: int, most_height: int) -> tuple[int, int]:
    width, height = parsed_size(size)
    if not (0 < width <= most_width and 0 < height <= most_height):
        raise ValueError(f"size is {width}x{height}, but the data holds from 1x1 to {most_width}x{most_height}")
    return width, height


def _bytes_of(given: Any) -> np.ndarray:
    array = view_of(given)
    if array is None:
        raise TypeError(f"a frame's data must be an array or a tuple of arrays, not a {type(given).__name__}")
    if array.dtype != np.uint8:
        raise TypeError(f"a frame holds uint8, not {array.dtype}")
    if not array.size:
        raise ValueError(f"a frame cannot be empty, but its data has shape {array.shape}")
    return array


def _planes_of(data: Any, format: str) -> Planes:
    arrays = tuple(map(_bytes_of, data if isinstance(data, tuple | list) else (data,)))
    count = _PLANE_COUNTS[format]
    if len(arrays) == 1 and count > 1:
        arrays = _split(_as_pixels(arrays[0], 1, format), format)
    if len(arrays) != count:
        raise ValueError(f"{format} has {count} plane{'s' * (count > 1)}, not {len(arrays)}")
    depths = (PIXEL_BYTES[format],) if count == 1 else (1, 2) if count == 2 else (1, 1, 1)
    return tuple(_as_pixels(array, depth, format) for array, depth in zip(arrays, depths, strict=True))


def _as_pixels(array: np.ndarray, depth: int, format: str) -> np.ndarray:
    """Return a view of (rows, columns, depth), or of (rows, columns) for a depth of one."""
    if array.ndim == 3 and array.shape[2] == depth:
        return array[..., 0] if depth == 1 else array
    if array.ndim == 2 and array.shape[1] % depth == 0:
        return array if depth == 1 else array.reshape(len(array), -1, depth)
    wanted = "(rows, columns)" if depth == 1 else f"(rows, columns, {depth})"
    is_chw = array.ndim == 3 and len(array) == depth
    fix = ": pass a view with the channels last" if is_chw else ""
    raise ValueError(f"a plane of {format} must have shape {wanted}, not {array.shape}{fix}")


def _split(array: np.ndarray, format: str) -> Planes:
    """Return the planes of OpenCV's layout, in which the chroma follows the rows of Y."""
    rows, width = array.shape
    if rows % 3 or width % 2:
        raise ValueError(
            f"{format} in one array must have shape (height * 3 / 2, width), with an even height and width, "
            f"not {array.shape}: pass a tuple of planes"
        )
    height = rows // 3 * 2
    if format != "i420":
        return array[:height], array[height:]
    # Libraries disagree on where the half rows of a padded array begin.
    if not array.flags.c_contiguous:
        raise ValueError("i420 in one array must be contiguous: pass a tuple of its three planes")
    return array[:height], *array[height:].reshape(2, height // 2, width // 2)


def _trimmed(planes: Planes, format: str, width: int, height: int, is_exact: bool) -> Planes:
    """Return new views of the picture's own part of each plane."""
    half = (height + 1) // 2, (width + 1) // 2
    if format in ("yuyv", "uyvy"):
        width = 2 * half[1]
        if planes[0].shape[1] < width:
            raise ValueError(f"{format} holds pixels in pairs: for an odd width, pass whole pairs and size=")
    for plane in planes[1:]:
        rows, columns = plane.shape[:2]
        if (rows, columns) != half and (is_exact or rows < half[0] or columns < half[1]):
            wanted = (*half, *plane.shape[2:])
            raise ValueError(f"the chroma of {width}x{height} {format} must have shape {wanted}, not {plane.shape}")
    return planes[0][:height, :width], *(plane[: half[0], : half[1]] for plane in planes[1:])
