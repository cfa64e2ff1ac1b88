"""Small built graphs that meet QNN's known faults, by the name of the rule for each, and with numpy's results."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import qnn_exec as qe

HALVES = np.arange(2**16, dtype="uint16").view("float16")
HALVES = HALVES[np.isfinite(HALVES)].astype("float32").reshape(62, 32, 32)
ONES = qe.Quantization(1.0)
CASES = {}


class Case:
    """A graph, its feed, and what each of its outputs should be."""

    def __init__(self, name):
        self.builder, self.feed, self.expected = qe.GraphBuilder(name), {}, {}

    def input(self, array):
        self.feed[name := f"x{len(self.feed)}"] = array = np.asarray(array)
        return self.builder.input(name, array.shape, array.dtype)

    def constant(self, array, **options):
        return self.builder.constant(f"c{len(self.builder._values)}", array, **options)

    def quantized(self, array, quantization):
        """Add an input of bytes, which a run quantizes these floats for."""
        self.feed[name := f"x{len(self.feed)}"] = np.float32(array)
        return self.builder.input(name, np.shape(array), "uint8", quantization)

    def expect(self, op, inputs, expected, dtype=None, quantization=None, tolerance=(1e-2, 1e-2), **params):
        """Add an op whose result is an output. Arrays among its inputs become inputs of the graph."""
        values = [each if isinstance(each, qe.Value) else self.input(each) for each in inputs]
        result = self.builder.op(op, values, np.shape(expected), dtype, params=params, quantization=quantization)
        self.output(result, expected, tolerance)

    def output(self, value, expected, tolerance=(0, 0)):
        self.builder.output(value)
        self.expected[value.name] = (
            expected,
            tolerance if value.dtype.kind == "f" or value.spec.quantization else (0, 0),
        )

    def wrong(self, context):
        """Return how many values of each output are wrong."""
        graph, counts = context.graph(self.builder.name), {}
        for name, result in graph.run(self.feed).items():
            (expected, tolerance), spec = self.expected[name], graph.outputs[name]
            real = spec.dequantize(result) if spec.quantization else result
            counts[name] = int(np.sum(~np.isclose(real, expected, *tolerance)))
        return counts


def numbers(*shape, dtype="float32", seed=0):
    """Small whole numbers, none of them zero."""
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


def windows(image, kernel, strides, pads, filling):
    """An NHWC image's windows, along two further axes."""
    padded = np.pad(image, [(0, 0), *pads, (0, 0)], constant_values=filling)
    return sliding_window_view(padded, kernel, (1, 2))[:, :: strides[0], :: strides[1]]


def convolved(image, weights, strides, pads, dilation=(1, 1)):
    spans = [(size - 1) * step + 1 for size, step in zip(weights.shape, dilation, strict=False)]
    taps = windows(image, spans, strides, pads, 0)[..., :: dilation[0], :: dilation[1]]
    return np.einsum("nhwiyx,yxio->nhwo", taps, weights)


