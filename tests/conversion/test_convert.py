"""sm.convert against numpy, on each path that this processor has."""

import itertools
import platform
import tracemalloc
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from conversions import BFLOAT16, DTYPES, assert_same, is_integer, is_seen_halfway, laid_out, samples
from numpy.lib.stride_tricks import as_strided

import sharedmem as sm
from sharedmem import _convert

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered", "ignore:invalid value encountered")


def saturated(values, dtype):
    """Exact, through Python's integers."""
    lowest, highest = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if dtype.itemsize < 8 and values.dtype.kind == "f":
        return np.clip(np.rint(values.astype(np.float64)), lowest, highest).astype(dtype)
    numbers = [round(min(max(value, lowest), highest)) for value in values.ravel().tolist()]
    return np.array(numbers, dtype).reshape(values.shape)


def rounded(values, dtype):
    if dtype != BFLOAT16:
        return values.astype(dtype)
    # Some releases of ml_dtypes would round twice, by way of float32.
    values = values.astype(np.float64)
    step = np.ldexp(1.0, np.maximum(np.frexp(values)[1], -125) - 8)
    return np.asarray(np.rint(values / step) * step).astype(dtype)


def reference(source, dtype, scale=None, bias=None):
    dtype, values = np.dtype(dtype).newbyteorder("="), source.astype(source.dtype.newbyteorder("="))
    is_narrow = all(kind.itemsize <= 2 or kind == np.float32 for kind in (values.dtype, dtype))
    working = np.float32 if is_narrow else np.float64
    if scale is not None or bias is not None:
        values = values.astype(working) * np.asarray(1 if scale is None else scale, working)
        values = np.asarray(values if bias is None else values + np.asarray(bias, working))
    elif values.dtype == BFLOAT16:
        values = values.astype(np.float32)
    return saturated(values, dtype) if is_integer(dtype) else rounded(values, dtype)


@pytest.mark.parametrize("source_type", DTYPES, ids=str)
def test_every_pair_of_types(each_path, source_type):
    random = np.random.default_rng(0)
    for out_type, formula in itertools.product(DTYPES, [(), (0.5, None), (None, 0.5), (-3.7, 100.25)]):
        source = samples(random, source_type, 141, with_nan=not is_integer(out_type))
        out = sm.convert(source, np.empty(141, out_type), *formula)
        assert_same(out, reference(source, out_type, *formula), (out_type, formula))


@pytest.mark.parametrize("half", [np.dtype(np.float16), BFLOAT16], ids=str)
def test_every_half_precision_number_and_every_tie_between_two(each_path, half):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    assert_same(sm.convert(every, np.empty(every.shape, np.float32)), every.astype(np.float32))
    exact = np.sort(every[np.isfinite(every)].astype(np.float64))
    for wide in (np.float32, np.float64):
        ties = ((exact[1:] + exact[:-1]) / 2).astype(wide)
        source = np.concatenate([ties, np.nextafter(ties, wide(np.inf)), np.nextafter(ties, wide(-np.inf))])
        assert_same(sm.convert(source, np.empty(source.shape, half)), rounded(source, half))


def random_coefficient(random, shape):
    choice = random.integers(4)
    if choice < 2 or not shape:
        return None if choice == 0 else float(random.normal())
    axis = random.integers(len(shape))
    return random.normal(size=shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))


@pytest.mark.parametrize("seed", range(4))
def test_any_layout_and_nothing_beside_out_is_written(each_path, seed):
    random = np.random.default_rng(seed)
    for _ in range(60):
        shape = tuple(random.choice([1, 2, 3, 4, 5, 17, 31, 32, 33, 70, 1100], random.integers(4)).tolist())
        if np.prod(shape) > 12_000:
            continue
        source_type, out_type = (DTYPES[index] for index in random.integers(len(DTYPES), size=2))
        source, _ = laid_out(random, shape, source_type, may_repeat=True)
        source[...] = random.uniform(0, 120, shape)
        out, memory = laid_out(random, shape, out_type)
        scale, bias = random_coefficient(random, shape), random_coefficient(random, shape)
        case = (shape, source.dtype, source.strides, out.dtype, out.strides)
        assert sm.convert(source, out, scale, bias) is out
        assert_same(out, reference(source, out_type, scale, bias), case)
        out[...] = 0
        assert not memory.any(), case


