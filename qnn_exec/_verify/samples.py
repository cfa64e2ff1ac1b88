"""Seeded inputs that a model is likely to accept, and whose rows differ."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._model.specs import TensorSpec, is_float

_FEW = 4


def _padding_mask(shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Return a mask whose first row is full and each later one shorter, to show a fault that mixes rows."""
    lengths = np.linspace(shape[-1], 1, shape[0], endpoint=False).round().reshape(-1, *[1] * (len(shape) - 1))
    return np.broadcast_to(np.arange(shape[-1]) < lengths, shape)


def _sample(spec: TensorSpec, table_size: int | None, random: "np.random.Generator") -> NDArray[Any]:
    if "mask" in spec.name.lower() and len(spec.shape) > 1:
        return _padding_mask(spec.shape)
    if is_float(spec.dtype):
        return random.standard_normal(spec.shape)
    if spec.dtype.kind == "b":
        return random.integers(2, size=spec.shape)
    if spec.dtype.kind not in "iu" or -1 in spec.shape:
        raise ValueError(f"cannot make up a value for {spec.name!r}, which is not a tensor of numbers: give one")
    if table_size:
        return random.integers(table_size, size=spec.shape)
    limits = np.iinfo(spec.dtype)
    low, high = (limits.min, limits.max) if spec.dtype.itemsize == 1 or spec.quantization else (1, _FEW)
    return random.integers(low, high, spec.shape, endpoint=True)


def seeded(
    specs: Mapping[str, TensorSpec], table_size: Callable[[str], int | None], seed: int
) -> dict[str, NDArray[Any]]:
    """Make up these inputs. `table_size` gives the length of the table that an input indexes, if any."""
    random = np.random.default_rng(seed)
    return {
        name: np.array(_sample(spec, table_size(name), random), spec.dtype, order="C") for name, spec in specs.items()
    }
