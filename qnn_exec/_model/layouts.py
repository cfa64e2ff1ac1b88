"""Moves the channels of an array between the second axis, where ONNX has them, and the last."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from sharedmem.runtime import as_numpy


def _moved(arrays: Mapping[str, Any], names: Collection[str], source: int, target: int) -> dict[str, Any]:
    chosen = {name: as_numpy(value) for name, value in arrays.items() if name in names}
    return {**arrays, **{name: np.moveaxis(value, source, target) for name, value in chosen.items() if value.ndim > 2}}


def channels_last(arrays: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return _moved(arrays, names, 1, -1)


def channels_first(arrays: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return _moved(arrays, names, -1, 1)
