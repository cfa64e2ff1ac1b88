"""Graphs that were once wrong, failed or crashed, each as it was first seen."""

import numpy as np
import pytest
from chains import Chain
from runner import RIGHT

RANDOM = np.random.default_rng(0)
VOCABULARY = 150_000


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float16).astype(np.float32)


def ints(*shape, dtype=np.int32):
    return RANDOM.integers(-99, 99, shape).astype(dtype)


def case(body, constants=None, outputs="y", opset=20, on_cpu=0, **inputs):
    return Chain.parse(body, inputs, constants, outputs.split(), opset), on_cpu


def quantized(body, constants=None, **options):
    """`body` makes `r` of `d`, which are dequantized from and quantized to bytes, with scales of their own."""
    scales = {"s": np.float32(0.03), "t": np.float32(0.11), "z": np.uint8(120)}
    body = f"q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  {body}  y = QuantizeLinear(r, t, z)"
    return case(body, scales | (constants or {}), **options)


def transposed_convolution(attributes, x, w):
    return case(f"y = ConvTranspose<{attributes}>(x, w)", {"w": floats(*w)}, x=floats(*x))


def pad_and_pool(body, pads):
    return case(body, {"p": pads}, x=floats(2, 8, 12, 16))


def scores(*best):
    result = floats(1, VOCABULARY)
    result[0, list(best)] = 20 - np.arange(len(best))
    return result


SCORES = scores(100_000, 149_999, 65_536, 7, 131_073)
PER_AXIS = {"c": ints(8, 1, 1, dtype=np.int8), "cs": np.abs(floats(8)) / 50, "cz": np.zeros(8, np.int8)}
REQUANTIZE = "m = QuantizeLinear(a, s, z)  n = DequantizeLinear(m, s, z)"

