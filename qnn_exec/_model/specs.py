"""The name, shape, dtype and quantization of a graph's tensors."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sharedmem as sm
from sharedmem.runtime import as_numpy, events, resolve_dtype, view_of

from .quantization import QUANTIZATION, Quantization, dequantize_into, quantize_into

PLAIN_TYPES = {
    "int8": 0x008, "int16": 0x016, "int32": 0x032, "int64": 0x064,
    "uint8": 0x108, "uint16": 0x116, "uint32": 0x132, "uint64": 0x164,
    "float16": 0x216, "bfloat16": 0x226, "float32": 0x232, "float64": 0x264, "bool": 0x508,
}  # fmt: skip
QUANTIZED_TYPES = {"int8": 0x308, "int16": 0x316, "int32": 0x332, "uint8": 0x408, "uint16": 0x416, "uint32": 0x432}
_UNWATCHED = contextlib.nullcontext()


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def is_packed(dtype: np.dtype[Any]) -> bool:
    """Whether ONNX stores several of these in a byte, where numpy stores one."""
    return dtype.name.startswith(("int4", "uint4", "int2", "uint2", "float4", "float6"))


def is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or is_float(dtype)


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """Describes an input or output of a graph.

    Attributes:
        name: The tensor's name.
        shape: Its shape. A size of -1 depends on the data, and only a result from the CPU can have one.
        dtype: Its numpy dtype. For a quantized tensor, this is the integer type that stores it.
        nbytes: Its size in bytes, or 0 if that depends on the data.
        quantization: Its `Quantization`, or None if it is not quantized.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    quantization: Quantization | None

    def quantize(self, values: Any, out: Any = None) -> NDArray[Any]:
        """Convert real numbers to this tensor's stored integers, with rounding and saturation.

        Args:
            values: An array of this tensor's shape. A NaN is a `ValueError`.
            out: An array of this tensor's shape and dtype to write and return. By default, a new shared one.
        """
        source, target = self._operands(values, out, self.dtype)
        if target.dtype != self.dtype:
            raise TypeError(f"out must be {self.dtype} for {self.name!r}, not {target.dtype}")
        with self._reported_as_copy(target):
            quantize_into(target, source, self.quantization, self.name, is_scratch=out is None)
        return target

    def dequantize(self, values: Any, out: Any = None) -> NDArray[Any]:
        """Convert this tensor's stored integers to real numbers.

        Args:
            values: An integer array of this tensor's shape.
            out: A float array of that shape to write and return. By default, a new shared float32 one.
        """
        source, target = self._operands(values, out, np.float32)
        if source.dtype.kind not in "iu" or not is_float(target.dtype):
            raise TypeError(f"dequantize turns integers into floats, not {source.dtype} into {target.dtype}")
        with self._reported_as_copy(target):
            dequantize_into(target, source, self.dtype, self.quantization)
        return target

    def _reported_as_copy(self, target: NDArray[Any]) -> contextlib.AbstractContextManager[None]:
        # For a small frame, an event that nobody hears would add a tenth to the time.
        return events.copying(self.name, target.nbytes, QUANTIZATION) if events.watchers else _UNWATCHED

    def _operands(self, values: Any, out: Any, dtype: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        if self.quantization is None:
            raise ValueError(f"{self.name!r} is not quantized")
        source = values if type(values) is np.ndarray else as_numpy(values)
        target = sm.empty(self.shape, dtype) if out is None else view_of(out)
        if target is None or not target.flags.writeable:
            raise ValueError("out must be a writable array")
        if not source.shape == target.shape == self.shape:
            raise ValueError(
                f"{self.name!r} has shape {self.shape}, but values has {source.shape} and out {target.shape}"
            )
        return source, target


def has_fixed_shape(spec: TensorSpec) -> bool:
    """Whether the tensor's size is known before a run, so that a buffer can be planned for it."""
    return -1 not in spec.shape and not spec.dtype.hasobject


def make_spec(name: str, shape: tuple[int, ...], dtype: Any, quantization: Quantization | None) -> TensorSpec:
    dtype = resolve_dtype(dtype)
    return TensorSpec(name, shape, dtype, 0 if -1 in shape else math.prod(shape) * dtype.itemsize, quantization)


def describe_tensors(specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    return [{**dataclasses.asdict(spec), "dtype": spec.dtype.name} for spec in specs]


def converted(value: Any, name: str, dtype: np.dtype[Any] | None) -> Any:
    """Copy an input as this dtype, so that a model and its reference get the very same values."""
    if dtype is None or dtype.hasobject:
        return value
    array = as_numpy(value)
    with np.errstate(invalid="ignore"):
        fed = np.array(array, dtype, order="C")
    if not is_float(dtype) and not np.array_equal(fed, array):
        raise ValueError(f"input {name!r} is {dtype}, which cannot hold the {array.dtype} values given")
    return fed
