"""ONNX's element types and stored bytes, in numpy's terms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from .._storage.blob import Blob
from . import serde


def to_code(dtype: np.dtype[Any]) -> int:
    """Return ONNX's number for a dtype."""
    return ir.DataType.from_numpy(dtype).value


def from_code(code: int) -> np.dtype[Any]:
    """Return the dtype that ONNX has this number for."""
    return ir.DataType(code).numpy()


def pack(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Return an array's bytes as ONNX stores them."""
    return np.frombuffer(ir.Tensor(array).tobytes(), np.uint8)


def unpack(code: int, shape: Sequence[int], data: bytes) -> NDArray[Any]:
    """Return the array that ONNX stores as these bytes."""
    return serde.tensor_from_bytes(ir.DataType(code), ir.Shape(shape), Blob.of(data)).numpy()
