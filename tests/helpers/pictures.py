"""Makes test pictures, and reads a frame's colours by the standards' formulas, with none of the library's code."""

import numpy as np

# The colour bars of television, from left to right.
BARS = [(255, 255, 255), (255, 255, 0), (0, 255, 255), (0, 255, 0), (255, 0, 255), (255, 0, 0), (0, 0, 255), (0, 0, 0)]
RED_AND_BLUE_IN_LUMA = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}


def bars(width, height):
    return np.uint8(BARS)[np.tile(np.arange(width) * len(BARS) // width, (height, 1))]


def write_video(path, pictures, matrix="bt601", full_range=False):
    """RGB pictures as H.264, at 25 a second."""
    import av

    colorspace, color_range = {"bt601": 5, "bt709": 1}[matrix], 1 + full_range
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", 25, {"qp": "1", "preset": "ultrafast"})
        stream.height, stream.width = pictures[0].shape[:2]
        stream.codec_context.colorspace, stream.codec_context.color_range = colorspace, color_range
        for picture in pictures:
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            video.mux(
                stream.encode(frame.reformat(format="yuv420p", dst_colorspace=colorspace, dst_color_range=color_range))
            )
        video.mux(stream.encode())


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
