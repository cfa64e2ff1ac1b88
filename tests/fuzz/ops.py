"""The random steps of a chain. Each takes the draft, its last tensor's name and that value, and adds a node or a few.

A step may draw what is not valid: onnxruntime then refuses it, and another is drawn.
"""

import math

import numpy as np
from draft import require
from onnx import helper

# Each step with its weight, the kinds of dtype that it takes, and its ranks.
STEPS = []
ANY_RANK, WITH_AXES, IMAGES = range(7), range(1, 7), (3, 4, 4, 4, 5)


def step(weight, kinds="fiub", ranks=ANY_RANK):
    def register(function):
        STEPS.append((function, weight, kinds, ranks))
        return function

    return register


def _largest(value):
    return float(np.abs(value.astype(np.float64)).max())


def _indices(d, shape, extent, dtype=None):
    low = -extent if d.chance(0.4 * (d.opset >= 11)) else 0
    return np.asarray(d.numbers.integers(low, extent, shape), dtype or d.choice((np.int32, np.int64)))


@step(8, "f")
def activation(d, x, value):
    alpha, beta = d.maybe(d.choice((0.1, 1 / 6, 0.5, 2.0))), d.maybe(d.choice((0.25, 0.5, 1.5)))
    ops = "Relu Relu Relu LeakyRelu Elu Selu Celu Sigmoid Tanh HardSigmoid HardSwish Gelu Softplus Softsign Mish"
    op = d.choice([*ops.split(), "ThresholdedRelu", "Shrink", "Swish"])
    approximate = d.maybe("tanh")
    return d.node(op, x, alpha=alpha, beta=beta, gamma=beta, bias=alpha, lambd=beta, approximate=approximate)


@step(5, "f")
def function(d, x, value):
    ops = "Exp Log Sqrt Reciprocal Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Erf Floor Ceil Round"
    op = d.choice(ops.split())
    require(op != "Tan" or _largest(value) < 1.5)  # Beside a pole, rounding explains any value.
    return d.node(op, x)


@step(3)
def exact_function(d, x, value):
    if d.chance(0.1):
        return d.node(
            d.choice(("Dropout", "IsNaN", "IsInf")),
            x,
            detect_negative=d.flag(),
            detect_positive=d.flag(),
            seed=d.maybe(1),
        )
    return d.node(d.choice(("Abs", "Neg", "Sign", "Relu", "Identity", "Not", "BitwiseNot")), x)


@step(12, "fiu")
def arithmetic(d, x, value):
    op = d.choice(("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Sum", "Mean", "PRelu"))
    operands = [x, *(d.partner(x) for _ in range(1 + (op in ("Max", "Min", "Sum", "Mean") and d.chance(0.3))))]
    require(op not in ("Mul", "PRelu") or math.prod(_largest(d.values[name]) for name in operands) < 2**31)
    operands = operands[::-1] if d.chance(0.3) else operands
    shapes = [d.values[name].shape for name in operands]
    require(op != "PRelu" or np.broadcast_shapes(*shapes) == shapes[0])
    return d.node(op, *operands)


@step(3, "fiu")
def division(d, x, value):
    divisor = d.array(d.broadcasting_with(value.shape), value.dtype)
    operands = x, d.operand(np.where(divisor == 0, np.ones_like(divisor), divisor))
    if value.dtype.kind == "f" and d.chance(0.3):
        operands = operands[::-1]
    return d.node(d.choice(("Div", "Div", "Div", "Mod")), *operands, fmod=1 if value.dtype.kind == "f" else d.flag())


@step(1.5, "fi")
def power(d, x, value):
    exponents = (2, 2, 3, 1, 0) if value.dtype.kind == "i" else (2, 2, 3, 0.5, -1, -0.5, 1.5, 1, 0)
    require(value.dtype.kind == "f" or _largest(value) < 1000)
    return d.node("Pow", x, d.operand(np.asarray(d.choice(exponents), value.dtype), 0.8))


@step(2, "fiu")
def clip(d, x, value):
    bounds = np.sort(d.array((2,), value.dtype))
    low, high = (d.maybe(float(bound) if d.opset < 11 else d.operand(bound, 0.85), 0.8) for bound in bounds)
    return d.node("Clip", x, min=low, max=high) if d.opset < 11 else d.node("Clip", x, low, high)


@step(4)
def comparison(d, x, value):
    return d.node(d.choice(("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")), x, d.partner(x))


@step(4, "b")
def logic(d, x, value):
    return d.node(d.choice(("And", "Or", "Xor")), x, d.partner(x))


@step(0.5, "iu")
def bitwise(d, x, value):
    return d.node(d.choice(("BitwiseAnd", "BitwiseOr", "BitwiseXor")), x, d.partner(x))


