"""Rules for the masks in front of a Softmax, and for the guard against NaN behind it.

Where a mask hides a row whole, -infinity gives NaN, which the guard makes zero, and the lowest float32 swallows the
scores and gives equal weights. The NPU has neither number, so such rows are found in the mask, which is small.
"""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from ..editor import Editor, array_of
from ..graphs import QUANTIZING, dtype_of, inputs_of, name_of, produced_by, shape_of
from .floats import PICKING_OPS, bounds_of, in_half, reduce_rows, scalar_of
from .ranges import LARGEST_HALF
from .rule import Rule, Site

_LARGEST_SINGLE = float(np.finfo(np.float32).max)
# A mask hides a score if it takes more than this from it.
_HIDING = 65000
# In single precision, a score that is added to this leaves no trace.
_SWALLOWING = 1e9
_MOST_STEPS_BACK = 12
_NEVER_HUGE = {"DequantizeLinear", "Einsum", "Gemm", "MatMul", "Tanh"}
_ELEMENTWISE = ("Add", "And", "Cast", "Equal", "Mul", "Not", "Or", "Sub", "Where")
_MASKING_OPS = {*PICKING_OPS, "Add", "Cast", "Concat", "Max", "Mul", "Trilu", "Where"}
_HIDING_ON_PURPOSE, _QUANTIZED_MASK = -9999, -100
_TAKEN_FOR_INFINITY = (
    f"has a mask whose values below -{_HIDING} are all taken for -infinity, so a row that they hide whole gives zeros"
)


def sizes_of(value: ir.Value, steps_back: int = _MOST_STEPS_BACK) -> set[float]:
    """Return roughly how large the numbers in a mask or in scores can be: the greatest of each kind that occurs."""
    unknown, node = {_LARGEST_SINGLE, math.inf}, value.producer()
    if (array := array_of(value)) is not None:
        sizes = np.abs(array.astype(np.float64))
        return {float(sizes.max(initial=0)), float(sizes.max(initial=0, where=np.isfinite(sizes)))}
    if dtype_of(value).kind != "f" or (node and node.op_type in _NEVER_HUGE):
        return {1}
    if not node or node.domain or not steps_back:
        return unknown
    op, operands = node.op_type, list(filter(None, node.inputs))
    if op == "ConstantOfShape":
        filling = node.attributes.get_tensor("value")
        return {abs(float(filling.numpy().item())) if filling else 0}
    if op == "Div" and (divisor := scalar_of(operands[1])):
        return {size / abs(divisor) for size in sizes_of(operands[0], steps_back - 1)}
    if op in ("Add", "Sub", "Mul"):
        first, second = (sizes_of(each, steps_back - 1) for each in operands)
        if op == "Mul":
            return {a * b if a and b else 0 for a in first for b in second}
        return first | second | {a + b for a in first for b in second if min(a, b) > _HIDING}
    if op == "Where":
        least, greatest = bounds_of(operands[0])
        operands = operands[1:2] if least > 0 else operands[2:] if greatest == 0 else operands[1:]
    elif op in (*PICKING_OPS, "Cast", "Neg", "Trilu"):
        operands = operands[:1]
    elif op != "Concat":
        return unknown
    return {size for each in operands for size in sizes_of(each, steps_back - 1)}


def _can_be_infinite(value: ir.Value) -> bool:
    return max(sizes_of(value)) > _LARGEST_SINGLE


def is_over_rows(softmax: Site) -> bool:
    rank = len(softmax.shape())
    return rank > 1 and softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1) % rank == rank - 1


def before_broadcast(value: ir.Value) -> ir.Value:
    while expand := produced_by(value, "Expand"):
        value = inputs_of(expand)[0]
    return value


@dataclasses.dataclass(frozen=True)
class Masked:
    """A node that hides some scores, by adding to them or by putting a huge number in their place."""

    site: Site
    position: int  # of the scores

    @staticmethod
    def before(softmax: Site) -> "Masked | None":
        if not (site := softmax.producer(0, "Add", "Where")):
            return None
        for position in (0, 1) if site.node.op_type == "Add" else (1, 2):
            masked = Masked(site, position)
            if site.shape(position) != site.output_shape or max(sizes_of(masked.scores)) > _HIDING:
                continue
            if site.editor.is_constant(masked.scores):
                continue
            if not masked.replaces or (scalar_of(masked._other) or 0) < -_HIDING:
                return masked
        return None

    @property
    def replaces(self) -> bool:
        return self.site.node.op_type == "Where"

    @property
    def scores(self) -> ir.Value:
        return self.site.input(self.position)

    @property
    def _other(self) -> ir.Value:
        return self.site.input((3 if self.replaces else 1) - self.position)

    @property
    def sizes(self) -> set[float]:
        return sizes_of(self._other)

    @property
    def is_broadcast(self) -> bool:
        return produced_by(self.site.input() if self.replaces else self._other, "Expand") is not None

    @property
    def can_level_a_row(self) -> bool:
        """Whether a row may be hidden whole, and its weights are then equal whatever its scores."""
        huge = [size for size in self.sizes if size > _HIDING]
        if not huge or max(huge) > _LARGEST_SINGLE or (min(huge) < _SWALLOWING and not self.replaces):
            return False
        return self.can_hide_a_row

    @property
    def can_hide_a_row(self) -> bool:
        if (array := array_of(before_broadcast(self.site.input() if self.replaces else self._other))) is None:
            return True
        is_hidden = array == (self.position == 2) if self.replaces else array < -_HIDING
        return bool(np.atleast_1d(is_hidden).all(-1).any())

    def term(self, site: Site) -> ir.Value:
        """Add the mask as a term for the scores, which QNN's Softmax then adds in passing."""
        if not self.replaces:
            return before_broadcast(self._other)
        zero = site.constant(0, self.site.output_dtype)
        choices = (zero, self._other) if self.position == 1 else (self._other, zero)
        return site.step("Where", before_broadcast(self.site.input()), *choices)


