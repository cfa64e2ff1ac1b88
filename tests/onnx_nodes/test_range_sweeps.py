"""Norms, long sums and rotary angles over the range of half precision, and the numbers that must be whole or random."""

import numpy as np
import pytest
from onnx_models import reference
from sweeps import EVERY_HALF, errors, in_half, model_of, on_both, on_npu, worst_row

import qnn_exec as qe

RANDOM = np.random.default_rng(0)
WIDTH = 768
WEIGHTS = {
    **{name: np.float32(value) for name, value in {"one": 1, "two": 2, "minus_half": -0.5, "width": WIDTH}.items()},
    "eps": np.float32(1e-6),
    "floor": np.float32(1e-12),
    "last": [-1],
    "gain": in_half(RANDOM.uniform(0.5, 2, WIDTH)),
    "bias": in_half(RANDOM.uniform(-1, 1, WIDTH)),
}


def rows_of_every_size(width=WIDTH):
    """Noise from tiny to huge, noise with an outlier, noise far from zero, and zeros."""
    noise = RANDOM.standard_normal((12, width))
    noise[:8] *= np.array([[1e-4, 1e-3, 0.03, 1, 30, 300, 1000, 12000]]).T
    noise[8, 1], noise[9, 1], noise[10], noise[11] = 1000, 60000, noise[10] * 10 + 30, 0
    return in_half(noise)


MEAN_SQUARE = "p = Pow(x, two)  m = ReduceMean(p, last)  e = Add(m, eps)"
CENTERED = "u = ReduceMean(x, last)  d = Sub(x, u)  p = Pow(d, two)  m = ReduceMean(p, last)  e = Add(m, eps)"
# fmt: off
SPELLINGS = {
    "RMS by division": f"{MEAN_SQUARE}  r = Sqrt(e)  y = Div(x, r)",
    "RMS by rsqrt": f"{MEAN_SQUARE}  r = Sqrt(e)  i = Reciprocal(r)  n = Mul(x, i)  y = Mul(gain, n)",
    "RMS by one over": f"{MEAN_SQUARE}  r = Sqrt(e)  i = Div(one, r)  c = Cast<to=1>(x)  y = Mul(c, i)",
    "RMS by a power": f"{MEAN_SQUARE}  i = Pow(e, minus_half)  y = Mul(i, x)",
    "RMS by a sum": "p = Mul(x, x)  s = ReduceSum(p, last)  m = Div(s, width)  e = Add(eps, m)  r = Sqrt(e)"
                    "  y = Div(x, r)",
    "RMS with the gain first": f"{MEAN_SQUARE}  r = Sqrt(e)  g = Mul(x, gain)  y = Div(g, r)",
    "layer norm": f"{CENTERED}  r = Sqrt(e)  n = Div(d, r)  g = Mul(n, gain)  y = Add(g, bias)",
    "layer norm, centered twice": f"{CENTERED}  r = Sqrt(e)  again = Sub(x, u)  y = Div(again, r)",
    "normalize": "l = ReduceL2(x, last)  c = Clip(l, floor)  s = Shape(x)  e = Expand(c, s)  y = Div(x, e)",
    "L2 by a sum": "p = Mul(x, x)  s = ReduceSum(p, last)  e = Add(s, eps)  r = Sqrt(e)  y = Div(x, r)",
    "ReduceL2": "y = ReduceL2<keepdims=0>(x, last)",
    "length": "p = Pow(x, two)  s = ReduceSum(p, last)  y = Sqrt(s)",
    "sum of squares": "p = Pow(x, two)  y = ReduceSum(p, last)",
    "mean of squares": "p = Pow(x, two)  y = ReduceMean(p, last)",
    "deviation": f"{CENTERED}  y = Sqrt(e)",
    "magnitude": "a, b = Split<axis=1, num_outputs=2>(x)  p = Pow(a, two)  q = Pow(b, two)  s = Add(p, q)  y = Sqrt(s)",
    "native norms": "y = LayerNormalization(x, gain, bias)  y1 = LpNormalization(x)",
}
# fmt: on


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_norm_is_right_for_rows_of_every_size(spelling):
    x = rows_of_every_size()
    x[9] /= 2 if "gain first" in spelling else 1  # Or the product leaves half precision.
    x = x[1:] if spelling == "sum of squares" else x  # That of the first row is subnormal.
    for found, wanted in on_both(SPELLINGS[spelling], {"x": x}, WEIGHTS).values():
        assert worst_row(found, wanted) < 0.005


