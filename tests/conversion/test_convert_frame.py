"""sm.convert_frame against a reference in float64, on each path that this processor has."""

import itertools
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from conversions import assert_same, is_seen_halfway, laid_out
from frame_reference import FORMATS, expected_pixels, frame_of, random_components
from numpy.lib.stride_tricks import as_strided

import sharedmem as sm
from sharedmem import _convert

# In levels of 255, before out's own rounding.
TOLERANCE = 0.1
# A scale and a bias that take the pixels over each type's range.
SPANS = {"uint8": (1, 0), "int8": (1, -128), "uint16": (257, 0), "float16": (1 / 64, -2), "float32": (1 / 255, -0.5)}


def on_every_path(frame, out, *arguments, **options):
    """Converts, and checks that all paths give the same bits."""
    results = []
    for path in reversed(_convert.paths()):
        _convert.use_path(path)
        out[...] = 77
        placement = sm.convert_frame(frame, out, *arguments, **options)
        results.append(out.astype(out.dtype.newbyteorder("=")))
    assert_same(results[-1], results[0], (frame, out.shape, out.strides, options))
    return placement


def assert_close(actual, pixels, scale=1, bias=0, case=None):
    expected = pixels * scale + bias
    if actual.dtype.kind == "f":
        rounding = np.abs(expected) * np.finfo(actual.dtype).eps / 2 + 1e-6
    else:
        rounding, expected = 0.5, expected.clip(np.iinfo(actual.dtype).min, np.iinfo(actual.dtype).max)
    assert np.all(np.abs(actual - expected) <= TOLERANCE * np.abs(scale) + rounding), case


def stored_anyhow(random, plane):
    if random.random() < 0.3:
        stored, _ = laid_out(random, plane.shape, plane.dtype)
    else:
        pitch = plane[0].size + random.integers(70)
        stored = np.full((len(plane), pitch), 99, np.uint8)[:, : plane[0].size].reshape(plane.shape)
    stored[...] = plane
    return stored


def random_span(random, length):
    return sorted(random.choice(length + 1, 2, replace=False).tolist())


def random_out(random, channels, height, width, dtype):
    """An out, its view as (C, H, W), and the memory behind it."""
    is_last = random.random() < 0.5
    shape = (height, width, channels) if is_last else (channels, height, width)
    memory = np.zeros(np.prod(shape) + 64, dtype)
    out = memory[31:-33].reshape(shape)
    if random.random() < 0.4:
        out, memory = laid_out(random, shape, np.dtype(dtype))
    planar = out.transpose(2, 0, 1) if is_last else out
    return (out, out[None], planar[0] if channels == 1 else out)[random.integers(3)], planar, memory


@pytest.mark.parametrize("format", FORMATS)
def test_any_frame_into_any_out_and_nothing_beside_it(format, seed=0):
    random = np.random.default_rng([seed, FORMATS.index(format)])
    for matrix, full_range, dtype, fit in itertools.product(
        ("bt601", "bt709"), (False, True), SPANS, ("stretch", "letterbox", "crop")
    ):
        width, height = int(random.choice([1, 2, 7, 33, 64, 151, 400, 901])), int(random.integers(1, 24))
        components = random_components(random, format, width, height)
        frame = frame_of(components, format, matrix, full_range, store=lambda plane: stored_anyhow(random, plane))
        (left, right), (top, bottom) = random_span(random, width), random_span(random, height)
        options = {"fit": fit, "crop": (left, top, right, bottom) if random.random() < 0.5 else None}
        channels, order = int(random.choice([3, 3, 3, 1])), str(random.choice(["rgb", "bgr"]))
        size = int(random.choice([2, 5, 8, 13])), int(random.choice([2, 15, 16, 33, 50, 64, 97]))
        out, planar, memory = random_out(random, channels, *size, dtype)
        scale, bias = SPANS[dtype]
        if random.random() < 0.6:
            scale, bias = scale * random.uniform(-0.3, 1.2, (channels, 1, 1)), bias + random.random((channels, 1, 1))
        fill = random.uniform(0, 255, channels)

        placement = on_every_path(frame, out, scale, bias, fill=fill, order=order, **options)
        x0, y0, x1, y1 = placement.target
        picture = expected_pixels(components, frame, placement.source, x1 - x0, y1 - y0, channels)
        pixels = np.broadcast_to(fill[:, None, None], planar.shape).copy()
        pixels[:, y0:y1, x0:x1] = picture[::-1] if order == "bgr" else picture
        case = (frame, matrix, full_range, out.shape, out.strides, out.dtype, placement)
        assert_close(planar, pixels, scale, bias, case)
        out[...] = 0
        assert not memory.any(), case


