"""Draws every ordered pair of the nodes that real models are made of, in the forms that exporters write.

QNN merges neighbouring nodes, and most of its faults lie in those merges. Random chains meet any one pair too rarely.
"""

import itertools
import random

import numpy as np
from chains import Chain, Invalid
from draft import Draft, require
from generate import BATCH

_OPSET = 21
_SHAPES = ((1, 4, 8, 8), (2, 3, 6, 10), (1, 32, 4, 16), (1, 8, 1, 16), (1, 16, 7, 7), (1, 16, 32), (2, 5, 12), (8, 32))
_TYPES = (np.float32, np.float32, np.float32, np.float16, np.uint8, np.int8, np.uint16, np.uint16)
_BROADCASTS = {
    "scalar": lambda shape: (),
    "channels": lambda shape: (shape[1], *[1] * (len(shape) - 2)),
    "columns": lambda shape: shape[-1:],
    "rows": lambda shape: (shape[-2], 1),
    "all": lambda shape: shape,
}
# Each unit is a function of the draft, the tensor's name and its shape, with the further arguments that it takes.
UNITS = []


def unit(*choices):
    def register(function):
        UNITS.extend((function, arguments) for arguments in itertools.product(*choices))
        return function

    return register


def operand(d, x, shape, is_constant=True, **options):
    return d.operand(d.array(shape, d.values[x].dtype, 0.5), is_constant, **options)


def _sides(shape, value):
    require(len(shape) > 2)
    return [value] * (len(shape) - 2)


@unit(("Add", "Mul", "Sub", "Div", "Max", "Min"), ("scalar", "channels", "columns"), [True])
@unit(("Add", "Mul", "Sub"), ("columns", "rows", "all"), [False])
def arithmetic(d, x, shape, op, broadcast, is_constant):
    operands = x, operand(d, x, _BROADCASTS[broadcast](shape), is_constant)
    return d.node(op, *(operands[::-1] if d.chance(0.25) else operands))


@unit(("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Gelu", "HardSwish"))
@unit(("Neg", "Exp", "Reciprocal", "Softmax", "GlobalAveragePool"))
def function(d, x, shape, op):
    return d.node(op, x)


@unit()
def square(d, x, shape):
    return d.node("Mul", x, x)


@unit()
def clip(d, x, shape):
    return d.node("Clip", x, *(d.constant(bound, d.values[x].dtype) for bound in (-0.5, 1)))


@unit()
def prelu(d, x, shape):
    return d.node("PRelu", x, operand(d, x, _BROADCASTS["channels"](shape)))


@unit((True, False))
def where(d, x, shape, is_constant):
    condition = d.operand(d.array(shape[-d.randint(1, 2) :], bool), is_constant)
    return d.node("Where", condition, *d.sample([x, operand(d, x, ())], 2))


@unit(("weights", "left", "input", "vector"))
def product(d, x, shape, other):
    if other == "left":
        return d.node("MatMul", operand(d, x, (8, shape[-2])), x)
    if other == "weights":
        return d.node("MatMul", x, operand(d, x, (shape[-1], 16), channels=1))
    return d.node("MatMul", x, operand(d, x, shape[-1:] if other == "vector" else (*shape[:-2], shape[-1], 8), False))


