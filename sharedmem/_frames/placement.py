"""Which part of a frame goes where in a model's input, and the way back."""

import operator
from typing import Any, NamedTuple

import numpy as np

from .._interop.views import as_numpy

Box = tuple[int, int, int, int]
FITS = ("stretch", "letterbox", "crop")


class Placement(NamedTuple):
    """Where `convert_frame` put a frame. A box is (x0, y0, x1, y1), and ends before x1 and y1 as a slice does.

    Attributes:
        source: The box of the frame that was read.
        target: The box of `out` that shows it. The rest holds the fill.
        frame_size: The whole frame's (width, height).
    """

    source: Box
    target: Box
    frame_size: tuple[int, int]

    def to_frame(self, boxes: Any, *, clip: bool = True) -> np.ndarray:
        """Map boxes from `out`'s pixels to the frame's, and return them as a new float64 array.

        Args:
            boxes: An array or list whose last axis is x0, y0, x1, y1, or x, y for points.
            clip: Whether to move what lies outside the frame onto its edge.
        """
        given = as_numpy(boxes).astype(np.float64, casting="same_kind")
        if given.shape == (0,):
            given = given.reshape(0, 4)
        if given.shape[-1:] not in ((2,), (4,)):
            raise ValueError(f"the last axis of boxes must be x0, y0, x1, y1 or x, y, but their shape is {given.shape}")
        (start, end), (shown_start, shown_end) = np.reshape((self.source, self.target), (2, 2, 2))
        points = (given.reshape(-1, 2) - shown_start) * (end - start) / (shown_end - shown_start) + start
        return np.asarray(points.clip(0, self.frame_size) if clip else points).reshape(given.shape)


def place(frame_size: tuple[int, int], crop: Any, fit: str, width: int, height: int) -> Placement:
    """Fit a frame, or its crop, into so many pixels."""
    source = (0, 0, *frame_size) if crop is None else _checked_crop(crop, *frame_size)
    target = (0, 0, width, height)
    if fit == "letterbox":
        target = _largest_inside(target, source)
    elif fit == "crop":
        source = _largest_inside(source, target)
    return Placement(source, target, frame_size)


def _checked_crop(crop: Any, width: int, height: int) -> Box:
    try:
        left, top, right, bottom = map(operator.index, crop)
    except (TypeError, ValueError):
        raise TypeError(f"crop must be four integers, (x0, y0, x1, y1), not {crop!r}") from None
    box = left, top, right, bottom
    if left >= right or top >= bottom:
        raise ValueError(f"crop {box} is empty: it is (x0, y0, x1, y1), not a corner and a size")
    if left < 0 or top < 0 or right > width or bottom > height:
        raise ValueError(f"crop {box} reaches outside the frame of {width}x{height}")
    return box


def _largest_inside(box: Box, like: Box) -> Box:
    """Return the largest box in the middle of `box` that has the proportions of `like`, to the nearest pixel."""
    left, top, right, bottom = box
    wide, high = like[2] - like[0], like[3] - like[1]
    factor = min((right - left) / wide, (bottom - top) / high)
    width, height = round(wide * factor) or 1, round(high * factor) or 1
    left, top = (left + right - width) // 2, (top + bottom - height) // 2
    return left, top, left + width, top + height
