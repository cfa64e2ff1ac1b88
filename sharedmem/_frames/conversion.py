"""From a frame to a model's input in one pass, by the kernels in _native/convert."""

import struct
from typing import Any

import numpy as np

from .._convert import run_frame, takes
from .._interop.views import as_numpy, overlaps_itself, peek
from .._memory.conversion import convert, may_overlap
from .frame import Frame, Planes, check_choice
from .placement import FITS, Placement, place

Numbers = tuple[float, ...]

# The shares of red and of blue in luma.
_SHARES = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
# Whether a format is YUV, and whether its chroma has half the columns and half the rows.
_SAMPLING = {
    **dict.fromkeys(("rgb", "bgr", "rgba", "bgra", "gray"), (False, False, False)),
    **dict.fromkeys(("yuyv", "uyvy"), (True, True, False)),
    **dict.fromkeys(("nv12", "nv21", "i420"), (True, True, True)),
}
_RGB_CHANNELS = {"rgb": slice(3), "rgba": slice(3), "bgr": slice(2, None, -1), "bgra": slice(2, None, -1)}
# By the character of each dtype that `out` may have: the largest result that it can take. Integers saturate.
_LARGEST = {**dict.fromkeys("BbHf", 3.4e38), "e": 65504.0}


def convert_frame(
    frame: Frame,
    out: Any,
    scale: Any = None,
    bias: Any = None,
    *,
    crop: tuple[int, int, int, int] | None = None,
    fit: str = "stretch",
    fill: Any = 0,
    order: str = "rgb",
    quantization: Any = None,
) -> Placement:
    """Crop and resize a frame, and write `pixel * scale + bias` into `out`, all in one pass.

    A pixel is red, green and blue from 0 to 255, or gray if `out` has one channel. The resize is bilinear, as
    OpenCV's `INTER_LINEAR` is. An integer `out` is rounded and saturated. After an error, nothing has been written.

    Args:
        frame: A `Frame`.
        out: A writable array of uint8, int8, uint16, float16 or float32, with any strides. Its shape gives the size
            and the layout: (C, H, W) or (H, W, C) with 3 channels or 1, perhaps in a batch of one, or (H, W).
        scale: A number, or one for each of `out`'s channels.
        bias: The same.
        crop: The part of the frame to take, as the integers (x0, y0, x1, y1).
        fit: "stretch" fills `out` with all of the picture. "letterbox" keeps its proportions, and centres it between
            borders. "crop" keeps them too, and takes only its middle.
        fill: The borders' pixel, before `scale` and `bias`: a number from 0 to 255, or one for each channel.
        order: The order of `out`'s channels, "rgb" or "bgr".
        quantization: The `qnn_exec.Quantization` of an integer `out`, applied after `scale` and `bias`.

    Returns:
        Where the picture went. Its `to_frame` maps a detector's boxes back.
    """
    if not isinstance(frame, Frame):
        raise TypeError(f"frame must be a Frame, not a {type(frame).__name__}: wrap it, as in sm.Frame(array, 'bgr')")
    check_choice("fit", fit, FITS)
    check_choice("order", order, ("rgb", "bgr"))
    format = frame.format
    target = _checked_out(out)
    channels, axis = _channels_first(target)
    count, height, width = channels.shape
    placement = place(frame.size, crop, fit, width, height)
    scales = _for_each_channel("scale", 1 if scale is None else scale, count)
    biases = _for_each_channel("bias", 0 if bias is None else bias, count)
    fills = _for_each_channel("fill", fill, count)
    if quantization is not None:
        scales, biases = _quantized(scales, biases, quantization, target, axis, count)
    _check_range(scales, biases, fills, target.dtype)
    if count == 3 and format in _RGB_CHANNELS and _is_unresized(placement, width, height):
        left, top, right, bottom = placement.source
        pixels = frame.planes[0][top:bottom, left:right, _RGB_CHANNELS[format]].transpose(2, 0, 1)
        is_plain = scales == (1, 1, 1) and biases == (0, 0, 0)
        # Over bytes, since a new array would show in the caller's profile as a temporary.
        coefficients = () if is_plain else np.ndarray((2, 3, 1, 1), np.float32, struct.pack("6f", *scales, *biases))
        convert(pixels[::-1] if order == "bgr" else pixels, channels, *coefficients)
        return placement
    planes = tuple([plane.copy() if may_overlap(plane, target) else plane for plane in frame.planes])
    run_frame(
        _components(planes, format),
        _SAMPLING[format],
        _SHARES[frame.matrix],
        frame.full_range,
        placement.source,
        channels,
        order == "bgr",
        placement.target,
        scales,
        biases,
        fills,
    )
    return placement


def _is_unresized(placement: Placement, width: int, height: int) -> bool:
    """Return whether the source covers `out` pixel for pixel. `convert` then gives the same numbers, and sooner."""
    left, top, right, bottom = placement.source
    return placement.target == (0, 0, width, height) == (0, 0, right - left, bottom - top)