@pytest.mark.parametrize("format", FORMATS)
def test_a_plane_is_read_to_its_last_byte_and_no_further(fenced, format):
    random = np.random.default_rng(0)
    # These steps take every number of windows.
    for width, shown in [(5, 40), (17, 17), (31, 70), (48, 33), (99, 33), (210, 35), (300, 32), (1001, 34)]:
        components = random_components(random, format, width, 3)
        planes = frame_of(components, format).planes
        for index, is_last, step in itertools.product(range(len(planes)), (False, True), (1, -1)):
            plane = planes[index]
            moved = (fenced[-plane.size :] if is_last else fenced[: plane.size]).reshape(plane.shape)[::step, ::step]
            moved[...] = plane
            frame = sm.Frame((*planes[:index], moved, *planes[index + 1 :]), format, size=(width, 3))
            out = np.empty((3, 4, shown), np.float32)
            on_every_path(frame, out)
            assert_close(out, expected_pixels(components, frame, (0, 0, width, 3), shown, 4), case=(width, index))


@pytest.mark.parametrize("format", FORMATS)
def test_ratios_at_which_the_weights_repeat(fenced, format):
    random = np.random.default_rng(0)
    for ratio, shown, left in itertools.product((1, 1.125, 1.5, 2, 3, 6, 10, 17), (32, 56), (0, 3)):
        width = left + int(ratio * shown)
        components = random_components(random, format, width, 3)
        *others, last = frame_of(components, format).planes
        moved = fenced[-last.size :].reshape(last.shape)
        moved[...] = last
        frame, out = sm.Frame((*others, moved), format, size=(width, 3)), np.empty((2 + left, shown, 3), np.float32)
        placement = on_every_path(frame, out, crop=(left, 0, width, 3))
        expected = expected_pixels(components, frame, placement.source, shown, len(out))
        assert_close(out.transpose(2, 0, 1), expected, case=(ratio, shown, left))


def test_rows_that_are_not_needed_are_not_read(each_path, fenced):
    """Of three rows, the first and the last lie in the pages that cannot be read."""
    row = fenced[: 96 * 3].reshape(96, 3)
    row[...] = (10, 20, 30)
    frame = sm.Frame(as_strided(row, (2, 96, 3), (len(fenced), 3, 1))[::-1], "rgb")
    frame = sm.Frame(as_strided(frame.planes[0], (3, 96, 3)), "rgb")
    out = np.empty((1, 32, 3), np.uint8)
    sm.convert_frame(frame, out)
    assert np.all(out == (10, 20, 30))


