"""sm.convert_frame at a camera's sizes, against another library's reading of the same formats."""

import cv2
import numpy as np
import pytest

import sharedmem as sm


@pytest.mark.parametrize(
    ("crop", "size"),
    [(None, (640, 360)), (None, (224, 224)), ((811, 403, 1111, 703), (224, 224)), ((5, 7, 106, 84), (640, 479))],
)
def test_the_resize_is_inter_linear(crop, size):
    image = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    left, top, right, bottom = crop or (0, 0, 1920, 1080)
    part = image[top:bottom, left:right]
    for dtype, tolerance in ((np.uint8, 1), (np.float32, 0.1)):
        out = np.empty((*size[::-1], 3), dtype)
        sm.convert_frame(sm.Frame(image, "bgr"), out, crop=crop, order="bgr")
        expected = cv2.resize(part.astype(dtype), size, interpolation=cv2.INTER_LINEAR)
        assert np.abs(out.astype(np.float32) - expected).max() <= tolerance


@pytest.mark.parametrize("format", ["nv12", "nv21", "i420", "yuyv", "uyvy"])
def test_yuv_is_read_as_opencv_reads_it(format):
    """OpenCV repeats chroma where we interpolate it, so the two are compared inside patches of one colour."""
    random = np.random.default_rng(0)
    y = random.integers(16, 236, (96, 128), np.uint8)
    u, v = random.integers(16, 241, (2, 12, 16), np.uint8).repeat(4, 1).repeat(4, 2)
    chroma = np.stack((v, u) if format == "nv21" else (u, v), int(format != "i420") * 2).reshape(48, 128)
    data = np.vstack([y, chroma])
    if format in ("yuyv", "uyvy"):
        data = np.dstack([y, chroma.repeat(2, 0)][:: 1 if format == "yuyv" else -1])
    out = np.empty((96, 128, 3), np.float32)
    sm.convert_frame(sm.Frame(data, format), out)
    errors = np.abs(out - cv2.cvtColor(data, getattr(cv2, f"COLOR_YUV2RGB_{format.upper()}")))
    assert errors.reshape(12, 8, 16, 8, 3)[:, 1:-1, :, 1:-1].max() <= 1


def test_gray_is_opencvs():
    image, out = np.random.default_rng(0).integers(0, 256, (50, 70, 4), np.uint8), np.empty((50, 70), np.float32)
    sm.convert_frame(sm.Frame(image, "bgra"), out)
    assert np.abs(out - cv2.cvtColor(image, cv2.COLOR_BGRA2GRAY)).max() <= 0.6
