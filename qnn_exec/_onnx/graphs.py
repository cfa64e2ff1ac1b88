"""The few questions and edits that onnx-ir's graphs do not offer themselves."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from . import serde

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
RESHAPING_OPS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
EP_CONTEXT = "EPContext"

# Before this version, every weight had to be an input too.
_LEAST_IR_VERSION = 4


class UniqueNames:
    """Hands out names that are not taken yet."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._numbers = set(taken), itertools.count(1)

    def new(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{next(self._numbers)}"
        self._taken.add(name)
        return name


def name_of(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def extents_of(value: ir.Value) -> tuple[int, ...] | None:
    """Return a tensor's shape with -1 for each unknown extent, or None if not even its rank is known."""
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        return None
    return tuple(max(extent, -1) if isinstance(extent, int) else -1 for extent in value.shape)


def shape_of(value: ir.Value) -> tuple[int, ...] | None:
    """Return a tensor's shape if every extent is known."""
    extents = extents_of(value)
    return None if extents is None or -1 in extents else extents


def dtype_of(value: ir.Value) -> np.dtype[Any]:
    """Return a tensor's dtype, or `object` for strings and for what is not a tensor."""
    is_tensor = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.UNDEFINED
    return np.dtype(value.dtype.numpy() if is_tensor and value.dtype else object)


def set_type(value: ir.Value, dtype: np.dtype[Any], shape: Sequence[int]) -> None:
    """Make a value a tensor. A negative extent is an unknown one."""
    value.type = ir.TensorType(ir.DataType.from_numpy(dtype))
    value.shape = ir.Shape([None if extent < 0 else extent for extent in shape])


def merge_type(value: ir.Value, found: ir.Value | None) -> None:
    """Give a value the type that was found for it. Its own type only fills in what that leaves open."""
    declared = extents_of(value)
    if found is not None and found.type is not None:
        value.type, value.shape = found.type, found.shape
    extents = declared if value.shape is None else extents_of(value)
    if extents is None or not isinstance(value.type, ir.TensorType):
        return
    if declared is not None and len(declared) == len(extents):
        extents = tuple(other if extent < 0 else extent for extent, other in zip(extents, declared, strict=True))
    # The names of dimensions are dropped: onnxruntime makes them up, and would take equal names for equal extents.
    value.shape = ir.Shape([None if extent < 0 else extent for extent in extents])


def infer_types(model: ir.Model) -> dict[str, ir.Value]:
    """Return what ONNX's inference finds for the main graph's values, by name. The model stays as it is."""
    try:
        graph = onnx.shape_inference.infer_shapes(serde.serialize(model)).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    return {info.name: serde.deserialize_type(info.type) for info in (*graph.value_info, *graph.output)}


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    """Return a node's subgraphs at any depth."""
    own = [attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]
    return [graph for outer in own for graph in (outer, *outer.subgraphs())]


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Return each value that a node reads once, with those that its subgraphs take from outside."""
    subgraphs = subgraphs_of(node)
    inner = (value for graph in subgraphs for each in graph for value in each.inputs)
    captured = (value for value in inner if value and not any(value.graph is graph for graph in subgraphs))
    return list(dict.fromkeys(filter(None, (*node.inputs, *captured))))


def outputs_of(node: ir.Node) -> list[ir.Value]:
    """Return a node's outputs, without the optional ones that are left out."""
    return [value for value in node.outputs if value.name]


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Return the inputs that a caller must feed, which are those that are not weights too."""
    return [value for value in graph.inputs if not value.is_initializer()]


def produced_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """Return a value's producer if it is one of these ops."""
    producer = value.producer() if value else None
    return producer if producer and producer.op_type in ops else None


def is_quantized(model: ir.Model) -> bool:
    kinds = ("QuantizeLinear", "DequantizeLinear", "QLinear", "Integer", "MatMulNBits")
    return any(kind in node.op_type for node in model.graph.all_nodes() for kind in kinds)


def short_name(node: ir.Node) -> str:
    """Return a node's name, or its first output's if it has none."""
    return node.name or next(map(name_of, outputs_of(node)), "")


def label(node: ir.Node) -> str:
    """Return what `Graph.parts` calls a node."""
    return node.name or f"{short_name(node)} ({node.op_type})"


def mention(node: ir.Node) -> str:
    """Return what a message calls a node."""
    return f"{short_name(node)!r} ({node.op_type})"


def _is_defined(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()


def _refuse_reading(node: ir.Node, undefined: Sequence[ir.Value]) -> None:
    if undefined:
        raise ValueError(f"node {mention(node)} reads {undefined[0].name!r}, which nothing makes before it")


def sort(model: ir.Model) -> None:
    """Sort the nodes topologically, which onnxruntime does not ask of a file. Undefined values are a ValueError."""
    graph = model.graph
    for subgraph in graph.subgraphs():
        for position, value in enumerate(subgraph.outputs):
            # A branch may return a value of the main graph as it is.
            if not _is_defined(value) and (outer := values_of(graph).get(name_of(value))):
                subgraph.append(copy := ir.node("Identity", [outer], name=""))
                subgraph.outputs[position] = copy.outputs[0]
    for node in graph.all_nodes():
        _refuse_reading(node, [value for value in node.inputs if value and not _is_defined(value)])
    if missing := [value.name for each in model.graphs() for value in each.outputs if not _is_defined(value)]:
        raise ValueError(f"no node makes the outputs {missing}")
    try:
        graph.sort()
    except ValueError:  # It has a cycle, which onnx-ir does not name.
        later = set(graph)
        for node in graph:
            _refuse_reading(node, [value for value in inputs_of(node) if value.producer() in later])
            later.remove(node)
        raise


def inline_functions(model: ir.Model) -> None:
    if model.functions:
        InlinePass()(model)


def values_of(graph: ir.Graph) -> dict[str, ir.Value]:
    """Return a graph's own values by name."""
    return ir.convenience.create_value_mapping(graph, include_subgraphs=False)


def _with_graph(model: ir.Model, graph: ir.Graph) -> ir.Model:
    graph.name = graph.name or "main"
    functions = list(model.functions.values())
    return ir.Model(graph, ir_version=max(model.ir_version, _LEAST_IR_VERSION), functions=functions)


def extract(model: ir.Model, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
    """Return a copy of what a sorted model needs to compute these outputs from these inputs."""
    graph = ir.convenience.extract(model.graph, inputs, list(dict.fromkeys(outputs)))
    for name in sorted(graph.initializers):  # onnx-ir leaves them in an order that differs from run to run.
        graph.initializers.add(graph.initializers.pop(name))
    return _with_graph(model, graph)


def prune(model: ir.Model) -> ir.Model:
    """Return a copy of a sorted model without the nodes and weights that no output needs."""
    return extract(model, model.graph.inputs, model.graph.outputs)


def model_of(
    model: ir.Model, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], is_weight: Callable[[ir.Value], bool]
) -> ir.Model:
    """Return a copy of some nodes as a model. What they read becomes its inputs, or its weights."""
    produced = {value for node in nodes for value in node.outputs}
    read = [value for value in dict.fromkeys(v for node in nodes for v in inputs_of(node)) if value not in produced]
    view = ir.GraphView(
        [value for value in read if not is_weight(value)],
        outputs,
        nodes=nodes,
        initializers=list(filter(is_weight, read)),
        opset_imports=model.opset_imports,
        name=model.graph.name,
    )
    return _with_graph(model, view.clone())


def dissolve(
    body: ir.Graph, inputs: Sequence[ir.Value], target: ir.Graph, rename: Callable[[str], str]
) -> tuple[list[ir.Node], list[ir.Value]]:
    """Take a graph apart, so that its nodes can go into `target` and read `inputs` there.

    Its weights move to `target` at once. Returns its nodes and its outputs.
    """
    ir.convenience.replace_all_uses_with(list(body.inputs), inputs, replace_graph_outputs=False)
    nodes, outputs, weights = list(body), list(body.outputs), list(body.initializers.values())
    body.outputs.clear()
    body.initializers.clear()
    body.remove(nodes)
    for value in (*weights, *(value for node in nodes for value in outputs_of(node))):
        value.name = rename(name_of(value))
    for weight in weights:
        target.register_initializer(weight)
    return nodes, outputs
