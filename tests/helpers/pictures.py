"""Reads a frame's colours by the standards' formulas, with none of the library's code."""

import numpy as np

RED_AND_BLUE_IN_LUMA = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}


def colour_at(frame, x, y):
    first, *chroma = frame.planes
    if frame.format in ("rgb", "rgba", "bgr", "bgra"):
        return first[y, x, :3][:: 1 if frame.format[0] == "r" else -1].astype(float)
    if frame.format == "gray":
        return np.full(3, float(first[y, x]))
    if frame.format in ("yuyv", "uyvy"):
        is_first = frame.format == "yuyv"
        luma, (u, v) = first[y, x, int(not is_first)], first[y, x & ~1 : (x & ~1) + 2, int(is_first)]
    else:
        luma, (u, v) = first[y, x], np.hstack([plane[y // 2, x // 2] for plane in chroma])
        u, v = (v, u) if frame.format == "nv21" else (u, v)
    black, white, swing = (0, 255, 255) if frame.full_range else (16, 235, 224)
    luma, u, v = (float(luma) - black) / (white - black), (float(u) - 128) / swing, (float(v) - 128) / swing
    of_red, of_blue = RED_AND_BLUE_IN_LUMA[frame.matrix]
    red, blue = luma + 2 * (1 - of_red) * v, luma + 2 * (1 - of_blue) * u
    return 255 * np.array([red, (luma - of_red * red - of_blue * blue) / (1 - of_red - of_blue), blue])


def assert_bars(frame, bars, tolerance=4):
    """The frame shows these upright bars, in its first row, its last, and one between.

    vivid truncates its samples, which costs up to 3.4 levels. A wrong matrix or range costs more than 15.
    """
    width, height = frame.size
    for y in (0, height // 2, height - 1):
        seen = [colour_at(frame, int((index + 0.5) * width / len(bars)), y) for index in range(len(bars))]
        np.testing.assert_allclose(seen, bars, atol=tolerance)
