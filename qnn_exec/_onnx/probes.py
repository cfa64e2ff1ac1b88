"""A tiny model that makes onnxruntime show what a `SessionOptions` does to a model's inputs."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from .._model.onnx_files import inputs_of


def passthrough(model: onnx.ModelProto, control: str) -> bytes:
    """A model with no nodes, whose inputs and outputs are the tensor inputs of `model`, and a control.

    The control is a vector, and both it and its one dimension have that name.
    """
    tensors = (value for value in inputs_of(model.graph) if value.type.HasField("tensor_type"))
    inputs = [ir.serde.deserialize_value_info_proto(value, None) for value in tensors]
    inputs.append(ir.val(control, ir.DataType.FLOAT, ir.Shape([control])))
    graph = ir.Graph(inputs, inputs, nodes=[], opset_imports={"": 17}, name="probe")
    return ir.to_proto(ir.Model(graph, ir_version=9)).SerializeToString()


def fix_sizes(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int | str | None]]) -> None:
    """Give the model's inputs each size that is a number in `shapes`."""
    for value in model.graph.input:
        for dimension, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False):
            if isinstance(size, int):
                dimension.dim_value = size
