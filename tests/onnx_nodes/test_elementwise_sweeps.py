"""Elementwise ops on floats: the unary ones over every value of half precision, and the binary ones over a grid."""

import numpy as np
import pytest
from sweeps import EVERY_HALF, LARGEST, errors, in_half, on_both, on_npu

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float16])

EXACT = ("Abs", "Neg", "Ceil", "Floor", "Round", "Sign", "Relu", "ThresholdedRelu")
# Each with its absolute tolerance. The relative one is 1%.
# fmt: off
UNARY = {
    "Exp": 1e-7, "Log": 1e-3, "Sqrt": 0, "Reciprocal": 7e-5, "Sin": 5e-3, "Cos": 5e-3, "Atan": 1e-3, "Tanh": 2e-4,
    "Sigmoid": 1e-3, "HardSigmoid": 1e-3, "HardSwish": 2e-3, "LeakyRelu": 1e-6, "LeakyRelu<alpha=3.0>": 1e-6,
    "Elu": 1e-3, "Elu<alpha=2.0>": 2e-3, "Selu": 2e-3, "Softplus": 2e-4, "Mish": 1e-3,
    "Gelu": 2e-3, 'Gelu<approximate="tanh">': 2e-3,
}
# fmt: on
EXPONENTS = in_half([-8, -3, -2, -1, -0.5, 0, 1 / 3, 0.5, 1, 1.5, 2, 3, 4, 5, 7, 8])
BINARY = "Add Sub Mul Div Pow Max Min PRelu Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual"
SIZES = in_half([0, 6e-8, 1e-6, 1.5e-5, 6.1e-5, 1e-3, 0.1, 0.5, 0.999, 1, 1.5, 2, 3, 7, 10, 88, 255, 256, 1000, 2050])
SIZES = np.float32([*SIZES, 16384, 20000, 32768, 40000, LARGEST])
LEFT, RIGHT = np.meshgrid(*[np.concatenate([-SIZES, SIZES])] * 2, indexing="ij")


def failures(found):
    return {name: wrong for name, wrong in found.items() if wrong}


def test_exact_ops_are_exact_for_every_value(dtype):
    results = on_both(" ".join(f"y{n} = {op}(x)" for n, op in enumerate(EXACT)), {"x": EVERY_HALF}, dtype=dtype)
    pairs = zip(EXACT, results.values(), strict=True)
    # QNN adds a little where it widens a value to float32.
    assert failures({op: errors(*result, EVERY_HALF, rtol=2**-23, atol=1e-11) for op, result in pairs}) == {}


def test_unary_ops_are_right_for_every_value(dtype):
    results = on_both(" ".join(f"y{n} = {op}(x)" for n, op in enumerate(UNARY)), {"x": EVERY_HALF}, dtype=dtype)
    pairs = zip(UNARY.items(), results.values(), strict=True)
    assert failures({op: errors(*result, EVERY_HALF, atol=atol) for (op, atol), result in pairs}) == {}


def test_exponentials_saturate_and_take_infinity(dtype):
    x = np.float32([-np.inf, -LARGEST, -100, 12, 100, 500, LARGEST, np.inf])
    body = "y = Exp(x)  y2 = Pow(two, x)  sum = Add(y, one)  y3 = Div(one, sum)"
    found = on_npu(body, {"x": x}, {"one": np.float32(1), "two": np.float32(2)}, dtype=dtype)
    assert not found["y"][:3].any() and not found["y2"][:3].any()
    assert not (found["y"][3:] < LARGEST).any() and not (found["y2"][4:] < LARGEST).any()
    np.testing.assert_allclose(found["y3"], x < 0, atol=1e-3)


def test_powers_with_a_constant_are_right_for_every_value(dtype):
    bases = np.float32([0.5, 2, 10, 10000])
    steps = [f"Pow(x, c{n})" for n in range(len(EXPONENTS))]
    steps += [f"Pow(c{n + len(EXPONENTS)}, x)" for n in range(len(bases))]
    weights = {f"c{n}": value for n, value in enumerate([*EXPONENTS, *bases])}
    results = on_both(" ".join(f"y{n} = {step}" for n, step in enumerate(steps)), {"x": EVERY_HALF}, weights, 20, dtype)
    pairs = zip(steps, weights.values(), results.values(), strict=True)
    assert failures({f"{step} with {c}": errors(*result, EVERY_HALF) for step, c, result in pairs}) == {}


def test_logarithms_of_probabilities_are_right_for_every_value(dtype):
    body = """row = Concat<axis=-1>(x, zeros)  y = LogSoftmax(row)  y1 = ReduceLogSumExp(row, last)
        p = Softmax(row)  y2 = Log(p)  s = Sigmoid(x)  y3 = Log(s)"""
    zeros = np.zeros_like(EVERY_HALF[..., :1])
    found = on_npu(body, {"x": EVERY_HALF}, {"zeros": zeros, "last": [-1]}, dtype=dtype)
    rows = np.float64(np.concatenate([EVERY_HALF, zeros], -1))
    total = np.logaddexp.reduce(rows, -1, keepdims=True)
    wanted = {"y": rows - total, "y1": total, "y2": rows - total, "y3": -np.logaddexp(-rows[..., :-1], 0)}
    assert failures({name: errors(found[name], wanted[name], atol=2e-3) for name in wanted}) == {}


@pytest.mark.parametrize("constant", ["neither", "left", "right"])
def test_binary_ops_are_right_over_the_grid(dtype, constant):
    inputs = {"left": LEFT, "right": RIGHT}
    weights = {constant: inputs.pop(constant)} if constant in inputs else {}
    results = on_both(" ".join(f"y{op} = {op}(left, right)" for op in BINARY.split()), inputs, weights, dtype=dtype)
    assert failures({name: errors(*result, LEFT, RIGHT) for name, result in results.items()}) == {}


def test_dividing_by_one_constant_is_right_for_every_value(dtype):
    weights = {f"c{n}": value for n, value in enumerate(in_half([1e-6, 3, -20000, 32768, LARGEST]))}
    results = on_both(" ".join(f"y{name} = Div(x, {name})" for name in weights), {"x": EVERY_HALF}, weights, 20, dtype)
    assert failures({name: errors(*result, EVERY_HALF) for name, result in results.items()}) == {}