def _components(planes: Planes, format: str) -> Planes:
    """Return views of R, G and B, or of Y, U and V, or of gray."""
    first, last = planes[0], planes[-1]
    match format:
        case "rgb" | "rgba":
            return first[..., 0], first[..., 1], first[..., 2]
        case "bgr" | "bgra":
            return first[..., 2], first[..., 1], first[..., 0]
        case "nv12":
            return first, last[..., 0], last[..., 1]
        case "nv21":
            return first, last[..., 1], last[..., 0]
        case "yuyv":
            return first[..., 0], first[:, ::2, 1], first[:, 1::2, 1]
        case "uyvy":
            return first[..., 1], first[:, ::2, 0], first[:, 1::2, 0]
    return planes


def _checked_out(out: Any) -> np.ndarray:
    target = peek(out)
    if target is None:
        raise TypeError(f"out must be an array to write into, not a {type(out).__name__}")
    if target.dtype.char not in _LARGEST or not takes(target):
        raise TypeError(f"out holds {target.dtype}, but convert_frame writes uint8, int8, uint16, float16 or float32")
    flags = target.flags
    if not flags.writeable:
        raise ValueError("out is read-only")
    if not target.size:
        raise ValueError(f"out is empty: its shape is {target.shape}")
    if not flags.c_contiguous and overlaps_itself(target):
        raise ValueError(f"out has items that share memory (strides {target.strides}), so results would be lost")
    return target


def _channels_first(target: np.ndarray) -> tuple[np.ndarray, int | None]:
    """Return a view of (C, H, W), and the axis that the channels came from, counted from the end."""
    if target.ndim == 2:
        return target[None], None
    image = target[0] if target.ndim == 4 and len(target) == 1 else target
    if image.ndim == 3:
        first, _, last = image.shape
        if first == last == 3:
            raise ValueError(f"out has shape {target.shape}, so its channels could be first or last")
        if first == 3 or (first == 1 and last != 3):
            return image, -3
        if last in (1, 3):
            return image.transpose(2, 0, 1), -1
    fix = ": pass one image of the batch, such as out[0]" if image.ndim == 4 else ""
    raise ValueError(f"out must be (C, H, W) or (H, W, C) with 3 channels or 1, but has shape {target.shape}{fix}")


def _for_each_channel(name: str, given: Any, count: int) -> Numbers:
    """Return three numbers, also for one channel."""
    if type(given) in (float, int):
        return given, given, given
    if type(given) in (tuple, list) and len(given) == count == 3 and set(map(type, given)) <= {float, int}:
        return tuple(given)
    array = as_numpy(given)
    if not takes(array):
        raise TypeError(f"{name} must be a real number or one for each channel, not {given!r}")
    if array.size not in (1, count):
        raise ValueError(f"{name} has {array.size} numbers, but out has {count} channel{'s' * (count > 1)}")
    return tuple(array.ravel().tolist()) * (3 // array.size)


def _quantized(
    scales: Numbers, biases: Numbers, quantization: Any, target: np.ndarray, channel_axis: int | None, count: int
) -> tuple[Numbers, Numbers]:
    """Return the scales and biases that lead straight to the stored integers."""
    try:
        step, zero_point, axis = quantization.scale, quantization.zero_point, quantization.axis
    except AttributeError:
        raise TypeError(f"quantization must be a qnn_exec.Quantization, not {quantization!r}") from None
    if target.dtype.kind == "f":
        raise TypeError(f"quantization is for an out of integers, but this one holds {target.dtype}")
    if axis is not None and channel_axis not in (axis, axis - target.ndim):
        raise ValueError(f"quantization varies along axis {axis}, which is not the channels' in {target.shape}")
    steps = _for_each_channel("quantization's scale", step, count)
    zeros = _for_each_channel("quantization's zero point", zero_point, count)
    if not min(steps) > 0:
        raise ValueError(f"quantization's scale must be positive, not {step!r}")
    return (
        (scales[0] / steps[0], scales[1] / steps[1], scales[2] / steps[2]),
        (biases[0] / steps[0] + zeros[0], biases[1] / steps[1] + zeros[1], biases[2] / steps[2] + zeros[2]),
    )


def _check_range(scales: Numbers, biases: Numbers, fills: Numbers, dtype: np.dtype[Any]) -> None:
    """Refuse whatever could give a NaN or an infinity, so that the kernels need not look for them."""
    largest = _LARGEST[dtype.char]
    for channel in range(3):
        scale, bias, fill = scales[channel], biases[channel], fills[channel]
        if not 0 <= fill <= 255:
            raise ValueError(f"fill is a pixel's value before scale and bias, from 0 to 255, not {fill}")
        if not (abs(bias) <= largest and abs(255 * scale + bias) <= largest and abs(scale) < 1e36):
            raise ValueError(f"with a scale of {scale} and a bias of {bias}, not every pixel is finite in {dtype}")
