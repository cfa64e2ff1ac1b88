"""Tiny models that make onnxruntime show what its options do to a model's inputs."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from . import files, graphs
from .interface import Dimension


def passthrough(model: ir.Model, control: str) -> bytes:
    """Return a model with no nodes, whose inputs and outputs are the tensor inputs of `model`, and a control.

    The control is a vector, and both it and its one dimension have that name.
    """
    tensors = (value for value in graphs.fed_inputs(model.graph) if isinstance(value.type, ir.TensorType))
    inputs = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in tensors]
    inputs.append(ir.val(control, ir.DataType.FLOAT, ir.Shape([control])))
    graph = ir.Graph(inputs, inputs, nodes=[], opset_imports={"": 17}, name="probe")
    return files.to_bytes(ir.Model(graph, ir_version=9))


def without_inputs() -> bytes:
    """Return a model that takes nothing, and gives a constant."""
    node = ir.node("Constant", [], {"value_int": 0}, outputs=[ir.val("zero", ir.DataType.INT64, ir.Shape([]))])
    graph = ir.Graph([], node.outputs, nodes=[node], opset_imports={"": 17}, name="probe")
    return files.to_bytes(ir.Model(graph, ir_version=9))


def fix_sizes(model: ir.Model, shapes: Mapping[str, Sequence[Dimension]]) -> None:
    """Give the model's inputs each size that is a number in `shapes`."""
    for value in model.graph.inputs:
        if value.shape is not None and (sizes := shapes.get(graphs.name_of(value))):
            pairs = zip(value.shape, sizes, strict=True)
            value.shape = ir.Shape([size if isinstance(size, int) else declared for declared, size in pairs])