@pytest.mark.parametrize(
    ("shape", "axes", "opset", "dtype"),
    [
        ((6,), [0], 9, np.float32),
        ((2, 8, 3, 5), [1], 11, np.float32),
        ((2, 8, 3, 5), [-2, -1], 17, np.float16),
        ((2, 3, 2, 4, 5), [1, 3], 13, np.float32),
        ((2, 3, 2, 4, 5), [4], 13, np.float32),
    ],
)
def test_norms_are_right_over_any_axes(shape, axes, opset, dtype):
    body = f"""p = Pow(x, two)  m = ReduceMean<axes={axes}>(p)  r = Sqrt(m)  y = Div(x, r)
        y1 = ReduceL2<axes={axes}, keepdims=0>(x)  y2 = ReduceLogSumExp<axes={axes}>(x)
        y3 = LogSoftmax<axis={axes[0]}>(x)"""
    x = in_half(RANDOM.standard_normal(shape) * 500)
    for name, result in on_both(body, {"x": x}, {"two": np.float32(2)}, opset, dtype).items():
        assert errors(*result, atol=2e-3) == [], name


def test_a_mean_that_is_broadcast_over_other_elements_is_no_norm():
    body = "p = Mul(x, x)  m = ReduceMean<keepdims=0>(p, last)  r = Sqrt(m)  y = Div(x, r)"
    x = in_half(RANDOM.standard_normal((4, 4)) * [[1], [10], [100], [1000]])
    assert errors(*on_both(body, {"x": x}, WEIGHTS)["y"]) == []


def test_reductions_are_right_over_a_vocabulary():
    noise = RANDOM.standard_normal(150_000)
    x = in_half([noise * 4, np.full_like(noise, 0.1)])
    reductions = " ".join(f"y{op} = Reduce{op}(x, last)" for op in ("Sum", "Mean", "Max", "L2", "LogSumExp"))
    results = on_both(f"{reductions}  y = Softmax(x)  y1 = LogSoftmax(x)", {"x": x}, {"last": [-1]})
    for name, result in results.items():
        assert worst_row(*result) < 0.01, name


def test_log_softmax_is_right_after_a_mask():
    x = np.repeat(in_half(RANDOM.standard_normal((1, 64))), 5, 0)
    x[:, 32:] = np.float32([[-np.inf, np.finfo(np.float32).min, -1e4, -1000, -300]]).T
    found, wanted = on_both("y = LogSoftmax(x)", {"x": x})["y"]
    assert errors(found, wanted, rtol=2e-3) == [] and (found[:2, 32:] < -60000).all()


@pytest.mark.parametrize(("shape", "axis"), [((2, 8000), 1), ((70_000,), 0), ((2, 300, 3), -2), ((33, 2, 2, 2, 2), 0)])
def test_long_running_sums_are_right(shape, axis):
    ways = [f"exclusive={exclusive}, reverse={reverse}" for exclusive in (0, 1) for reverse in (0, 1)]
    body = " ".join(f"y{n} = CumSum<{way}>(x, axis)" for n, way in enumerate(ways))
    x = in_half(RANDOM.uniform(0.5, 1, shape))
    for name, result in on_both(body, {"x": x}, {"axis": np.int64(axis)}).items():
        assert errors(*result, rtol=3e-3) == [], name


