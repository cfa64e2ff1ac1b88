"""The kernels that stand in for numpy give numpy's bits, warnings and errors, on each path."""

import itertools
import warnings

import numpy as np
import pytest
from conversions import DTYPES, is_integer, laid_out, samples

import sharedmem as sm
from sharedmem import runtime

STORED = [np.dtype(name) for name in ("u1", "i1", "u2", "i2", "u4", "i4")]


def outcome(function, *arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = function(*arguments).tobytes()
        except (FloatingPointError, TypeError, ValueError) as error:
            result = repr(error)
    return result, {str(warning.message) for warning in caught}


@pytest.mark.parametrize("source_type", [*DTYPES, np.dtype(">f4"), np.dtype("c8"), np.dtype("g")], ids=str)
def test_asarray_casts_as_numpy_does(each_path, source_type):
    random = np.random.default_rng(0)
    wild = samples(random, source_type, 141) if source_type in DTYPES else random.normal(0, 99, 141).astype(source_type)
    # One unusual number hands the whole array to numpy, so each is also tried among ordinary ones.
    arrays = [wild, random.uniform(0, 100, 141).astype(source_type)]
    with np.errstate(all="ignore"):
        arrays += [np.full(33, value, source_type) for value in wild[:6]]
        arrays += [np.full(33, value).astype(source_type) for value in (np.nan, -np.nan, np.inf, 1e-7, 1e-42, 1e39)]
    for source, dtype, state in itertools.product(arrays, DTYPES, ({}, {"all": "raise"})):
        with np.errstate(**state):
            assert outcome(sm.asarray, source, dtype) == outcome(source.astype, dtype), (source[0], dtype, state)


def test_every_half_precision_pattern_is_cast_as_numpy_does(each_path):
    for half, dtype in itertools.product((DTYPES[-1], np.float16), DTYPES[-4:]):
        # Each kind of NaN has a piece to itself.
        pieces = np.split(np.arange(1 << 16, dtype=np.uint16), 2)
        for piece in (part for side in pieces for part in np.split(side, [0x7C01, 0x7E00, 0x7F81, 0x7FC0])):
            source = piece.view(half)
            assert outcome(sm.asarray, source, dtype) == outcome(source.astype, dtype), (half, dtype, hex(piece[0]))


def random_quantization(random, shape, working):
    along = (shape[0], 1) if random.random() < 0.3 else (shape[1],) if random.random() < 0.5 else ()
    scale = np.asarray(10 ** random.uniform(-5, 2, along), np.float32)
    zero_point = random.integers(-(reach := random.choice([200, 2**31 - 1])), reach, along)
    return scale.astype(working), np.asarray(zero_point, working)


@pytest.mark.parametrize("stored", STORED, ids=str)
def test_quantizing_divides_and_adds_the_zero_point_after_rounding(each_path, stored):
    random, shape = np.random.default_rng(0), (3, 47)
    working, limits = np.float32 if stored.itemsize <= 2 else np.float64, np.iinfo(stored)
    for source_type, near_ties in itertools.product(DTYPES, (False, True)):
        scale, zero_point = random_quantization(random, shape, working)
        (source, _), (target, _) = laid_out(random, shape, source_type), laid_out(random, shape, stored)
        with np.errstate(all="ignore"):
            ties = (random.integers(-150, 150, shape) + 0.5) * scale
            source[...] = ties if near_ties else samples(random, source_type, 141, with_nan=False).reshape(shape)
            steps = np.rint(np.divide(source, scale, out=np.empty(shape, working))) + zero_point
        assert runtime.try_quantize(target, source, scale, zero_point, is_scratch=False)
        assert np.array_equal(target, np.clip(steps, limits.min, limits.max).astype(stored)), source_type


@pytest.mark.parametrize("stored", STORED[:2], ids=str)
def test_the_floats_around_each_tie_fall_as_division_has_them(each_path, stored):
    random, limits = np.random.default_rng(0), np.iinfo(stored)
    for scale in np.float32([1 / 255, 0.25, 3, 1e-40, 1e35, *10 ** random.uniform(-8, 4, 10)]):
        ties = np.float32(np.arange(-300, 300) + 0.5) * scale
        near = (ties.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32).ravel()
        # Each has a vector's worth of zeros to itself, so that a doubtful neighbour cannot decide for it.
        source = np.zeros((near.size + 4, 33), np.float32)
        source[:, 0] = [*near, np.inf, -np.inf, 3e38, -3e38]
        target, zero_point = np.empty(source.shape, stored), int(random.integers(limits.min, limits.max))
        assert runtime.try_quantize(target, source, float(scale), zero_point, is_scratch=True)
        with np.errstate(over="ignore"):
            assert np.array_equal(target, np.clip(np.rint(source / scale) + zero_point, limits.min, limits.max)), scale


@pytest.mark.parametrize("stored", STORED, ids=str)
def test_dequantizing_subtracts_and_then_multiplies(each_path, stored):
    random, shape = np.random.default_rng(0), (3, 47)
    working, taken = np.float32 if stored.itemsize <= 2 else np.float64, set()
    for target_type in DTYPES[-4:] * 8:
        scale, zero_point = random_quantization(random, shape, working)
        source, target = laid_out(random, shape, stored)[0], np.empty(shape, target_type)
        source[...] = samples(random, stored, 141).reshape(shape)
        if target_type == np.float16:
            source %= 100  # Overflow is numpy's to report.
        if runtime.try_dequantize(target, source, scale, zero_point):
            taken.add(target_type.name)
            assert (
                target.tobytes()
                == (np.subtract(source, zero_point, dtype=working) * scale).astype(target_type).tobytes()
            )
    assert taken >= {"float16", "float32", "float64"}


def test_a_nan_is_found_before_anything_is_written(each_path):
    random = np.random.default_rng(0)
    for source_type, place in itertools.product(
        (kind for kind in DTYPES[1:] if not is_integer(kind)), range(0, 2100, 67)
    ):
        source, target = laid_out(random, (3, 700), source_type)[0], np.full((3, 700), 7, np.uint8)
        source[divmod(2099 - place, 700)] = np.nan
        assert not runtime.try_quantize(target, source, 0.5, 3, is_scratch=False) and np.all(target == 7)
        assert not runtime.try_quantize(target, source, 0.5, 3, is_scratch=True)