@pytest.mark.parametrize("format", FORMATS[:4])
def test_with_no_resize_the_pixels_are_exact_with_or_without_borders(format):
    components = random_components(np.random.default_rng(0), format, 75, 11)
    frame, pixels = frame_of(components, format), np.float32(components)[:, 2:, 1:72]
    for (dtype, (scale, bias)), order, border in itertools.product(SPANS.items(), ("rgb", "bgr"), (0, 1)):
        out, scales = np.empty((3, 9 + 2 * border, 71), dtype), np.float32([scale, scale, scale // 2 or scale])
        on_every_path(frame, out, scales, bias, crop=(1, 2, 72, 11), fit="letterbox", order=order)
        expected = (pixels[::-1] if order == "bgr" else pixels) * scales[:, None, None] + bias
        assert_same(out[:, border : 9 + border], expected.astype(dtype))


@pytest.mark.parametrize(
    ("matrix", "full_range", "bars"),
    [
        ("bt601", False, [(235, 128, 128), (16, 128, 128), (81, 90, 240), (145, 54, 34), (41, 240, 110)]),
        ("bt709", False, [(235, 128, 128), (16, 128, 128), (63, 102, 240), (173, 42, 26), (32, 240, 118)]),
        ("bt601", True, [(255, 128, 128), (0, 128, 128), (76, 85, 255), (150, 44, 21), (29, 255, 107)]),
        ("bt709", True, [(255, 128, 128), (0, 128, 128), (54, 99, 255), (182, 30, 12), (18, 255, 116)]),
    ],
)
def test_the_colour_bars(each_path, matrix, full_range, bars):
    out = np.empty((3, 2, 40), np.float32)
    for (y, u, v), colour in zip(bars, [(1, 1, 1), (0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)], strict=True):
        sm.convert_frame(sm.Frame(np.tile(np.uint8([y, u, y, v]), (2, 20)), "yuyv", matrix, full_range), out)
        assert np.abs(out.T - np.multiply(colour, 255)).max() <= (0 if u == v == 128 else 1.5)


@pytest.mark.parametrize(
    ("size", "options", "source", "target"),
    [
        ((192, 108), {}, (0, 0, 192, 108), (0, 0, 64, 64)),
        ((192, 108), {"fit": "letterbox"}, (0, 0, 192, 108), (0, 14, 64, 50)),
        ((192, 108), {"fit": "crop"}, (42, 0, 150, 108), (0, 0, 64, 64)),
        ((192, 108), {"fit": "letterbox", "crop": (11, 7, 22, 39)}, (11, 7, 22, 39), (21, 0, 43, 64)),
        ((192, 108), {"fit": "crop", "crop": np.array([11, 7, 22, 39])}, (11, 17, 22, 28), (0, 0, 64, 64)),
        ((1000, 1), {"fit": "letterbox"}, (0, 0, 1000, 1), (0, 31, 64, 32)),
    ],
)
def test_the_placement(size, options, source, target):
    placement = sm.convert_frame(sm.Frame(np.zeros(size[::-1], np.uint8), "gray"), np.empty((64, 64), "u1"), **options)
    assert placement == (source, target, size)
    assert placement.to_frame(target).tolist() == list(source)


def test_a_box_that_is_found_in_out_maps_back_to_where_it_was_drawn():
    image, out = np.zeros((300, 500), np.uint8), np.empty((100, 100), np.uint8)
    image[120:180, 240:330] = 255
    placement = sm.convert_frame(sm.Frame(image, "gray"), out, crop=(150, 90, 450, 240), fit="letterbox")
    rows, columns = np.nonzero(out)
    found = np.float16([[[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]])
    assert placement.to_frame(found).tolist() == [[[240, 120, 330, 180]]]
    assert placement.to_frame([[0, -50], [200, 50]]).tolist() == [[150, 0], [500, 165]]
    assert placement.to_frame([0, -50], clip=False).tolist() == [150, -135]
    assert placement.to_frame([]).shape == (0, 4)
    with pytest.raises(ValueError, match=r"shape is \(2, 6\)"):
        placement.to_frame(np.zeros((2, 6)))


def test_an_out_that_overlaps_the_frame_gets_the_right_numbers(each_path):
    memory = np.random.default_rng(0).integers(0, 256, (60, 40), np.uint8)
    out, expected = memory.reshape(3, 20, 40), np.empty((3, 20, 40), np.uint8)
    sm.convert_frame(sm.Frame(memory, "nv12"), expected)
    sm.convert_frame(sm.Frame(memory, "nv12"), out)
    assert_same(out, expected)


def test_there_is_no_temporary_and_another_thread_runs_meanwhile():
    frame, out = sm.Frame(np.ones((600, 400), np.uint8), "nv12"), sm.empty((3, 600, 600), "float32")
    tracemalloc.start()
    try:
        sm.convert_frame(frame, out, [1, 2, 3], fit="letterbox")
        assert tracemalloc.get_traced_memory()[1] < 10_000
    finally:
        tracemalloc.stop()
    out.fill(0)
    assert is_seen_halfway(out.ravel(), lambda number: sm.convert_frame(frame, out, 0, number))


@pytest.mark.parametrize("side", [64, 48])
def test_a_profile_sees_no_temporary_with_or_without_a_resize(side):
    frame, out = sm.Frame(np.ones((64, 64, 3), np.uint8), "rgb"), sm.empty((3, side, side), "float32")
    with sm.profile(libraries=True) as profile:
        sm.convert_frame(frame, out, (1, 2, 3))
    assert not profile.temporaries and out[:, 0, 0].tolist() == [1, 2, 3]


def quantization(scale, zero_point=0, axis=None):
    return SimpleNamespace(scale=scale, zero_point=zero_point, axis=axis)


def reshaped_frame():
    frame = sm.Frame(np.zeros((12, 8), np.uint8), "nv12")
    frame.planes[1].shape = (2, 8, 2)
    return frame


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"frame": np.ones((8, 8, 3), np.uint8)}, TypeError, r"wrap it, as in sm.Frame\("),
        ({"frame": reshaped_frame()}, ValueError, "planes were changed"),
        ({"frame": sm.Frame(np.broadcast_to(np.uint8(0), (2, 1 << 40)), "gray")}, ValueError, "a side of over"),
        ({"out": [0.0]}, TypeError, "not a list"),
        ({"out": np.zeros((3, 4, 5))}, TypeError, "out holds float64"),
        ({"out": np.broadcast_to(np.uint8(0), (3, 4, 5))}, ValueError, "read-only"),
        ({"out": as_strided(np.zeros(60, np.uint8), (3, 4, 5), (0, 5, 1))}, ValueError, "share memory"),
        ({"out": np.zeros((3, 0, 5), np.uint8)}, ValueError, "out is empty"),
        ({"out": np.zeros((3, 4, 3), np.uint8)}, ValueError, "first or last"),
        ({"out": np.zeros((4, 4, 4), np.uint8)}, ValueError, "3 channels or 1"),
        ({"out": np.zeros((), np.uint8)}, ValueError, "3 channels or 1"),
        ({"out": np.zeros((2, 3, 4, 5), np.uint8)}, ValueError, "one image of the batch"),
        ({"scale": [1, 2]}, ValueError, "scale has 2 numbers, but out has 3"),
        ({"bias": "2"}, TypeError, "bias must be a real number"),
        ({"scale": np.nan}, ValueError, "not every pixel is finite"),
        ({"bias": [0, np.inf, 0]}, ValueError, "not every pixel is finite"),
        ({"scale": 10**400}, ValueError, "not every pixel is finite"),
        ({"scale": 300, "out": np.zeros((3, 4, 5), np.float16)}, ValueError, "finite in float16"),
        ({"fill": -1}, ValueError, "from 0 to 255"),
        ({"fill": None}, TypeError, "fill must be a real number"),
        ({"fit": "pad"}, ValueError, "fit must be one of"),
        ({"order": "RGB"}, ValueError, "order must be one of"),
        ({"crop": (0, 0, 4.5, 4)}, TypeError, "four integers"),
        ({"crop": (4, 4)}, TypeError, "four integers"),
        ({"crop": (4, 4, 2, 2)}, ValueError, "not a corner and a size"),
        ({"crop": (-1, 0, 4, 4)}, ValueError, "outside the frame of 8x8"),
        ({"crop": (0, 0, 4, 1 << 70)}, ValueError, "outside the frame"),
        ({"quantization": 0.5}, TypeError, "must be a qnn_exec.Quantization"),
        ({"quantization": quantization(0)}, ValueError, "must be positive"),
        ({"quantization": quantization((1, 2, 3), axis=1)}, ValueError, "not the channels'"),
        ({"quantization": quantization(1), "out": np.zeros((3, 4, 5), np.float32)}, TypeError, "out of integers"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(arguments, kind, message):
    frame = sm.Frame(np.full((8, 8), 9, np.uint8), "gray")
    arguments = {"frame": frame, "out": np.zeros((3, 4, 5), np.uint8), **arguments}
    with pytest.raises(kind, match=message):
        sm.convert_frame(**arguments)
    assert not np.any(arguments["out"])