def spread(image, weights, strides, pads, output_padding, group):
    """A transposed convolution of an image or a volume, whose channels are last."""
    (batch, *extents, channels), (*kernel, _, filters) = image.shape, weights.shape
    sizes = (np.array(extents) - 1) * strides + kernel + output_padding
    full = np.zeros((batch, *sizes, filters * group))
    grouped = image.reshape(batch, *extents, group, channels // group)
    for place in np.ndindex(*kernel):
        tap = np.einsum("...gi,gio->...go", grouped, weights[place].reshape(group, -1, filters))
        reached = (slice(at, at + n * step, step) for at, n, step in zip(place, extents, strides, strict=True))
        full[:, *reached] += tap.reshape(batch, *extents, -1)
    return full[:, *(slice(before, size - after) for (before, after), size in zip(pads, sizes, strict=True))]


def case(rule):
    def register(fill):
        CASES[rule] = fill

    return register


def built(rule):
    CASES[rule](made := Case(rule))
    return made


@case("Cast to bool")
def _(c):
    c.expect("Cast", [x := np.float32([0, 0.5, -1, 256])], x.astype(bool), bool)


@case("Cast of bytes")
def _(c):
    c.expect("Cast", [x := np.arange(256, dtype="uint8")], x, "float32")


@case("Cast to bytes")
def _(c):
    c.expect("Cast", [x := np.int32([0, 255, 300, -1, -70001, 2**30 + 77])], x.astype("uint8"), "uint8")


@case("Cast to integers")
def _(c):
    whole = c.builder.op("Cast", [c.input(x := np.float32([2.75, -1.5]))], 2, "int32")
    c.expect("Cast", [whole], np.trunc(x), "float32")


@case("Cast from uint32")
def _(c):
    c.expect("Cast", [x := np.uint32([1, 2**31 + 2**20])], x, "int64")


@case("Cast to int64")
def _(c):
    c.expect("Cast", [x := numbers(2, 8, 1, 3, 16, dtype="int32")], x, "int64")


def average(c, shape, kernel, strides, pads, counts_padding):
    x = numbers(*shape)
    expected = np.nanmean(windows(x, kernel, strides, pads, 0 if counts_padding else np.nan), (-2, -1))
    params = {"filter_size": kernel, "stride": strides, "pad_amount": pads, "count_pad_for_edges": counts_padding}
    c.expect("PoolAvg2d", [x], expected, **params)


@case("PoolAvg")
def _(c):
    for counts_padding in (False, True):
        average(c, (1, 7, 7, 3), [2, 2], [2, 2], [[1, 1], [1, 1]], counts_padding)
        average(c, (2, 8, 9, 40), [3, 3], [2, 2], [[0, 1], [0, 2]], counts_padding)


def largest(c, x, kernel, strides, pads):
    expected = windows(x, kernel, strides, pads, -np.inf).max((-2, -1))
    c.expect("PoolMax2d", [x], expected, filter_size=kernel, stride=strides, pad_amount=pads)


@case("PoolMax")
def _(c):
    largest(c, numbers(1, 8, 8, 32) - 100, [2, 2], [2, 2], [[1, 1], [1, 1]])
    largest(c, numbers(1, 6, 6, 3) - 100, [4, 4], [2, 2], [[1, 1], [1, 1]])


@case("PoolMax of columns")
def _(c):
    largest(c, numbers(1, 8, 9, 4), [3, 1], [2, 2], [[0, 0], [0, 0]])
    largest(c, numbers(2, 16, 16, 32), [2, 1], [2, 2], [[0, 0], [0, 0]])


def convolve(c, shape, kernel, strides, pads, dilation=(1, 1), op="Conv2d"):
    x, weights = numbers(*shape) / 64, numbers(*kernel, seed=1) / 64
    expected = convolved(x, weights, strides, pads, dilation)
    c.expect(op, [x, c.constant(weights)], expected, stride=strides, pad_amount=pads, dilation=dilation)


@case("Conv")
def _(c):
    convolve(c, (2, 1, 6, 4), (1, 2, 4, 4), [1, 1], [[0, 0], [2, 1]])
    convolve(c, (1, 9, 9, 8), (3, 3, 8, 4), [2, 1], [[3, 0], [4, 1]])
    x, weights, pads = numbers(2, 5, 6, 4) / 64, numbers(2, 2, 4, 4) / 64, [[0, 0], [2, 0], [3, 1], [0, 0]]
    padded = c.builder.op("Pad", [c.input(x)], np.pad(x, pads).shape, params={"scheme": 0, "pad_amount": pads})
    expected = convolved(x, weights, [1, 1], pads[1:3])
    c.expect("Conv2d", [padded, c.constant(weights)], expected, stride=[1, 1], pad_amount=[[0, 0], [0, 0]])


@case("Conv of one channel")
def _(c):
    convolve(c, (1, 16, 16, 1), (3, 3, 1, 1), [3, 3], [[0, 0], [0, 0]], op="DepthWiseConv2d")
    convolve(c, (2, 1, 64, 1), (1, 4, 1, 1), [1, 4], [[0, 0], [1, 1]], op="DepthWiseConv2d")


@case("dilated DepthWiseConv")
def _(c):
    convolve(c, (2, 8, 12, 1), (1, 3, 1, 4), [1, 1], [[0, 0], [0, 0]], (2, 3), "DepthWiseConv2d")


def transpose_convolve(c, shape, kernel, strides, pads, output_padding, group=1):
    x, weights = numbers(*shape) / 64, numbers(*kernel, seed=1) / 64
    params = {"stride": strides, "pad_amount": pads, "output_padding": output_padding, "group": group}
    expected = spread(x, weights, strides, pads, output_padding, group)
    bias = numbers(expected.shape[-1]) / 16
    c.expect(f"TransposeConv{len(strides)}d", [x, c.constant(weights), c.constant(bias)], expected + bias, **params)


@case("TransposeConv")
def _(c):
    transpose_convolve(c, (1, 5, 5, 4), (3, 3, 4, 1), [2, 2], [[1, 1], [1, 1]], [1, 1], group=4)
    transpose_convolve(c, (1, 3, 3, 1), (3, 3, 1, 2), [3, 2], [[0, 0], [0, 0]], [1, 1])
    transpose_convolve(c, (4, 2, 48, 8), (3, 3, 8, 2), [4, 4], [[2, 0], [2, 2]], [3, 1])


@case("TransposeConv in groups")
def _(c):
    transpose_convolve(c, (1, 3, 3, 3, 4), (2, 2, 2, 4, 2), [2, 2, 2], [[0, 0]] * 3, [0, 0, 0], group=2)


@case("Resize")
def _(c):
    expected = x = numbers(1, 4, 4, 4, 2)
    for axis in (1, 2, 3):
        expected = np.apply_along_axis(lambda row: np.interp(np.arange(8) / 2 - 0.25, range(4), row), axis, expected)
    c.expect("Resize", [x], expected, interpolation_mode=1, transformation_mode=0)


@case("TransposeConv of a volume")
def _(c):
    transpose_convolve(c, (1, 3, 3, 3, 4), (3, 3, 3, 4, 2), [2, 2, 2], [[1, 1], [0, 1], [1, 0]], [0, 0, 0])


@case("nearest Resize")
def _(c):
    x, kept = numbers(1, 4, 4, 2), [0, 0, 0, 1, 1, 2, 2, 3]
    c.expect("Resize", [x], x[:, kept][:, :, kept], interpolation_mode=0, transformation_mode=0, nearest_mode=2)


@case("Resize to one")
def _(c):
    c.expect("Resize", [x := numbers(1, 4, 4, 2)], x[:, :1, :1], interpolation_mode=1, transformation_mode=1)


@case("GridSample")
def _(c):
    x, grid = numbers(1, 3, 2, 1), np.float32(np.indices((9, 9)).T[None] / 4 - 1)
    columns, rows = np.moveaxis(np.rint(((grid + 1) * [2, 3] - 1) / 2).astype(int), -1, 0)
    c.expect("GridSample", [x, grid], np.pad(x[0], [(1, 1), (1, 1), (0, 0)])[rows + 1, columns + 1], mode=1)


@case("Softplus")
def _(c):
    c.expect("ElementWiseNeuron", [HALVES], np.logaddexp(0, HALVES), tolerance=(5e-3, 1e-4), operation=7)


@case("Power")
def _(c):
    small = HALVES.clip(-250, 250)
    c.expect("ElementWisePower", [small, c.constant(np.float32([2]))], small**2)
    bases = np.float32([-0.0, 0, 1e-7, 1e-3, 0.5, 1, 2, 9, -2, -0.5])[:, None]
    c.expect("ElementWisePower", [bases, exponents := np.float32([[0, 1, 2, 3, 4]])], bases**exponents)
    c.expect("ElementWisePower", [bases[:5], exponents := np.float32([[0.5, 30, 200]])], bases[:5] ** exponents)


@case("Exp")
def _(c):
    c.expect("ElementWiseExp", [x := HALVES.clip(None, 11)], np.exp(x))
    c.expect("ElementWiseUnary", [x], np.exp(x), operation=5)


@case("Atan")
def _(c):
    c.expect("ElementWiseAtan", [HALVES], np.arctan(HALVES))
    c.expect("ElementWiseUnary", [HALVES], np.arctan(HALVES), operation=2)


@case("large angle")
def _(c):
    for op, operation, function in (("Sin", 14, np.sin), ("Cos", 4, np.cos)):
        c.expect(f"ElementWise{op}", [HALVES], function(HALVES))
        c.expect("ElementWiseUnary", [HALVES], function(HALVES), operation=operation)


@case("Divide")
def _(c):
    divisors = np.where(np.abs(HALVES) > 2.0**-20, HALVES, 1)
    dividends = np.float16(divisors * 0.75).astype("float32")
    c.expect("ElementWiseDivide", [dividends, divisors], dividends / divisors)
    c.expect("ElementWiseBinary", [dividends, c.constant(np.float32([30000]))], dividends / 30000, operation=2)


@case("Divide of integers")
def _(c):
    c.expect("ElementWiseDivide", [x := np.arange(-9, 9, dtype="int32"), c.constant([4])], np.trunc(x / 4))


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


@case("LogSoftmax")
def _(c):
    masked = np.where(np.tri(8, 100), numbers(8, 100) / 16, np.float32(-60000))
    for x in (masked, masked[:, :65].clip(-1000), numbers(3, 1), numbers(2, 8000) / 8):
        c.expect("LogSoftmax", [x], log_softmax(x.astype(float)), axis=1, beta=1.0)


@case("Softmax")
def _(c):
    c.expect("Softmax", [x := numbers(2, 3, 7)], np.exp(log_softmax(x * -0.5)), beta=-0.5)
    scaled = c.builder.op("ElementWiseMultiply", [c.input(x), c.constant([-0.5])], x.shape)
    c.expect("Softmax", [scaled], np.exp(log_softmax(x * -0.5)))


@case("RmsNorm")
def _(c):
    for x in (numbers(2, 3, 4, 16), numbers(2, 12, 7, 3), numbers(1, 12, 3, 576)):
        weights = numbers(x.shape[-1]) / 50
        expected = weights * x / np.sqrt(np.mean(x * x, -1, keepdims=True))
        c.expect("RmsNorm", [x, c.constant(weights)], expected, axes=[3], epsilon=1e-6)


@case("broadcast before a norm")
def _(c):
    x, positions = numbers(2, 16, 64), numbers(1, 16, 64, seed=1)
    total = c.builder.op("ElementWiseAdd", [c.input(x), c.constant(positions)], x.shape)
    expected = (x + positions - (x + positions).mean(-1, keepdims=True)) / (x + positions).std(-1, keepdims=True)
    weights = c.constant(np.ones(64, "float32")), c.constant(np.zeros(64, "float32"))
    c.expect("LayerNorm", [total, *weights], expected, axes=[2], epsilon=1e-5)


@case("GroupNorm")
def _(c):
    groups = (x := numbers(2, 8, 4)).reshape(2, 8, 2, 2)
    expected = (groups - groups.mean((1, 3), keepdims=True)) / groups.std((1, 3), keepdims=True)
    operands = [x, c.constant(np.ones(4, "float32")), c.constant(np.zeros(4, "float32"))]
    c.expect("GroupNorm", operands, expected.reshape(x.shape), group=2, epsilon=1e-5)


@case("InstanceNorm")
def _(c):
    c.expect("InstanceNorm", [np.float32([[[[2048]]]]), c.constant([1.0]), c.constant([2.0])], [[[[2]]]], epsilon=1e-5)


@case("sum of integers")
def _(c):
    x = numbers(3, 16, dtype="int32") + np.int32([[2**25], [-(2**26)], [0]])
    c.expect("CumulativeSum", [x], x.cumsum(1), axis=1, exclusive=False, reverse=False)
    c.expect("ReduceSum", [x], x.sum(1), axes=[1], keep_dims=False)


@case("long Argmax")
def _(c):
    peaks = [38738, 69000]
    c.expect("Argmax", [np.float32(np.arange(70000) == np.c_[peaks])], peaks, "int32", axis=1, keep_dims=False)


@case("TransposeConv's strides")
def _(c):
    transpose_convolve(c, (1, 3, 3, 4, 2), (2, 2, 2, 2, 2), [1, 1, 2], [[0, 0]] * 3, [0, 0, 0])


@case("quantized ReduceMax")
def _(c):
    stored = c.quantized(x := numbers(16, 4, 1, 4), ONES)
    c.expect("ReduceMax", [stored], x.max((0, 2)), quantization=ONES, axes=[0, 2], keep_dims=False)


@case("change of scale")
def _(c):
    stored, finer = c.quantized(x := numbers(4, 6), ONES), qe.Quantization(0.5, 9)
    c.expect("Reshape", [stored], x.ravel(), quantization=finer)
    c.expect("Transpose", [stored], x.T, quantization=finer, perm=[1, 0])
    c.expect("StridedSlice", [stored], x, quantization=finer, ranges=[[0, 4, 1], [0, 6, 1]])


@case("quantized Softmax")
def _(c):
    x = numbers(4, 8) // 25
    c.expect("Softmax", [c.quantized(x, ONES)], np.exp(log_softmax(x)), quantization=qe.Quantization(1 / 200, 50))


@case("long CumulativeSum")
def _(c):
    c.expect("CumulativeSum", [x := np.ones(8000, "float32")], np.cumsum(x), axis=0, exclusive=False, reverse=False)


@case("quantized CumulativeSum")
def _(c):
    stored = c.quantized(x := numbers(8, 3) // 10, qe.Quantization(0.5, 20))
    c.expect("CumulativeSum", [stored], np.cumsum(x, 0), quantization=ONES, axis=0, exclusive=False, reverse=False)


@case("IsNan")
def _(c):
    c.expect("IsNan", [x := np.float32([1, np.inf, 1e6, np.nan])], np.isnan(x), bool)


def multiply(c, op, axis):
    """Add a layer whose weights have a scale for each index of an axis."""
    x, scales = numbers(4, 8) // 10, 2.0 ** np.arange(-7, 1)
    weights = numbers(8, 8) * np.float32(np.expand_dims(scales, 1 - axis))
    operands = [
        c.quantized(x, ONES),
        c.constant(weights, dtype="int8", quantization=qe.Quantization(scales, axis=axis)),
    ]
    expected = x @ (weights if op == "MatMul" else weights.T)
    c.expect(op, operands, expected, quantization=qe.Quantization(32.0), tolerance=(0, 32))


@case("MatMul")
def _(c):
    multiply(c, "MatMul", 1)


@case("FullyConnected")
def _(c):
    multiply(c, "FullyConnected", 1)


@case("Pad at the end")
def _(c):
    pads = [[0, 0], [0, 0], [0, 1], [0, 1]]
    c.expect("Pad", [x := numbers(1, 3, 7, 7)], np.pad(x, pads), scheme=0, pad_amount=pads)
    c.expect("Pad", [c.quantized(x, ONES)], np.pad(x, pads), quantization=ONES, scheme=0, pad_amount=pads)
    positive, pads = c.builder.op("Relu", [c.input(x := numbers(2, 8, 12, 16))], x.shape), [[0, 0]] * 3 + [[0, 2]]
    c.expect("Pad", [positive], np.pad(x, pads, constant_values=3), scheme=0, pad_amount=pads, pad_constant_value=3.0)


@case("Pad by the edge")
def _(c):
    pads = [[0, 0], [0, 0], [1, 2], [1, 2]]
    c.expect("Pad", [x := numbers(1, 3, 5, 5)], np.pad(x, pads, "edge"), scheme=3, pad_amount=pads)


def wide(*shape):
    """Integers that no float holds."""
    return numbers(*shape, dtype="int32") + 2**30


@case("StridedSlice")
def _(c):
    ranges = [[1, -1, -1], [0, 4, 1], [0, 2, 1], [0, 1, 1], [0, 2, 1]]
    c.expect("StridedSlice", [x := wide(2, 4, 2, 1, 2)], x[::-1], ranges=ranges)
    ranges = [[0, 2, 1], [0, 4, 2], [0, 9, 2], [0, 3, 1]]
    c.expect("StridedSlice", [x := wide(2, 4, 9, 3)], x[:, ::2, ::2], ranges=ranges)
    c.expect("StridedSlice", [x[0]], x[0, ::2, ::2], ranges=ranges[1:])


@case("TopK of integers")
def _(c):
    best(c, wide(2, 40) + np.arange(40, dtype="int32") * 100, 3)


def best(c, x, k):
    outputs = [{"shape": (len(x), k)}, {"shape": (len(x), k), "dtype": "uint32"}]
    values, indices = c.builder.op("TopK", [c.input(x)], outputs=outputs, params={"k": k})
    c.output(values, -np.sort(-x)[:, :k], (1e-3, 0))
    c.output(indices, np.argsort(-x)[:, :k])


@case("long TopK")
def _(c):
    x = numbers(1, 70000)
    x[0, [69999, 5, 35000, 65536]] = 500, 400, 300, 200
    best(c, x, 4)


def gather(c, table, indices, axis, is_constant=False):
    given = c.constant(indices) if is_constant else indices
    c.expect("Gather", [table, given], np.take(table, indices, axis), axis=axis)


@case("Gather into five axes")
def _(c):
    indices = np.arange(32, dtype="int32").reshape(2, 1, 1, 16)
    for is_constant in (False, True):
        gather(c, wide(32, 1), indices, 0, is_constant)


@case("Gather's indices")
def _(c):
    gather(c, numbers(2, 16, 64), np.int32(5), 1)
    gather(c, wide(5, 3), np.int32([-1, 0, -3]), 0)
    gather(c, numbers(2, 16, 64), np.uint32([5]), 1)
    gather(c, numbers(5, 3), np.int32([-1, 0, -3]), 0)


@case("Gather of short rows")
def _(c):
    for table in (numbers(100, 4), numbers(100, 16), wide(100, 2)):
        for is_constant in (False, True):
            gather(c, table, numbers(300, dtype="int32", seed=1), 0, is_constant)


@case("negative index")
def _(c):
    x, indices = numbers(3, 2), np.int32([[-1, 0], [1, -2]])
    c.expect("GatherElements", [x, indices], np.take_along_axis(x, indices, 0), axis=0)
    np.put_along_axis(scattered := x.copy(), indices, updates := -numbers(2, 2), 0)
    c.expect("ScatterElements", [x, indices, updates], scattered, axis=0)
    (scattered := x.copy())[*indices.T] = updates[0]
    c.expect("ScatterNd", [x, indices, updates[0]], scattered)


@case("GatherNd")
def _(c):
    c.expect("GatherNd", [x := wide(1, 4, 3, 2, 2), np.int32([[0, 1], [0, 3]])], x[0, [1, 3]])


@case("ReduceSum")
def _(c):
    c.expect("ReduceSum", [x := numbers(12, 16, 1, 2, 7, dtype="int32")], x.sum(0), axes=[0], keep_dims=False)


@case("Select")
def _(c):
    operands = numbers(2, 2, 3, 1, 1) > 50, numbers(1, 2, 1, 1, 3), -numbers(2, 1, 1, 1, 3)
    c.expect("ElementWiseSelect", operands, np.where(*operands), "float32")


@case("Scatter of bytes")
def _(c):
    c.expect("ScatterElements", [np.uint8([200, 1]), np.int32([0]), np.uint8([100])], [44, 1], axis=0, reduction=1)


@case("quantized Scatter")
def _(c):
    operands = [c.quantized([10, 20], ONES), np.int32([0]), c.quantized([50], qe.Quantization(0.5))]
    c.expect("ScatterElements", operands, [50, 20], quantization=ONES, axis=0)