FRAME_VIEWS = {
    "planar": lambda frame: frame.transpose(2, 0, 1),
    "planar, channels reversed": lambda frame: frame[..., ::-1].transpose(2, 0, 1),
    "interleaved": lambda frame: frame,
    "interleaved, channels reversed": lambda frame: frame[..., ::-1],
    "without the last channel": lambda frame: frame[..., :-1],
    "mirrored": lambda frame: frame[:, ::-1],
    "mirrored and planar": lambda frame: frame[:, ::-1].transpose(2, 0, 1),
    "halved": lambda frame: frame[::2, ::2].transpose(2, 0, 1),
    "turned": lambda frame: np.rot90(frame),
}


@pytest.mark.parametrize("view", FRAME_VIEWS)
def test_a_frame_is_read_to_its_last_byte_and_no_further(each_path, fenced, view):
    random = np.random.default_rng(0)
    for channels, width, dtype in itertools.product((2, 3, 4), (16, 37, 1040), ("uint8", "uint16", "float32")):
        values = random.integers(0, 256, (2, width, channels)).astype(dtype)
        for place in (fenced[: values.nbytes], fenced[-values.nbytes :]):
            frame = place.view(dtype).reshape(values.shape)
            frame[...] = values
            source = FRAME_VIEWS[view](frame)
            shape = (source.shape[0], 1, 1) if "planar" in view or view == "halved" else source.shape[-1:]
            scale, bias = random.normal(size=(2, *shape))
            out = sm.convert(source, np.empty(source.shape, np.float16), scale, bias)
            assert_same(out, reference(source, np.float16, scale, bias), (channels, width, dtype))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
def test_items_that_are_only_moved_stay_inside_both_arrays(each_path, fenced, dtype):
    random = np.random.default_rng(0)
    views = [*FRAME_VIEWS.values(), lambda frame: frame[::-1, ::-1, ::-1], lambda frame: frame[:, ::3, 0]]
    views += [lambda frame: frame[::-1, ::-1, ::-1].transpose(2, 0, 1), lambda frame: frame[::-1]]
    for view, channels, width, is_planar in itertools.product(views, (2, 3, 4), (31, 32, 117), (False, True)):
        values = random.integers(0, 256, (3, width, channels)).astype(dtype)
        for place in (fenced[: values.nbytes], fenced[-values.nbytes :]):
            frame = place.view(dtype).reshape((channels, 3, width) if is_planar else values.shape)
            frame = frame.transpose(1, 2, 0) if is_planar else frame
            frame[...] = values
            source = view(frame)
            memory = np.zeros((len(source), source[0].size + 17), dtype)
            out = sm.convert(source, memory[:, 1:-16].reshape(source.shape))
            assert np.array_equal(out, source) and not memory[:, 0].any() and not memory[:, -16:].any()


def test_an_out_too_large_for_the_caches(each_path):
    frame = np.random.default_rng(0).integers(0, 256, (700, 1283, 3), np.uint8)
    memory = np.zeros(4 * frame.size + 2, np.uint8)
    out = memory[1:-1].view(np.float32).reshape(3, 700, 1283)
    sm.convert(frame.transpose(2, 0, 1), out, 0.5)
    assert np.array_equal(out, frame.transpose(2, 0, 1) * np.float32(0.5)) and memory[0] == memory[-1] == 0


def test_a_nan_for_an_integer_is_an_error_wherever_it_is(each_path):
    for source_type, out_type in [
        ("f4", "u1"),
        ("f4", "i2"),
        ("f2", "i1"),
        (BFLOAT16, "u2"),
        ("f8", "u1"),
        ("f4", "i8"),
    ]:
        for place in range(70):
            source = np.zeros(70, source_type)
            source[place] = np.nan
            with pytest.raises(ValueError, match="NaN"):
                sm.convert(source, np.empty(70, out_type))
    with pytest.raises(ValueError, match="NaN"):
        sm.convert(np.full(70, np.inf, np.float32), np.empty(70, np.uint8), 0)


def test_overflow_follows_numpys_error_state(each_path):
    large, out = np.full(70, 1e30, np.float32), np.empty(70, np.float16)
    with pytest.warns(RuntimeWarning, match="overflow encountered in convert"):
        assert np.all(sm.convert(large, out) == np.inf)
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        sm.convert(large, out)
    with warnings.catch_warnings(action="error"):
        assert np.all(sm.convert(large, np.empty(70, np.uint8), 1e30) == 255)
        assert np.all(sm.convert(large * np.inf, out) == np.inf)
        with np.errstate(over="ignore"):
            sm.convert(large, out)


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x, x),
        lambda x: (x[::-1, ::2], x[::-1, ::2]),
        lambda x: (x, x.view(np.int32)),
        lambda x: (x, x.T),
        lambda x: (x, x[::-1]),
        lambda x: (x[1:], x[:-1]),
        lambda x: (x[:-1], x[1:]),
        lambda x: (x[:, ::2], x[:, 1::2]),
        lambda x: (x, x.view(np.uint8).reshape(4, *x.shape)[0]),
        lambda x: (x.view(np.uint8).reshape(4, *x.shape)[0], x),
    ],
)
def test_overlap_gives_the_right_numbers(each_path, views):
    source, out = views(np.arange(70 * 70, dtype=np.float32).reshape(70, 70))
    expected = reference(source, out.dtype, 0.25, 3)
    assert_same(sm.convert(source, out, 0.25, 3), expected)


