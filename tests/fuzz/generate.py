"""Draws the chain that a seed stands for."""

import dataclasses

import numpy as np
from chains import Chain, Invalid
from draft import Draft
from ops import STEPS

# This many seeds in a row share an opset, so that their chains fit in one model.
BATCH = 4
_OPSETS = (20, 13, 21, 17, 23, 18, 21, 11, 20, 24, 23, 19, 10)
_RANKS = (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 5, 5, 5, 6)
_DTYPES = (*[np.float32] * 11, np.float16, np.int32, np.int32, np.int32, np.int64, np.int64, np.uint8, np.int8, bool)
_SHARE_QUANTIZED = 0.2


def _extend(draft):
    """Adds a random step, if it turns out valid."""
    x, nodes = draft.results[-1], list(draft.nodes)
    value = draft.values[x]
    fitting = [
        (step, weight) for step, weight, kinds, ranks in STEPS if value.dtype.kind in kinds and value.ndim in ranks
    ]
    (step,) = draft.choices(*zip(*fitting, strict=True))
    try:
        draft.results.append(step(draft, x, value))
    except Invalid:
        draft.nodes = nodes


class _DraftOfAnyExtent(Draft):
    def extent(self):
        return self.choice((1, self.randint(2, 4), self.randint(2, 17), self.randint(2, 17), self.randint(18, 200)))


def generate_single(seed):
    """Returns one step of any shape. QNN has a kernel for many a shape, and the chains have few of those."""
    return _draw(_DraftOfAnyExtent(seed), seed, max(_OPSETS), (1, 1))


def generate(seed):
    """Returns a chain of two to six steps. In a quantized one, QuantizeLinear and DequantizeLinear do not count."""
    return _draw(Draft(seed), seed, _OPSETS[seed // BATCH % len(_OPSETS)], (2, 6))


def _draw(draft, seed, opset, lengths):
    stored = draft.choice((np.uint8, np.uint8, np.int8, *[np.uint16] * 3 * (opset >= 21), *[np.int16] * (opset >= 21)))
    draft.start(f"_{seed % BATCH}", opset, draft.maybe(stored, _SHARE_QUANTIZED))
    dtype = np.float32 if draft.stored else draft.choice(_DTYPES)
    draft.results.append(draft.input(draft.array(draft.shape(draft.choice(_RANKS)), dtype)))
    length = draft.randint(*lengths)
    while len(draft.results) <= length:
        _extend(draft)
    outputs = [name for name in draft.results[1:-1] if draft.chance(0.15)] + draft.results[-1:]
    chain = Chain(opset, draft.nodes, draft.inputs, draft.constants, outputs).pruned()
    return dataclasses.replace(chain, outputs=list(dict.fromkeys(outputs + chain.rankings)))