FREQUENCIES = np.float32(10000 ** -(np.arange(32) / 32))
AS_TRANSFORMERS_DOES = """u = Unsqueeze(positions, one)  f = Cast<to=1>(u)  m = MatMul(column, f)
    t = Transpose<perm=[0,2,1]>(m)  angles = Concat<axis=-1>(t, t)"""


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        (AS_TRANSFORMERS_DOES, np.int64),
        ("f = Cast<to=1>(positions)  u = Unsqueeze(f, two)  angles = Div(u, periods)", np.int32),
        ("u = Unsqueeze(positions, two)  angles = Mul(u, row)", np.float32),
    ],
    ids=["int64", "int32", "float32"],
)
def test_rotary_angles_are_right_at_far_positions(body, dtype):
    positions = np.linspace(-15, 32768, 2048).round().astype(dtype).reshape(2, -1)
    weights = {"one": [1], "two": [2], "row": FREQUENCIES, "column": FREQUENCIES[None, :, None]}
    body += "  y = Sin(angles)  y1 = Cos(angles)"
    for result in on_both(body, {"positions": positions}, weights | {"periods": 1 / FREQUENCIES}).values():
        assert errors(*result, rtol=0, atol=6e-3) == []


def test_the_sine_of_an_input_is_right_for_whole_numbers_that_half_precision_lacks():
    x = np.arange(-32768, 32768, dtype=np.float32).reshape(EVERY_HALF.shape)
    assert errors(*on_both("y = Sin(x)", {"x": x})["y"], x, rtol=0, atol=5e-3) == []


def test_an_angle_that_is_read_as_a_number_keeps_its_turns():
    body = "f = Cast<to=1>(positions)  a = Mul(f, row)  y = Sin(a)  y1 = Neg(a)"
    assert errors(*on_both(body, {"positions": np.int32([[100]])}, {"row": FREQUENCIES})["y1"]) == []


def test_whole_numbers_reach_an_output_whole():
    body = """y = Ceil(x)  a = Floor(x)  y1 = Round(x)  y2 = Add(a, y)  y3 = Mul(a, three)  y4 = Sub(three, a)
        c = Less(x, three)  y5 = Cast<to=1>(c)  y6 = CumSum(y5, axis)  y7 = ReduceSum(y5)  y8 = Where(c, a, three)"""
    x = in_half(np.arange(-500, 500, 0.75))[None]
    for name, (found, wanted) in on_both(body, {"x": x}, {"three": np.float32(3), "axis": np.int64(1)}).items():
        np.testing.assert_array_equal(found, wanted, name)


def test_whole_numbers_reach_the_cpu_whole():
    body = "a = Ceil(x)  b = ReduceSum<keepdims=0>(a)  y = Range(zero, b, one)"
    inputs, weights = {"x": np.float32([2.5, 0.5])}, {"zero": np.float32(0), "one": np.float32(1)}
    model = model_of(body, inputs, weights)
    with qe.compile_onnx(model, backend="sim", cache=False, cpu_fallback=True) as context:
        graph = context.graph()
        assert graph.run(inputs)["y"].tolist() == reference(model, inputs)["y"].tolist() == [0, 1, 2, 3]
        assert [(part.device, len(part.nodes)) for part in graph.parts] == [("npu", 2), ("cpu", 1)]


@pytest.mark.parametrize(
    "draw",
    [
        "RandomNormalLike(x)",
        "RandomUniformLike<seed=1.0>(x)",
        "RandomNormal<shape=[4,64]>()",
        "RandomUniform<shape=[4,64]>()",
        "Bernoulli(x)",
        "Dropout(x, ratio, is_training)",
    ],
)
def test_random_ops_draw_anew_at_each_run(draw):
    inputs = {"x": np.full((4, 64), 0.5, np.float32)}
    model = model_of(f"r = {draw}  y = Add(r, x)", inputs, {"ratio": np.float32(0.5), "is_training": np.bool(True)})
    with qe.compile_onnx(model, backend="sim", cache=False, cpu_fallback=True) as context:
        first, second = (np.array(context.graph().run(inputs)["y"]) for _ in range(2))
    assert first.std() > 0.2 and abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.4


