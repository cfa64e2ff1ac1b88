"""The rules for speed: each is right against the CPU provider, and lowers the compiler's estimate, which is exact."""

import os
import warnings

import numpy as np
import pytest
from attentions import LOWEST, SPELLINGS, attention, case_of, random_attention
from node_cases import ON_NPU, agree, judge
from sweeps import EVERY_HALF, errors, on_both
from warm_compiler import warm_compiler

import qnn_exec as qe
from qnn_exec._model.options import CompileOptions
from qnn_exec._onnx.converter import prepare
from qnn_exec._onnx.rules import attention as attention_rules
from qnn_exec._onnx.rules import bands, masks, sequences

SEEDS = range(int(os.environ.get("SPEED_RULE_SEEDS", 30)))
GELU = "y = Gelu(a)"
SPELLED_GELU = "c = Div(a, root)  d = Erf(c)  e = Add(d, one)  f = Mul(a, e)  y = Mul(f, half)"


def convolution(
    channels, filters, length, size=3, stride=1, dilation=1, pads=(1, 1), group=1, then=GELU, batch=1, opset=20
):
    random = np.random.default_rng(length)
    weights = {
        "w": np.float32(random.standard_normal((filters, channels // group, size)) / (channels // group * size) ** 0.5),
        "b": random.standard_normal(filters, np.float32),
        **{name: np.float32(value) for name, value in (("root", 2**0.5), ("one", 1), ("half", 0.5))},
    }
    attributes = f"strides=[{stride}], dilations=[{dilation}], pads=[{pads[0]},{pads[1]}], group={group}"
    x = random.standard_normal((batch, channels, length), np.float32) * 2
    return case_of(f"a = Conv<{attributes}>(x, w, b)  {then}", {"x": x}, weights, opset)


def frame(dtype, turns_first, shape=(1, 224, 224, 3)):
    """A camera's frame, normalized for a convolution before or after its channels are moved."""
    random, channels = np.random.default_rng(0), shape[-1]
    by_channel = (channels, 1, 1) if turns_first else channels
    weights = {
        "mean": np.float32(random.uniform(90, 130, by_channel)),
        "spread": np.float32(random.uniform(50, 70, by_channel)),
        "w": random.standard_normal((16, channels, 4, 4), np.float32) / 8,
    }
    steps = ["Cast<to=1>(@)", "Sub(@, mean)", "Div(@, spread)", "Conv<strides=[4,4]>(@, w)"]
    steps.insert(0 if turns_first else 3, "Transpose<perm=[0,3,1,2]>(@)")
    body = "  ".join(
        f"{new} = {step.replace('@', old)}" for old, new, step in zip("xabcd", "abcdy", steps, strict=True)
    )
    return case_of(body, {"x": random.integers(0, 256, shape).astype(dtype)}, weights)


def matrix(step, opset=20):
    random, shape = np.random.default_rng(0), (1, 1000, 33)
    inputs = {"x": random.standard_normal(shape) * 20, "z": random.uniform(0.5, 3, shape)}
    return case_of(f"y = {step}", {name: np.float32(np.float16(x)) for name, x in inputs.items()}, {}, opset)


def projections():
    """Three projections and a residual connection read one layer norm, as in BERT."""
    random = np.random.default_rng(0)
    weights = {f"w{name}": random.standard_normal((384, 384), np.float32) / 40 for name in "qkv"}
    weights |= {name: random.standard_normal(384, np.float32) for name in ("bq", "bk", "bv", "gain")}
    body = "  ".join(f"m{name} = MatMul(n, w{name})  {name} = Add(b{name}, m{name})" for name in "qkv")
    body = f"n = LayerNormalization(x, gain)  {body}  a = Add(q, n)  y = Concat<axis=2>(a, k, v)"
    return case_of(body, {"x": random.standard_normal((1, 128, 384), np.float32)}, weights)


def ops_after_the_rules(case, folder):
    (folder / "m.onnx").write_bytes(case.model)
    return [node.op_type for node in prepare(folder / "m.onnx", "the model", CompileOptions()).graph]


def run(case, **options):
    with qe.compile_onnx(case.model, backend="sim", cache=False, **options) as context:
        return context.graph().run(case.inputs)["y"]


BERT = {"batch": 1, "heads": 12, "groups": 12, "rows": 128, "columns": 128}
# For each case: its rule, and the greatest share of the estimate without that rule that it may take.
GAINS = {
    "guard": ("guard against NaN", 0.7, lambda: attention("older", "padding", **BERT)),
    "padding": ("repeated mask", 0.9, lambda: attention("torch", "padding", **BERT)),
    "mask of zeros": ("attention", 0.95, lambda: attention("torch", "idle", **BERT)),
    "masked_fill": ("attention", 0.9, lambda: attention("filled", "causal", **BERT)),
    "scaled scores": ("attention", 0.95, lambda: attention("eager", "padding", **BERT)),
    "repeated heads": ("attention", 0.5, lambda: attention("torch", "padding", 1, 9, 3, 1, 1024)),
    "Attention": ("Attention spelled out", 0.3, lambda: attention("op", "none", 1, 9, 3, 1, 1024)),
    "biases": ("bias of a projection", 0.9, projections),
    "stride": ("long 1-D Conv", 0.5, lambda: convolution(256, 256, 1000, stride=2, then="y = Relu(a)")),
    "depthwise": ("long 1-D Conv", 0.5, lambda: convolution(256, 256, 600, 31, group=256, then="y = Relu(a)")),
    "GELU": ("activation of folded rows", 0.5, lambda: convolution(80, 384, 1000)),
    "GELU by Erf": ("activation of folded rows", 0.5, lambda: convolution(80, 384, 1000, then=SPELLED_GELU, opset=14)),
    "bytes of a frame": ("pixels", 0.5, lambda: frame(np.uint8, False)),
    "floats of a frame": ("pixels", 0.7, lambda: frame(np.float32, True, (2, 150, 101, 4))),
    "Softplus": ("many steps", 0.5, lambda: matrix("Softplus(x)")),
    "LogSoftmax": ("many steps", 0.5, lambda: matrix("LogSoftmax<axis=2>(x)", 11)),
    "Div": ("many steps", 0.5, lambda: matrix("Div(x, z)")),
    "Pow": ("many steps", 0.7, lambda: matrix("Pow(z, z)")),
}


@pytest.fixture(scope="module")
def left_out():
    """Holds the name of a rule to compile without."""
    with warm_compiler(lambda: names[0]):
        yield (names := [""])


def test_every_rule_has_a_case():
    rules = {rule.name for family in (attention_rules, bands, masks, sequences) for rule in family.RULES}
    rules.remove("bias of the keys")  # It is for right numbers, and has its tests among the range sweeps.
    assert rules == {rule for rule, _, _ in GAINS.values()}


@pytest.mark.parametrize("name", GAINS)
def test_a_rule_is_right_and_lowers_the_estimate(name, left_out):
    rule, share, make = GAINS[name]
    case, costs = make(), []
    for left_out[0] in (rule, ""):
        costs.append(qe.estimate(case.model, soc=77, cache=False))
    assert judge(case) == ON_NPU
    assert costs[1].seconds <= share * costs[0].seconds


@pytest.mark.parametrize("floor", [0, 1e-9, 100])
def test_a_magnitude_is_right_for_every_half_and_costs_little_more_than_its_squares(floor, left_out):
    body = "p = Mul(a, a)  q = Mul(b, b)  r = Add(p, q)  s = Add(r, floor)  y = Sqrt(s)"
    shuffled = np.random.default_rng(0).permutation(EVERY_HALF.ravel()).reshape(EVERY_HALF.shape)
    a, b = np.concatenate([EVERY_HALF] * 3), np.concatenate([EVERY_HALF, shuffled, 0 * shuffled])
    weights = {"floor": np.float32(floor)}
    assert errors(*on_both(body, {"a": a, "b": b}, weights)["y"], a, b, atol=1e-6) == []
    case, costs = case_of(body, dict.fromkeys("ab", np.ones((1, 129, 300), np.float32)), weights), []
    for left_out[0] in ("root of squares", ""):
        costs.append(qe.estimate(case.model, soc=77, cache=False).seconds)
    assert costs[1] < 5 * costs[0]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_attention_is_right_in_one_part(seed):
    assert judge(random_attention(seed)) == ON_NPU


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 5])
def test_a_random_long_convolution_is_folded_and_right(seed, tmp_path):
    random = np.random.default_rng(seed)
    size, stride, dilation, batch = (int(random.integers(1, most + 1)) for most in (7, 3, 3, 2))
    channels, filters, group = ((1, 256, 1), (5, 130, 1), (24, 24, 24))[seed % 3]
    length, pads = stride * int(random.integers(520, 600)) + seed % stride, random.integers(0, 9, 2)
    then, opset = (GELU, 20) if seed % 2 else (SPELLED_GELU, int(random.choice((9, 11, 17))))
    case = convolution(channels, filters, length, size, stride, dilation, pads, group, then, batch, opset)
    assert ops_after_the_rules(case, tmp_path)[-1] in ("Slice", "Reshape", "Identity") and judge(case) == ON_NPU


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_row_that_is_hidden_whole_gives_what_the_cpu_does_whatever_its_scores(spelling):
    """That is zeros behind -infinity, and the mean of the values behind the lowest float32."""
    case = attention(spelling, "any", spread=100)
    wanted = 0 if spelling in ("older", "op") else case.inputs["value"].mean(2)
    for result in (case.outputs["y"], run(case)):
        np.testing.assert_allclose(result[:, :, 0], wanted, atol=1e-3)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_rewritten_nodes_are_right_on_the_cpu_too(spelling):
    case = attention(spelling, "any")
    with warnings.catch_warnings(action="ignore"):
        result = run(case, soc="QCS6490", cpu_fallback=True)  # It has no floats.
    np.testing.assert_allclose(result, case.outputs["y"], atol=1e-5)


def test_a_mask_of_floats_from_outside_is_taken_for_minus_infinity_with_a_warning():
    given = attention("op", "any")
    seen, body = given.inputs["given"], "y = Attention(query, key, value, mask)"
    cases = [
        case_of(body, given.inputs | {"mask": np.float32(np.where(seen, 0, low))}, {}, 23) for low in (-np.inf, LOWEST)
    ]
    with pytest.warns(RuntimeWarning, match="taken for -infinity"):
        infinite, lowest = map(run, cases)
    assert agree(infinite, cases[0].outputs["y"]) and agree(lowest[:, :, 1:], cases[1].outputs["y"][:, :, 1:])
    assert not lowest[:, :, 0].any()


def test_a_guard_stays_where_the_scores_themselves_may_be_infinite(tmp_path):
    body = "p = Softmax(x)  n = IsNaN(p)  y = Where(n, zero, p)"
    case = case_of(body, {"x": np.zeros((2, 8), np.float32)}, {"zero": np.float32(0)})
    assert "IsNaN" in ops_after_the_rules(case, tmp_path)


@pytest.mark.parametrize("tested", ["p", "d"])
def test_the_guard_of_a_quantized_softmax_is_dropped(tested):
    body = f"""s = DequantizeLinear(x, step, middle)  p = Softmax(s)  q = QuantizeLinear(p, fine, low)
        d = DequantizeLinear(q, fine, low)  n = IsNaN({tested})  w = Where(n, zero, d)
        r = QuantizeLinear(w, fine, low)  y = DequantizeLinear(r, fine, low)"""
    weights = {"step": np.float32(0.05), "fine": np.float32(1 / 255), "zero": np.float32(0)}
    weights |= {"middle": np.uint8(128), "low": np.uint8(0)}
    case = case_of(body, {"x": np.random.default_rng(0).integers(0, 256, (1, 4, 50, 50), np.uint8)}, weights)
    assert judge(case) == ON_NPU and agree(run(case, soc="QCS6490"), case.outputs["y"])


def test_an_attention_with_a_cache_a_cap_and_packed_heads_is_right():
    random = np.random.default_rng(0)
    shapes = {
        "query": (2, 5, 128),
        "key": (2, 5, 64),
        "value": (2, 5, 64),
        "keys": (2, 2, 30, 32),
        "values": (2, 2, 30, 32),
    }
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    attributes = "q_num_heads=4, kv_num_heads=2, is_causal=1, softcap=2.0, scale=0.3"
    body = f"y, k, v = Attention<{attributes}>(query, key, value, given, keys, values)"
    case = case_of(body, inputs | {"given": random.random((2, 1, 5, 35)) < 0.5}, {}, 23, "y, k, v")
    assert judge(case) == ON_NPU


def test_weights_that_are_an_output_too_stay_right():
    assert judge(attention("older", "any", outputs="y, w")) == ON_NPU
