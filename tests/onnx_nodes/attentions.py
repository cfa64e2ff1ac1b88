"""Attention in the spellings that exporters use, with the kinds of mask that models have."""

import numpy as np
import onnx
from node_cases import Case
from onnx_models import parsed

from qnn_exec._run.cpu_part import CpuSession

LOWEST = np.finfo(np.float32).min
SPELLINGS = ("torch", "older", "eager", "filled", "op")
MASKS = ("none", "idle", "padding", "causal", "padded causal", "any")


def case_of(body, inputs, weights, opset=20, outputs="y"):
    model = parsed(f"g () => ({outputs}) {{ {body} }}", opset, **weights)
    for name, array in inputs.items():
        if f"{name}," in body or f"{name})" in body:
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
    inputs, source = {value.name: inputs[value.name] for value in model.graph.input}, model.SerializeToString()
    return Case(body, source, inputs, CpuSession(source, body, is_optimized=False).run(inputs))


def _mask(random, kind, batch, rows, columns):
    """Returns the text that makes `seen`, with its inputs and weights. Where it can, a row is hidden whole."""
    padding = np.arange(columns) >= random.integers(0, columns, (batch, 1, 1, 1))
    padding[1:2] = False
    earlier, anything = np.tri(rows, columns, max(0, columns - rows), bool), random.random((rows, columns)) < 0.7
    anything[0] = False
    return {
        "idle": ("seen = Expand(true, square)", {}, {"true": np.True_, "square": [1, 1, rows, columns]}),
        "padding": ("seen = And(every, given)", {"given": padding}, {"every": np.ones((1, 1, rows, 1), bool)}),
        "causal": ("seen = Identity(earlier)", {}, {"earlier": earlier}),
        "padded causal": ("seen = And(earlier, given)", {"given": padding}, {"earlier": earlier}),
        "any": ("seen = Identity(given)", {"given": anything}, {}),
    }.get(kind, ("", {}, {}))


def attention(
    spelling, mask, batch=2, heads=4, groups=4, rows=40, columns=40, depth=64, spread=3.0, seed=0, outputs="y"
):
    """`spread` is the standard deviation of the scores."""
    random = np.random.default_rng(seed)

    def draw(count, length, size):
        return np.float32(np.float16(random.standard_normal((batch, count, length, depth)) * size))

    body, inputs, weights = _mask(random, mask, batch, rows, columns)
    inputs = {
        "query": draw(heads, rows, spread),
        "key": draw(groups, columns, 1),
        "value": draw(groups, columns, 0.5),
    } | inputs
    if spelling == "op":
        body += f" y = Attention(query, key, value{', seen' * (mask != 'none')})"
        return case_of(body, inputs, weights, 23)

    weights |= {
        "two": [2],
        "repeats": [batch, groups, heads // groups, columns, depth],
        "by_head": [batch, heads, columns, depth],
        "stack": [-1, columns, depth],
        "turned": [batch, heads, depth, columns],
        "root": np.float32(depth**-0.25),
        "size": np.float32(depth**0.5),
        "zero": np.float32(0),
        "one": np.float32(1),
        "hide": np.float32(-np.inf if spelling == "older" else LOWEST),
    }
    for name, source in (("k", "key"), ("v", "value")):
        repeat = f"{name}1 = Unsqueeze({source}, two)  {name}2 = Expand({name}1, repeats)"
        body += f" {repeat}  {name} = Reshape({name}2, by_head)" if groups < heads else f" {name} = Identity({source})"
    if spelling == "torch":
        body += " t1 = Reshape(k, stack)  t2 = Transpose<perm=[0,2,1]>(t1)  t = Reshape(t2, turned)"
    else:
        body += " t = Transpose<perm=[0,1,3,2]>(k)"
    if is_split := spelling in ("torch", "older"):
        body += " a = Mul(query, root)  b = Mul(t, root)  s = MatMul(a, b)"
    else:
        body += " a = MatMul(query, t)  s = Div(a, size)"
    hiding = {
        "eager": "f = Cast<to=1>(seen)  g = Sub(one, f)  m = Mul(g, hide)  z = Add(s, m)",
        "filled": "f = Not(seen)  z = Where(f, hide, s)",
    }.get(spelling, "m = Where(seen, zero, hide)  z = Add(s, m)")
    body += " p = Softmax(s)" if mask == "none" else f" {hiding}  p = Softmax(z)"
    body += " n = IsNaN(p)  w = Where(n, zero, p)  y = MatMul(w, v)" if is_split else " y = MatMul(p, v)"
    return case_of(body, inputs, weights, outputs=outputs)


def random_attention(seed):
    random = np.random.default_rng(seed)
    groups, repeats, rows, columns, depth = (
        int(random.choice(choices))
        for choices in ((1, 2, 3), (1, 1, 2, 3), (1, 2, 7, 16, 65), (1, 5, 16, 33, 65, 130), (4, 8, 32, 64, 80))
    )
    spelling, mask = SPELLINGS[seed % len(SPELLINGS)], MASKS[seed // len(SPELLINGS) % len(MASKS)]
    return attention(
        spelling, mask, int(random.integers(1, 4)), groups * repeats, groups, rows, columns, depth, seed=seed
    )
