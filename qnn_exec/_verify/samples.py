"""Seeded inputs that a model is likely to accept, and whose rows differ."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._model.specs import TensorSpec, is_float

_PASSING_ON = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_FEW = 4


def _table_size(graph: Any, name: str) -> int | None:
    """The length of the shortest weight that this input indexes, as an embedding's ids do."""
    weights, names, sizes = {tensor.name: tensor.dims for tensor in graph.initializer}, {name}, []
    for node in (node for node in graph.node if node.input and node.output):
        if node.op_type == "DequantizeLinear" and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]]
        elif node.op_type in _PASSING_ON and node.input[0] in names:
            names.add(node.output[0])
        elif node.op_type == "Gather" and node.input[-1] in names and node.input[0] in weights:
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            sizes.append(weights[node.input[0]][axis])
    return min(sizes, default=None)


def _padding_mask(shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """The first row is full, and each later one shorter: a fault that mixes rows cannot hide."""
    lengths = np.linspace(shape[-1], 1, shape[0], endpoint=False).round().reshape(-1, *[1] * (len(shape) - 1))
    return np.broadcast_to(np.arange(shape[-1]) < lengths, shape)


def _sample(spec: TensorSpec, graph: Any, random: "np.random.Generator") -> NDArray[Any]:
    if "mask" in spec.name.lower() and len(spec.shape) > 1:
        return _padding_mask(spec.shape)
    if is_float(spec.dtype):
        return random.standard_normal(spec.shape)
    if spec.dtype.kind == "b":
        return random.integers(2, size=spec.shape)
    if spec.dtype.kind not in "iu" or -1 in spec.shape:
        raise ValueError(f"cannot make up a value for {spec.name!r}, which is not a tensor of numbers: give one")
    if size := _table_size(graph, spec.name):
        return random.integers(size, size=spec.shape)
    limits = np.iinfo(spec.dtype)
    low, high = (limits.min, limits.max) if spec.dtype.itemsize == 1 or spec.quantization else (1, _FEW)
    return random.integers(low, high, spec.shape, endpoint=True)


def seeded(specs: Mapping[str, TensorSpec], graph: Any, seed: int) -> dict[str, NDArray[Any]]:
    random = np.random.default_rng(seed)
    return {name: np.array(_sample(spec, graph, random), spec.dtype, order="C") for name, spec in specs.items()}