# fmt: off
CASES = {
    "int32 sum over five axes": case("y = ReduceSum<keepdims=0>(x, a)", {"a": [0]}, x=ints(12, 16, 1, 2, 7)),
    "ConvTranspose, then quantized": case(
        "a = ConvTranspose<output_padding=[3,1], pads=[2,2,0,2], strides=[4,4]>(x, w)  y = QuantizeLinear(a, s, z)",
        {"s": np.float32(0.1), "z": np.uint8(128)}, x=floats(4, 8, 2, 48), w=floats(8, 2, 3, 3)),
    "Pad after Relu": pad_and_pool("a = Relu(x)  y = Pad(a, p)", [0, 0, 0, 0, 0, 0, 0, 2]),
    "Pad after MaxPool": pad_and_pool("a = MaxPool<kernel_shape=[2,2]>(x)  y = Pad(a, p)", [0, 0, 0, 0, 0, 3, 0, 0]),
    "Pad before MaxPool": pad_and_pool("a = Pad(x, p)  y = MaxPool<kernel_shape=[2,2]>(a)", [0, 0, 0, 0, 0, 1, 1, 0]),
    "Pad before AveragePool": pad_and_pool("a = Pad(x, p)  y = AveragePool<kernel_shape=[3,3], strides=[2,2]>(a)",
                                           [0, 0, 0, 0, 0, 0, 1, 1]),
    "linear Resize of a volume": case('y = Resize<mode="linear">(x, "", s)', {"s": np.float32([1, 1, 2, 2, 2])},
                                      x=floats(1, 2, 4, 4, 4)),
    "depthwise ConvTranspose": transposed_convolution("strides=[2,2], pads=[1,1,1,1], output_padding=[1,1], group=4",
                                                      (1, 4, 8, 8), (4, 1, 3, 3)),
    "ConvTranspose of a volume in groups": transposed_convolution("strides=[2,2,2], group=2",
                                                                  (1, 4, 3, 4, 4), (4, 3, 2, 3, 3)),
    "Gather by a scalar input": case("y = Gather<axis=1>(x, i)", x=floats(2, 16, 64), i=np.int32(5)),
    "Gather by a negative scalar": case("y = Gather(x, i)", x=floats(2, 16, 64), i=np.int32(-1)),
    "Gather by negative indices": case("y = Gather(x, i)", x=floats(5, 16, 64), i=np.int64([-1, 2, -5])),
    "quantized CumSum": quantized("r = CumSum(d, a)", {"a": np.int64(1)}, x=floats(3, 16)),
    "quantized MatMul by a vector": quantized("w = DequantizeLinear<axis=0>(c, cs, cz)  r = MatMul(d, w)",
                                              PER_AXIS | {"c": ints(8, dtype=np.int8)}, x=floats(3, 5, 8)),
    "quantized MatMul of one element": quantized("w = DequantizeLinear<axis=1>(c, cs, cz)  r = MatMul(d, w)",
                                                 PER_AXIS | {"c": ints(1, 8, dtype=np.int8)}, x=floats(1)),
    "quantized MatMul of five signed axes": case(
        "w = DequantizeLinear(c, s, z)  d = DequantizeLinear(x, s, z)  r = MatMul(w, d)  y = QuantizeLinear(r, t, z)",
        {"c": np.int8([[-90, 70], [-4, 97], [56, 36]]), "s": np.float32(0.01), "t": np.float32(0.02), "z": np.int8(0)},
        x=np.arange(-80, 80, 10, dtype=np.int8).reshape(2, 2, 1, 2, 2)),
    "quantized Slice of everything": quantized(
        "a = Slice(d, b, e)  m = QuantizeLinear(a, t, z)  n = DequantizeLinear(m, t, z)  r = Reshape(n, to)",
        {"b": [0], "e": [99], "to": [6, 8]}, x=floats(3, 16)),
    "ScatterElements adds bytes": case('y = ScatterElements<reduction="add">(x, i, u)',
                                       x=np.uint8([200, 1]), i=np.int64([0]), u=np.uint8([100])),
    "Unsqueeze of int64": case("y = Unsqueeze(x, a)", {"a": [0]}, on_cpu=1, x=ints(2, 8, 3, 16, dtype=np.int64)),
    "int64 from Gather and Transpose": case("a = Gather(x, i)  y = Transpose<perm=[1,0,2]>(a)", {"i": [2, 0]},
                                            x=ints(4, 3, 5, dtype=np.int64)),
    "int64 from Transpose and Where": case("a = Transpose<perm=[0,2,1]>(x)  y = Where(a, c, u)",
                                           {"c": [-236, -42, -280, -134]}, x=floats(3, 4, 16) > 0,
                                           u=ints(3, 16, 4, dtype=np.int64)),
    "per-axis constant after MaxPool": quantized(
        f"a = MaxPool<kernel_shape=[2,2]>(d)  {REQUANTIZE}  w = DequantizeLinear<axis=0>(c, cs, cz)  r = Sub(n, w)",
        PER_AXIS, x=floats(1, 8, 6, 6)),
    "Gather to five axes": case("y = Gather(x, i)", {"i": np.arange(32).reshape(2, 1, 1, 16)}, x=ints(32, 1)),
    "Gather in a later part": case("a = Hardmax(x)  b = Add(a, x)  y = Gather<axis=1>(b, i)", on_cpu=1,
                                   x=floats(2, 8, 12), i=np.int32([-3])),
    "ConvTranspose that ONNX makes too long": case(
        'a = ConvTranspose<auto_pad="SAME_UPPER", output_padding=[3], strides=[4]>(x, w)  y = Concat<axis=1>(a, b)',
        {"w": floats(3, 2, 4)}, x=floats(2, 3, 5), b=floats(2, 1, 20)),
    "CPU part that onnxruntime's optimizer breaks": case(
        "d = DequantizeLinear(x, s)  r = ReduceMin<axes=[3]>(d)  y = QuantizeLinear(r, s)", {"s": np.float32(0.1)},
        opset=11, on_cpu=1, x=ints(2, 2, 3, 2, 3, 4, dtype=np.uint8)),
    "TopK of a vocabulary": case("v, y = TopK(x, k)", {"k": [5]}, "v y", x=SCORES),
    "TopK of Llama's vocabulary": case("v, y = TopK(x, k)", {"k": [1]}, "v y", x=SCORES[:, :128_256]),
    "ArgMax of a vocabulary": case("y = ArgMax<axis=-1>(x)", x=np.concatenate([SCORES, scores(149_999)])),
    "ArgMin of a vocabulary": case("y = ArgMin<axis=0>(x)", x=-SCORES[0]),
    "Gather from a vocabulary": case("y = Gather(w, i)", {"w": floats(VOCABULARY, 6)},
                                     i=np.int64([[0, 2049, 65_536, 100_001, 149_999, -2]])),
    "GatherElements from a vocabulary": case("y = GatherElements<axis=1>(x, i)", x=SCORES,
                                             i=np.int64([[2049, 65_536, 100_000, 149_999, -2]])),
    "Reshape, MatMul and back": case("a = Reshape(x, rows)  b = MatMul(a, w)  y = Reshape(b, back)",
                                     {"rows": [-1, 64], "w": floats(64, 64), "back": [2, 3, 512]}, x=floats(2, 3, 512)),
    "sum over no axes": case("y = ReduceSum<keepdims=0, noop_with_empty_axes=1>(x)", x=floats(3)),
    "quantized minimum of one": quantized("r = ReduceMin(d)", {"t": np.float32(0.02)}, x=np.float32([-2])),
    "Softmax of one after a norm": case("a = LayerNormalization(x, w)  b = Softmax(a)  y = Add(b, x)",
                                        {"w": floats(1)}, x=floats(2, 7, 1)),
    "Tile by one between quantizations": case(
        f"q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  a = Tile(d, c)  {REQUANTIZE}  y = Identity(n)",
        {"s": np.float32(0.005), "z": np.uint8(64), "c": [1]}, x=floats(50)),
    "quantized between floats": case(f"a = Add(x, x)  {REQUANTIZE}  y = Add(n, x)",
                                     {"s": np.float32(0.004), "z": np.uint8(0)}, x=floats(64)),
    "Pad by a quantized constant": quantized("f = DequantizeLinear(c, t, z)  r = Pad(d, p, f)",
                                             {"c": np.uint8(250), "p": [2, 0, 1, 1]}, x=floats(8, 16)),
    "Log in 16 bits": quantized("r = Log(d)", {"s": np.float32(2**-14), "t": np.float32(3e-5), "z": np.uint16(32768)},
                                opset=21, x=np.linspace(0.5, 1.9, 500, dtype=np.float32)),
    "LpNormalization in 16 bits": quantized(
        "r = LpNormalization(d)", {"s": np.float32(1e-4), "t": np.float32(5e-6), "z": np.uint16(32768)},
        opset=21, x=floats(7, 100)),
    "signed bytes over five axes after the CPU": quantized(
        f"a = Hardmax(d)  {REQUANTIZE}  r = Flatten(n)", {"z": np.int8(-20)}, on_cpu=1, x=floats(4, 4, 1, 4, 11)),
    "Gemm of one element": quantized("w = DequantizeLinear<axis=0>(c, cs, cz)  r = Gemm<transB=1>(d, w)",
                                     PER_AXIS | {"c": ints(8, 1, dtype=np.int8)}, x=floats(1, 1)),
    "float to int32 to int64": case("a = Cast<to=6>(x)  y = Cast<to=7>(a)", x=floats(6, 4) * 3),
    "mean of integers over two axes of six": case("y = ReduceMean<keepdims=0>(x, a)", {"a": [3, 1]}, on_cpu=1,
                                                  x=ints(8, 2, 3, 3, 1, 12)),
    "Resize that ONNX makes too short": case('y = Resize<mode="linear">(x, "", s)', {"s": np.float32([0.7, 4])},
                                             on_cpu=1, x=floats(100, 2)),
    "bools by nested indices": case("y = Gather<axis=-1>(x, i)", {"i": [[10, 12]]}, x=floats(24, 2, 33) > 0),
    "quantized Add of zero": quantized("c = DequantizeLinear(z, s, z)  r = Add(d, c)", {"t": np.float32(0.01)},
                                       x=floats(6, 6)),
    "Max of three after a Transpose": quantized(
        "p = Transpose<perm=[4,1,0,3,2]>(d)  m = QuantizeLinear(p, s, z)  n = DequantizeLinear(m, s, z)"
        "  w = DequantizeLinear(c, s, z)  r = Max(w, u, n)", {"c": ints(4, 4, 3, 4, 3).astype(np.uint8)},
        x=floats(3, 4, 3, 4, 4), u=floats(3)),
    "padded AveragePool of a batch": case("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)",
                                          x=floats(4, 8, 5, 16)),
    "wide padding after a layer": case(
        "a = Conv(x, v)  y = Conv<pads=[4,4,3,1]>(a, w)", {"v": floats(2, 2, 1, 1), "w": floats(2, 2, 2, 2)},
        x=floats(4, 2, 16, 3)),
    "MatMul of a batch by an input": case("a = Reshape(x, s)  y = MatMul(a, w)", {"s": [4, 1, 16, 64]},
                                          x=floats(64, 64), w=floats(64, 7)),
    "Pad of 16 bits with no zero point": case('d = DequantizeLinear(x, s)  y = Pad<mode="edge">(d, p)',
                                              {"s": np.float32(1e-3), "p": [1, 2, 1, 2]}, opset=21,
                                              x=ints(3, 5).astype(np.uint16)),
    "quantized Gather by nested indices": quantized("r = Gather<axis=-1>(d, i)", {"i": [[0, 4]], "t": np.float32(0.03)},
                                                    x=floats(7, 2, 6)),
    "AveragePool of a row with its padding": case(
        "y = AveragePool<count_include_pad=1, kernel_shape=[1,5], pads=[0,2,0,2]>(x)", x=floats(4, 3, 16, 33)),
    "vector times five axes": case("y = MatMul(v, x)", {"v": floats(2)}, x=floats(24, 1, 1, 2, 1)),
    "Floor of five axes": case("a = Transpose<perm=[2,4,0,1,3]>(x)  y = Floor(a)", x=np.float32(ints(2, 4, 3, 1, 7))),
    "Softmax of tiny steps": quantized(
        "r = Softmax(d)", {"s": np.float32(2e-7), "t": np.float32(8e-6), "z": np.uint16(0)},
        opset=21, x=np.abs(floats(48, 2)) / 200),
    "Pad with axes": case('a = Transpose<perm=[2,0,1]>(x)  b = Pad(a, p, "", c)  y = Transpose<perm=[1,2,0]>(b)',
                          {"p": [1, 2], "c": [1]}, x=floats(2, 3, 4)),
    "AveragePool of a grey batch": case("y = AveragePool<kernel_shape=[2,2]>(x)", x=floats(3, 1, 33, 7)),
    "reversed CumSum of five axes": case("y = CumSum<reverse=1>(x, a)", {"a": np.int64(2)}, x=floats(2, 8, 3, 9, 3)),
    "quantized Gather from one": quantized("r = Gather<axis=1>(d, i)", x=floats(12, 1), i=ints(16, 3, 16) % 2 - 1),
    "Sigmoid of a few scaled rows": case("a = Conv(x, w)  b = Mul(a, c)  y = Sigmoid(b)",
                                         {"w": floats(8, 32, 1, 1) / 4, "c": floats(16)}, x=floats(1, 32, 4, 16)),
    "mean of a padded image": case("a = Conv(x, w)  b = Pad(a, p)  y = GlobalAveragePool(b)",
                                   {"w": floats(8, 8, 1, 1), "p": [0, 0, 1, 1, 0, 0, 1, 1]}, x=floats(1, 8, 16, 8)),
    "ConvTranspose of a padded image": case(
        "a = Conv(x, w)  b = Pad(a, p)  y = ConvTranspose(b, v)",
        {"w": floats(8, 8, 1, 1), "v": floats(8, 8, 3, 3), "p": [0, 0, 0, 1, 0, 0, 0, 1]}, x=floats(1, 8, 16, 8)),
    "product with a vector over five axes": case("a = MatMul(x, v)  y = Reshape(a, s)", {"s": [8, 2, 1, 1, 5]},
                                                 x=floats(5, 8, 2, 68), v=floats(68)),
    "sliding AveragePool of a wide image": case("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)",
                                                x=floats(1, 8, 14, 32)),
    "sliding AveragePool of a tall image": case("y = AveragePool<kernel_shape=[2,2]>(x)", x=floats(1, 8, 28, 8)),
    "depthwise Conv of a slice": case(
        "a = Conv(x, v)  u, b = Split<axis=-1, num_outputs=2>(a)  y = Conv<pads=[1,1], group=8>(b, w)",
        {"v": floats(8, 5, 1), "w": floats(8, 1, 3)}, x=floats(2, 5, 12)),
    "quantized Pad of five axes": quantized("r = Pad(d, p)", {"p": [0, 2, 0, 0, 1] + [0] * 5, "t": np.float32(0.03)},
                                            x=floats(8, 1, 25, 1, 9)),
    "quantized ReduceLogSumExp": quantized("r = ReduceLogSumExp(d)", {"s": np.float32(0.4), "t": np.float32(0.5)},
                                           x=floats(84, 8) * 15),
    "ScatterND multiplies large integers": case('y = ScatterND<reduction="mul">(x, i, u)', on_cpu=1,
                                                x=np.int32([286_137, 5]), i=np.int64([[0]]), u=np.int32([85])),
    "ConvTranspose by an input": case("y = ConvTranspose<strides=[4,1]>(x, w)", on_cpu=1, x=floats(8, 12, 3, 4),
                                      w=floats(12, 4, 4, 4)),
    "Reshape of large integers at opset 10": case("y = Reshape(x, s)", {"s": [4, 32]}, opset=10, x=ints(128) + 2**25),
    "mean of a padded matrix": case("a = Pad(x, p)  y = ReduceMean(a, t)", {"p": [3, 1, 1, 0], "t": [0]},
                                    x=floats(2, 2)),
    "zeros added to a volume": case("a = Conv(x, w)  b = Relu(a)  y = Add(b, z)", x=floats(2, 4, 6, 3, 5),
                                    constants={"w": floats(12, 4, 1, 1, 1), "z": np.zeros((1, 5), np.float32)}),
    "pool of a padded volume": case("a = Conv(x, w)  b = Pad(a, p)  y = AveragePool<kernel_shape=[2,2,2]>(b)",
                                    constants={"w": floats(4, 4, 1, 1, 1), "p": [0, 0, 1, 1, 1] * 2},
                                    x=floats(1, 4, 4, 4, 4)),
    "huge integer appended": case("y = Concat<axis=0>(x, c)", {"c": np.int32([2**25 + 1])}, on_cpu=1, x=ints(2)),
    "PRelu by rows of a product": case("a = MatMul(x, w)  y = PRelu(a, s)", {"w": floats(2, 48)}, x=floats(33, 2),
                                       s=floats(33, 1)),
    "float16 volume padded at opset 10": case("y = Pad<pads=[0,0,0,0,2,0,0,0,3,0], value=1.5>(x)", opset=10,
                                              x=np.float16(floats(2, 2, 2, 2, 2))),
    "groups of two equal values": case("y = GroupNormalization<num_groups=2, epsilon=0.5>(x, a, a)", {"a": floats(4)},
                                       opset=21, x=np.float32([[4580, 4580, 1, 2]])),
    "Split of a product with a vector": case("a = MatMul(x, v)  u, y = Split<num_outputs=2>(a)", x=floats(3, 1),
                                             v=floats(1)),
    "norm of one element": case("y = GroupNormalization<num_groups=8>(x, a, a)", {"a": floats(8)}, opset=21,
                                x=floats(3, 8) * 1024),
    "Acos of a clipped value": case("a = Clip(x, l, h)  y = Acos(a)", {"l": np.float32(-1), "h": np.float32(1)},
                                    on_cpu=1, x=floats(4, 16) * 2),
    "ReduceL2 of a scalar": case("y = ReduceL2(x)", opset=11, x=np.float16(-2292)),
    "Softplus of float16": case("y = Softplus(x)", opset=22, x=np.float16(floats(8, 16) * 50)),
    "OneHot from the end at opset 10": case("y = OneHot<axis=0>(i, d, v)", {"d": np.int64(14), "v": floats(2)},
                                            opset=10, i=np.int64([-10, 3])),
    "pool that dilates a kernel of one": case(
        "y = AveragePool<ceil_mode=1, dilations=[2,2], kernel_shape=[1,1], strides=[3,3]>(x)",
        on_cpu=1, x=floats(5, 4, 1, 6)),
    "quantized Conv of one column": case(
        "y = QLinearConv<pads=[0,2,0,2]>(x, s, z, w, s, z, t, z)",
        {"s": np.float32(0.02), "t": np.float32(0.3), "z": np.int8(0), "w": ints(1, 16, 1, 3, dtype=np.int8) // 2},
        x=ints(1, 16, 3, 1, dtype=np.int8)),
    "quantized after the CPU": quantized(f"a = Cosh(d)  {REQUANTIZE}  g = Gather(n, i)  r = Cast<to=1>(g)",
                                         {"i": [0]}, on_cpu=1, x=floats(8, 1, 48) * 2),
    "sum of a column and a row": case("a = Add(x, c)  y = Add(a, u)", {"c": floats(16, 1)}, x=floats(16, 1),
                                      u=floats(3)),
    "scaled sum of two offsets": case("a = Add(c, x)  y = Mul(k, a)", {"c": floats(1, 1, 16, 8), "k": floats(1)},
                                      x=floats(1, 1, 16, 1)),
    "pool with strides of 4": case(
        "y = AveragePool<count_include_pad=1, kernel_shape=[3,3], pads=[1,1,1,1], strides=[4,4]>(x)",
        x=floats(2, 3, 17, 9)),
    "quantized pool in finer steps": quantized(
        "r = AveragePool<kernel_shape=[3,3,3], pads=[0,0,0,0,0,1], strides=[3,3,3]>(d)", {"t": np.float32(0.002)},
        x=floats(2, 3, 6, 6, 5)),
    "quantized product of five axes": quantized(
        "w = DequantizeLinear(c, s, z)  r = MatMul(d, w)", {"c": ints(2, 3, 8, 12, dtype=np.uint8)},
        x=floats(2, 2, 3, 3, 8)),
    "bias after a quantized ConvTranspose": quantized(
        "w = DequantizeLinear(c, u, z)  a = ConvTranspose<pads=[1,1,1,1]>(d, w)  m = QuantizeLinear(a, t, z)"
        "  n = DequantizeLinear(m, t, z)  b = DequantizeLinear(e, u, z)  r = Add(n, b)",
        {"c": ints(16, 4, 3, 3, dtype=np.uint8), "e": np.uint8([[[255]], [[92]], [[7]], [[0]]]),
         "u": np.float32(0.01)}, x=floats(1, 16, 7, 7)),
    "saturation between two widths": case(
        "d = DequantizeLinear(x, s, z)  w = DequantizeLinear(c, u)  a = Mul(d, w)  m = QuantizeLinear(a, s, z)"
        "  n = DequantizeLinear(m, s, z)  y = Sub(n, w)", opset=21, x=ints(1, 8, 1, 16, dtype=np.uint16) * 300,
        constants={"s": np.float32(5e-5), "z": np.uint16(32768), "c": np.uint8(200), "u": np.float32(0.01)}),
    "quantized Clip by inputs": quantized("r = Clip(d, a, b)", {"t": np.float32(1e-4)}, x=floats(4, 8),
                                          a=np.float32(2**-8), b=np.float32(2**-7)),
    "halved rows of large integers": case("y = Reshape(x, s)", {"s": [6, 64]}, x=ints(3, 128) + 2**25),
    "large integers in another batch": case("y = Reshape(x, s)", {"s": [1, 64, 1, 2, 1]},
                                            x=ints(64, 1, 2, 1, 1) + 2**25),
    "ReduceLogSum of float16": case("y = ReduceLogSum(x)", on_cpu=1, x=np.full(20, 9000, np.float16)),
    "Clip of a 16-bit layer": case(
        "d = DequantizeLinear(x, s, z)  w = DequantizeLinear(c, u)  a = Conv(d, w)  m = QuantizeLinear(a, s, z)"
        "  n = DequantizeLinear(m, s, z)  r = Clip(n, l)  y = QuantizeLinear(r, s, z)",
        {"s": np.float32(1e-4), "z": np.uint16(32768), "c": ints(4, 4, 2, 2, dtype=np.int8), "u": np.float32(0.003),
         "l": np.float32(-0.5)}, opset=21, x=ints(2, 4, 4, 4, dtype=np.uint16) * 300),
    "RMS norm of twelve sequences": case("y = RMSNormalization(x, w)", {"w": floats(576)}, opset=23,
                                         x=floats(12, 3, 576)),
    "RMS norm of short single rows": case("y = RMSNormalization(x, w)", {"w": floats(19)}, opset=23,
                                          x=floats(24, 1, 19)),
    "16-bit layer after a Sigmoid with a zero point": case(
        "d = DequantizeLinear(x, s, z)  a = Sigmoid(d)  m = QuantizeLinear(a, s, z)  n = DequantizeLinear(m, s, z)"
        "  w = DequantizeLinear(c, u)  r = Conv(n, w)  y = QuantizeLinear(r, s, z)",
        {"s": np.float32(1e-4), "z": np.uint16(39016), "c": ints(8, 8, 1, 1, dtype=np.int8), "u": np.float32(0.005)},
        opset=21, x=ints(2, 8, 2, 6, dtype=np.uint16) * 300),
    "quantized blur of one channel": quantized("r = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(d)",
                                               {"t": np.float32(0.02)}, x=floats(1, 1, 30, 30)),
    "product of an expanded batch": case("a = Expand(x, s)  y = MatMul(a, w)", {"s": [3, 1, 1, 1]}, x=floats(4, 48, 2),
                                         w=floats(4, 2, 12)),
    "ReduceL2 of float16": case("y = ReduceL2(x)", opset=18, x=np.float16(floats(5, 12) * 3000)),
    "nearest Resize by 0.7": case('y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
                                  '(x, "", s)', {"s": np.float32([1, 0.7])}, x=floats(2, 100)),
    "Clip above the range of 16 bits": case(
        "d = DequantizeLinear(x, s)  a = Clip(d, l)  m = QuantizeLinear(a, t, z)  n = DequantizeLinear(m, t, z)"
        "  y = Cast<to=6>(n)", {"s": np.float32(2e-4), "l": np.float32(674), "t": np.float32(0.007), "z": np.uint16(0)},
        opset=21, on_cpu=1, x=ints(4, 8, dtype=np.uint16)),
    "PRelu by rows of a reshaped product": case("a = MatMul(x, w)  y = PRelu(a, s)", {"w": floats(2, 64)},
                                                on_cpu=2, x=floats(2, 1, 8, 8, 1, 2), s=floats(8, 1, 1)),
    "three long rows of int64": case("y = Gather(x, i)", on_cpu=1, x=ints(1, 384, dtype=np.int64) + 2**25,
                                     i=np.int64([0, 0, 0])),
    "clipped product with a vector of one": case(
        "a = Unsqueeze(x, s)  b = MatMul(a, v)  y = Clip(b, l)", {"s": [-1], "l": np.float32(1.25)},
        x=np.float32([-1.25, 1.25, 1]), v=np.float32([1.5])),
    "TopK into a narrower range": case(
        "d = DequantizeLinear(x, s)  v, i = TopK(d, k)  m = QuantizeLinear(v, t)  n = DequantizeLinear(m, t)"
        "  y = LogSoftmax(n)", {"s": np.float32(0.09), "t": np.float32(0.03), "k": [10]},
        x=ints(4, 32, dtype=np.uint8) // 2),
    "TopK of one element": case("v, i = TopK<axis=0>(x, k)  a = Cast<to=1>(i)  y = Add(v, a)", {"k": [1]},
                                x=floats(1, 70_000)),
    "positions, a layer and a norm": case("a = Add(x, p)  b = MatMul(a, w)  y = LayerNormalization(b, g)",
                                          {"p": floats(64, 96), "w": floats(96, 96), "g": floats(96)},
                                          x=floats(2, 64, 96)),
    "Sigmoid of joined sums": case("a = Add(x, c)  b = Concat<axis=2>(a, x)  y = Sigmoid(b)", {"c": floats(16, 1)},
                                   x=floats(4, 16, 8)),
    "Sigmoid of a batch of 1-D layers": case("a = Conv(x, w)  b = Add(a, c)  y = Sigmoid(b)",
                                             {"w": floats(8, 4, 1), "c": floats(40)}, x=floats(2, 4, 40)),
    "large integers padded and joined": case(
        "a = Reshape(x, s)  b = Concat<axis=0>(a, z)  y = Concat<axis=2>(b, u)",
        {"s": [1, 4, 48], "z": np.zeros((2, 4, 48), np.int32)}, x=ints(192) + 2**25, u=ints(3, 4, 5)),
    "RMS norm of a float16 batch": case("y = RMSNormalization(x, w)", {"w": np.float16(floats(128))}, opset=23,
                                        x=np.float16(floats(4, 24, 128))),
    "product of a scaled batch of 1-D pools": case(
        "a = MaxPool<kernel_shape=[3], pads=[1,1]>(x)  b = Mul(c, a)  y = MatMul(w, b)",
        {"c": floats(40), "w": floats(8, 32)}, x=floats(2, 32, 40)),
    "quantized Add of what was subtracted": quantized(
        "w = DequantizeLinear(c, s, z)  a = Sub(w, d)  m = QuantizeLinear(a, t, z)  n = DequantizeLinear(m, t, z)"
        "  r = Add(n, d)", {"c": ints(6, 1, 1, dtype=np.uint8)}, x=floats(1, 6, 16, 16)),
    "padded piece of six axes": case("u, a = Split<axis=4>(x, s)  y = Concat<axis=4>(a, z)", on_cpu=2,
                                     constants={"s": [2, 1], "z": np.zeros((3, 2, 2, 1, 1, 3), bool)},
                                     x=floats(3, 2, 2, 1, 3, 3) > -1),
    "needless output padding after a new scale": quantized(
        "a = Identity(d)  m = QuantizeLinear(a, u, z)  n = DequantizeLinear(m, u, z)  w = DequantizeLinear(c, s, z)"
        '  r = ConvTranspose<auto_pad="SAME_UPPER", output_padding=[0,1], strides=[2,2]>(n, w)',
        {"u": np.float32(0.01), "c": ints(2, 2, 2, 2, dtype=np.uint8)}, x=floats(2, 2, 3, 2)),
    "Pad before a Conv with auto_pad": case(
        'a = MaxPool<kernel_shape=[3,3]>(x)  b = Mean(a, a)  c = Pad(b, p)'
        '  y = Conv<auto_pad="SAME_UPPER", strides=[4,4]>(c, w, e)',
        {"p": [0, 0, 1, 3, 0, 0, 1, 0], "w": floats(3, 1, 3, 3), "e": floats(3)}, x=floats(2, 1, 8, 3)),
    "padded Conv of one gathered number": quantized(
        f"a = Gather<axis=2>(d, i)  {REQUANTIZE}  w = DequantizeLinear(c, s, z)  r = Conv<pads=[1,1]>(n, w)",
        {"i": np.int32(1), "c": ints(2, 1, 3, dtype=np.uint8)}, x=floats(2, 1, 2, 1) + 2),
    "sum of a scaled Relu": quantized(
        "w = DequantizeLinear(c, u)  a = Mul(d, w)  m = QuantizeLinear(a, s, z)  n = DequantizeLinear(m, s, z)"
        "  b = Relu(n)  k = QuantizeLinear(b, s)  l = DequantizeLinear(k, s)  r = Add(l, n)",
        {"c": np.uint8(200), "u": np.float32(0.005)}, x=floats(2, 8, 4, 23)),
    "first of equal scores in a vocabulary": case("y = ArgMax<axis=1>(x)", x=np.round(floats(1, 50_257)).clip(-1, 1)),
    "Resize of a volume with antialias": case(
        'y = Resize<antialias=1, coordinate_transformation_mode="align_corners", mode="linear">(x, "", s)',
        {"s": np.float32([1, 1, 1, 4, 0.7])}, on_cpu=1, x=floats(2, 2, 2, 1, 2)),
    "periods of a normalized 1-D Conv": case(
        "a = Conv<pads=[1,1]>(x, w)  b = BatchNormalization(a, g, g, g, g)  y = Reshape(b, s)",
        {"w": floats(4, 4, 3), "g": np.abs(floats(4)) + 1, "s": [1, 4, 4, 3]}, x=floats(1, 4, 12)),
    "product of a transposed sum": quantized(
        f"a = Add(d, d)  {REQUANTIZE}  b = Transpose(n)  k = QuantizeLinear(b, s, z)  l = DequantizeLinear(k, s, z)"
        "  w = DequantizeLinear(e, u)  r = MatMul(w, l)", {"u": np.float32(1 / 255), "t": np.float32(0.03)},
        x=floats(48, 16) * 3, e=np.eye(16, dtype=np.uint8) * 255),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_it_is_right_and_on_the_npu(runner, name):
    chain, on_cpu = CASES[name]
    (verdict,) = runner.judge(chain)
    assert (verdict.kind, verdict.detail, verdict.on_cpu) == (RIGHT, "", on_cpu)
