"""Converts between ONNX's protobuf messages and onnx-ir, which by itself has no maps and no sparse weights."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from .._storage.blob import Blob

# A map's type passes through onnx-ir as an opaque type of this domain, whose name is the real type in hex.
_MAP_DOMAIN = "qnn_exec.map"

# onnx-ir would print what it finds wrong with a model. That becomes an exception here.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def _graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _graphs_in(attribute.g)


def _types_in(graph: onnx.GraphProto) -> Iterator[onnx.TypeProto]:
    return (value.type for inner in _graphs_in(graph) for value in (*inner.input, *inner.output, *inner.value_info))


def _hide_map(kind: onnx.TypeProto) -> None:
    inner = kind
    while (field := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, field).elem_type
    if field == "map_type":
        kind.opaque_type.CopyFrom(onnx.TypeProto.Opaque(domain=_MAP_DOMAIN, name=kind.SerializeToString().hex()))


def _restore_map(kind: onnx.TypeProto) -> None:
    if kind.opaque_type.domain == _MAP_DOMAIN:
        kind.ParseFromString(bytes.fromhex(kind.opaque_type.name))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    array = np.zeros(sparse.dims, values.dtype)
    array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = values
    return onnx.numpy_helper.from_array(array, sparse.values.name)


def deserialize(proto: onnx.ModelProto) -> ir.Model:
    """Convert a model, which it may change. Whatever is wrong with the model is a ValueError."""
    try:
        for graph in _graphs_in(proto.graph):
            graph.initializer.extend(map(_dense, graph.sparse_initializer))
            for node in graph.node:
                if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("sparse_tensor"):
                    node.attribute[0].CopyFrom(
                        onnx.helper.make_attribute("value", _dense(node.attribute[0].sparse_tensor))
                    )
        for kind in _types_in(proto.graph):
            _hide_map(kind)
        model = ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, TypeError, IndexError) as error:
        cause: BaseException = error
        while cause.__cause__:  # Each level of onnx-ir wraps the error, with a dump of its whole message.
            cause = cause.__cause__
        raise ValueError(str(cause)) from None
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    return model


def serialize(model: ir.Model) -> onnx.ModelProto:
    """Convert a model back. Weights that are external data stay so."""
    try:
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise ValueError(str(error)) from error
    for kind in _types_in(proto.graph):
        _restore_map(kind)
    return proto


def deserialize_type(kind: onnx.TypeProto) -> ir.Value:
    """Return a value that has only this type and its shape."""
    info = onnx.ValueInfoProto(type=kind)
    _hide_map(info.type)
    return ir.serde.deserialize_value_info_proto(info, None)


def serialize_type(value: ir.Value) -> onnx.TypeProto:
    """Return a value's type, with its shape."""
    kind = ir.serde.serialize_value(value).type
    _restore_map(kind)
    return kind


def tensor_from_bytes(dtype: ir.DataType, shape: ir.Shape, data: Blob) -> ir.TensorProtocol:
    """Read a tensor as ONNX stores it, which for some types is several elements to a byte."""
    proto = onnx.TensorProto(data_type=dtype.value, dims=shape.numpy(), raw_data=bytes(data.contents()))
    return ir.serde.deserialize_tensor(proto)


def tensor_from_array(array: NDArray[Any]) -> ir.TensorProtocol:
    """Convert an array, also one of strings, which onnx-ir's own tensor would take but could not serialize."""
    return ir.serde.deserialize_tensor(onnx.numpy_helper.from_array(array))
