"""quantize, dequantize and the copied route give what numpy's formulas give, whether or not the kernels ran."""

import itertools
import tracemalloc

import numpy as np
import pytest
from conversions import DTYPES

import qnn_exec as qe

SHAPE = (3, 70)
QUANTIZATIONS = [qe.Quantization(0.1, 3), qe.Quantization([0.1, 0.03, 7], [1, 0, 101], 0)]


def spec_of(dtype, quantization, shape=SHAPE):
    return qe.GraphBuilder().input("x", shape, dtype, quantization).spec


@pytest.mark.parametrize("stored", ["uint8", "int16", "int32"])
def test_ties_fall_as_division_has_them(stored):
    working, limits = np.float64 if stored == "int32" else np.float32, np.iinfo(stored)
    for quantization, real in itertools.product(QUANTIZATIONS, [*DTYPES[-4:], np.longdouble]):
        spec = spec_of(stored, quantization)
        scale, zero = (np.reshape(working(value), (-1, 1)) for value in (quantization.scale, quantization.zero_point))
        values = ((np.arange(210).reshape(SHAPE) - 50.5) * scale).astype(real)
        steps = np.clip(np.rint((values / scale).astype(working)) + zero, limits.min, limits.max).astype(stored)
        assert np.array_equal(spec.quantize(values), steps)
        expected = ((steps.astype(working) - zero) * scale).astype(real)
        for given in (steps, steps.tolist(), steps.astype(np.int16)):
            assert np.array_equal(spec.dequantize(given, np.empty(SHAPE, real)), expected)


def test_a_nan_leaves_out_untouched_and_an_overlapping_out_is_right():
    spec, out = spec_of("uint8", QUANTIZATIONS[0]), np.full(SHAPE, 7, np.uint8)
    values = np.linspace(0, 20, 210, dtype=np.float32).reshape(SHAPE)
    expected, spoiled = spec.quantize(values), values.copy()
    spoiled[-1, -1] = np.nan
    for target in (out, None):
        with pytest.raises(ValueError, match="cannot quantize 'x': it contains NaN"):
            spec.quantize(spoiled, target)
    assert np.all(out == 7)
    assert np.array_equal(spec.quantize(values, values.view(np.uint8).reshape(4, *SHAPE)[3]), expected)


def test_a_run_that_quantizes_and_dequantizes_makes_no_temporary():
    builder, shape, quantization = qe.GraphBuilder(), (512, 512), QUANTIZATIONS[0]
    x = builder.input("x", shape, "uint8", quantization)
    builder.output(builder.op("Relu", [x], shape, name="y", quantization=quantization))
    values, out = np.full(shape, 1.23, np.float32), np.empty(shape, np.float32)
    with qe.compile(builder, backend="sim") as context:
        context.graph().run({"x": values}, {"y": out})
        tracemalloc.start()
        try:
            context.graph().run({"x": values}, {"y": out})
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < values.nbytes / 10 and np.all(out == 12 * np.float32(0.1))
