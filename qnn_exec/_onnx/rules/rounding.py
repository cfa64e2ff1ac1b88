"""Keeps whole numbers whole. Where QNN widens half precision to float32, it sets the last bit: 3 becomes 3.0000002."""

import numpy as np
import onnx_ir as ir

from ..editor import Editor, array_of
from ..evaluator import is_small
from ..graphs import EP_CONTEXT, dtype_of, name_of, outputs_of
from .floats import PICKING_OPS, can_exceed, in_half, number
from .ranges import LARGEST_HALF
from .rule import Rule, Site

_LEAST_ALWAYS_WHOLE = 1024  # in half precision
_ROUNDING_OPS = {"Ceil", "Floor", "Round", "Sign"}
# Their results jump, or their domains end, at values that half precision holds.
_WITH_EDGES = {
    *_ROUNDING_OPS, "Acos", "Asin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mod", "Shrink",
    "ThresholdedRelu",
}  # fmt: skip
# Their results are whole if all their inputs are.
_KEEPING_WHOLE = {
    *PICKING_OPS, "Abs", "Add", "Cast", "Clip", "Concat", "CumSum", "GatherElements", "GatherND", "Gemm", "MatMul",
    "Max", "MaxPool", "Min", "Mul", "Neg", "OneHot", "Pad", "ReduceMax", "ReduceMin", "ReduceSum", "Relu", "Sub",
    "Sum", "Trilu", "Where",
}  # fmt: skip


def _is_given_whole(value: ir.Value) -> bool:
    if dtype_of(value).kind in "biu":
        return True
    array = array_of(value) if is_small(value) and dtype_of(value).kind == "f" else None
    return array is not None and bool(np.all((array == np.rint(array)) & (np.abs(array) <= LARGEST_HALF)))


def _whole_floats(graph: ir.Graph) -> set[ir.Value]:
    """Find the float32 results that are whole numbers, whatever the model's inputs."""
    whole = set[ir.Value]()
    for node in graph:
        inputs_are_whole = (value in whole or _is_given_whole(value) for value in node.inputs if value)
        # Such as a Gemm's alpha, or in old opsets a Clip's bounds.
        has_fraction = any(each.type == ir.AttributeType.FLOAT and each.value % 1 for each in node.attributes.values())
        keeps_whole = node.op_type in _KEEPING_WHOLE and not has_fraction and all(inputs_are_whole)
        if keeps_whole or node.op_type in _ROUNDING_OPS:
            whole.update(outputs_of(node))
    return {value for value in whole if dtype_of(value) == np.float32}


def _making_whole_outputs(editor: Editor) -> list[ir.Node]:
    nodes = (value.producer() for value in _whole_floats(editor.graph) if value.is_graph_output())
    sites = (Site(editor, node) for node in nodes if node and len(node.outputs) == 1)
    # QNN's cast from an integer is exact already.
    return [site.node for site in sites if not (site.node.op_type == "Cast" and site.dtype().kind in "iu")]


def _through_integers(site: Site) -> ir.Value:
    result = site.input() if site.node.op_type == "Cast" else site.again()
    return site.cast(site.cast(result, np.int32), np.float32)


def _round_small_values(site: Site) -> ir.Value:
    has_a_fraction = site.step("Less", site.step("Abs", site.input()), number(site, _LEAST_ALWAYS_WHOLE))
    return site.step("Where", has_a_fraction, site.again(), site.input())


def _without_the_bit(editor: Editor, converted: ir.Graph, value: ir.Value, is_whole: bool) -> list[ir.Node]:
    """Append the nodes that drop that bit from a value. A value that the NPU has only moved keeps all its bits."""
    nodes: list[ir.Node] = []

    def step(op: str, *inputs: ir.Value, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        node = editor.new_node(name_of(value), op, inputs, attributes={"to": dtype.value} if op == "Cast" else {})
        converted.append(node)
        (result,) = node.outputs
        node.name, result.type, result.shape = result.name, ir.TensorType(dtype), value.shape
        nodes.append(node)
        return result

    rounded = step("Cast", step("Cast", value, dtype=ir.DataType.INT32 if is_whole else ir.DataType.FLOAT16))
    if not is_whole:
        # A sum rounds the last bit away, but no larger difference.
        rest = step("Sub", step("Sub", step("Add", rounded, value), rounded), rounded)
        step("Where", step("Cast", rest, dtype=ir.DataType.BOOL), value, rounded)
    return nodes


def round_for_the_cpu(editor: Editor, converted: ir.Graph) -> list[str]:
    """Drop that bit where it would mislead a node on the CPU. Returns the new nodes' names."""
    added: list[ir.Node] = []
    whole = set(map(name_of, _whole_floats(editor.graph)))
    has_where = editor.graph.opset_imports[""] >= 9
    for value in [value for node in converted if node.op_type == EP_CONTEXT for value in node.outputs]:
        is_whole = value.name in whole
        uses = [use for use in value.uses() if use.node.op_type != EP_CONTEXT]
        uses = [use for use in uses if is_whole or (has_where and use.node.op_type in _WITH_EDGES)]
        if uses and dtype_of(value) == np.float32:
            added += _without_the_bit(editor, converted, value, is_whole)
            for node, position in uses:
                node.replace_input_with(position, added[-1].outputs[0])
    converted.sort()
    return list(map(name_of, added))


# fmt: off
RULES = (
    Rule("whole output", "", "QNN would add a little to each whole number",
         rewrite=_through_integers, selects=_making_whole_outputs),
    Rule("Round", "Round", "QNN adds 1 to each whole number from 1024 to 2047",
         lambda site: in_half(site) and can_exceed(site.input(), _LEAST_ALWAYS_WHOLE - 1), _round_small_values),
)
# fmt: on
