"""sm.convert_frame, and sm.convert of bytes, beside the fastest way that OpenCV has, with one thread each.

The peer keeps every buffer and fills a letterbox's borders only once, while we fill them for each frame. For its last
step, from bytes to normalized planes, it may use sm.convert, which is faster than OpenCV's own.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

import sharedmem as sm

from .conversion import against_fastest, one_thread
from .harness import Row

SIZES = {"1080p": (1920, 1080), "4K": (3840, 2160)}
# Frames that take turns must be several times as large as any cache.
RING_BYTES = 400 << 20
CROP = (800, 400, 1100, 700)
# The side of the target, our options, and the highest acceptable ratio.
TARGETS = {
    "to a letterboxed 640x640": (640, {"fit": "letterbox", "fill": 114}, 0.4),
    "to 224x224": (224, {}, 0.6),
    "cropped to 300x300, to 224x224": (224, {"crop": CROP}, 0.6),
}
RESIZE_BGR = "cv2.resize(planes[0], size, small)"
RESIZE_NV12 = "cv2.resize(planes[0], size, luma); cv2.resize(planes[1], half, chroma)"
TO_RGB = "cv2.cvtColorTwoPlane(luma, chroma, cv2.COLOR_YUV2RGB_NV12, {})"


def _peers(format: str, dtype: str) -> dict[str, str]:
    if dtype == "uint8" and format == "bgr":
        return {"cv2.resize, cvtColor": f"{RESIZE_BGR}; cv2.cvtColor(small, cv2.COLOR_BGR2RGB, shown)"}
    if dtype == "uint8":
        return {"cv2.resize, cvtColorTwoPlane": f"{RESIZE_NV12}; {TO_RGB.format('shown')}"}
    name, first = "cv2.resize", RESIZE_BGR
    if format == "nv12":
        name, first = "cv2.resize, cvtColorTwoPlane", f"{RESIZE_NV12}; {TO_RGB.format('small')}"
    by_plane = "for a, b in zip(split, shown): cv2.addWeighted(a, 1 / 255, a, 0, 0, b, depth)"
    return {
        f"{name}, sm.convert": f"{first}; sm.convert(small_planes, shown, 1 / 255)",
        f"{name}, split, addWeighted": "\n".join([first, "cv2.split(small, split)", by_plane]),
    }


def _frame_case(frame: sm.Frame, target: str, dtype: str, libraries: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Our statement, and the names that it and the peers use. Bytes are interleaved, and floats are planar."""
    cv2, (side, options, _) = libraries["cv2"], TARGETS[target]
    out = sm.empty((side, side, 3) if dtype == "uint8" else (3, side, side), dtype)
    placement = sm.convert_frame(frame, out, **options)
    (left, top, right, bottom), (_, first, width, last) = placement.source, placement.target
    height = last - first
    small = np.empty((height, width, 3), np.uint8)
    names = {
        **libraries,
        "frame": frame,
        "out": out,
        "planes": [p[top >> i : bottom >> i, left >> i : right >> i] for i, p in enumerate(frame.planes)],
        "size": (width, height),
        "half": (width // 2, height // 2),
        "small": small,
        "small_planes": small.transpose(2, 0, 1)[:: -1 if frame.format == "bgr" else 1],
        "split": list(np.empty((3, height, width), np.uint8)),
        "luma": np.empty((height, width), np.uint8),
        "chroma": np.empty((height // 2, width // 2, 2), np.uint8),
        "shown": out[first:last] if dtype == "uint8" else out[:, first:last],
        "depth": cv2.CV_16F if dtype == "float16" else cv2.CV_32F,
    }
    keywords = "".join(f", {name}={value!r}" for name, value in options.items())
    return f"sm.convert_frame(frame, out, {1 if dtype == 'uint8' else 1 / 255}{keywords})", names


def _needed_rows(plane: np.ndarray, count: int) -> np.ndarray:
    """As many of the plane's rows as a resize to `count` blends, as floats. At an odd ratio that is one for each."""
    step, pitch = len(plane) // count, plane.strides[0]
    each = 1 if len(plane) == step * count and step % 2 else 2
    return as_strided(plane, (count, each * pitch), (step * pitch, 1)).view(np.float32)


def _frame_rows(size: str, frame: sm.Frame, libraries: dict[str, Any]) -> Iterator[Row]:
    for target, (_, options, ratio) in TARGETS.items():
        for dtype in () if "crop" in options and size != "1080p" else ("float32", "float16", "uint8"):
            ours, names = _frame_case(frame, target, dtype, libraries)
            work = f"{size} {frame.format.upper()} {target}, {dtype}"
            statements = {work: ours}
            if size == "4K":
                # The search for a NaN is a loop that only reads.
                names["rows"] = [_needed_rows(plane, names["size"][1]) for plane in frame.planes]
                floor = "[c.run(c.FIND_NAN, x, x, 1, 0, 0) for x in rows]; out.view('u1').fill(0)"
                statements[f"floor of {work}: only reading and writing"] = floor
            yield from against_fastest(statements, _peers(frame.format, dtype), ratio, names)


def _new_frame_rows(size: str, image: np.ndarray, format: str, libraries: dict[str, Any]) -> Iterator[Row]:
    """Each call takes a frame that is in no cache, as a camera's is."""
    ring = [sm.Frame(image.copy(), format) for _ in range(RING_BYTES // image.nbytes)]
    for target in (target for target, (_, options, _) in TARGETS.items() if "crop" not in options):
        ours, names = _frame_case(ring[0], target, "float32", libraries)
        names["ring"] = itertools.cycle([(frame, frame.planes) for frame in ring])
        taking = "frame, planes = next(ring)\n"
        peers = {name: taking + statement for name, statement in _peers(format, "float32").items()}
        work = f"{size} {format.upper()} in no cache {target}, float32"
        yield from against_fastest({work: taking + ours}, peers, None, names)


def _byte_rows(size: str, image: np.ndarray, libraries: dict[str, Any]) -> Iterator[Row]:
    channels = image.shape[2]
    planes = sm.empty((channels, *image.shape[:2]), "uint8")
    names = {**libraries, "x": image, "out": sm.empty_like(image), "planes": planes, "each": list(planes)}
    # No view keeps alpha last. Reversing all four is the same work as OpenCV's swap of two.
    swap = "COLOR_BGR2RGB" if channels == 3 else "COLOR_BGRA2RGBA"
    for work, ours, peer, theirs in (
        ("swap channels", "x[..., ::-1], out", "cv2.cvtColor", f"x, cv2.{swap}, out"),
        ("split into planes", "x.transpose(2, 0, 1), planes", "cv2.split", "x, each"),
        ("mirror", "x[:, ::-1], out", "cv2.flip", "x, 1, out"),
        ("turn upside down", "x[::-1], out", "cv2.flip", "x, 0, out"),
    ):
        statements = {f"convert uint8: {work}, {size}": f"sm.convert({ours})"}, {peer: f"{peer}({theirs})"}
        yield from against_fastest(*statements, 1.1, names)


def frames() -> Iterator[Row]:
    random = np.random.default_rng(0)
    with one_thread() as libraries:
        for size, (width, height) in SIZES.items():
            for format, shape in (("bgr", (height, width, 3)), ("nv12", (height * 3 // 2, width))):
                image = random.integers(0, 256, shape, np.uint8)
                yield from _frame_rows(size, sm.Frame(image, format), libraries)
                yield from _new_frame_rows(size, image, format, libraries)
        for size, shape in (("224x224", (224, 224)), ("1080p", (1080, 1920))):
            for label, channels in ((size, 3), (f"{size} with four channels", 4)):
                yield from _byte_rows(label, random.integers(0, 256, (*shape, channels), np.uint8), libraries)
