"""Draws stacks of common nodes at the sizes of real sequences, attention heads and images.

QNN carries the layout that one node wants back through many others, and only for tensors that fill its tiles. Pairs
are too short for that, and most random chains too small.
"""

import math

import numpy as np
from chains import Chain, Invalid
from draft import Draft, require
from generate import BATCH
from pairs import UNITS, convolution, function, norm, operand

_OPSET = 23
_TYPES = (*[np.float32] * 3, *[np.float16] * 3, np.uint8, np.uint16)
_BATCHES = (1, 1, 1, 2, 2, 3, 4, 8, 12)
_LENGTHS = (1, 4, 8, 16, 16, 17, 24, 32, 50, 64, 64, 77, 128)
_WIDTHS = (16, 32, 40, 64, 64, 96, 128, 256)
_SIDES = (4, 7, 8, 14, 16, 20, 28, 32)
_FORMS = (
    (_BATCHES, _LENGTHS, _WIDTHS),
    (_BATCHES, _LENGTHS, _WIDTHS),
    (_BATCHES, (2, 3, 4, 6, 8, 12), _LENGTHS, _WIDTHS),
    (_BATCHES, (3, 8, 16, 32, 48, 64), _SIDES, _SIDES),
)
_MOST_ELEMENTS, _MOST_ROWS = 20_000, 800


def _broadcast(d, x, shape):
    other = [d.choice((1, extent)) for extent in shape]
    operands = x, operand(d, x, other[d.randint(0, 1) :], d.chance(0.5))
    return d.node(d.choice(("Add", "Add", "Mul", "Mul", "Sub")), *d.sample(operands, 2))


def _linear(d, x, shape):
    width = d.choice((shape[-1], shape[-1], d.choice(_WIDTHS)))
    weights = d.array((shape[-1], width), d.values[x].dtype, shape[-1] ** -0.5)
    product = d.node("MatMul", x, d.operand(weights, 1, channels=1))
    return d.node("Add", product, operand(d, x, [width])) if d.chance(0.5) else product


def _residual(d, x, shape):
    earlier = [name for name in d.results[:-1] if d.values[name].shape == shape]
    require(earlier)
    return d.node(d.choice(("Add", "Add", "Mul")), x, d.choice(earlier))


def _rms_norm(d, x, shape):
    return d.node("RMSNormalization", x, operand(d, x, shape[-1:]))


def _silu(d, x, shape):
    return d.node("Mul", x, d.node("Sigmoid", x))


_COMMON = (
    *[(_broadcast, ())] * 4, *[(_linear, ())] * 3, *[(_residual, ())] * 2, (_rms_norm, ()), (_silu, ()),
    (norm, ("Layer",)), (convolution, (3, 1, False)),
    *((function, (op,)) for op in ("Gelu", "Relu", "Sigmoid", "Softmax")),
)  # fmt: skip


def _shape(draft):
    form = draft.choice(_FORMS)
    while True:
        shape = tuple(map(draft.choice, form))
        if math.prod(shape) <= _MOST_ELEMENTS and math.prod(shape[:-1]) <= _MOST_ROWS:
            return shape


def generate_stack(seed):
    """Returns three to seven steps. Half are those that every model has, and half any that the pairs have."""
    draft = Draft(seed)
    dtype = np.dtype(draft.choice(_TYPES))
    draft.start(f"_{seed % BATCH}", _OPSET, None if dtype.kind == "f" else dtype.type)
    draft.results.append(draft.input(draft.array(_shape(draft), np.float32 if draft.stored else dtype, 1)))
    length = draft.randint(3, 7)
    while len(draft.results) <= length:
        x, nodes = draft.results[-1], list(draft.nodes)
        add, arguments = draft.choice(draft.choice((_COMMON, UNITS)))
        try:
            result = add(draft, x, draft.values[x].shape, *arguments)
            require(draft.values[result].ndim > 1)
            draft.results.append(result)
        except Invalid:
            draft.nodes = nodes
    outputs = [name for name in draft.results[1:-1] if draft.chance(0.05)] + draft.results[-1:]
    return Chain(_OPSET, draft.nodes, draft.inputs, draft.constants, outputs).pruned()
