"""A case for each rule: right with the rule, and not without it."""

import os
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
from node_cases import FOLDED, ON_CPU, ON_NPU, SPLIT, TOLERANCE, Case, judge
from onnx_models import parsed
from support import HELPERS
from warm_compiler import warm_compiler

import qnn_exec as qe
from qnn_exec._model.options import CompileOptions
from qnn_exec._onnx.converter import prepare
from qnn_exec._onnx.rules import RULES
from qnn_exec._run.cpu_part import CpuSession

RANDOM = np.random.default_rng(0)
INF = np.float32(np.inf)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def ints(*shape):
    return RANDOM.integers(-99, 99, shape, np.int32)


def case(body, verdict, opset=19, y="y", weights=None, tolerance=TOLERANCE, **inputs):
    model = parsed(f"g () => ({y}) {{ {body} }}", opset, **weights or {})
    for name, array in inputs.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
    source = model.SerializeToString()
    reference = CpuSession(source, body, is_optimized=False)  # onnxruntime's optimizer has faults of its own.
    return Case(body, source, inputs, reference.run(inputs), tolerance), verdict


def resize(attributes, verdict, size=None, scale=None):
    weights = {"s": [1, 2, size, size] if size else np.float32([1, 1, scale, scale])}
    operands = '"", "", s' if size else '"", s'
    return case(f"y = Resize<{attributes}>(x, {operands})", verdict, weights=weights, x=floats(1, 2, 4, 4))


def pool(op, attributes, offset=0):
    return case(f"y = {op}<{attributes}>(x)", ON_NPU, 22, x=floats(2, 3, 6, 6) + offset)


def quantized(body, weights=None, verdict=ON_NPU, **inputs):
    """`body` makes `r` of `d`. A step of the result is within the tolerance."""
    scales = {"s": np.float32(0.004), "t": np.float32(0.007), "z": np.uint8(100)}
    body = f"d = DequantizeLinear(x, s, z)  {body}  q = QuantizeLinear(r, t, z)  y = DequantizeLinear(q, t, z)"
    return case(body, verdict, 21, weights=scales | (weights or {}), **inputs)


def after_a_layer(body, **weights):
    """`body` reads `a`, which lies in the NPU's own layout."""
    weights["k"] = floats(8, 8, 1, 1) / 3
    return case(f"a = Conv(x, k)  {body}", ON_NPU, weights=weights, x=floats(1, 8, 16, 8))