def test_quantized_nodes_stay_quantized_for_an_soc_without_floats():
    steps = ["Exp(x)", "LogSoftmax(x)", "Div(x, x)", "Pow(x, two)", "Sqrt(x)"]
    body = "x = DequantizeLinear(stored, scale, zero)  two = DequantizeLinear(twenty, scale, zero)  "
    body += " ".join(f"r{n} = {step}  y{n} = QuantizeLinear(r{n}, scale, middle)" for n, step in enumerate(steps))
    inputs = {"stored": RANDOM.integers(1, 24, (2, 40), np.uint8)}
    weights = {"scale": np.float32(0.1), "zero": np.uint8(0), "middle": np.uint8(128), "twenty": np.uint8(20)}
    wanted = reference(model_of(body, inputs, weights), inputs)
    for name, found in on_npu(body, inputs, weights, soc="QCS6490").items():
        np.testing.assert_allclose(np.int32(found), wanted[name], atol=1, err_msg=name)


SPELLED_GELU = "q{0} = Div({0}, root)  e{0} = Erf(q{0})  s{0} = Add(e{0}, one)  m{0} = Mul({0}, s{0})"
SPELLED_GELU += "  {1} = Mul(m{0}, half)"
ATTENTION = (
    "p = MatMul(x, w)  k = Add(p, b)  h = Reshape(k, heads)  t = Transpose<perm=[0,2,3,1]>(h)  s = MatMul(q, t)"
    "  e = Mul(s, scale)"
)


def keys_with_a_large_bias(then):
    weights = {"w": in_half(RANDOM.normal(0, 1 / 8, (64, 128))), "b": in_half(RANDOM.uniform(10, 20, 128))}
    weights |= {"heads": [1, 50, 2, 64], "scale": np.float32(1 / 8)}
    inputs = {"x": in_half(RANDOM.normal(0, 1, (1, 50, 64))), "q": in_half(RANDOM.uniform(2, 8, (1, 2, 50, 64)))}
    return on_both(f"{ATTENTION}  {then}", inputs, weights)["y"]


def test_a_bias_that_all_keys_share_costs_the_scores_no_digits():
    found, wanted = keys_with_a_large_bias("y = Softmax<axis=-1>(e)")
    assert np.abs(found - wanted).max() < 0.02


@pytest.mark.parametrize("then", ["y = Identity(e)", "y = Softmax<axis=2>(e)"])
def test_the_keys_keep_their_bias_where_it_counts(then):
    found, wanted = keys_with_a_large_bias(then)
    assert np.abs(found - wanted).mean() < 0.01 * wanted.max()


@pytest.mark.parametrize("gelu", ["{1} = Gelu({0})", SPELLED_GELU])
def test_a_stack_of_convolutions_does_not_sum_up_a_bias_of_its_gelus(gelu):
    weights = {"eye": np.eye(64, dtype=np.float32)[..., None], "ones": np.ones((64, 64, 1), np.float32)}
    weights |= {name: np.float32(value) for name, value in (("root", 2**0.5), ("one", 1), ("half", 0.5))}
    layers = "a = Conv(x, eye)", gelu.format("a", "b"), "c = Conv(b, ones)", gelu.format("c", "d"), "y = Conv(d, eye)"
    x = in_half(np.r_[RANDOM.uniform(-1, -0.5, (48, 1200)), RANDOM.uniform(0.7, 0.8, (16, 1200))][None])
    found, wanted = on_both("  ".join(layers), {"x": x}, weights)["y"]
    assert np.abs(found - wanted).mean() < 0.03
