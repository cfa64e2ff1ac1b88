"""Makes a model plain for the rules: shapes fixed and inferred, constants folded, functions and branches inlined."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from . import graphs
from .editor import Editor, array_of
from .graphs import dtype_of, inputs_of, name_of, outputs_of, shape_of
from .rules.resizing import GIVEN_SCALES

# onnxruntime's CPU provider only has these as functions, but QNN has them whole, and for quantized tensors too.
# It lacks the second row only for float16. The functions of Mish and the reductions would overflow.
_KEPT_WHOLE = {
    "GroupNormalization", "HardSwish", "ReduceLogSumExp",
    "Gelu", "LogSoftmax", "Mish", "ReduceL2", "ReduceLogSum", "Softmax", "Softplus",
}  # fmt: skip
_DEFAULT_OPSET = 17


def _fix_shapes(graph: ir.Graph, shapes: Mapping[str, Sequence[int]]) -> None:
    sizes: dict[object, int] = {}
    for value in (value for value in graph.inputs if value.name in shapes):
        shape = shapes[name_of(value)]
        pairs = zip(value.shape or (), shape, strict=False)
        sizes |= {dim.value: size for dim, size in pairs if isinstance(dim, ir.SymbolicDim) and dim.value}
        value.shape = ir.Shape(shape)
    for value in (value for node in graph for value in node.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([dim if isinstance(dim, int) else sizes.get(dim.value) for dim in value.shape])
    for value in graph.initializers.values():
        if tensor := value.const_value:
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())


def _check_inputs(editor: Editor, node: ir.Node) -> None:
    """Refuse a node that leaves out an input which its op requires. ONNX's own checks let some through."""
    if not (schema := editor.evaluator.schema(node)):
        return
    given = [*node.inputs, *[None] * (schema.min_input - len(node.inputs))]
    for position, value in enumerate(given if schema.inputs else ()):
        parameter = schema.inputs[min(position, len(schema.inputs) - 1)]
        if value is None and parameter.option != onnx.defs.OpSchema.FormalParameterOption.Optional:
            raise ValueError(f"node {editor.origin_of(node).mention} lacks its input {position} ({parameter.name})")


def _normalize_inputs(editor: Editor, node: ir.Node) -> None:
    for position, value in enumerate(node.inputs):
        if value is None:
            continue
        if value.is_graph_input() and 0 in (shape := shape_of(value) or ()):  # It can have only one value.
            node.replace_input_with(position, editor.add_constant(name_of(value), np.empty(shape, dtype_of(value))))
        elif node.op_type == "Range" and shape_of(value) != ():
            # onnxruntime lets a Range read a list of one number only for as long as it does not know that shape.
            no_axes = editor.add_constant(name_of(value), np.zeros(0, np.int64))
            reshape = editor.new_node(name_of(value), "Reshape", [value, no_axes])
            editor.name_node(reshape, editor.origin_of(node))
            node.prepend(reshape)
            node.replace_input_with(position, reshape.outputs[0])
            editor.evaluator.infer(reshape)
            editor.fold(reshape)


def _scales_of(resize: ir.Node) -> NDArray[Any] | None:
    scales = array_of(resize.inputs[1 if len(resize.inputs) == 2 else 2])
    return scales if scales is not None and scales.size else None


def _round_scales_up(editor: Editor, node: ir.Node) -> None:
    """Have ONNX infer the shape that onnxruntime computes in float32, where 100 times 0.7 is 70, and not just below."""
    if node.op_type != "Resize" or (scales := _scales_of(node)) is None or not (shape := shape_of(inputs_of(node)[0])):
        return
    extents = np.array(shape)[list(node.attributes.get_ints("axes", range(len(shape))))]
    is_short = np.floor(scales * extents.astype(np.float32)) > scales.astype(np.float64) * extents
    if is_short.any():
        node.meta[GIVEN_SCALES] = scales
        raised = np.where(is_short, np.nextafter(scales, np.float32(np.inf)), scales)
        node.replace_input_with(1 if len(node.inputs) == 2 else 2, editor.add_constant(name_of(node), raised))


def _chosen_branch(node: ir.Node) -> ir.Graph | None:
    if node.op_type != "If" or (condition := array_of(node.inputs[0])) is None:
        return None
    return node.attributes.get_graph("then_branch" if condition.item() else "else_branch")


def _function_body(editor: Editor, node: ir.Node) -> ir.Graph | None:
    """Return what onnxruntime would expand a node into for want of a kernel, where the rules could not see it."""
    schema = editor.evaluator.schema(node)
    if not schema or not (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
        return None
    if node.op_type in _KEPT_WHOLE or graphs.subgraphs_of(node):
        return None
    body = editor.evaluator.load_alone(node, with_weights=False)
    return None if body is None or any(inner.op_type == node.op_type for inner in body) else body.clone()


def _inline(editor: Editor, node: ir.Node, body: ir.Graph, inputs: Sequence[ir.Value]) -> None:
    def rename(name: str) -> str:
        return editor.names.new(f"{outputs_of(node)[0].name}/{name.lstrip('_#')}")

    _fix_shapes(body, {})
    for value in (value for inner in body for value in inner.outputs):
        value.type = value.shape = None  # An exporter's shapes inside a branch may be those of another input.
    editor.replace(node, *graphs.dissolve(body, inputs, editor.graph, rename))


def simplify(model: ir.Model, shapes: Mapping[str, Sequence[int]], folder: Path) -> Editor:
    """Return the simplified model. `shapes` has every input that is a tensor, and `folder` is for scratch files."""
    model.opset_imports.setdefault("", _DEFAULT_OPSET)
    graphs.inline_functions(model)
    graphs.sort(model)
    model.graph.inputs[:] = graphs.fed_inputs(model.graph)
    _fix_shapes(model.graph, shapes)

    editor = Editor(graphs.prune(model), folder)
    for node in editor.graph:
        _check_inputs(editor, node)
        if (branch := _chosen_branch(node)) is not None:
            _inline(editor, node, branch, [])
            continue
        _normalize_inputs(editor, node)
        _round_scales_up(editor, node)
        editor.evaluator.infer(node)
        if not editor.fold(node) and (body := _function_body(editor, node)) is not None:
            _inline(editor, node, body, inputs_of(node))
    editor.prune()
    return editor
