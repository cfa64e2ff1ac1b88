"""Rules for values that the NPU cannot hold, as far as a model's constants tell."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..editor import Editor, array_of
from ..evaluator import is_small
from ..graphs import dtype_of, inputs_of, outputs_of, produced_by, shape_of
from .rule import Rule, Site

LARGEST_HALF = 65504
# Of half precision's values. Some ops leave infinity as the largest, and others as more than that.
_JUST_BELOW_LARGEST = 65472
_MOST_EXACT_INT64 = 2048

MOVING_OPS = {
    "Cast", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad", "Reshape",
    "ScatterElements", "ScatterND", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
}  # fmt: skip
# A huge value comes out of these as huge as it went in. A mask's usually ends in a Softmax, where its size is moot.
_KEEPING_SIZE = MOVING_OPS | {"Abs", "Add", "ConstantOfShape", "Div", "Mul", "Neg", "ReduceSum", "Sub", "Sum"}
_KEEPING_INFINITY = _KEEPING_SIZE | {"Log", "Max", "Min", "ReduceMax", "ReduceMin"}


def _known_values(node: ir.Node, kinds: str) -> list[NDArray[Any]]:
    inputs = node.inputs[:1] if node.op_type == "Slice" else node.inputs  # Its bounds may lie far outside.
    # A large float constant is a layer's weight, and not worth reading.
    arrays = [array_of(v) for v in inputs if v and dtype_of(v).kind in kinds and (kinds != "f" or is_small(v))]
    arrays += [each.as_tensor().numpy() for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR]
    return [array for array in arrays if array is not None and array.size and array.dtype.kind in kinds]


def _is_wide(values: NDArray[Any]) -> bool:
    limits = np.iinfo(np.int32 if values.dtype.kind == "i" else np.uint32)
    return values.itemsize == 8 and not limits.min <= values.min() <= values.max() <= limits.max


def _with_wide_integers(editor: Editor) -> set[ir.Node]:
    """Find the nodes that read a constant of more than 32 bits, or 64-bit integers that were computed from one."""
    nodes, wide = set[ir.Node](), set[ir.Value]()
    for node in editor.graph:
        if wide.intersection(inputs_of(node)) or any(map(_is_wide, _known_values(node, "iu"))):
            nodes.add(node)
            wide.update(value for value in outputs_of(node) if dtype_of(value).name in ("int64", "uint64"))
    return nodes


def _with_many_int64(editor: Editor) -> set[ir.Node]:
    """Find the nodes with large tensors of int64 on the way to an integer output, from an input or a huge weight."""

    def is_integer(value: ir.Value) -> bool:
        return dtype_of(value).name in ("int32", "int64")

    def is_large(value: ir.Value) -> bool:
        *rows, length = shape_of(value) or (1,)
        padded = length + -length % 32 * (len(rows) > 2)
        count = math.prod(rows)
        count += -count % 8 * (count not in (1, 2, 4))  # QNN fills up its tiles of eight rows.
        return dtype_of(value) == np.int64 and count * padded > _MOST_EXACT_INT64

    fed, returned, nodes = set(filter(is_integer, editor.graph.inputs)), set(editor.graph.outputs), set[ir.Node]()
    for node in editor.graph:
        has_huge_weight = any(each.itemsize > 2 and np.abs(each).max() > 2**24 for each in _known_values(node, "i"))
        fed.update(filter(is_integer, node.outputs) if has_huge_weight or fed.intersection(node.inputs) else ())
    for node in reversed(editor.graph):
        if fed & returned.intersection(node.outputs):
            returned.update(inputs_of(node))
            nodes.update([node] * any(map(is_large, fed.intersection((*inputs_of(node), *node.outputs)))))
    return nodes


def _leading_to(values: Iterable[ir.Value | None], ops: Collection[str]) -> set[ir.Node]:
    """Find the nodes of these ops through which floats flow into the values."""
    nodes, wanted = set[ir.Node](), list(values)
    while wanted:
        value = wanted.pop()
        if value and dtype_of(value).kind == "f" and (node := produced_by(value, *ops)) and node not in nodes:
            nodes.add(node)
            wanted += node.inputs
    return nodes


def _with_huge_floats(editor: Editor) -> set[ir.Node]:
    """Find the nodes that carry a constant beyond half precision to an output, or that divide by one."""
    carrying, dividing = set[ir.Node](), set[ir.Node]()
    for node in (node for node in editor.graph if node.op_type in _KEEPING_SIZE):
        is_source = any(np.any(np.abs(values) > LARGEST_HALF) for values in _known_values(node, "f"))
        if is_source and node.op_type == "Div" and Site(editor, node).input(1).is_initializer():
            dividing.add(node)
        elif is_source or carrying.intersection(node.predecessors()):
            carrying.add(node)
    return dividing | (carrying & _leading_to(editor.graph.outputs, _KEEPING_SIZE))


def _testing_for_infinity(editor: Editor) -> set[ir.Node]:
    """Find the IsInf nodes, and those that their values come through."""
    tests = {node for node in editor.graph if node.op_type == "IsInf"}
    return tests | _leading_to((node.inputs[0] for node in tests), _KEEPING_INFINITY)


def _computing_scales(editor: Editor) -> set[ir.Node]:
    """Find the nodes that work out a scale or a zero point, where a model quantizes by its data's own range."""
    quantizing = (node for node in editor.graph if node.op_type == "QuantizeLinear")
    parameters = [value for node in quantizing for value in node.inputs[1:] if value and not editor.is_constant(value)]
    before_casts = [cast.inputs[0] for value in parameters if (cast := produced_by(value, "Cast"))]
    return _leading_to([*parameters, *before_casts], _KEEPING_INFINITY | {"Clip", "Round"})


def _infinite_input(site: Site) -> int | None:
    arrays = {position: site.array(position) for position in (0, 1) if site.dtype(position).kind == "f"}
    return next((position for position, array in arrays.items() if array is not None and np.isinf(array).any()), None)


def _compare_with_largest(site: Site) -> ir.Value | None:
    """Count whatever lies past the largest value of half precision as infinite."""
    position = _infinite_input(site) or 0
    if (infinity := np.asarray(site.array(position))).size != 1:
        return None
    # QNN's comparisons are false for such values, so they are first scaled into range.
    quarter = site.step("Mul", site.input(1 - position), site.constant(np.sign(infinity) / 4, site.dtype()))
    return site.step("Greater", quarter, site.constant(_JUST_BELOW_LARGEST / 4, site.dtype()))


# fmt: off
RULES = (
    Rule("wide integer", "", "the NPU's integers have 32 bits, and a constant needs more",
         selects=_with_wide_integers),
    Rule("many int64", "", "QNN rounds integers beyond 2**24 in a large tensor of int64",
         selects=_with_many_int64, is_tolerable=True),
    Rule("huge float", "", f"the NPU's floats end at {LARGEST_HALF}, and a larger constant shapes an output",
         selects=_with_huge_floats),
    Rule("infinity", "", "the NPU has no infinity, and the model tests for one",
         selects=_testing_for_infinity),
    Rule("Equal to infinity", "Equal", "the NPU has no infinity, so nothing equals it",
         lambda site: _infinite_input(site) is not None, _compare_with_largest),
    Rule("computed scale", "", "a scale in half precision would quantize to other integers",
         selects=_computing_scales),
    Rule("IsNaN", "IsNaN", "QNN takes infinity and large numbers for NaN, which only a Softmax rules out",
         lambda site: site.dtype() != "float16" and not site.producer(0, "Softmax")),
)
# fmt: on
