"""ONNX's types and stored tensors, in numpy's terms."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._storage.blob import Blob
from .specs import TensorSpec


def dtype_of(declared: Any) -> np.dtype[Any]:
    """`object` for strings, and for what is not a tensor."""
    import onnx

    code = declared.tensor_type.elem_type
    if code and code not in onnx.TensorProto.DataType.values():
        raise ValueError(f"ONNX has no element type {code}")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code) if code else object)


def extents_of(declared: Any) -> tuple[int, ...] | None:
    """A tensor's shape, with -1 for each unknown extent. None if not even its rank is known."""
    if not declared.tensor_type.HasField("shape"):
        return None
    return tuple(max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in declared.tensor_type.shape.dim)


def static_shape(declared: Any) -> tuple[int, ...] | None:
    extents = extents_of(declared)
    return None if extents is None or -1 in extents else extents


def completed(inferred: Any, declared: Any) -> Any:
    """The inferred type, with what it leaves open taken from the declared one. Either may be None."""
    import onnx

    result = onnx.TypeProto()
    result.CopyFrom(next((kind for kind in (inferred, declared) if kind and kind.WhichOneof("value")), result))
    ours, theirs = extents_of(result), declared and extents_of(declared)
    ours = theirs if ours is None else ours
    if ours is None or not result.HasField("tensor_type"):
        return result
    if theirs is not None and len(ours) == len(theirs):
        ours = tuple(other if extent < 0 else extent for extent, other in zip(ours, theirs, strict=True))
    # The names of dimensions are dropped: onnxruntime makes them up, and would take equal names for equal extents.
    shape = [None if extent < 0 else extent for extent in ours]
    return onnx.helper.make_tensor_type_proto(result.tensor_type.elem_type, shape)


def external_data(tensor: Any, open_file: Callable[[str], Blob]) -> Blob:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file = open_file(entries.get("location", ""))
    try:
        offset = int(entries.get("offset", 0))
        return file.span(offset, int(entries.get("length", file.nbytes - offset)))
    except ValueError as error:
        raise ValueError(f"cannot read the weight {tensor.name!r} from {entries['location']}: {error}") from None


def load_data(tensor: Any, open_file: Callable[[str], Blob]) -> None:
    """Moves a tensor's external data into it."""
    if tensor.data_location == tensor.EXTERNAL:
        tensor.raw_data = bytes(external_data(tensor, open_file).contents())
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def described(spec: TensorSpec) -> Any:
    from onnx import helper

    shape = [None if extent < 0 else extent for extent in spec.shape]
    return helper.make_tensor_value_info(spec.name, helper.np_dtype_to_tensor_dtype(spec.dtype), shape)


def is_packed(dtype: np.dtype[Any]) -> bool:
    """ONNX stores several of these in a byte, and numpy one."""
    return dtype.name.startswith(("int4", "uint4", "int2", "uint2", "float4", "float6"))