@unit([1], [1], [False])
@unit([3], (1, 2), (False, True))
def convolution(d, x, shape, kernel, stride, is_depthwise):
    channels = (shape[1], 1) if is_depthwise else (8, shape[1])
    weights = operand(d, x, (*channels, *_sides(shape, kernel)), channels=0)
    bias = d.maybe(d.bias(d.array(channels[:1], d.values[x].dtype, 1), x, weights), 0.7)
    window = {"strides": _sides(shape, stride), "pads": _sides(shape, kernel // 2) * 2}
    return d.node("Conv", x, weights, bias, group=shape[1] // channels[1], **window)


@unit(("ConvTranspose", "MaxPool", "AveragePool"), ((2, 2, 0), (3, 1, 1)))
def window(d, x, shape, op, sizes):
    kernel, strides, pads = (_sides(shape, size) for size in sizes)
    require(op == "ConvTranspose" or min(shape[2:]) + 2 * pads[0] >= kernel[0])
    weights = operand(d, x, (shape[1], 4, *kernel), channels=1) if op == "ConvTranspose" else None
    return d.node(op, x, weights, kernel_shape=kernel, strides=strides, pads=pads * 2, moves=op == "MaxPool")


@unit(("linear", "nearest"))
def resize(d, x, shape, mode):
    return d.node("Resize", x, scales=np.float32([1, 1, *_sides(shape, 2)]), mode=mode, moves=True)


@unit(("Batch", "Instance", "Layer"))
def norm(d, x, shape, kind):
    extent = shape[-1 if kind == "Layer" else 1]
    operands = [operand(d, x, [extent]) for _ in range(3 if kind == "Batch" else 2)]
    operands += [d.operand(np.abs(d.array([extent], d.values[x].dtype, 1)) + 1, 1)] * (kind == "Batch")
    require(kind != "Instance" or max(shape[2:], default=1) > 1)
    return d.node(f"{kind}Normalization", x, *operands)


@unit(["Softmax"], [1])
@unit(("ReduceSum", "ReduceMean", "ReduceMax"), (1, -1))
def along_an_axis(d, x, shape, op, axis):
    return d.node(op, x, axis=axis, axes=[axis])


@unit(([0], [1], [-2], [-1], [-2, -1]), ("constant", "end"))
@unit([[-2, -1]], ["reflect"])
def pad(d, x, shape, axes, form):
    pads = np.zeros((2, len(shape)), np.int64)
    pads[:, axes] = [[form != "end"], [2]]
    filling = d.maybe(d.constant(1.5, d.values[x].dtype), 0.4 * (form != "reflect"))
    return d.node("Pad", x, d.constant(pads.ravel()), filling, mode=form if form == "reflect" else None, moves=True)


@unit((0, 1, -2, -1), [1])
@unit((1, -1), [2])
def slice_(d, x, shape, axis, step):
    return d.node("Slice", x, starts=[d.randint(0, 1)], ends=[-1], axes=[axis], steps=[step], moves=True)


@unit((0, 1, -2, -1))
def concat_zeros(d, x, shape, axis):
    zeros = d.operand(np.zeros_like(d.values[x].take([0], axis)), 1)
    return d.node("Concat", *d.sample([x, zeros], 2), axis=axis)


@unit(("Concat", "Gather", "Split"), (1, -1))
def rearrange(d, x, shape, op, axis):
    if op == "Concat":
        return d.node(op, x, operand(d, x, shape, False), axis=axis)
    if op == "Gather":
        return d.node(op, x, d.constant(d.numbers.integers(0, shape[axis], 5)), axis=axis, moves=True)
    return d.node(op, x, axis=axis, num_outputs=2, count=2, moves=True)


@unit(("DepthToSpace", "SpaceToDepth", "Tile"))
def blocks(d, x, shape, op):
    return d.node(op, x, blocksize=2, repeats=[*[1] * (len(shape) - 1), 2], moves=True)


@unit((True, False))
def transpose(d, x, shape, is_of_matrices):
    rank = len(shape)
    order = [*range(rank - 2), rank - 1, rank - 2] if is_of_matrices else d.sample(range(rank), rank)
    return d.node("Transpose", x, perm=order, moves=True)


@unit(("matrix", "heads", "flat"))
def reshape(d, x, shape, form):
    shapes = {"matrix": [-1, shape[-1]], "heads": [*shape[:-1], 2, -1], "flat": [*shape[:-2], -1]}
    return d.node("Reshape", x, shape=shapes[form], moves=True)


# Shuffled, so that a short run samples them all.
PAIRS = random.Random(0).sample(list(itertools.product(UNITS, UNITS)), len(UNITS) ** 2)
_POINTWISE = (convolution, (1, 1, False))
_MOST_ATTEMPTS = 20


def _draw(draft, units, seed):
    dtype = np.dtype(draft.choice(_TYPES))
    draft.start(f"_{seed % BATCH}", _OPSET, None if dtype.kind == "f" else dtype.type)
    x = draft.input(draft.array(draft.choice(_SHAPES), np.float32 if draft.stored else dtype, 1))
    # Beside a layer, QNN keeps the channels last, and merges other nodes.
    for add, arguments in [*[_POINTWISE] * draft.chance(0.5), *units, *[_POINTWISE] * draft.chance(0.3)]:
        draft.results.append(x)
        require(draft.values[x].ndim > 1)
        x = add(draft, x, draft.values[x].shape, *arguments)
    return Chain(_OPSET, draft.nodes, draft.inputs, draft.constants, [x]).pruned()


def generate_pair(seed):
    """Returns a seed's pair. Each `len(PAIRS)` seeds in a row have every pair, with a random type and shape.

    Where no shape suits both nodes, the second one stands alone.
    """
    draft, units = Draft(seed), PAIRS[seed % len(PAIRS)]
    for attempt in itertools.count():
        try:
            return _draw(draft, units if attempt < _MOST_ATTEMPTS else units[1:], seed)
        except Invalid:
            continue
