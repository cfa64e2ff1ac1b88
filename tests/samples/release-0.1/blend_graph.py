"""The graph and the frames for copies_before.py and copies_after.py."""

from collections.abc import Iterator

import numpy as np

import qnn_exec as qe

SHAPE = (1, 64, 64, 32)


def blend() -> qe.GraphBuilder:
    builder = qe.GraphBuilder("blend")
    layers = [builder.input(name, SHAPE, "float32") for name in ("frame", "background")]
    builder.output(builder.op("ElementWiseAdd", layers, SHAPE, name="blended"))
    return builder


def frames() -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    for _ in range(10):
        yield random.integers(0, 256, SHAPE, np.uint8)