@step(4)
def where(d, x, value):
    if value.dtype == bool:
        dtype = d.choice((np.float32, np.float32, np.int32, np.int64))
        return d.node("Where", x, *(d.operand(d.array(d.broadcasting_with(value.shape), dtype)) for _ in range(2)))
    condition = d.operand(d.array(d.broadcasting_with(value.shape), bool))
    return d.node("Where", condition, *d.sample([x, d.partner(x)], 2))


@step(5)
def cast(d, x, value):
    common = (np.float32, np.float32, np.float32, np.int32, np.int32, np.int64, np.int64, bool, np.uint8, np.float16)
    dtype = np.dtype(d.choice((*common, d.choice((np.int8, np.int16, np.uint16, np.uint32, np.float64)))))
    if value.dtype.kind == "f" and dtype.kind in "iu":  # Beyond the type's range, the result is undefined.
        require(np.iinfo(dtype).min <= float(value.min()) and float(value.max()) * 1.01 <= np.iinfo(dtype).max)
    return d.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype), saturate=d.maybe(0, 0.1))


@step(7, "fiub")
def reduction(d, x, value):
    op = d.choice(("Sum", "Sum", "Mean", "Mean", "Max", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"))
    if value.dtype.kind != "f":  # The CPU provider sums some integers as floats.
        sizes = np.abs(value.astype(np.float64))
        bounds = {"Prod": np.log2(np.maximum(sizes, 1)).sum() < 24, "SumSquare": (sizes**2).sum() < 2**24}
        require(op in ("Max", "Min") or (op not in ("L2", "LogSumExp") and bounds.get(op, sizes.sum() < 2**24)))
    op = "LogSum" if op == "LogSumExp" and d.chance(0.3) else op
    axes = d.axes(value.ndim) if d.chance(0.85) else None
    return d.node(f"Reduce{op}", x, axes=axes, keepdims=d.flag(), noop_with_empty_axes=d.maybe(1, 0.1))


@step(2, "fiu", WITH_AXES)
def arg_extreme(d, x, value):
    op = d.choice(("ArgMax", "ArgMin"))
    return d.node(op, x, axis=d.maybe(d.axis(value.ndim), 0.9), keepdims=d.flag(), select_last_index=d.maybe(1, 0.2))


@step(1.5, "fi", WITH_AXES)
def top_k(d, x, value):
    axis = d.choice((-1, d.axis(value.ndim)))
    k = [d.randint(1, min(value.shape[axis], 10))]
    is_sorted = d.flag() if k == [1] else d.maybe(1)  # Otherwise any order is right.
    return d.node("TopK", x, K=k, axis=axis, largest=d.flag(), sorted=is_sorted, count=2, moves=True)


@step(1.5, "fi", WITH_AXES)
def cumulative_sum(d, x, value):
    require(_largest(value) * max(value.shape) < 2**31)
    axis = np.asarray(d.axis(value.ndim), d.choice((np.int32, np.int64)))
    return d.node("CumSum", x, axis=axis, exclusive=d.flag(), reverse=d.flag())


@step(3, "f", WITH_AXES)
def softmax(d, x, value):
    return d.node(
        d.choice(("Softmax", "Softmax", "Softmax", "LogSoftmax", "Hardmax")), x, axis=d.maybe(d.axis(value.ndim))
    )


@step(1.5, "f", WITH_AXES)
def masked_softmax(d, x, value):
    require(d.stored is None and value.dtype == np.float32)
    keep = d.array((*d.broadcasting_with(value.shape[:-1]), value.shape[-1]), bool)
    keep[..., 0] = True
    low = d.constant(d.choice((-np.inf, np.finfo(np.float32).min, -1e9, -1e4)), np.float32)
    if d.chance(0.5):
        masked = d.add("Where", [d.operand(keep), x, low], {})
    else:
        masked = d.add("Add", [x, *d.add("Where", [d.operand(keep), d.constant(0, np.float32), low], {})], {})
    return d.node("Softmax", *masked, axis=-1)


@step(2.5, "f", WITH_AXES)
def layer_norm(d, x, value):
    op, axis = d.choice(("LayerNormalization", "RMSNormalization")), d.choice((-1, -1, d.axis(value.ndim)))
    scale, bias = (d.operand(d.array(value.shape[axis:], value.dtype, 1), 0.9) for _ in range(2))
    bias = d.maybe(bias) if op == "LayerNormalization" else None
    epsilon, count = d.maybe(d.choice((1e-6, 1e-3, 0.5))), 3 if op == "LayerNormalization" and d.chance(0.05) else 1
    return d.node(op, x, scale, bias, axis=axis, epsilon=epsilon, stash_type=d.maybe(1, 0.2), count=count)


@step(2.5, "f", (2, *IMAGES))
def channel_norm(d, x, value):
    op, channels = d.choice(("Batch", "Instance", "Group")), value.shape[1]
    require(op != "Group" or d.opset >= 21)
    require(op != "Instance" or math.prod(value.shape[2:]) > 1)  # For one element, the CPU provider is itself off.
    parameters = [d.array((channels,), value.dtype, 1) for _ in range(3 if op == "Batch" else 2)]
    parameters += [np.abs(parameters[0]) + 0.25] if op == "Batch" else []
    groups = d.choice([count for count in range(1, channels + 1) if channels % count == 0])
    operands, epsilon = (d.operand(each, 0.95) for each in parameters), d.maybe(d.choice((1e-3, 0.5)))
    is_training = op == "Batch" and d.opset >= 14 and d.chance(0.1)
    options = {"training_mode": int(is_training), "momentum": d.maybe(0.5), "stash_type": d.maybe(1, 0.2)}
    count = 3 if is_training else 1
    return d.node(f"{op}Normalization", x, *operands, num_groups=groups, epsilon=epsilon, count=count, **options)


@step(1, "f", WITH_AXES)
def other_norm(d, x, value):
    if value.ndim == 4 and d.chance(0.6):
        alpha, beta, bias = (d.maybe(d.choice(each)) for each in ((0.01, 0.5), (0.5, 1.0), (0.5, 2.0)))
        return d.node("LRN", x, size=d.choice((1, 3, 5)), alpha=alpha, beta=beta, bias=bias)
    return d.node("LpNormalization", x, axis=d.maybe(d.axis(value.ndim)), p=d.choice((None, 1, 2)))


@step(5, "fi", WITH_AXES)
def matrix_product(d, x, value):
    is_left, batch = d.chance(0.8), d.broadcasting_with(value.shape[:-2]) if d.chance(0.5) else ()
    inner = value.shape[-1 if is_left or value.ndim == 1 else -2]
    shape = (inner,) if d.chance(0.12) else (*batch, *(inner, d.extent())[:: 1 if is_left else -1])
    require(_largest(value) * inner < 2**30 and math.prod(shape) < 100_000)
    other = d.operand(d.array(shape, value.dtype, 1), 0.6, channels=len(shape) - 1)
    return d.node("MatMul", *((x, other) if is_left else (other, x)))


@step(2, "f", (2,))
def gemm(d, x, value):
    flips, columns = (d.flag(), d.flag()), d.extent()
    rows, inner = value.shape[:: -1 if flips[0] else 1]
    require(inner < 5000)
    weights = d.array((inner, columns)[:: -1 if flips[1] else 1], value.dtype, 1)
    weights = d.operand(weights, 0.8, channels=0 if flips[1] else 1)
    if d.chance(0.6):
        bias = d.bias(d.array((columns,), value.dtype, 1), x, weights)
    else:
        bias = d.maybe(d.operand(d.array(d.choice(((), (1, columns), (rows, 1), (rows, columns))), value.dtype, 1)))
    alpha, beta = d.maybe(0.5, 0.2), d.maybe(2.0, 0.2)
    return d.node("Gemm", x, weights, bias, transA=flips[0], transB=flips[1], alpha=alpha, beta=beta)


@step(1, "f", (2, 3, 4))
def einsum(d, x, value):
    equations = {
        2: ("ij,jk->ik", "ij,kj->ik", "ij,ij->i", "ij,jk->ki"),
        3: ("bij,bjk->bik", "bij,bkj->bik", "bij,jk->bik", "bij,bik->bjk"),
        4: (
            "bhij,bhjk->bhik",
            "bhij,bhkj->bhik",
            "bihj,bkhj->bhik",
            "bhij,bjhk->bihk",
            "bhwc,hkc->bhwk",
            "bhwc,wkc->bhwk",
        ),
    }
    equation = d.choice(equations[value.ndim])
    first, second = equation.split("->")[0].split(",")
    extents = {"k": d.choice((1, 3, 8))} | dict(zip(first, value.shape, strict=True))
    return d.node("Einsum", x, d.operand(d.array([extents[at] for at in second], value.dtype, 1)), equation=equation)


def _window(d, rank):
    def each(*choices):
        return [d.choice(choices)] * rank if d.chance(0.5) else [d.choice(choices) for _ in range(rank)]

    kernel, window = each(1, 2, 2, 3, 3, 3, 4, 5), dict.fromkeys(("auto_pad", "pads", "dilations"))
    if d.chance(0.2):
        window["auto_pad"] = d.choice(("SAME_UPPER", "SAME_LOWER", "VALID"))
    else:
        pads = d.choice(([size // 2 for size in kernel] * 2, [d.randrange(size) for size in kernel * 2]))
        window |= {"pads": d.maybe(pads, 0.7), "dilations": d.maybe(each(1, 2, 2, 3), 0.2)}
    return kernel, window | {"strides": d.maybe(each(1, 2, 2, 3, 4), 0.6)}


def _groups(d, channels):
    return d.choice((1, 1, channels, d.choice([count for count in range(1, channels + 1) if channels % count == 0])))


@step(6, "f", IMAGES)
def convolution(d, x, value):
    (kernel, window), groups = _window(d, value.ndim - 2), _groups(d, value.shape[1])
    if window.get("pads") and d.chance(0.15):
        window["pads"] = [d.randrange(5) for _ in window["pads"]]
    shape = (groups * d.choice((1, 1, 2, 3, 8)), value.shape[1] // groups, *kernel)
    require(math.prod(shape) < 20_000)
    weights = d.operand(d.array(shape, value.dtype, 0.5), 0.85, channels=0)
    bias = d.maybe(d.bias(d.array(shape[:1], value.dtype, 1), x, weights))
    return d.node("Conv", x, weights, bias, group=groups, kernel_shape=d.maybe(kernel), **window)


@step(3, "f", IMAGES)
def transposed_convolution(d, x, value):
    (kernel, window), groups = _window(d, value.ndim - 2), _groups(d, value.shape[1])
    shape, strides = (value.shape[1], d.choice((1, 1, 2, 3, 8)), *kernel), window["strides"] or [1] * len(kernel)
    require(math.prod(shape) < 20_000 and value.size * math.prod(strides) < 30_000)
    if d.chance(0.1):
        sides = zip(value.shape[2:], strides, kernel, strict=True)
        window = {"strides": strides, "output_shape": [(n - 1) * s + k - d.randrange(k) for n, s, k in sides]}
    else:
        window["output_padding"] = d.maybe([d.randrange(stride) for stride in strides])
    weights = d.operand(d.array(shape, value.dtype, 0.5), 0.85, channels=1 if groups == 1 else None)
    bias = d.maybe(d.bias(d.array((shape[1] * groups,), value.dtype, 1), x, weights))
    return d.node("ConvTranspose", x, weights, bias, group=groups, kernel_shape=d.maybe(kernel), **window)


@step(5, "f", IMAGES)
def pool(d, x, value):
    op = d.choice(("MaxPool", "MaxPool", "MaxPool", "AveragePool", "AveragePool", "AveragePool", "LpPool"))
    if d.chance(0.15):
        return d.node(f"Global{op}", x, p=d.maybe(1))
    kernel, window = _window(d, value.ndim - 2)
    # With a window larger than the input, or a stride larger than a SAME window, runtimes disagree.
    spans = (np.array(kernel) - 1) * (window.get("dilations") or 1) + 1
    require(np.all(spans <= value.shape[2:]) and (not window["auto_pad"] or np.all(spans >= (window["strides"] or 1))))
    options = {"ceil_mode": None if window["auto_pad"] else d.maybe(1, 0.25), "count_include_pad": d.flag()}
    options["storage_order"] = d.maybe(1, 0.1)
    count = 2 if op == "MaxPool" and d.chance(0.05) else 1
    return d.node(op, x, kernel_shape=kernel, p=d.maybe(1), count=count, moves=op == "MaxPool", **options, **window)


@step(4, "fu", (2, *IMAGES))
def resize(d, x, value):
    axes = list(range(2 if value.ndim > 2 else 0, value.ndim)) if d.chance(0.9) else [1, value.ndim - 1]
    factors = [d.choice((2, 2, 2, 3, 4, 0.5, 0.5, 1, 1.5, 0.7)) for _ in axes]
    factors = factors[:1] * len(axes) if d.chance(0.6) else factors
    scales = np.ones(value.ndim, np.float32)
    scales[axes] = factors
    listed = d.maybe(axes, 0.2) if d.opset >= 18 else None
    sizes = np.maximum(1, scales * value.shape).astype(np.int64)
    target = {"scales": scales[listed or ...]} if d.chance(0.5) else {"sizes": sizes[listed or ...]}
    mode = d.choice((None, "nearest", "linear", "linear", "linear", "cubic")) if value.dtype.kind == "f" else None
    transformations = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric")
    options = {
        "coordinate_transformation_mode": d.maybe(d.choice(transformations[: 4 + (d.opset >= 19)]), 0.8),
        "nearest_mode": d.maybe(d.choice(("floor", "floor", "ceil", "round_prefer_ceil"))),
        "antialias": d.maybe(1, 0.1),
        "cubic_coeff_a": d.maybe(-0.5, 0.2),
        "exclude_outside": d.maybe(1, 0.2 * (mode == "cubic")),
        "keep_aspect_ratio_policy": d.maybe(d.choice(("not_larger", "not_smaller")), 0.2 * bool(listed)),
    }
    if d.opset >= 11 and listed is None and d.chance(0.05):
        region = np.float32([[0] * value.ndim, [1] * value.ndim])
        region[:, axes] = np.c_[list(d.choice(((0.25, 0.75), (0, 1), (-0.3, 1.3))))]
        options |= {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": region.ravel()}
        target = {"sizes": sizes, "extrapolation_value": d.maybe(2.0)}
    if d.opset in (11, 12):  # These inputs cannot be left out yet.
        options, target = {"roi": np.float32([])} | options, {"scales": np.float32([])} | target
    return d.node("Resize", x, mode=mode, axes=listed, moves=True, **target, **options)


@step(0.7, "f", (4,))
def grid_sample(d, x, value):
    grid = d.operand(d.array((len(value), d.randint(1, 6), d.randint(1, 6), 2), value.dtype, 0.7))
    mode, padding = (
        d.choice((None, None, "nearest", "cubic" if d.opset >= 20 else "bicubic")),
        d.choice((None, "border", "reflection")),
    )
    return d.node("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=d.flag())


@step(1.5, ranks=(4,))
def depth_and_space(d, x, value):
    op = d.choice(("DepthToSpace", "SpaceToDepth"))
    return d.node(op, x, blocksize=d.choice((2, 2, 3, 4)), mode=d.maybe("CRD"), moves=True)


@step(5, ranks=WITH_AXES)
def pad(d, x, value):
    mode = d.choice((None, None, "constant", "reflect", "edge", "wrap" if d.opset >= 19 else None))
    is_constant, axes = mode in (None, "constant"), d.maybe(d.axes(value.ndim), 0.2 * (d.opset >= 18))
    amounts = (0, 0, 1, 1, 2, 3, -1 if is_constant and d.chance(0.3) else 0)
    padded = [d.chance(0.8 if axis >= value.ndim - 2 else 0.2) for axis in axes or range(value.ndim)]
    pads = [d.choice(amounts) * is_padded for is_padded in padded * 2]
    filling = d.maybe(d.operand(d.array((), value.dtype), 0.9), 0.4 * is_constant)
    if d.opset < 11:
        return d.node("Pad", x, pads=pads, mode=mode, value=d.maybe(1.5), moves=True)
    return d.node("Pad", x, None, filling, pads=pads, axes=axes, mode=mode, moves=True)


@step(5)
def reshape(d, x, value):
    shape, left = [], value.size
    for _ in range(d.choice((0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5))):
        shape.append(d.choice([extent for extent in range(1, 65) if left % extent == 0]))
        left //= shape[-1]
    shape.insert(d.randint(0, len(shape)), d.choice((left, -1)))
    shape = [0 if value.shape[at : at + 1] == (n,) and d.chance(0.3) else n for at, n in enumerate(shape)]
    return d.node("Reshape", x, shape=shape, allowzero=d.maybe(1, 0.2 * (0 not in shape)), moves=True)


@step(4)
def change_rank(d, x, value):
    op = d.choice(("Flatten", "Squeeze", "Unsqueeze", "Unsqueeze"))
    if op == "Unsqueeze":
        axes = [d.axis(value.ndim + 1)] if d.chance(0.8) else d.sample(range(value.ndim + 2), 2)
    else:
        axes = d.maybe([at for at, extent in enumerate(value.shape) if extent == 1 and d.chance(0.7)] or None, 0.8)
    return d.node(op, x, axes=axes, axis=d.randint(-value.ndim * (d.opset >= 11), value.ndim), moves=True)


@step(6, ranks=range(2, 7))
def transpose(d, x, value):
    return d.node("Transpose", x, perm=d.maybe(d.sample(range(value.ndim), value.ndim), 0.9), moves=True)


@step(5, ranks=WITH_AXES)
def slice_(d, x, value):
    axes, bounds = d.axes(value.ndim), []
    for extent in (value.shape[axis] for axis in axes):
        stride, (low, high) = d.choice((1, 1, 1, 1, 2, 3, -1, -2)), sorted(d.randrange(extent) for _ in range(2))
        if stride > 0:
            bounds.append((d.choice((0, low, low - extent)), d.choice((high + 1, extent, 2**63 - 1)), stride))
        else:
            bounds.append((d.choice((-1, high, extent)), d.choice((low - 1 - extent, -(2**63) + 1)), stride))
    starts, ends, steps = map(list, zip(*bounds, strict=True))
    steps = d.maybe(steps) if set(steps) == {1} else steps
    return d.node("Slice", x, starts=starts, ends=ends, axes=axes, steps=steps, moves=True)


@step(2, ranks=WITH_AXES)
def split(d, x, value):
    axis, count = d.axis(value.ndim), d.choice((2, 2, 3))
    require(value.shape[axis] >= count)
    sizes = np.diff([0, *sorted(d.sample(range(1, value.shape[axis]), count - 1)), value.shape[axis]]).tolist()
    how = d.choice(({"split": sizes}, {"num_outputs": count}))
    return d.node("Split", x, axis=axis, count=count, moves=True, **how)


@step(4, ranks=WITH_AXES)
def concat(d, x, value):
    axis, parts = d.axis(value.ndim), [x]
    for _ in range(d.choice((1, 1, 2))):
        shape = list(value.shape)
        shape[axis] = d.choice((1, 2, 5, shape[axis]))
        other = d.array(shape, value.dtype) if d.chance(0.8) else np.zeros(shape, value.dtype)
        parts.append(x if d.chance(0.2) else d.operand(other))
    return d.node("Concat", *d.sample(parts, len(parts)), axis=axis)


@step(3)
def repeat(d, x, value):
    if value.ndim and d.chance(0.5):
        return d.node("Tile", x, repeats=[d.choice((1, 1, 2, 3)) for _ in value.shape], moves=True)
    shape = [d.choice((1, extent if extent > 1 else d.choice((2, 5)))) for extent in value.shape]
    return d.node("Expand", x, shape=[d.choice((1, 3))] * (not shape or d.chance(0.3)) + shape, moves=True)


@step(5, ranks=WITH_AXES)
def gather(d, x, value):
    axis, shape = d.axis(value.ndim), [d.choice((1, 2, 3, 16)) for _ in range(d.choice((0, 0, 1, 1, 1, 2, 2, 3, 4)))]
    return d.node("Gather", x, d.operand(_indices(d, shape, value.shape[axis])), axis=axis, moves=True)


@step(1, "i", range(5))
def look_up(d, x, value):
    require(_largest(value) < 400)
    # Rounding may pick another of nearly equal floats, or the next integer, and that index must be valid too.
    longest = max(extent for name in d.results for extent in (1, *d.values[name].shape))
    rows = max(int(_largest(value)), longest) + d.randint(2, 4)
    if d.chance(0.3):
        pair = d.array((2,), d.choice((np.float32, np.int64)))
        return d.node("OneHot", x, depth=np.int64(rows), values=pair, axis=d.maybe(d.axis(value.ndim + 1)))
    return d.node("Gather", d.operand(d.array((rows, d.extent()), np.float32), 0.8), x, moves=True)


@step(3, ranks=WITH_AXES)
def by_elements(d, x, value):
    axis = d.axis(value.ndim)
    shape = [extent if d.chance(0.8) else d.randint(1, extent) for extent in value.shape]
    shape[axis] = d.randint(1, value.shape[axis])
    if d.chance(0.5):
        return d.node("GatherElements", x, d.operand(_indices(d, shape, value.shape[axis])), axis=axis, moves=True)
    reduction = d.choice((None, None, "add", "mul", "max", "min")) if d.opset >= 18 else None
    if reduction in (None, "mul"):  # No element may be written twice, and a product must not overflow.
        order = d.numbers.random([*shape[: axis % value.ndim], value.shape[axis], *shape[axis % value.ndim + 1 :]])
        indices = np.take(order.argsort(axis), range(shape[axis]), axis) - value.shape[axis] * d.chance(0.3)
    else:
        indices = _indices(d, shape, value.shape[axis])
    updates = d.array(shape, value.dtype, None if value.dtype.kind == "f" else 100)
    require(_largest(value) < 2**24)
    return d.node("ScatterElements", x, d.operand(indices), d.operand(updates), axis=axis, reduction=reduction)


@step(2.5, ranks=WITH_AXES)
def by_coordinates(d, x, value):
    gathers = d.chance(0.5)
    batch = int(gathers and value.ndim > 1 and d.opset >= 12 and d.chance(0.3))
    extents = value.shape[batch : d.randint(batch + 1, value.ndim)]
    shape = (*value.shape[:batch], *(d.randint(1, 3) for _ in range(d.choice((0, 1, 1, 2)))))
    places = d.numbers.choice(math.prod(extents), shape, replace=gathers or math.prod(shape) > math.prod(extents))
    indices = np.stack(np.unravel_index(places, extents), -1) - np.multiply(extents, d.chance(0.3))
    if gathers:
        return d.node("GatherND", x, d.operand(indices), batch_dims=batch or None, moves=True)
    require(math.prod(shape) <= math.prod(extents) and _largest(value) < 2**24)
    updates = d.array((*shape, *value.shape[len(extents) :]), value.dtype, None if value.dtype.kind == "f" else 100)
    reduction = d.choice((None, None, "add", "mul", "max", "min")) if d.opset >= 18 else None
    return d.node("ScatterND", x, d.operand(indices), d.operand(updates), reduction=reduction)


@step(0.7, ranks=range(2, 7))
def triangle(d, x, value):
    return d.node("Trilu", x, k=d.maybe(np.int64(d.randint(-2, 2))), upper=d.flag(), moves=True)


@step(0.7, "f", (3,))
def recurrence(d, x, value):
    op, direction = d.choice(("LSTM", "LSTM", "GRU", "RNN")), d.choice((None, "reverse", "bidirectional"))
    require(len(value) <= 6 and value.shape[2] <= 100 and d.stored is None)
    ways, hidden, batch = 1 + (direction == "bidirectional"), d.choice((1, 3, 8)), value.shape[1]
    rows = hidden * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    shapes = (rows, value.shape[2]), (rows, hidden), (2 * rows,), (batch, hidden)
    w, r, bias, state = (d.array((ways, *shape), value.dtype, 0.5) for shape in shapes)
    options = {
        "B": d.maybe(bias),
        "sequence_lens": d.maybe(d.numbers.integers(1, len(value) + 1, batch, np.int32), 0.1),
        "initial_h": d.maybe(state),
        "initial_c": d.maybe(state),
        "P": d.maybe(d.array((ways, 3 * hidden), value.dtype, 0.5), 0.1),
        "clip": d.maybe(0.5, 0.1),
        "input_forget": d.maybe(1, 0.1),
        "linear_before_reset": d.flag(),
        "layout": d.maybe(0, 0.1),  # The CPU provider has no other.
    }
    gates = {"LSTM": 3, "GRU": 2, "RNN": 1}[op] * ways
    options["activations"] = d.maybe([d.choice(("Tanh", "Sigmoid", "HardSigmoid"))] * gates, 0.15)
    options |= {"activation_alpha": d.maybe([0.3] * gates), "activation_beta": d.maybe([0.4] * gates)}
    return d.node(op, x, W=w, R=r, hidden_size=hidden, direction=direction, count=2 + (op == "LSTM"), **options)


@step(1, "f", (3, 4))
def attention(d, x, value):
    batch, heads, length, size = (
        value.shape if value.ndim == 4 else (len(value), _groups(d, value.shape[2]), *value.shape[1:])
    )
    size, shared, keys = size // heads if value.ndim == 3 else size, _groups(d, heads), d.choice((length, 1, 5))
    require(d.opset >= 23 and d.stored is None and batch * heads * length * keys < 5000 and size <= 100)
    require(_largest(value) * math.sqrt(size) < 10_000)  # Half precision must hold the scores too.
    shape = (batch, shared, keys, size) if value.ndim == 4 else (batch, keys, shared * size)
    k, v = (d.operand(d.array(shape, value.dtype, 1), 0.2) for _ in range(2))
    past = d.choice((0, 0, 3))
    cache = [d.operand(d.array((batch, shared, past, size), value.dtype, 1), 0.2) for _ in range(2) if past]
    mask = d.array((length, past + keys), d.choice((bool, value.dtype)), 1)
    mask[:, 0] = 1
    options = {
        # For one query after a cache, the CPU provider departs from ONNX: it hides none of the new keys.
        "is_causal": None if past and length == 1 < keys else d.flag(),
        "scale": d.maybe(0.3),
        "softcap": d.maybe(2.0, 0.2),
        "softmax_precision": d.maybe(1, 0.1),
    }
    options |= {"q_num_heads": heads, "kv_num_heads": shared} if value.ndim == 3 else {}
    scores = d.maybe(d.choice((0, 3)), 0.3) if past else None
    count = 1 + len(cache) + (scores is not None)
    return d.node(
        "Attention", x, k, v, d.maybe(d.operand(mask)), *cache, qk_matmul_output_mode=scores, count=count, **options
    )


@step(1, "f", (3, 4))
def rotary_embedding(d, x, value):
    heads = _groups(d, value.shape[2]) if value.ndim == 3 else None
    size, places = value.shape[-1] // (heads or 1), (len(value), value.shape[-2])
    turned = d.maybe(2 * d.randint(1, max(1, size // 2)), 0.3)
    require(size % 2 == 0)
    positions = d.maybe(d.operand(d.numbers.integers(0, 9, places)))
    angles = d.array((*((9,) if positions else places), (turned or size) // 2), value.dtype, 3)
    tables = (d.operand(np.float16(wave(angles)).astype(value.dtype)) for wave in (np.cos, np.sin))
    options = {"interleaved": d.flag(), "num_heads": heads, "rotary_embedding_dim": turned}
    return d.node("RotaryEmbedding", x, *tables, positions, **options)


@step(0.7, "f", (4,))
def regions(d, x, value):
    count, sides = d.randint(1, 3), [d.randint(1, 3), d.randint(1, 3)]
    corners = np.sort(d.numbers.random((count, 2, 2)), 1) * (np.array(value.shape[:1:-1]) - 1)
    boxes, images = np.float16(corners.reshape(count, 4)).astype(value.dtype), d.numbers.integers(0, len(value), count)
    options = {
        "spatial_scale": d.maybe(0.5),
        "pooled_shape": sides,
        "output_height": sides[0],
        "output_width": sides[1],
    }
    if d.chance(0.3):
        return d.node("MaxRoiPool", x, d.operand(np.c_[images, boxes].astype(value.dtype)), **options)
    options |= {"mode": d.maybe("max", 0.2), "sampling_ratio": d.maybe(d.randint(1, 2), 0.7)}
    options["coordinate_transformation_mode"] = d.maybe("output_half_pixel")
    return d.node("RoiAlign", x, d.operand(boxes), d.operand(images), **options)


@step(0.5, "f", (2,))
def spectrum(d, x, value):
    length = d.choice((4, 8, 16))
    require(value.shape[1] >= length and d.stored is None)
    signal, window = d.node("Reshape", x, shape=[*value.shape, 1]), d.maybe(d.array((length,), value.dtype, 1))
    sizes = {"frame_step": np.int64(d.choice((2, 3, length))), "frame_length": np.int64(length)}
    return d.node("STFT", signal, window=window, onesided=d.flag(), **sizes)


@step(8, "iu", range(2, 5))
def integer_layer(d, x, value):
    """Add one of the ops that take stored bytes, with their zero points and scales."""
    require(value.itemsize == 1 and value.shape[-1] <= 100)
    is_product, attributes = value.ndim == 2 or d.chance(0.3), {}
    if is_product:
        shape = (value.shape[-1], d.extent())
    else:
        (kernel, attributes), groups = _window(d, value.ndim - 2), _groups(d, value.shape[1])
        shape, attributes["group"] = (groups * d.choice((1, 3)), value.shape[1] // groups, *kernel), groups
        attributes["kernel_shape"] = d.maybe(kernel)
    # On some processors, the CPU provider saturates the products of larger weights.
    weights = d.array(shape, d.choice((value.dtype, np.int8)), 60)
    zeros = [d.constant(d.choice((0, 3, 100)), value.dtype), d.constant(d.choice((0, 0, 5)), weights.dtype)]
    weights, op = d.operand(weights, 0.85), "MatMul" if is_product else "Conv"
    if d.chance(0.3):
        return d.node(f"{op}Integer", x, weights, *zeros, **attributes)
    scales = [d.constant(each, np.float32) for each in (0.02, 0.01, 0.03 * math.sqrt(math.prod(shape[1:])))]
    bias = None if is_product else d.maybe(d.constant(d.array(shape[:1], np.int32, 300)))
    operands = x, scales[0], zeros[0], weights, scales[1], zeros[1], scales[2], d.constant(60, value.dtype), bias
    return d.node(f"QLinear{op}", *operands, **attributes)


@step(1, "f")
def quantization(d, x, value):
    """Quantize and dequantize by itself, with a scale for the tensor, for each index of an axis, or for each block."""
    require(d.stored is None and value.dtype == np.float32)
    if d.chance(0.15):
        return d.node("DynamicQuantizeLinear", x, count=3)
    stored = d.choice((np.uint8, np.int8, *(np.uint16, np.int16) * (d.opset >= 21)))
    axis, shape, block = d.axis(value.ndim) if d.opset >= 13 and d.chance(0.4) else None, (), None
    if axis is not None:
        block, shape = d.maybe(2, 0.3 * (d.opset >= 21)), list(value.shape)
        shape[axis] = -(-shape[axis] // (block or 1))
        shape = shape if block else [shape[axis]]
    scale = d.constant(d.numbers.uniform(0.5, 2, shape) * max(_largest(value), 0.01) / np.iinfo(stored).max, np.float32)
    zero = d.maybe(d.constant(d.numbers.integers(0, 9, shape), stored), 0.8)
    code = None if zero else helper.np_dtype_to_tensor_dtype(np.dtype(stored))
    layout = {"axis": axis, "block_size": block}
    steps = d.node(
        "QuantizeLinear", x, scale, zero, output_dtype=code, precision=d.maybe(1, 0.1), saturate=d.flag(), **layout
    )
    result = d.maybe(1, 0.2)
    return steps if d.chance(0.3) else d.node("DequantizeLinear", steps, scale, zero, output_dtype=result, **layout)
