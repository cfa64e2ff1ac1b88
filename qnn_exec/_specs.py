"""What a graph's tensors look like, in Python and in QNN's structs."""

import dataclasses
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sharedmem as sm
from sharedmem.runtime import as_numpy, events, resolve_dtype, view_of

from . import _abi
from ._abi import Structs

PLAIN_TYPES = {
    "int8": 0x008, "int16": 0x016, "int32": 0x032, "int64": 0x064,
    "uint8": 0x108, "uint16": 0x116, "uint32": 0x132, "uint64": 0x164,
    "float16": 0x216, "bfloat16": 0x226, "float32": 0x232, "float64": 0x264, "bool": 0x508,
}  # fmt: skip
QUANTIZED_TYPES = {"int8": 0x308, "int16": 0x316, "int32": 0x332, "uint8": 0x408, "uint16": 0x416, "uint32": 0x432}
_TYPE_NAMES = {code: name for table in (PLAIN_TYPES, QUANTIZED_TYPES) for name, code in table.items()}


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or is_float(dtype)


@dataclasses.dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point). With an `axis`, both are sequences with one entry per index."""

    scale: Any
    zero_point: Any = 0
    axis: int | None = None

    def __post_init__(self) -> None:
        with np.errstate(over="ignore"):
            scale, zero_point = np.asarray(self.scale, np.float32), np.asarray(self.zero_point)
        if scale.ndim != (self.axis is not None) or zero_point.shape not in ((), scale.shape):
            raise ValueError("give one scale and zero point, or an axis and a sequence of each, equally long")
        if not np.all(np.isfinite(scale) & (scale > 0)):
            raise ValueError(f"a scale must be positive and finite, not {self.scale!r}")
        if zero_point.dtype.kind not in "iu" or np.any((zero_point <= -(2**31)) | (zero_point >= 2**31)):
            raise ValueError(f"a zero point must be a 32-bit integer, not {self.zero_point!r}")
        for field, values in (("scale", scale), ("zero_point", np.broadcast_to(zero_point, scale.shape))):
            object.__setattr__(self, field, tuple(values.tolist()) if scale.ndim else values.item())
        object.__setattr__(self, "axis", None if self.axis is None else operator.index(self.axis))

    def _broadcast(self, rank: int, dtype: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        shape = [1] * rank
        if self.axis is not None:
            shape[self.axis] = -1
        return np.asarray(self.scale, dtype).reshape(shape), np.asarray(self.zero_point, dtype).reshape(shape)


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """An input or output of a graph. A quantized tensor's `dtype` is the integer type that stores it."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    quantization: Quantization | None

    def quantize(self, values: Any, out: Any = None) -> NDArray[Any]:
        """Round and saturate real numbers into this tensor's type, in `out` or a new shared array."""
        source, target = self._operands(values, out, self.dtype)
        if target.dtype != self.dtype:
            raise TypeError(f"out must be {self.dtype} for {self.name!r}, not {target.dtype}")
        with events.copying(self.name, target.nbytes, events.QUANTIZATION):
            quantize_into(target, source, self)
        return target

    def dequantize(self, values: Any, out: Any = None) -> NDArray[Any]:
        """The real numbers that stored values stand for, in `out` or a new shared float32 array."""
        source, target = self._operands(values, out, np.dtype(np.float32))
        if source.dtype.kind not in "iu" or not is_float(target.dtype):
            raise TypeError(f"dequantize turns integers into floats, not {source.dtype} into {target.dtype}")
        with events.copying(self.name, target.nbytes, events.QUANTIZATION):
            dequantize_into(target, source, self)
        return target

    def _operands(self, values: Any, out: Any, dtype: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        if self.quantization is None:
            raise ValueError(f"{self.name!r} is not quantized")
        source, target = as_numpy(values), sm.empty(self.shape, dtype) if out is None else view_of(out)
        if target is None or not target.flags.writeable:
            raise ValueError("out must be a writable array")
        if not source.shape == target.shape == self.shape:
            raise ValueError(
                f"{self.name!r} has shape {self.shape}, but values has {source.shape} and out {target.shape}"
            )
        return source, target


def _working_type(stored: np.dtype[Any]) -> type:
    # float32 holds every 16-bit integer exactly.
    return np.float32 if stored.itemsize <= 2 else np.float64


def quantize_into(target: NDArray[Any], source: NDArray[Any], spec: TensorSpec) -> None:
    assert spec.quantization is not None
    working = _working_type(spec.dtype)
    scale, zero_point = spec.quantization._broadcast(len(spec.shape), working)
    with np.errstate(over="ignore"):
        steps = np.divide(source, scale, out=np.empty(spec.shape, working))
    if np.isnan(steps.min()):
        raise ValueError(f"cannot quantize {spec.name!r}: it contains NaN")
    np.rint(steps, out=steps)
    steps += zero_point
    limits = np.iinfo(spec.dtype)
    np.copyto(target, np.clip(steps, limits.min, limits.max, out=steps), casting="unsafe")


def dequantize_into(target: NDArray[Any], source: NDArray[Any], spec: TensorSpec) -> None:
    assert spec.quantization is not None
    working = _working_type(spec.dtype)
    scale, zero_point = spec.quantization._broadcast(len(spec.shape), working)
    np.multiply(np.subtract(source, zero_point, dtype=working), scale, out=target, casting="unsafe")


def make_spec(name: str, shape: tuple[int, ...], dtype: Any, quantization: Quantization | None) -> TensorSpec:
    dtype = resolve_dtype(dtype)
    return TensorSpec(name, shape, dtype, math.prod(shape) * dtype.itemsize, quantization)


def type_code(spec: TensorSpec) -> int:
    return (QUANTIZED_TYPES if spec.quantization else PLAIN_TYPES)[spec.dtype.name]


def describe_tensor(tensor: Any, spec: TensorSpec, role: int, data_type: int, structs: Structs) -> None:
    """Fill a zeroed QNN tensor. QNN's offset is minus the zero point."""
    tensor.version, tensor.name, tensor.role, tensor.data_type = 2, structs.string(spec.name), role, data_type
    tensor.rank, tensor.dimensions = len(spec.shape), structs.new("uint32_t[]", [*spec.shape, 0])
    encoded, given = tensor.quantization, spec.quantization
    if given is None:
        encoded.definition = encoded.encoding = _abi.UNDEFINED
    elif given.axis is None:
        encoded.definition, encoded.encoding, encoded.whole = _abi.DEFINED, _abi.WHOLE, (given.scale, -given.zero_point)
    else:
        pairs = [(scale, -zero_point) for scale, zero_point in zip(given.scale, given.zero_point, strict=True)]
        encoded.definition, encoded.encoding = _abi.DEFINED, _abi.BY_AXIS
        encoded.by_axis = (given.axis % len(spec.shape), len(pairs), structs.new("scale_offset[]", pairs))


def _read_quantization(encoded: Any) -> Quantization | None:
    if encoded.encoding in (_abi.WHOLE, _abi.NARROW):
        pair = encoded.whole if encoded.encoding == _abi.WHOLE else encoded.narrow.pair
        return Quantization(pair.scale, -pair.offset) if pair.scale > 0 else None
    if encoded.encoding == _abi.BY_AXIS:
        pairs = encoded.by_axis.pairs[0 : encoded.by_axis.count]
        return Quantization([pair.scale for pair in pairs], [-pair.offset for pair in pairs], encoded.by_axis.axis)
    if encoded.encoding == _abi.NARROW_BY_AXIS:
        listed = encoded.narrow_by_axis
        zero_points = [-offset for offset in listed.offsets[0 : listed.count]] if listed.offsets else 0
        return Quantization(list(listed.scales[0 : listed.count]), zero_points, listed.axis)
    return None


def read_spec(tensor: Any) -> TensorSpec:
    name = _abi.text(tensor.name)
    if tensor.data_type not in _TYPE_NAMES or tensor.format:
        raise ValueError(
            f"tensor {name!r} has QNN type {tensor.data_type:#x} in format {tensor.format}, which numpy cannot hold"
        )
    is_quantized = tensor.data_type in QUANTIZED_TYPES.values()
    shape = tuple(tensor.dimensions[i] for i in range(tensor.rank))
    spec = make_spec(
        name, shape, _TYPE_NAMES[tensor.data_type], _read_quantization(tensor.quantization) if is_quantized else None
    )
    if spec.nbytes >= 2**32:
        raise ValueError(f"tensor {name!r} takes 4 GiB or more, which a QNN buffer cannot")
    return spec
