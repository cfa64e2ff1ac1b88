"""Which nodes handle values that the NPU cannot hold, as far as a model's constants tell."""

from typing import Any

import numpy as np
from onnx import numpy_helper

from ..._model import onnx_nodes
from .graph import Graph

LARGEST_HALF = 65504

MOVING = {
    "Cast", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad", "Reshape",
    "ScatterElements", "ScatterND", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
}  # fmt: skip
# A huge value comes out of these as huge as it went in. A mask's usually ends in a Softmax, where its size is moot.
_KEEPING_SIZE = MOVING | {"Abs", "Add", "ConstantOfShape", "Div", "Mul", "Neg", "ReduceSum", "Sub", "Sum"}
_KEEPING_INFINITY = _KEEPING_SIZE | {"Log", "Max", "Min", "ReduceMax", "ReduceMin"}


def _known_values(graph: Graph, node: Any, kinds: str) -> list[Any]:
    names = node.input[:1] if node.op_type == "Slice" else node.input  # Its bounds may lie far outside.
    # A large float constant is a layer's weight, and not worth reading.
    read = (name for name in names if name in graph.weights and graph.dtype(name).kind in kinds)
    values = [graph.value(name) for name in read if kinds != "f" or graph.is_small(name)]
    values += [numpy_helper.to_array(attribute.t) for attribute in node.attribute if attribute.HasField("t")]
    return [value for value in values if value is not None and value.size and value.dtype.kind in kinds]


def _is_wide(values: Any) -> bool:
    limits = np.iinfo(np.int32 if values.dtype.kind == "i" else np.uint32)
    return values.itemsize == 8 and not limits.min <= values.min() <= values.max() <= limits.max


def with_wide_integers(graph: Graph) -> set[str]:
    """The nodes that read a constant of more than 32 bits, or 64-bit integers that were computed from one."""
    nodes, wide = set[str](), set[str]()
    for node in graph.nodes:
        if wide.intersection(onnx_nodes.reads(node)) or any(map(_is_wide, _known_values(graph, node, "iu"))):
            nodes.add(node.name)
            wide.update(name for name in node.output if name and graph.dtype(name).name in ("int64", "uint64"))
    return nodes


def _leading_to(graph: Graph, tensors: set[str], ops: set[str]) -> set[str]:
    """The nodes of these ops through which floats flow into the tensors."""
    nodes, wanted = set(), set(tensors)
    for node in reversed(graph.nodes):
        if node.op_type in ops and any(name in wanted and graph.dtype(name).kind == "f" for name in node.output):
            nodes.add(node.name)
            wanted.update(node.input)
    return nodes


def with_huge_floats(graph: Graph) -> set[str]:
    """The nodes that carry a constant beyond half precision to an output, or that divide by one."""
    carrying, dividing, huge = set[str](), set[str](), set[str]()
    for node in (node for node in graph.nodes if node.op_type in _KEEPING_SIZE):
        is_source = any(np.any(np.abs(values) > LARGEST_HALF) for values in _known_values(graph, node, "f"))
        if is_source and node.op_type == "Div" and node.input[1] in graph.weights:
            dividing.add(node.name)
        elif is_source or huge.intersection(node.input):
            carrying.add(node.name)
            huge.update(node.output)
    return dividing | (carrying & _leading_to(graph, set(graph.outputs), _KEEPING_SIZE))


def testing_for_infinity(graph: Graph) -> set[str]:
    """The IsInf nodes, and those that their values come through."""
    tests = [node for node in graph.nodes if node.op_type == "IsInf"]
    tested = {name for node in tests for name in node.input}
    return {node.name for node in tests} | _leading_to(graph, tested, _KEEPING_INFINITY)


def computing_scales(graph: Graph) -> set[str]:
    """The nodes that work out a scale or a zero point, where a model quantizes by its data's own range."""
    quantizing = (node for node in graph.nodes if node.op_type == "QuantizeLinear")
    parameters = {name for node in quantizing for name in node.input[1:] if name not in graph.constants}
    casts = (graph.makers.get(name) for name in parameters)
    parameters |= {node.input[0] for node in casts if node and node.op_type == "Cast"}
    return _leading_to(graph, parameters, _KEEPING_INFINITY | {"Clip", "Round"})


ANALYSES = (with_wide_integers, with_huge_floats, testing_for_infinity, computing_scales)