def steps(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def among_six_axes(body, weights=None, x=None):
    """`body` makes `r` of `a`, which has six axes. The model's own input and output have two."""
    body = f"a = Reshape(x, six)  {body}  y = Flatten(r)"
    weights = {"six": [2, 3, 2, 4, 2, 5]} | (weights or {})
    return case(body, ON_NPU, weights=weights, x=floats(6, 80) if x is None else x)


BRANCH = "b () => (float[4] a) { a = Cast<to=1>(x) }"
SCALED = "m = ReduceMax<keepdims=0>(x)  s = Div(m, top)  y = QuantizeLinear(x, s)"

# fmt: off
CASES = {
    "unknown shape": case("a = Compress(x, c)  y = Neg(a)", ON_CPU, x=floats(4), c=np.bool([1, 0, 1, 1])),
    "empty Concat": case("y = Concat<axis=0>(e, x)", ON_NPU, e=floats(0, 2), x=floats(2, 2)),
    "empty tensor": case("y = ScatterND(x, i, u)", ON_CPU, x=floats(4), i=np.zeros((0, 1), np.int64), u=floats(0)),
    "subgraph": case(f"y = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(c)", ON_CPU,
                     c=np.array(True), x=np.uint8([0, 1, 2, 200])),
    "wide integer": case("y = Add(x, c)", ON_CPU, weights={"c": np.int64(2**40)}, x=np.int64([7])),
    "huge float": case("y = Mul(x, c)", ON_CPU, weights={"c": np.float32(1e6)}, x=np.float32([0.01, 90])),
    "infinity": case("a = Neg(x)  y = IsInf(a)", ON_CPU, x=np.float32([1, INF])),
    "Equal to infinity": case("a = ReduceMax(x, last)  y = Equal(a, c)", ON_NPU, weights={"last": [1], "c": -INF},
                              x=np.float32([[-INF, -INF], [-INF, -60000]])),
    "computed scale": case(SCALED, ON_CPU, weights={"top": np.float32(255)}, x=np.abs(floats(999))),
    "IsNaN": case("y = IsNaN(x)", ON_CPU, x=np.float32([1, INF, np.nan])),
    "NonZero": case("y = NonZero(x)", ON_CPU, y="int64[1,2] y", x=np.float32([1, 0, 2])),
    "Cast from uint8": case("y = Cast<to=1>(x)", ON_NPU, x=np.uint8([[0, 1, 2, 64, 127, 128, 200, 255]])),
    "Cast to bool": case("y = Cast<to=9>(x)", ON_NPU, x=np.int64([0, 1, -1, 256])),
    "Cast to uint8": case("y = Cast<to=2>(x)", ON_NPU, x=np.int32([0, 255, 256, 300, -1])),
    "Cast from uint32": case("y = Cast<to=1>(x)", ON_CPU, x=np.uint32([1, 2**31 + 2**20])),
    "Cast and back": case("a = Cast<to=6>(x)  y = Cast<to=1>(a)", ON_NPU, x=np.float32([2.7, -0.5])),
    "Mod": case("y = Mod(a, b)", ON_NPU, a=np.int32([70001, -70001, 7, -7]), b=np.int32([3, 3, -2, -2])),
    "Div": case("y = Div(x, c)", ON_NPU, weights={"c": np.int32(2)}, x=np.int32([-3, -2, 3])),
    "packed output": case("a = Relu(x)  y = QuantizeLinear<output_dtype=22>(a, s)", SPLIT, 21,
                          weights={"s": np.float32(0.5)}, x=np.float32([1, 2, 3, -1])),
    "Clip of integers": case("y = Clip(x, a, b)", ON_NPU, weights={"a": np.int32(0), "b": np.int32(2**24 + 3)},
                             x=np.int32([-1, 5, 2**30])),
    "random": case("y = RandomNormalLike<mean=3.0, scale=1e-6>(x)", ON_CPU, x=floats(2, 3)),
    "whole output": case("y = Ceil(x)", ON_NPU, tolerance=0, x=np.float32([2.5])),
    "ReduceL2": case("y = ReduceL2(x)", ON_NPU, x=np.full((1, 768), 30, np.float32)),
    "mean of squares": case("a = Mul(x, x)  y = ReduceMean(a)", ON_NPU, x=np.float32([[400, 1, 1, 1]])),
    "root of squares": case("a = Mul(x, x)  b = ReduceSum(a)  y = Sqrt(b)", ON_NPU, x=np.float32([[1000, 1]])),
    "long CumSum": case("y = CumSum(x, a)", ON_NPU, weights={"a": np.int64(0)}, x=np.ones(8000, np.float32)),
    "large angle": case("a = Relu(x)  y = Cos(a)", ON_NPU, x=np.float32([1, 100, 2000])),
    "Tan": case("y = Tan(x)", ON_CPU, x=np.float32([1, 1.5625, 1.5664062])),
    "Pow with a fixed exponent": case("y = Pow(x, c)", ON_NPU, weights={"c": np.float32(2)},
                                      x=np.float32([-0.0, -1e-9, 3])),
    "Pow with a fixed base": case("y = Pow(c, x)", ON_NPU, weights={"c": np.float32(10)}, x=np.float32([-50, 2])),
    "Pow": case("y = Pow(a, b)", ON_NPU, a=np.float32([-0.0, 0.001, -2]), b=np.float32([2, 15, 3])),
    "Pow of zero": case("y = Pow(a, b)", ON_NPU, a=np.float32([0, 2, -2]), b=np.float32([0, 3, 2])),
    "Div of floats": case("y = Div(a, b)", ON_NPU, a=np.float32([30000, 1e-5]), b=np.float32([20000, 2**-20])),
    "Mean": case("y = Mean(a, b, a)", ON_NPU, a=np.float32([60000]), b=np.float32([50000])),
    "Clip by attributes": case("y = Clip<min=0.0, max=6.0>(x)", ON_NPU, 10, x=np.float32([-3, 0.5, 9])),
    "Exp": case("y = Exp(x)", ON_NPU, x=np.float32([-100, 1])),
    "Atan": case("y = Atan(x)", ON_NPU, x=np.float32([-40000, 1, 65504])),
    "HardSwish in two": case("a = HardSigmoid<alpha=0.16666667>(x)  y = Mul(x, a)", ON_NPU, x=floats(3, 20)),
    "Softplus": case("y = Softplus(x)", ON_NPU, x=np.float32([*np.linspace(-12, 12, 5000), -100, 100])),
    "Softmax": case("a = Mul(x, c)  y = Softmax(a)", ON_NPU, weights={"c": np.float32(-0.5)}, x=floats(2, 3, 7)),
    "LogSoftmax": case("y = LogSoftmax(x)", ON_NPU, x=floats(2, 65)),
    "ReduceLogSumExp": case("y = ReduceLogSumExp(x)", ON_NPU, x=np.zeros((256, 256), np.float32)),
    "GatherND": case("y = GatherND(x, i)", ON_NPU, x=ints(1, 4, 3, 2, 2), i=np.int64([[0, 1], [0, 3]])),
    "Where": case("y = Where(c, a, b)", ON_NPU, c=floats(2, 1, 3, 1, 2) > 0, a=floats(1, 2, 1, 3, 1),
                  b=floats(2, 1, 1, 1, 2)),
    "MatMul": case("y = MatMul(x, w)", ON_NPU, weights={"w": floats(1, 4, 1, 2, 3)}, x=floats(2, 4, 2, 1, 2)),
    "OneHot": case("y = OneHot(i, d, v)", ON_NPU, weights={"d": np.int64(4), "v": np.float32([0, 1])},
                   i=np.int64([0, -1, -5])),
    "TopK": case("v, y = TopK(x, k)", ON_CPU, y="v, y", weights={"k": [3]}, x=np.int64([0, 0, 0, 0])),
    "Slice": case("y = Slice(x, a, b, c, d)", ON_NPU, weights={"a": [0], "b": [9], "c": [1], "d": [2]},
                  x=ints(3, 8) + 2**25),
    "negative index": case("y = GatherElements(x, i)", ON_NPU, x=floats(3, 2), i=np.int64([[-1, 0], [1, -2]])),
    "Gather's indices": case("y = Gather(x, i)", ON_NPU, x=ints(5, 2), i=np.int64([-1, 0, -3])),
    "AveragePool": pool("AveragePool", "kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1]", 3),
    "LpPool": case('a = Tanh(x)  y = LpPool<kernel_shape=[2,2], auto_pad="SAME_UPPER">(a)', SPLIT,
                   x=floats(2, 3, 6, 6)),
    "MaxPool": pool("MaxPool", "kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1]", -3),
    "pool's ceil_mode": pool("MaxPool", "kernel_shape=[2,2], strides=[2,2], pads=[0,0,1,1], ceil_mode=1"),
    "Conv": case("y = Conv<pads=[2,1]>(x, w)", ON_NPU, weights={"w": floats(4, 4, 2)}, x=floats(2, 4, 6)),
    "ConvTranspose": case("y = ConvTranspose<strides=[3,2], output_padding=[1,1]>(x, w, b)", ON_NPU,
                          weights={"w": floats(1, 2, 3, 3), "b": np.float32([1, 2])}, x=floats(1, 1, 3, 3)),
    "Pad at the end": case("y = Pad(x, p)", ON_NPU, weights={"p": [0, 0, 0, 0, 0, 0, 1, 1]}, x=floats(1, 3, 7, 7) + 2),
    "Pad": case('y = Pad<mode="edge">(x, p)', ON_NPU, weights={"p": [0, 0, 1, 1, 0, 0, 2, 2]}, x=floats(1, 3, 5, 5)),
    "Resize by an input": case('y = Resize<mode="linear">(x, "", s)', ON_CPU, y="float[1,1,2,2] y",
                               x=floats(1, 1, 4, 4), s=np.float32([1, 1, 0.6, 0.6])),
    "nearest Resize": resize('nearest_mode="floor"', ON_NPU, size=7),
    "Resize by a fraction": resize('mode="linear"', ON_CPU, scale=0.6),
    "Resize to one": resize('mode="linear", coordinate_transformation_mode="pytorch_half_pixel"', ON_CPU, size=1),
    "exclude_outside": resize('mode="cubic", exclude_outside=1', ON_CPU, size=8),
    "GridSample": case('y = GridSample<mode="nearest">(x, g)', ON_CPU, x=floats(1, 1, 3, 2),
                       g=np.float32(np.indices((9, 9)).T[None] / 4 - 1)),
    "Attention": case("y = Attention<left_window_size=1>(x, x, x)", ON_NPU, 25, x=floats(1, 2, 6, 4) / 2),
    "SpaceToDepth": case('y = SpaceToDepth<blocksize=2, mode="CRD">(x)', ON_CPU, 28, x=floats(1, 2, 4, 6)),
    "Cast to int64": case("a = Neg(x)  y = Cast<to=7>(a)", ON_NPU, x=floats(3, 40).round(1) * 7.5),
    "transposed int64": case("a = Transpose(x)  y = Cast<to=7>(a)", ON_NPU, x=ints(2, 3, 4) > 0),
    "RMSNormalization": case("y = RMSNormalization(x, w)", ON_NPU, 23, weights={"w": floats(48)},
                             x=floats(1, 12, 16, 48)),
    "MatMul between Reshapes": case("a = Reshape(x, r)  b = MatMul(a, w)  y = Reshape(b, s)", ON_NPU,
                                    weights={"r": [-1, 8], "w": floats(8, 8), "s": [2, 3, 16]}, x=floats(2, 3, 16)),
    "long ArgMax": case("y = ArgMax<axis=1>(x)", ON_NPU, x=np.float32(np.arange(70000) == np.c_[[38738, 69000]])),
    "Gather of short rows": case("y = Gather<axis=1>(x, i)", ON_NPU, weights={"i": ints(54) % 4}, x=ints(33, 4, 8)),
    "Concat of integers": case("y = Concat<axis=1>(x, x)", ON_NPU, x=ints(2, 3, 1) + 2**25),
    "long TopK": case("v, y = TopK(x, k)", ON_NPU, y="v, y", weights={"k": [1]}, x=np.eye(1, 70000, 69000, "f")),
    "Transpose of integers": case("y = Transpose(x)", ON_NPU, x=ints(2, 3, 5) + 2**25),
    "Scatter of bytes": case('y = ScatterElements<reduction="add">(x, i, u)', ON_NPU,
                             x=np.uint8([200, 1]), i=np.int64([0]), u=np.uint8([100])),
    "Concat as a Pad": case("a = Relu(x)  y = Concat<axis=3>(a, c)", ON_NPU,
                            weights={"c": np.zeros((2, 8, 12, 2), np.float32)}, x=floats(2, 8, 12, 16)),
    "MaxPool of columns": pool("MaxPool", "kernel_shape=[3,1], strides=[2,2]"),
    "Conv of one channel": case("y = Conv<strides=[3,3]>(x, w)", ON_NPU, weights={"w": floats(1, 1, 2, 1)},
                                x=floats(2, 1, 5, 33)),
    "dilation of one element": case("y = Conv<dilations=[2,3]>(x, w)", ON_NPU, weights={"w": floats(4, 1, 1, 3)},
                                    x=floats(2, 1, 8, 12)),
    "ConvTranspose in groups": case("y = ConvTranspose<group=2>(x, w)", ON_NPU, weights={"w": floats(6, 3, 2, 2, 2)},
                                    x=floats(1, 6, 3, 4, 4)),
    "Resize of a volume": case('y = Resize<mode="linear">(x, "", s)', ON_NPU,
                               weights={"s": np.float32([1, 1, 2, 2, 2])}, x=floats(1, 2, 4, 4, 4)),
    "constant with many scales": quantized("w = DequantizeLinear<axis=0>(c, u)  r = MatMul(d, w)", x=steps(3, 5, 8),
                                           weights={"c": np.int8(ints(8)), "u": np.abs(floats(8)) / 99}),
    "quantized CumSum": quantized("r = CumSum(d, a)", {"a": np.int64(0), "t": np.float32(0.009)}, x=steps(2, 1, 11)),
    "quantized Scatter": quantized("e = DequantizeLinear(u, t, z)  r = ScatterElements(d, i, e)", {"i": [2, 0]},
                                   x=steps(6), u=steps(2)),
    "quantized PRelu": quantized("e = DequantizeLinear(u, t, z)  r = PRelu(d, e)", {"z": np.uint16(20)},
                                 x=steps(4, 8) * np.uint16(257), u=steps(8) * np.uint16(257)),
    "quantized Reciprocal": quantized("r = Reciprocal(d)", {"s": np.float32(0.003), "z": np.uint8(0),
                                                            "t": np.float32(0.01)}, x=steps(32) | 128),
    "read with another scale": case("a = QLinearMatMul(x, s, z, w, s, z, t, u)"
                                    "  y = QLinearMatMul(a, s, z, v, s, i, t, u)", SPLIT, x=steps(1, 7) // 24,
                                    weights={"s": np.float32(0.02), "t": np.float32(0.1), "z": np.uint8(0),
                                             "u": np.uint8(60), "i": np.int8(0), "w": steps(7, 12)},
                                    v=np.int8(ints(12, 8))),
    "signed over five axes": case("d = DequantizeLinear(x, s, z)  y = Gather<axis=3>(d, i)", ON_CPU,
                                  weights={"s": np.float32(0.005), "z": np.int8(-22)},
                                  x=np.int8(ints(12, 2, 3, 3, 16)), i=np.int64([1])),
    "Cast of stored bytes": case("a = QLinearMatMul(x, s, z, w, s, z, t, z)  y = Cast<to=1>(a)", SPLIT,
                                 weights={"s": np.float32(0.02), "t": np.float32(0.5), "z": np.int8(0),
                                          "w": np.int8(ints(32, 5))}, x=np.int8(ints(7, 32))),
    "Cast of a dequantized value": case("d = DequantizeLinear(x, s, z)  y = Cast<to=6>(d)", ON_NPU, 10,
                                        weights={"s": np.float32(0.01), "z": np.uint8(120)}, tolerance=0,
                                        x=steps(5, 12, 2, 1) // 20 * 20 + 5),
    "quantized in blocks": case("a = Conv(x, w)  y = QuantizeLinear<axis=1, block_size=2>(a, s)", SPLIT, 21,
                                tolerance=1, x=floats(1, 4, 3, 5),
                                weights={"w": floats(4, 4, 1, 1), "s": np.full((1, 2, 3, 5), 0.1, np.float32)}),
    "QLinearConv": case("y = QLinearConv<pads=[1,1], strides=[4]>(x, s, z, w, s, z, t, z, b)", ON_NPU,
                        weights={"s": np.float32(0.02), "t": np.float32(0.6), "z": np.uint8(120),
                                 "w": steps(3, 48, 2), "b": ints(3)}, x=steps(1, 48, 2)),
    "Conv of one window": case("y = Conv<pads=[1,1,1,1], strides=[3,3]>(x, w)", ON_NPU,
                               weights={"w": floats(3, 8, 3, 3) / 4}, x=floats(1, 8, 3, 3)),
    "quantized from floats": case("q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)  r = Slice(d, b, e)"
                                  "  m = QuantizeLinear(r, s)  y = DequantizeLinear(m, s)", ON_NPU,
                                  weights={"s": np.float32(0.004), "b": [1], "e": [9]}, x=floats(25, 8, 2)),
    "Softmax in fine steps": quantized("r = Softmax(d)", {"t": np.float32(1e-4), "z": np.uint8(0)}, tolerance=2e-4,
                                       x=steps(4, 64)),
    "Sigmoid of five axes": case("y = Sigmoid(x)", ON_NPU, x=floats(4, 1, 16, 3, 2)),
    "Conv of one column": case("y = Conv<pads=[1,1,1,1]>(x, w)", ON_NPU, weights={"w": floats(1, 2, 3, 3)},
                               x=floats(1, 2, 32, 1)),
    "Resize at opset 10": case('y = Resize<mode="linear">(x, s)', ON_CPU, 10, weights={"s": np.float32([1, 1, 2, 2])},
                               x=floats(1, 3, 8, 8)),
    "STFT in half precision": case("y = STFT(x, h, w, n)", ON_CPU, x=np.float16(floats(1, 32, 1)),
                                   weights={"h": 4, "w": np.float16(floats(16)), "n": 16}),
    "RMS of one element": case("y = RMSNormalization(x, w)", ON_CPU, 23, weights={"w": np.float32([0.8])},
                               x=np.zeros((800, 1, 1), np.float32)),
    "quantized Softmax": quantized("r = Softmax(d)", x=steps(3, 4)),
    "quantized Concat": quantized("a = Add(d, d)  m = QuantizeLinear(a, s, z)  n = DequantizeLinear(m, s, z)"
                                  "  r = Concat<axis=1>(d, n)", x=steps(16, 8)),
    "quantized Pad": quantized("e = QuantizeLinear(d, t, z)  f = DequantizeLinear(e, t, z)  r = Pad(f, p)",
                               {"p": [1, 2, 1, 2], "z": np.int8(-12)}, x=np.int8(ints(3, 5))),
    "Sigmoid in 16 bits": case("d = DequantizeLinear(x, s, z)  r = Sigmoid(d)  y = QuantizeLinear(r, t, z)", ON_NPU, 21,
                               weights={"s": np.float32(1), "t": np.float32(0.01), "z": np.uint16(0)},
                               x=np.uint16([0, 20])),
    "quantized reduction": quantized("r = ReduceMax(d, a)", {"a": [0, 2]}, x=steps(16, 4, 1, 4)),
    "double": case("a = Conv(x, w)  b = QuantizeLinear(a, s)  c = DequantizeLinear(b, s)  y = Cast<to=11>(c)", SPLIT,
                   weights={"s": np.float32(1), "w": np.ones((2, 2, 1, 1), "f")}, x=np.float32(ints(2, 2, 2, 2))),
    "int64 over five axes": case("y = Pad(x, p)", ON_CPU, weights={"p": [1] * 10}, x=np.int64(ints(2, 3, 2, 2, 4))),
    "sum of integers": case("y = CumSum(x, a)", ON_NPU, weights={"a": np.int64(0)}, x=ints(16) + 2**25),
    "Gather of int64": case("y = Gather(x, i)", ON_NPU, weights={"i": np.int64(1)}, x=np.int64(ints(8, 2))),
    "GroupNormalization": case("y = GroupNormalization<num_groups=2>(x, a, b)", ON_NPU, 21,
                               weights={"a": floats(4), "b": floats(4)}, x=floats(2, 4, 8)),
    "LpPool of large values": case("y = LpPool<kernel_shape=[2,2], strides=[2,2]>(x)", ON_CPU,
                                   x=floats(1, 2, 4, 4) + 1000),
    "negative auto_pad": case('y = Conv<auto_pad="SAME_LOWER", strides=[3,4,3]>(x, w)', ON_CPU,
                              weights={"w": floats(8, 4, 3, 2, 3) / 4}, x=floats(2, 4, 4, 4, 5)),
    "ConvTranspose of a volume": case("y = ConvTranspose<strides=[1,1,2]>(x, w)", ON_CPU,
                                      weights={"w": floats(2, 2, 2, 2, 2)}, x=floats(1, 2, 3, 3, 4)),
    "RoiAlign": case("y = RoiAlign<output_height=2, output_width=2>(x, b, i)", ON_CPU, 13, x=floats(1, 3, 6, 9),
                     weights={"b": np.float32([[1.25, 0, 7.5, 5]]), "i": [0]}),
    "Reshape of a Reshape": among_six_axes("r = Unsqueeze(a, c)", {"c": [1]}),
    "many axes, elementwise": among_six_axes("r = Sub(a, c)", {"c": floats(3, 1, 1, 2, 5)}),
    "many axes, reduced": among_six_axes("r = ReduceSum(a, c)", {"c": [0, 2, 4]}, ints(6, 80)),
    "many axes, along one": among_six_axes("b = Concat<axis=2>(a, a)  r = Softmax<axis=-3>(b)"),
    "many axes, transposed": among_six_axes("r = Transpose<perm=[5,3,1,4,2,0]>(a)"),
    "many axes, gathered": among_six_axes("r = Gather<axis=3>(a, c)", {"c": np.int64(-1)}),
    "Gather by a nested index": case("y = Gather<axis=1>(x, i)", ON_NPU, weights={"i": [[7]]}, x=floats(2, 8) + 3),
    "many axes, sliced": among_six_axes("r = Slice(a, b, e, c)", {"b": [1, -4], "e": [3, 99], "c": [1, -1]}),
    "many axes, tiled": among_six_axes("r = Tile(a, c)", {"c": [1, 2, 1, 1, 3, 1]}),
    "many axes, multiplied": among_six_axes("r = MatMul(a, w)", {"w": floats(4, 5, 3)}),
    "broadcast over a few rows": case("a = Add(x, p)  y = LayerNormalization(a, w)", ON_NPU, x=floats(2, 16, 64),
                                      weights={"p": floats(1, 16, 64), "w": floats(64)}),
    "many int64": case("y = Add(x, x)", ON_NPU, x=np.int64(ints(2880))),
    "LSTM with lengths": case("a, y = LSTM<hidden_size=2>(x, w, r, b, n)", ON_CPU, x=floats(3, 1, 2), weights={
        "w": floats(1, 8, 2), "r": floats(1, 8, 2), "b": floats(1, 16), "n": np.int32([1])}),
    "LpNormalization of one element": case("y = LpNormalization(x)", ON_NPU, x=np.float32([[-6e-7], [3]])),
    "Scatter of bools": case('a = ScatterND<reduction="add">(x, i, x)  y = Cast<to=6>(a)', SPLIT, tolerance=0,
                             weights={"i": [[0], [1]]}, x=np.array([True, False])),
    "ScatterND": case('y = ScatterND<reduction="add">(x, i, u)', ON_NPU, x=floats(16, 12, 3, 17), i=np.int64([[[5]]]),
                      u=floats(1, 1, 12, 3, 17)),
    "Resize of one column": case('y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, "", s)',
                                 ON_NPU, weights={"s": np.float32([1, 1, 2, 2])}, x=floats(1, 2, 16, 1)),
    "filling of a volume": case("y = Pad(x, p, c)", ON_NPU, x=np.float16(floats(2, 6, 3, 5, 4)),
                                weights={"p": [0, 0, 0, 1, 2] * 2, "c": np.float16(3)}),
    "short 1-D Conv": case("y = Conv<pads=[9,9], dilations=[9]>(x, w)", ON_NPU, weights={"w": floats(4, 4, 3)},
                           x=floats(1, 4, 64)),
    "Conv with strides of 4": case("y = Conv<pads=[0,2,0,0], strides=[4,4]>(x, w)", ON_NPU,
                                   weights={"w": floats(2, 3, 3, 3)}, x=floats(1, 3, 13, 7)),
    "AveragePool of a volume": case("y = AveragePool<count_include_pad=1, kernel_shape=[1,1,1], strides=[3,3,3]>(x)",
                                    ON_NPU, x=floats(2, 4, 3, 6, 2)),
    "MatMul of a batch": case("a = Unsqueeze(x, axes)  y = MatMul(a, w)", ON_NPU, weights={"axes": [2]},
                                     x=floats(3, 1, 3), w=floats(3, 16)),
    "quantized Clip": quantized("a = Add(d, d)  m = QuantizeLinear(a, t, z)  n = DequantizeLinear(m, t, z)"
                                "  r = Clip(n, low)", {"low": np.float32(0.2)}, x=steps(50)),
    "filling of a quantized Pad": quantized("r = Pad(d, p, c)", {"p": [1, 2, 1, 2], "c": np.float32(1)}, x=steps(3, 5)),
    "moved to another scale": case("d = DequantizeLinear(x, s)  r = Transpose(d)  q = QuantizeLinear(r, t)"
                                      "  e = DequantizeLinear(q, t)  y = Cast<to=10>(e)", ON_NPU, x=steps(4, 6),
                                      weights={"s": np.float32(0.004), "t": np.float32(0.002)}),
    "cubic Resize in 16 bits": quantized('r = Resize<mode="cubic">(d, "", c)', x=steps(8, 2, 10, 5) * np.uint16(257),
                                         weights={"c": np.float32([1, 1, 2, 4]), "s": np.float32(6e-5),
                                                  "t": np.float32(6e-5), "z": np.uint16(32767)}),
    "dilated Conv of 16-bit weights": quantized(
        "v = DequantizeLinear(w, s, z)  r = Conv<dilations=[2,1], pads=[1,1,1,1]>(d, v)",
        {"w": steps(4, 5, 2, 2) * np.uint16(257), "s": np.float32(3e-5), "t": np.float32(4e-4), "z": np.uint16(32768)},
        x=steps(2, 5, 16, 12) * np.uint16(257)),
    "outer product": quantized("e = DequantizeLinear(u, t, z)  r = MatMul(d, e)", x=steps(2, 4, 16, 1, 1),
                               u=steps(2, 4, 16, 1, 2)),
    "reduction over no axes": case("y = ReduceLogSumExp<noop_with_empty_axes=1>(x)", ON_CPU, x=floats(3, 3)),
    "bounds that cross": case("a = Min(x, low)  b = Max(a, high)  c = Min(b, top)  y = Add(c, x)", ON_NPU,
                              weights={"low": np.int32(3), "high": np.int32(66), "top": np.int32(90)}, x=ints(64, 4)),
    "Mul by zero": case("a = Transpose<perm=[0,3,2,4,1]>(x)  y = Mul(a, w)", FOLDED,
                        weights={"w": np.zeros((1, 1, 1, 1, 4), np.float32)}, x=floats(3, 4, 7, 2, 2)),
    "Gemm between Reshapes": case("a = Reshape(x, m)  b = Gemm(a, w)  y = Reshape(b, s)", ON_NPU, x=floats(288),
                                  weights={"m": [9, 32], "w": floats(32, 12), "s": [9, 1, 1, 12]}),
    "Pad that crops": case("a = Add(x, x)  y = Pad(a, p)", ON_NPU, weights={"p": [-1, 0, 0, 0, 1, 0, 0, 0]},
                           x=floats(6, 8, 7, 29)),
    "Add to a column": case("a = MatMul(x, w)  y = Add(b, a)", ON_NPU, x=floats(3, 12), w=floats(12, 1), b=floats(3)),
    "HardSigmoid": case("a = ConvTranspose<output_shape=[12,18]>(x, w, b)  y = HardSigmoid(a)", ON_NPU,
                        weights={"w": floats(2, 2, 3, 3), "b": floats(2)}, x=floats(1, 2, 12, 16)),
    "comparison across scales": case("a = DequantizeLinear(x, s)  b = DequantizeLinear(c, t)  y = Greater(a, b)",
                                     ON_NPU, x=steps(600),
                                     weights={"s": np.float32(3e-4), "t": np.float32(1.3), "c": steps(600) // 128}),
    "Cast to many scales": case("a = Cast<to=1>(x)  y = QuantizeLinear(a, s, z)", SPLIT, 21, x=floats(8, 4) > 0,
                                weights={"s": np.float32([1, 2, 4, 5]) / 1000, "z": np.zeros(4, np.int16)}),
    "Transpose, then quantized": case(
        "a = Abs(x)  t = Transpose<perm=[1,0,2]>(a)  q = QuantizeLinear(t, s, z)  y = DequantizeLinear(q, s, z)", SPLIT,
        y="a, y", weights={"s": np.float32([3, 4, 5]) / 1000, "z": np.zeros(3, np.uint8)}, x=floats(3, 2, 4)),
    "saturated gate": quantized(
        "a = Sigmoid(d)  m = QuantizeLinear(a, u)  n = DequantizeLinear(m, u)  r = Mul(d, n)", {"u": np.float32(0.002)},
        x=steps(3, 8, 8, 7)),
    "Add of what was subtracted": case("a = Sub(c, x)  y = Add(a, x)", ON_NPU, c=np.float16(floats(8, 1)),
                                       x=np.float16(floats(8, 130))),
    "Pad by an input": case(
        "d = DequantizeLinear(x, s, z)  a = Pad(d, p, v)  y = QuantizeLinear(a, t, z)", ON_CPU, x=steps(2, 4, 8),
        weights={"p": [0] * 5 + [1], "s": np.float32(0.01), "t": np.float32(0.1), "z": np.uint8(128)},
        v=np.array(-5, np.float32)),
    "Max of itself": case(
        "d = DequantizeLinear(x, s, z)  a = Add(d, d)  m = QuantizeLinear(a, s, z)  n = DequantizeLinear(m, s, z)"
        "  r = Max(n, n)  q = QuantizeLinear(r, s, z)  e = DequantizeLinear(q, s, z)  p = MatMul(u, w)  y = Add(p, v)",
        ON_NPU, y="e, y", weights={"s": np.float32(0.004), "z": np.uint8(100), "w": floats(32, 32) / 5},
        x=steps(1, 32, 8, 16), u=floats(2, 3, 8, 32), v=floats(2, 3, 8, 32)),
    "image of a 1-D Conv": case("a = Conv<pads=[1,1]>(x, w)  y = Unsqueeze(a, s)", ON_NPU, x=floats(2, 4, 12),
                                weights={"w": floats(4, 4, 3), "s": [2]}),
    "Sub in 16 bits": case(
        "d = DequantizeLinear(x, s, z)  c = DequantizeLinear(k, s, z)  a = Sub(d, c)  q = QuantizeLinear(a, t, z)"
        "  n = DequantizeLinear(q, t, z)  y = Mul(n, v)", ON_NPU, 21, x=np.uint16(steps(1, 4, 16)) * 257,
        weights={"s": np.float32(1.4e-5), "t": np.float32(9e-6), "z": np.uint16(30000), "k": np.uint16(0)},
        v=floats(1, 4, 16)),
    "Split of a column": case("a = Reshape(x, s)  u, y = Split<axis=2>(a, n)", ON_NPU, x=floats(6, 1),
                              weights={"s": [2, 1, 3, 1], "n": [2, 1]}),
    "PRelu": case("a = MatMul(x, w)  b = Reshape(a, s)  y = PRelu(b, v)", ON_NPU, x=floats(48, 3, 2),
                  weights={"w": floats(1, 2, 3), "s": [144, 3], "v": floats(144, 3)}),
    "ArgMin": case("y = ArgMin<axis=1>(x)", ON_NPU, x=floats(160, 2)),
    "Softplus in 16 bits": quantized("r = Softplus(d)", {"s": np.float32(0.01), "z": np.uint16(32768),
                                                         "t": np.float32(2e-4)}, x=steps(100, 8) * np.uint16(257)),
    "scaled offsets": case("a = Add(x, u)  y = Mul(a, v)", ON_NPU, x=floats(1, 3, 16, 16),
                           weights={"u": floats(3, 1, 1), "v": np.float32(0.25)}),
    "Add to itself": case("m = MatMul(x, w)  a = Slice(m, b, e)  y = Add(a, a)", ON_NPU,
                          weights={"b": [46], "e": [47]}, x=floats(64, 38), w=floats(38, 16)),
    "Add of zeros": case("y = Mean(x, c)", ON_NPU, weights={"c": -np.zeros(2, np.float32)}, x=np.array(9, np.float32)),
    "Tile of one": case("a = Tile(x, r)  y = Mul(a, a)", ON_NPU, weights={"r": [1, 1, 3]}, x=floats(3, 2, 1)),
    "Mul of columns": case("a = Mul(x, c)  y = Mul(a, w)", ON_NPU, weights={"c": np.float32(0.5)},
                           x=floats(6, 1, 3, 1), w=floats(6, 1, 1, 1)),
    "Mish": case("y = Mish(x)", ON_NPU, 18, x=np.float16(floats(48, 4, 16) * 80)),
    "LSTM with coupled gates": case("y = LSTM<hidden_size=3, input_forget=1>(x, w, r)", ON_CPU, x=floats(4, 1, 2) * 2,
                                    weights={"w": floats(1, 12, 2), "r": floats(1, 12, 3)}),
    "Scatter of products": case('y = ScatterND<reduction="mul">(x, i, u)', ON_NPU, x=np.int32([286, 5]),
                                i=np.int64([[0]]), u=np.int32([85])),
    "CumSum down the rows": case("y = CumSum(x, a)", ON_NPU, weights={"a": np.int64(1)}, x=ints(2, 8, 72)),
    "Gather of odd rows": case("y = Gather<axis=1>(x, i)", ON_NPU, weights={"i": ints(272) % 11}, x=floats(2, 11) > 0),
    "Reshape of integers": case("y = Reshape(x, s)", ON_NPU, weights={"s": [4, 32]}, x=ints(128) + 2**25),
    "Reshape of a sum": case("a = Reshape(x, s)  b = Add(a, c)  y = Reshape(b, t)", ON_NPU, x=ints(4, 6),
                             weights={"s": [12, 2], "c": ints(12, 2), "t": [12, 1, 2]}),
    "MatMul of a reshaped batch": case("a = Reshape(x, s)  y = MatMul(a, w)", ON_NPU, weights={"s": [2, 2, 2, 4]},
                                       x=floats(32), w=floats(1, 1, 4, 6)),
    "product of five axes": case("a = MatMul(x, w)  y = Reshape(a, s)", ON_NPU, weights={"s": [1, 1, 1, 6, 1]},
                                 x=floats(68), w=floats(68, 6) / 8),
    "Pad of a slice": case("u, a = Split<axis=1, num_outputs=2>(x)  y = Pad(a, p)", ON_NPU,
                           weights={"p": [0, 1, 0, 0, 0, 2, 0, 0]}, x=np.float16(floats(1, 4, 8, 8))),
    "padding left unfilled": after_a_layer("b = Pad(a, p, c)  y = Conv<pads=[1,1,1,1]>(b, w)", c=np.float32(2),
                                           p=[0, 0, 0, 1, 0, 0, 0, 1], w=floats(8, 8, 3, 3) / 8),
    "window on a slice": after_a_layer("b = Slice(a, s, e, e)  y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b)",
                                     s=[1], e=[-1]),
    "scaled Softmax": case("a = MatMul(x, w)  b = Mul(a, c)  y = Softmax<axis=2>(b)", ON_NPU,
                           weights={"c": np.float32(1 / 8)}, x=floats(1, 2, 50, 64), w=floats(1, 2, 64, 50)),
    "few channels in groups": case("y = ConvTranspose<group=2, strides=[2,2]>(x, w)", ON_NPU,
                                   weights={"w": floats(2, 1, 5, 5)}, x=floats(1, 2, 8, 8)),
    "norm of few elements": case("y = InstanceNormalization<epsilon=0.5>(x, a, a)", ON_NPU, weights={"a": floats(8)},
                                 x=np.float32(np.arange(8) * 4 + 4580).repeat(2).reshape(1, 8, 1, 2)),
    "ConvTranspose by an input": case("y = ConvTranspose<strides=[4,1]>(x, w)", ON_NPU, x=floats(8, 12, 3, 4),
                                      w=floats(12, 4, 4, 4)),
    "first quarter": case("y = Gather<axis=1>(x, i)", ON_NPU, weights={"i": np.int64(0)}, x=floats(33, 4)),
    "layer at another scale": quantized(
        "a = Softmax(d)  m = QuantizeLinear(a, u, z)  n = DequantizeLinear(m, u, z)"
        "  w = DequantizeLinear<axis=1>(c, v, o)  r = MatMul(n, w)", x=np.int16(ints(33) * 330),
        weights={"s": np.float32(6e-5), "t": np.float32(4e-5), "z": np.int16(0), "u": np.float32(1e-6),
                 "c": np.int8(ints(33, 100)), "v": np.abs(floats(100)) / 99 + 0.01, "o": np.zeros(100, np.int8)}),
    "Add of long rows": case("y = Add(x, u)", ON_NPU, x=floats(1, 20000), u=floats(1, 20000)),
    "ScatterND of long rows": case("y = ScatterND(x, i, u)", ON_NPU, x=floats(3, 40000), i=np.int64([[1]]),
                                   u=floats(1, 40000)),
    "huge filling": case("y = Concat<axis=0>(x, c)", ON_NPU, weights={"c": np.int32([2**25])}, x=ints(2)),
    "window beyond the input": case("y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)", ON_CPU, x=floats(1, 8, 1, 16)),
    "BatchNormalization in 16 bits": quantized(
        "a = DequantizeLinear(u, v)  b = DequantizeLinear(c, v)  e = BatchNormalization(d, b, a, a, a)"
        "  m = QuantizeLinear(e, t, z)  n = DequantizeLinear(m, t, z)  r = Abs(n)",
        {"s": np.float32(1e-4), "t": np.float32(8e-4), "z": np.uint16(32768), "v": np.float32(0.01),
         "u": steps(16) // 4 + 1, "c": np.uint8([255, *steps(15) // 16])}, x=steps(1, 16, 64) * np.uint16(257)),
    "HardSwish of low values": case(
        "d = DequantizeLinear(x, s, z)  w = DequantizeLinear(c, u)  a = Conv(d, w)  m = QuantizeLinear(a, s, z)"
        "  n = DequantizeLinear(m, s, z)  h = HardSwish(n)  k = QuantizeLinear(h, t, o)"
        "  y = DequantizeLinear(k, t, o)", ON_NPU, 21, x=steps(1, 8, 8, 8),
        weights={"s": np.float32(9 / 255), "z": np.uint8(227), "t": np.float32(0.004), "o": np.uint8(92),
                 "c": np.uint8(np.eye(8)[..., None, None] * 100), "u": np.float32(0.01)}, tolerance=0.02),
    "Where in 16 bits": quantized(
        "a = Add(d, d)  m = QuantizeLinear(a, t, z)  n = DequantizeLinear(m, t, z)  f = DequantizeLinear(c, t, z)"
        "  r = Where(b, n, f)", {"z": np.uint16(100), "c": np.uint16(7)}, x=np.uint16(steps(16, 32)), b=floats(32) > 0),
    "Clip in 16 bits": quantized(
        "a = Add(d, d)  m = QuantizeLinear(a, t, z)  n = DequantizeLinear(m, t, z)  r = Clip(n, c)",
        {"s": np.float32(3e-5), "t": np.float32(6e-5), "z": np.uint16(0), "c": np.float32(2)},
        x=steps(64) * np.uint16(257)),
    "scaling Conv in 16 bits": case(
        "e = DequantizeLinear(x, s)  w = DequantizeLinear(c, u, o)  a = Conv<group=5>(e, w)"
        "  m = QuantizeLinear(a, t, z)  y = DequantizeLinear(m, t, z)", ON_NPU, 21,
        x=steps(2, 5, 4, 4) * np.uint16(257),
        weights={"s": np.float32(6e-5), "t": np.float32(9e-5), "z": np.uint16(32767), "u": np.float32(0.003),
                 "c": np.uint8([0, 30, 200, 230, 255]).reshape(5, 1, 1, 1), "o": np.uint8(128)}),
    "bounds in finer steps": case(
        "d = DequantizeLinear(x, s, z)  r = Clip(d, a, b)  q = QuantizeLinear(r, t, o)  y = DequantizeLinear(q, t, o)",
        ON_NPU, 21, x=steps(64) * np.uint16(257),
        weights={"s": np.float32(0.17), "z": np.uint16(50453), "a": np.float32(0), "b": np.float32(1.3107),
                 "t": np.float32(2e-5), "o": np.uint16(0)}),
    "merged pair": quantized(
        "w = DequantizeLinear(c, t, z)  a = Mul(d, w)  m = QuantizeLinear(a, u, z)  n = DequantizeLinear(m, u, z)"
        "  r = Add(n, w)", {"c": steps(32), "u": np.float32(0.001)}, x=steps(1, 16, 32)),
    "sum at another scale": quantized("a = Add(d, d)  m = QuantizeLinear(a, s, z)  r = DequantizeLinear(m, s, z)",
                                      x=steps(16, 8)),
    "layer in fine steps": case(
        "d = DequantizeLinear(x, s, z)  w = DequantizeLinear(c, u)  a = Conv(d, w)  m = QuantizeLinear(a, t, z)"
        "  y = DequantizeLinear(m, t, z)", ON_NPU, 21, x=np.uint16(ints(1, 8, 6, 6) // 30 + 32768),
        weights={"s": np.float32(0.2), "z": np.uint16(32768), "c": np.int8(ints(8, 8, 2, 2) // 4),
                 "u": np.float32(0.01), "t": np.float32(5e-4)}),
    "Elu in 16 bits": case(
        "d = DequantizeLinear(x, s, z)  a = Elu(d)  q = QuantizeLinear(a, s, z)  y = DequantizeLinear(q, s, z)",
        ON_NPU, 21, tolerance=0.05,
        weights={"s": np.float32(1.5e-6), "z": np.uint16(32768)}, x=np.uint16(np.linspace(8000, 65535, 64))),
    "stride over one row": case("y = Conv<strides=[2,1], pads=[0,1,0,1]>(x, w)", ON_NPU,
                                weights={"w": floats(8, 8, 1, 3)}, x=floats(1, 8, 1, 16)),
    "Clip by inputs": case("y = Clip(x, a, b)", ON_NPU, x=floats(4, 8), a=np.array(-1, "f"), b=np.array(0.5, "f")),
    "ReduceLogSum": case("y = ReduceLogSum(x)", ON_CPU, x=np.float16(np.abs(floats(4, 9)))),
    "sum of short rows": case("y = ReduceSum<keepdims=0>(x, a)", ON_NPU, weights={"a": [1]}, x=floats(157, 3)),
    "GridSample in 16 bits": quantized(
        "g = DequantizeLinear(u, v, z)  r = GridSample<align_corners=1>(d, g)",
        {"s": np.float32(1e-4), "t": np.float32(1e-4), "v": np.float32(3e-5), "z": np.uint16(32768)},
        x=steps(1, 3, 1, 16) * np.uint16(257), u=steps(1, 4, 6, 2) * np.uint16(257)),
    "strided scaling Conv": case("y = Conv<group=40, strides=[2]>(x, w)", ON_NPU, weights={"w": floats(40, 1, 1)},
                                 x=floats(1, 40, 14)),
    "Round": case("y = Round(x)", ON_NPU, tolerance=1e-6, x=np.float32([2.5, 1023.5, 1024, 1025, -2047, 2050])),
    "product of a product": quantized(
        "w = DequantizeLinear(c, u)  a = MatMul(d, w)  m = QuantizeLinear(a, s, z)  n = DequantizeLinear(m, s, z)"
        "  r = MatMul(w, n)", x=np.uint8(np.linspace(0, 255, 64)).reshape(8, 8),
        weights={"c": np.uint8(np.eye(8) * 100), "u": np.float32(0.01), "z": np.uint8(120), "t": np.float32(0.004)}),
}
# fmt: on
# Their cases do not need them today. The converter refuses the first three too, and onnxruntime has no kernel yet
# for an Attention with windows, so that it arrives expanded. After some cases, the MaxPool is right by chance.
SAFEGUARDS = {"unknown shape", "empty tensor", "subgraph", "Attention", "MaxPool"}
# Without these, the compiler crashes, and a slow search for the cause ends in the same place.
SAFEGUARDS |= {"int64 over five axes", "negative auto_pad"}
# These faults depend on what is around the node.
SAFEGUARDS |= {"Slice", "Concat of integers", "Transpose of integers", "Concat as a Pad", "dilation of one element"}
SAFEGUARDS |= {"RMS of one element", "outer product"}
# Without it, the compiler is only slow.
SAFEGUARDS |= {"Add of long rows"}
# These only warn unless the CPU may help, and have tests of their own.
SAFEGUARDS |= {"many int64", "huge filling", "Scatter of products", "ConvTranspose by an input", "ReduceLogSum"}


def test_every_rule_has_a_case():
    assert sorted(CASES) == sorted(rule.name for rule in RULES if not rule.is_fusion)


@pytest.mark.parametrize("rule", CASES)
def test_a_case_is_right_with_its_rule(rule):
    given, verdict = CASES[rule]
    assert judge(given) == verdict


def test_many_int64_are_warned_of_or_exact():
    given, _ = case("y = Add(x, x)", None, x=np.int64(ints(2880)) + 2**25)
    with pytest.warns(match=r"'y' \(Add\) can be wrong, as QNN rounds integers beyond 2\*\*24"):
        qe.compile_onnx(given.model, cache=False).close()
    with warnings.catch_warnings(action="ignore"), qe.compile_onnx(given.model, cpu_fallback=True) as context:
        np.testing.assert_array_equal(context.graph().run(given.inputs)["y"], given.outputs["y"])


def test_a_transposed_product_with_a_vector_is_right_on_the_cpu():
    """onnxruntime's optimizer gets it wrong."""
    given, _ = case(
        "t = Transpose<perm=[0,2,1]>(x)  y = MatMul(t, v)", None, weights={"v": floats(3)}, x=floats(5, 3, 4)
    )
    np.testing.assert_allclose(CpuSession(given.model, "it").run(given.inputs)["y"], given.outputs["y"], 1e-5, 1e-5)


def test_a_pad_before_a_convolution_is_merged_into_it(tmp_path):
    weights = {"p": [0, 0, 0, 0, 0, 0, 1, 1], "w": floats(4, 3, 3, 3)}
    body = "a = Pad(x, p)  y = Conv<strides=[2,2], pads=[1,0,0,0]>(a, w)"
    given, verdict = case(body, ON_NPU, weights=weights, x=floats(1, 3, 8, 8))
    (tmp_path / "m.onnx").write_bytes(given.model)
    nodes = prepare(tmp_path / "m.onnx", "the model", CompileOptions()).graph
    assert [node.op_type for node in nodes] == ["Conv"] and judge(given) == verdict


def test_no_case_ends_so_without_its_rule():
    """In a process of its own, since QNN crashes on some. A rule that fails here has outlived its fault."""
    verdicts, environment = {}, {**os.environ, "PYTHONPATH": str(HELPERS)}
    while left := [rule for rule in CASES if rule not in {*verdicts, *SAFEGUARDS}]:
        done = subprocess.run([sys.executable, __file__, *left], env=environment, capture_output=True, text=True)
        lines = [line.removeprefix("verdict ") for line in done.stdout.splitlines() if line.startswith("verdict ")]
        assert done.returncode <= 0, done.stderr
        verdicts.update(zip(left, [*lines, "crash"], strict=False))
    assert ", ".join(rule for rule, verdict in verdicts.items() if verdict in (ON_NPU, CASES[rule][1])) == ""


if __name__ == "__main__":
    with warm_compiler(lambda: name):
        for name in sys.argv[1:]:
            print("verdict", judge(CASES[name][0]).splitlines()[0], flush=True)
