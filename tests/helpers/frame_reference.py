"""Frames of every format made from their components, and what converting one should give, in float64."""

import numpy as np

import sharedmem as sm

FORMATS = ("rgb", "bgr", "rgba", "bgra", "gray", "nv12", "nv21", "i420", "yuyv", "uyvy")
# From the standards' own tables: V's part of red, U's and V's of green, and U's of blue.
CHROMA = {"bt601": (1.402, -0.344136, -0.714136, 1.772), "bt709": (1.5748, -0.187324, -0.468124, 1.8556)}
LUMA = {"bt601": (0.299, 0.587, 0.114), "bt709": (0.2126, 0.7152, 0.0722)}


def is_yuv(format):
    return format in FORMATS[5:]


def subsampling(format):
    """The rows and columns of pixels that share a sample of chroma."""
    return (2 if format in ("nv12", "nv21", "i420") else 1), (2 if is_yuv(format) else 1)


def random_components(random, format, width, height):
    """Noise, which is the worst case for a resize. Half the time it has only the extremes."""
    rows, columns = subsampling(format)
    shapes = [(height, width), *[(-(-height // rows), -(-width // columns))] * (0 if format == "gray" else 2)]
    top, factor = (256, 1) if random.random() < 0.5 else (2, 255)
    return [random.integers(0, top, shape, np.uint8) * np.uint8(factor) for shape in shapes]


def planes_of(components, format):
    if format in ("gray", "i420"):
        return components
    if not is_yuv(format):
        named = dict(zip("rgba", [*components, ~components[0]], strict=True))
        return [np.stack([named[letter] for letter in format], -1)]
    y, u, v = components
    if format.startswith("nv"):
        return [y, np.stack((u, v) if format == "nv12" else (v, u), -1)]
    y, chroma = np.pad(y, ((0, 0), (0, y.shape[1] % 2))), np.stack((u, v), -1).reshape(len(y), -1)
    return [np.stack((y, chroma) if format == "yuyv" else (chroma, y), -1)]


def frame_of(components, format, *colours, store=lambda plane: plane):
    """`store` moves each plane to where the test wants it."""
    planes = tuple(map(store, planes_of(components, format)))
    return sm.Frame(planes, format, *colours, size=components[0].shape[::-1])


def _resized(samples, axis, start, end, count, shared_by):
    centres = (start + (np.arange(count) + 0.5) * (end - start) / count) / shared_by - 0.5
    centres = centres.clip(start // shared_by, (end - 1) // shared_by)
    below, above = (np.take(samples, edge(centres).astype(int), axis) for edge in (np.floor, np.ceil))
    part = np.expand_dims(centres % 1, 1 - axis)
    return below * (1 - part) + above * part


def expected_pixels(components, frame, source, width, height, channels=3):
    """RGB or gray, as (C, H, W)."""
    left, top, right, bottom = source
    resized = []
    for index, samples in enumerate(components):
        rows, columns = subsampling(frame.format) if index else (1, 1)
        resized.append(_resized(_resized(samples, 0, top, bottom, height, rows), 1, left, right, width, columns))
    if frame.format == "gray":
        return np.stack(resized * channels)
    if not is_yuv(frame.format):
        return np.stack(resized) if channels == 3 else np.tensordot([LUMA[frame.matrix]], resized, 1)
    y, u, v = resized[0], resized[1] - 128, resized[2] - 128
    if not frame.full_range:
        y, u, v = (y - 16) * 255 / 219, u * 255 / 224, v * 255 / 224
    red_v, green_u, green_v, blue_u = CHROMA[frame.matrix]
    return np.clip([y + red_v * v, y + green_u * u + green_v * v, y + blue_u * u] if channels == 3 else [y], 0, 255)