def within_half(site: Site, term: ir.Value) -> ir.Value:
    return site.step("Max", term, site.constant(-LARGEST_HALF, dtype_of(term)))


def rows_in_view(site: Site, term: ir.Value) -> ir.Value:
    """Add a column that has 0 for each row that a finite term hides whole, and 1 for the others."""
    dtype, greatest = dtype_of(term), reduce_rows(site, "ReduceMax", term) if shape_of(term) else term
    is_in_view = site.step("Greater", greatest, site.constant(-_HIDING, dtype))
    return site.step("Where", is_in_view, site.constant(1, dtype), site.constant(0, dtype))


def _before_quantizing(value: ir.Value) -> ir.Value:
    while node := produced_by(value, *QUANTIZING):
        value = inputs_of(node)[0]
    return value


def _is_dequantized(value: ir.Value) -> bool:
    return produced_by(value, "DequantizeLinear") is not None


def _without_guard(site: Site) -> ir.Value | None:
    """Rewrite Where(IsNaN(p), 0, p), which takes as long as the rest of an attention does."""
    if not (test := site.producer(0, "IsNaN")) or site.shape(2) != site.output_shape:
        return None
    if _is_dequantized(test.input()):  # Integers have no NaN.
        return site.input(2)
    softmax = test.producer(0, "Softmax")
    if not softmax or softmax.output is not _before_quantizing(site.input(2)):
        return None
    masked = Masked.before(softmax) if is_over_rows(softmax) else None
    if not _can_be_infinite(softmax.input()) or (masked and not masked.can_hide_a_row):
        return site.input(2)
    if not masked or softmax.output is not site.input(2) or scalar_of(site.input(1)) != 0 or not in_half(softmax):
        return None
    is_ambiguous = any(_HIDING < size <= _LARGEST_SINGLE for size in masked.sizes)
    if is_ambiguous and not any(_TAKEN_FOR_INFINITY in warning for warning in site.editor.warnings):
        site.assumption = _TAKEN_FOR_INFINITY
    # With a finite mask there is no NaN even if these nodes end on the CPU.
    term = within_half(site, masked.term(site))
    weights = site.step("Softmax", site.step("Add", masked.scores, term), **softmax.attributes)
    return site.step("Mul", weights, rows_in_view(site, term))


def _making_masks(editor: Editor) -> set[ir.Node]:
    """Find the elementwise nodes that build the masks of a graph's attentions."""
    wanted, nodes = list[ir.Value](), set[ir.Node]()
    for node in editor.graph:
        if node.op_type == "Attention":
            wanted += filter(None, node.inputs[3:4])
        elif node.op_type == "Softmax" and (masked := Masked.before(Site(editor, node))):
            wanted += (value for value in inputs_of(masked.site.node) if value is not masked.scores)
    while wanted:
        if (maker := produced_by(wanted.pop(), "Expand", *_ELEMENTWISE)) and maker not in nodes:
            nodes.add(maker)
            wanted += inputs_of(maker)
    return nodes


def _only_masks(value: ir.Value) -> bool:
    """Whether a value goes nowhere but into Softmaxes, by way of the nodes that build a mask and apply it."""
    return not value.is_graph_output() and all(
        node.op_type == "Softmax" or (node.op_type in _MASKING_OPS and all(map(_only_masks, node.outputs)))
        for node in value.consumers()
    )


def shrink_for_quantizing(editor: Editor) -> None:
    """Make the constants that hide scores small, since the masked scores' integers must span them too."""
    for value in list(editor.graph.initializers.values()):
        if dtype_of(value).kind != "f" or not _only_masks(value) or (array := array_of(value)) is None:
            continue
        if np.any(array <= _HIDING_ON_PURPOSE):
            smaller = np.where(array <= _HIDING_ON_PURPOSE, array.dtype.type(_QUANTIZED_MASK), array)
            value.replace_all_uses_with(editor.add_constant(name_of(value), smaller))


def _without_repeats(site: Site, value: ir.Value) -> ir.Value:
    value = before_broadcast(value)
    if (whole := array_of(value)) is None:
        return value
    array = whole
    for axis in range(array.ndim):
        first = array.take([0], axis)
        array = first if np.all(array == first) else array
    return value if array.shape == whole.shape else site.constant(array, array.dtype)


def _broadcast_last(site: Site) -> ir.Value | None:
    """Work on a mask before it is repeated for each query, so that it reaches the Softmax as one row."""
    operands = [_without_repeats(site, value) for value in filter(None, site.inputs)]
    shape = np.broadcast_shapes(*(shape_of(value) or () for value in operands))
    if site.opset < 8 or site.is_quantized or math.prod(shape) == math.prod(site.output_shape):
        return None
    return site.step("Expand", site.again(*operands), site.constant(site.output_shape))


# fmt: off
RULES = (
    Rule("repeated mask", " ".join(_ELEMENTWISE), "a mask that is the same for each query needs only one row",
         rewrite=_broadcast_last, selects=_making_masks, is_fusion=True),
    Rule("guard against NaN", "Where", "the NPU has no NaN, and would look for one in every weight",
         rewrite=_without_guard, is_fusion=True),
)
# fmt: on