def test_a_scale_may_lie_inside_out():
    x = np.arange(4000, dtype=np.float32).reshape(2, 2000)
    expected = x * x[0]
    assert_same(sm.convert(x, x, x[0]), expected)


def test_an_out_is_refused_only_if_its_items_really_share_memory():
    memory, source = np.zeros(64, np.int16), np.arange(6).reshape(3, 2)
    for strides in [(0, 2), (2, 2), (4, 1), (40, 80)]:
        with pytest.raises(ValueError, match="share memory"):
            sm.convert(source, as_strided(np.zeros(200, np.int16), (3, 2), strides))
    assert sm.convert(source, as_strided(memory, (3, 2), (4, 6))).tolist() == source.tolist()


def test_the_vector_path_is_chosen_where_the_processor_has_it():
    flags = Path("/proc/cpuinfo").read_text().split()
    vector = ["neon"] if platform.machine() == "aarch64" else ["avx2"] if {"avx2", "f16c"} <= set(flags) else []
    assert _convert.paths() == [*vector, "portable"]


def test_other_kinds_of_array():
    tensor, buffer = sm.Tensor((2, 2), "bfloat16"), bytearray(4)
    assert sm.convert([[1, 2], [3, 4]], tensor, np.float32(2), [0.5, 1]) is tensor
    assert tensor.numpy().tolist() == [[2.5, 5], [6.5, 9]]
    assert sm.convert(tensor.numpy().ravel(), buffer) == bytes([2, 5, 6, 9])
    assert sm.convert(tensor, np.empty((2, 2)), bias=True).tolist() == [[3.5, 6], [7.5, 10]]
    assert sm.convert(2.5, np.empty((), np.int8)) == 2
    assert sm.convert(np.empty((0, 3)), np.empty((0, 3), np.uint8), np.ones(3)).shape == (0, 3)


@pytest.mark.parametrize(
    "arguments, kind, message",
    [
        ({"source": np.ones((4, 5, 3))}, ValueError, "transposed view"),
        ({"source": np.ones(5)}, ValueError, r"shape \(5,\) and out \(3, 4, 5\)"),
        ({"source": np.ones((3, 4, 5), complex)}, TypeError, "source holds complex128"),
        ({"source": np.ones((3, 4, 5), ml_dtypes.float8_e5m2)}, TypeError, "source holds float8_e5m2"),
        ({"source": None}, TypeError, "source holds object"),
        ({"source": np.ma.ones((3, 4, 5))}, TypeError, "mask"),
        ({"out": [0.0]}, TypeError, "not a list"),
        ({"out": np.empty((3, 4, 5), "U1")}, TypeError, "out holds <U1"),
        ({"out": np.broadcast_to(0.0, (3, 4, 5))}, ValueError, "read-only"),
        ({"scale": [1, 2, 3]}, ValueError, r"reshape it to \(3, 1, 1\)"),
        ({"scale": np.ones((4, 5))}, ValueError, "along one axis"),
        ({"bias": np.ones((1, 1, 1, 1))}, ValueError, "bias has shape"),
        ({"bias": np.ones(0)}, ValueError, "bias has shape"),
        ({"scale": "2"}, TypeError, "scale must be a real number"),
        ({"scale": 1j}, TypeError, "scale must be a real number"),
        ({"scale": 10**400}, OverflowError, "too large"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(arguments, kind, message):
    out = np.zeros((3, 4, 5), np.float32)
    with pytest.raises(kind, match=message):
        sm.convert(**{"source": np.ones((3, 4, 5)), "out": out, **arguments})
    assert not out.any()


def test_there_is_no_temporary_and_no_copy_to_report():
    frame, out = np.ones((300, 400, 3), np.uint8), sm.empty((3, 300, 400), "float16")
    tracemalloc.start()
    try:
        with sm.no_copies():
            sm.convert(frame.transpose(2, 0, 1), out, np.ones((3, 1, 1)), 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < frame.nbytes / 20 and np.all(out == 2)


def test_another_thread_runs_meanwhile():
    out = np.zeros(1 << 20, np.float32)
    assert is_seen_halfway(out, lambda number: sm.convert(np.broadcast_to(np.float32(number), out.shape), out))
