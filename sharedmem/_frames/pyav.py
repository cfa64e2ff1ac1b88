"""Views of PyAV's frames."""

import contextlib
import sys
from typing import Any

import numpy as np

from .. import _core
from .layout import Picture, colours, lent, plane_in, plane_shapes

_FORMATS = {
    **{"yuv420p": "i420", "yuvj420p": "i420", "nv12": "nv12", "nv21": "nv21", "yuyv422": "yuyv", "uyvy422": "uyvy"},
    **{"rgb24": "rgb", "bgr24": "bgr", "rgba": "rgba", "rgb0": "rgba", "bgra": "bgra", "bgr0": "bgra", "gray": "gray"},
}
# By the numbers of H.273. FFmpeg itself reads "unspecified", which is 2, as BT.601.
_MATRICES = {0: "gbr", 1: "bt709", 2: "bt601", 4: "fcc", 5: "bt601", 6: "bt601", 7: "smpte240m", 9: "bt2020"}
_FULL_RANGE = 2


def picture_of(frame: Any) -> Picture:
    av = sys.modules.get("av")
    if av is None or not isinstance(frame, av.VideoFrame):
        raise TypeError(f"from_av takes an av.VideoFrame, not a {type(frame).__name__}")
    name, size = frame.format.name, (frame.width, frame.height)
    if name not in _FORMATS:
        raise ValueError(
            f"a Frame cannot hold {name}: pass frame.reformat(format=...) with one of {', '.join(_FORMATS)}"
        )
    format = _FORMATS[name]
    planes = [_view(plane, shape) for plane, shape in zip(frame.planes, plane_shapes(format, size), strict=False)]
    matrix = _MATRICES.get(frame.colorspace, f"number {frame.colorspace} of H.273")
    is_full = frame.color_range == _FULL_RANGE or not name.startswith(("yuv4", "nv", "yuyv", "uyvy"))
    return Picture(planes, format, *colours(format, matrix, is_full), size, frame.time, None)


def _view(plane: Any, shape: tuple[int, int]) -> np.ndarray:
    memory = np.frombuffer(plane, np.uint8)
    owners = [memory]
    # `make_writable` moves a frame to other memory. A capsule has a reference of its own to this one.
    with contextlib.suppress(AttributeError, NotImplementedError, TypeError, ValueError):
        owners.append(plane.__dlpack__())
    first_row = 0 if plane.line_size > 0 else memory.nbytes + plane.line_size
    return plane_in(lent(_core.address_of(memory), memory.nbytes, owners), shape, first_row, plane.line_size)
