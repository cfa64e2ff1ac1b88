"""Specs to and from QNN's tensor structs."""

from typing import Any

from .._model.quantization import Quantization
from .._model.specs import PLAIN_TYPES, QUANTIZED_TYPES, TensorSpec, make_spec
from . import abi
from .abi import Structs

_TYPE_NAMES = {code: name for table in (PLAIN_TYPES, QUANTIZED_TYPES) for name, code in table.items()}


def type_code(spec: TensorSpec) -> int:
    return (QUANTIZED_TYPES if spec.quantization else PLAIN_TYPES)[spec.dtype.name]


def describe_tensor(tensor: Any, spec: TensorSpec, role: int, data_type: int, structs: Structs) -> None:
    """Fill a zeroed QNN tensor. QNN's offset is minus the zero point."""
    tensor.version, tensor.name, tensor.role, tensor.data_type = 2, structs.string(spec.name), role, data_type
    tensor.rank, tensor.dimensions = len(spec.shape), structs.new("uint32_t[]", [*spec.shape, 0])
    encoded, given = tensor.quantization, spec.quantization
    if given is None:
        encoded.definition = encoded.encoding = abi.UNDEFINED
    elif given.axis is None:
        encoded.definition, encoded.encoding, encoded.whole = abi.DEFINED, abi.WHOLE, (given.scale, -given.zero_point)
    else:
        pairs = [(scale, -zero_point) for scale, zero_point in zip(given.scale, given.zero_point, strict=True)]
        encoded.definition, encoded.encoding = abi.DEFINED, abi.BY_AXIS
        encoded.by_axis = (given.axis % len(spec.shape), len(pairs), structs.new("scale_offset[]", pairs))


def _read_quantization(encoded: Any) -> Quantization | None:
    if encoded.encoding in (abi.WHOLE, abi.NARROW):
        pair = encoded.whole if encoded.encoding == abi.WHOLE else encoded.narrow.pair
        return Quantization(pair.scale, -pair.offset) if pair.scale > 0 else None
    if encoded.encoding == abi.BY_AXIS:
        pairs = encoded.by_axis.pairs[0 : encoded.by_axis.count]
        return Quantization([pair.scale for pair in pairs], [-pair.offset for pair in pairs], encoded.by_axis.axis)
    if encoded.encoding == abi.NARROW_BY_AXIS:
        listed = encoded.narrow_by_axis
        zero_points = [-offset for offset in listed.offsets[0 : listed.count]] if listed.offsets else 0
        return Quantization(list(listed.scales[0 : listed.count]), zero_points, listed.axis)
    return None


def read_spec(tensor: Any) -> TensorSpec:
    name = abi.text(tensor.name)
    if tensor.data_type not in _TYPE_NAMES or tensor.format not in (abi.DENSE_LAYOUT, abi.NATIVE_LAYOUT):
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
