"""Rules for norms and long sums.

A square leaves half precision above 256 and below 0.0002. QNN's own norms and matrix products keep more inside, and are
right over the whole range, so these rules hand the work to them.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..graphs import dtype_of, produced_by, shape_of
from .floats import Rows, in_half, number, reduce_rows, reduced_axes, scalar_of, shaped, times
from .rule import Rule, Site

# The RMS norm under the name that onnxruntime knows at every opset.
_RMS_NORM = "SimplifiedLayerNormalization"
# A floor under a norm up to this only guards against dividing by zero.
_MOST_NEGLIGIBLE = 1e-6
_SMALLEST_NORMAL_HALF = 2.0**-14
# Up to this length, QNN's running sum stays within 1%.
_LONGEST_PLAIN_SUM = 32
# The side of the largest triangle of ones that a running sum multiplies by.
_BLOCK = 256
# So few can be nearly equal by chance.
_FEW_ELEMENTS = 4


@dataclasses.dataclass(frozen=True)
class _Squares:
    """`factor` times the sum of the squares of `value` over `axes`, which makes a tensor of `shape`."""

    value: ir.Value
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    factor: float = 1

    @property
    def count(self) -> int:
        return math.prod((shape_of(self.value) or ())[axis] for axis in self.axes)

    def lines_up_with_its_value(self) -> bool:
        """Whether each sum is broadcast over just the elements that it was taken of."""
        full = shape_of(self.value) or ()
        kept = tuple(1 if axis in self.axes else extent for axis, extent in enumerate(full))
        return bool(self.axes) and (1,) * (len(full) - len(self.shape)) + self.shape == kept


def _made_by(site: Site, value: ir.Value | None, *ops: str) -> Site | None:
    node = produced_by(_before_casts(value), *ops) if value else None
    return Site(site.editor, node) if node and not node.domain else None


def _before_casts(value: ir.Value) -> ir.Value:
    while (cast := produced_by(value, "Cast")) and cast.inputs[0] and dtype_of(cast.inputs[0]).kind == "f":
        value = cast.inputs[0]
    return value


def _are_same(first: ir.Value, second: ir.Value) -> bool:
    """Whether two values are one, or are one difference written twice."""
    first, second = _before_casts(first), _before_casts(second)
    one, other = produced_by(first, "Sub"), produced_by(second, "Sub")
    return first is second or bool(one and other and one.inputs == other.inputs)


def _squares(site: Site, value: ir.Value) -> _Squares | None:
    """Recognize a square, or a sum or mean of squares, times any positive constant."""
    if not (step := _made_by(site, value, "Pow", "Mul", "Div", "ReduceMean", "ReduceSum", "ReduceSumSquare")):
        return None
    op, first, shape = step.node.op_type, step.input(), step.output_shape
    if op.startswith("Reduce"):
        inner = _Squares(first, (), step.shape()) if op == "ReduceSumSquare" else _squares(site, first)
        if not inner or inner.axes or not (axes := reduced_axes(step)):
            return None
        total = _Squares(inner.value, axes, shape, inner.factor)
        return dataclasses.replace(total, factor=total.factor / total.count) if op == "ReduceMean" else total
    if (op == "Pow" and scalar_of(step.input(1)) == 2) or (op == "Mul" and _are_same(first, step.input(1))):
        return _Squares(first, (), shape) if step.shape() == shape else None
    for position in {"Mul": (0, 1), "Div": (1,)}.get(op, ()):
        constant = scalar_of(step.input(position)) or 0
        if constant > 0 and (inner := _squares(site, step.input(1 - position))) and inner.shape == shape:
            return dataclasses.replace(inner, factor=inner.factor * (1 / constant if op == "Div" else constant))
    return None


def _terms(site: Site, value: ir.Value) -> tuple[list[_Squares], float] | None:
    """Recognize a sum of squares and of positive constants. Returns the squares, and the constants' sum."""
    if (constant := scalar_of(value)) is not None:
        return ([], constant) if constant >= 0 else None
    if squares := _squares(site, value):
        return [squares], 0
    total = _made_by(site, value, "Add")
    if total and (left := _terms(site, total.input())) and (right := _terms(site, total.input(1))):
        return left[0] + right[0], left[1] + right[1]
    return None


def _under_root(site: Site, value: ir.Value, exponent: float) -> tuple[_Squares, float] | None:
    """Recognize a sum of squares plus an epsilon, to the power of 0.5 or -0.5. Returns the two."""
    if not (step := _made_by(site, value, "Sqrt", "Pow", "Reciprocal", "Div", "ReduceL2", "Expand", "Clip", "Max")):
        return None
    op, operands = step.node.op_type, [scalar_of(each) for each in step.inputs]
    if (op == "Sqrt" and exponent > 0) or (op == "Pow" and operands[1] == exponent):
        terms = _terms(site, step.input())
        is_one_sum = terms and len(terms[0]) == 1 and terms[0][0].shape == step.output_shape
        return (terms[0][0], terms[1]) if terms and is_one_sum else None
    if op == "Reciprocal" or (op == "Div" and operands[0] == 1):
        return _under_root(site, step.input(len(operands) - 1), -exponent)
    if op == "ReduceL2" and exponent > 0 and (axes := reduced_axes(step)):
        return _Squares(step.input(), axes, step.output_shape), 0
    if op == "Expand":
        return _under_root(site, step.input(), exponent)
    floor = operands[1] if op in ("Clip", "Max") and len(operands) > 1 and not step.has(2) else None
    if floor is not None and 0 <= floor <= _MOST_NEGLIGIBLE and exponent > 0:
        found = _under_root(site, step.input(), exponent)
        return (found[0], max(found[1], floor**2)) if found else None
    return None


def _before_centering(site: Site, value: ir.Value, axes: tuple[int, ...]) -> ir.Value | None:
    """Return x, if the value is x less its mean over these axes."""
    difference = _made_by(site, value, "Sub")
    mean = _made_by(site, difference.input(1), "ReduceMean") if difference else None
    if not difference or not mean or reduced_axes(mean) != axes or not mean.attributes.get("keepdims", 1):
        return None
    is_own_mean = _are_same(mean.input(), difference.input()) and difference.dtype() == dtype_of(value)
    return difference.input() if is_own_mean else None


def _normalized(site: Site) -> tuple[ir.Value, _Squares, float] | None:
    """Recognize x / sqrt(sum of x * x + epsilon), however it is spelled. Returns x, the squares and epsilon."""
    for position, exponent in ((0, 0.5),) if site.node.op_type == "Div" else ((0, -0.5), (1, -0.5)):
        value, found = site.input(position), _under_root(site, site.input(1 - position), exponent)
        is_own = found and _are_same(value, found[0].value) and found[0].lines_up_with_its_value()
        if found and is_own and found[0].count > 1 and site.shape(position) == site.output_shape:
            return value, *found
    return None


def _as_one_norm(site: Site) -> ir.Value | None:
    if not (found := _normalized(site)):
        return None
    value, squares, epsilon = found
    uncentered, weight = _before_centering(site, value, squares.axes), squares.factor * squares.count
    rows = Rows(site, uncentered or value, squares.axes)
    scale = site.constant(np.full(rows.length, weight**-0.5), site.dtype())
    op = "LayerNormalization" if uncentered else _RMS_NORM
    return rows.restore(site.step(op, rows.value, scale, axis=-1, epsilon=epsilon / weight))


def _norm_with_weights(site: Site) -> tuple[Site, list[NDArray[Any]]] | None:
    """Return a norm that only this node reads, and the weights with which it would do this node's work too."""
    is_factor = site.node.op_type == "Mul"
    for position in (0, 1):
        norm = site.producer(position, "LayerNormalization", *([_RMS_NORM] if is_factor else []))
        if not norm or norm.has(2) or norm.attributes.get("axis", -1) != -1 or norm.output is not site.input(position):
            continue
        scale, constants = norm.array(1), site.array(1 - position)
        is_read_once = len(norm.output.uses()) == 1 and not norm.output.is_graph_output()
        if scale is not None and constants is not None and is_read_once and constants.shape == scale.shape:
            return norm, [constants * scale] if is_factor else [scale, constants]
    return None


def _into_the_norm(site: Site) -> ir.Value | None:
    if not (found := _norm_with_weights(site)):
        return None
    norm, weights = found
    operands = [site.constant(each, norm.dtype(1)) for each in weights]
    return site.step(norm.node.op_type, norm.input(), *operands, **norm.attributes)


def _root_of(site: Site, squares: _Squares) -> ir.Value:
    """Add the root of a sum of squares. It is the values' product with their own direction, so nothing is squared."""
    value = squares.value if dtype_of(squares.value) == site.dtype() else site.cast(squares.value, site.dtype())
    if squares.count == 1:
        return shaped(site, times(site, site.step("Abs", value), math.sqrt(squares.factor)), squares.shape)
    rows = Rows(site, value, squares.axes).value
    shares = site.step("Mul", rows, site.step("LpNormalization", rows, axis=-1, p=2))
    # With a small factor, the sum could overflow where the result does not.
    op, count = ("ReduceMean", squares.count) if squares.factor < 1 else ("ReduceSum", 1)
    return shaped(site, times(site, reduce_rows(site, op, shares), count * math.sqrt(squares.factor)), squares.shape)


def _l2_without_squares(site: Site) -> ir.Value:
    return _root_of(site, _Squares(site.input(), reduced_axes(site) or (), site.output_shape))


def _mean_as_a_square(site: Site) -> ir.Value | None:
    if not (squares := _squares(site, site.output)):
        return None
    root = _root_of(site, squares)
    return site.step("Mul", root, root)


def _is_root_of_squares(site: Site) -> bool:
    terms = _terms(site, site.input()) if in_half(site) else None
    if (square := site.producer(0, "Mul")) and all(value.is_graph_input() for value in square.tensors[:-1]):
        return False  # The square of an input is no sum, and a released example shows verify on its overflow.
    return terms is not None and {squares.shape for squares in terms[0]} == {site.output_shape}


def _hypotenuse(site: Site, sides: list[ir.Value], constant: float) -> ir.Value:
    """Square each side as a share of the longest. It is divided by that one's root twice, which is always in range."""
    sides = [*sides, number(site, math.sqrt(constant))] if constant else sides
    sizes = [number(site, _SMALLEST_NORMAL_HALF), *(site.step("Abs", side) for side in sides)]
    root = site.step("Sqrt", functools.reduce(functools.partial(site.step, "Max"), sizes))
    shares = [site.step("Div", site.step("Div", side, root), root) for side in sides]
    total = functools.reduce(functools.partial(site.step, "Add"), [site.step("Mul", each, each) for each in shares])
    return site.step("Mul", site.step("Mul", site.step("Sqrt", total), root), root)


def _root_as_a_length(site: Site) -> ir.Value:
    """Take the root of each term, and then the length of the vector that those roots make."""
    terms, constant = _terms(site, site.input()) or ([], 0)
    if len(terms) == 1 and not constant:
        return _root_of(site, terms[0])
    sides = []
    for term in terms:
        is_plain = not term.axes and term.factor == 1 and dtype_of(term.value) == site.dtype()  # Its sign is moot.
        sides.append(term.value if is_plain else _root_of(site, term))
    # Many short vectors, as in a spectrogram's magnitudes, are far slower than elementwise steps.
    if site.opset >= 8 and not any(term.axes for term in terms):
        return _hypotenuse(site, sides, constant)
    columns = [site.reshape(side, (-1, 1)) for side in sides]
    if constant:
        columns.append(site.constant(np.full((math.prod(site.output_shape), 1), math.sqrt(constant)), site.dtype()))
    return _root_of(site, _Squares(site.step("Concat", *columns, axis=1), (1,), site.output_shape))


def _is_long_running_sum(site: Site) -> bool:
    axis = scalar_of(site.input(1))
    is_refused = any(site.attributes.values())  # QNN has no exclusive or reversed sums.
    return in_half(site) and axis is not None and (is_refused or site.shape()[int(axis)] > _LONGEST_PLAIN_SUM)


def _running_sums(site: Site, rows: ir.Value, is_exclusive: bool) -> ir.Value:
    """Multiply a matrix's rows by a triangle of ones. Long rows go in blocks, each offset by the blocks before it."""
    count, length = shape_of(rows) or ()
    if length <= _BLOCK:
        triangle = np.triu(np.ones((length, length)), int(is_exclusive))
        triangle = triangle.T if site.attributes.get("reverse") else triangle
        # A MatMul between two Reshapes can lose them.
        return site.step("Gemm", rows, site.constant(triangle, site.dtype()))
    if padding := -length % _BLOCK:
        rows = site.step("Concat", rows, site.constant(np.zeros((count, padding)), site.dtype()), axis=1)
    blocks = site.reshape(rows, (-1, _BLOCK))
    offsets = _running_sums(site, site.reshape(reduce_rows(site, "ReduceSum", blocks), (count, -1)), True)
    sums = site.step("Add", _running_sums(site, blocks, is_exclusive), site.reshape(offsets, (-1, 1)))
    sums = site.reshape(sums, (count, -1))
    return site.step("Slice", sums, *(site.constant([each]) for each in (0, length, 1))) if padding else sums


def _running_sum_by_product(site: Site) -> ir.Value:
    rows = Rows(site, site.input(), [int(scalar_of(site.input(1)) or 0) % len(site.shape())])
    matrix = shaped(site, rows.value, (math.prod(site.shape()) // rows.length, rows.length))
    sums = _running_sums(site, matrix, bool(site.attributes.get("exclusive")))
    # QNN can crash if it merges the product with the Reshapes and Transposes around it.
    return rows.restore(site.barrier(sums))


def _groups(site: Site) -> int:
    return int(site.attributes.get("num_groups", site.shape()[1]))


def _normalizes_few_elements(site: Site) -> bool:
    return site.editor.has_floats and math.prod(site.shape()[1:]) <= _FEW_ELEMENTS * _groups(site)


def _centre_first(site: Site) -> ir.Value:
    rows = shaped(site, site.input(), (site.shape()[0], _groups(site), math.prod(site.shape()[1:]) // _groups(site)))
    centred = site.step("Sub", rows, reduce_rows(site, "ReduceMean", rows))
    return site.again(shaped(site, centred, site.shape()), *site.inputs[1:])


_OUT_OF_RANGE = "the squares can leave the range of half precision"


def _drops_short_rows(site: Site) -> bool:
    is_by_row = len(site.shape()) > 1 and len(site.shape()) - 1 in (reduced_axes(site) or ())
    return is_by_row and site.shape()[-1] < 4 and not site.attributes.get("keepdims", 1) and in_half(site)


def _sum_then_reshape(site: Site) -> ir.Value:
    return site.reshape(site.again(keepdims=1), site.output_shape)


# fmt: off
RULES = (
    Rule("spelled-out norm", "Div Mul", _OUT_OF_RANGE,
         lambda site: in_half(site) and _normalized(site), _as_one_norm, is_fusion=True),
    Rule("a norm's weights", "Mul Add", "the norm can apply them in the same pass",
         lambda site: in_half(site) and _norm_with_weights(site), _into_the_norm, is_fusion=True),
    Rule("ReduceL2 of a scalar", "ReduceL2", _OUT_OF_RANGE,
         lambda site: not site.shape(), lambda site: site.step("Abs", site.input()), is_fusion=True),
    Rule("ReduceL2", "ReduceL2", _OUT_OF_RANGE,
         lambda site: site.dtype().kind == "f" and reduced_axes(site), _l2_without_squares),
    Rule("mean of squares", "ReduceMean", _OUT_OF_RANGE,
         lambda site: in_half(site) and _squares(site, site.output), _mean_as_a_square),
    Rule("root of squares", "Sqrt", _OUT_OF_RANGE,
         _is_root_of_squares, _root_as_a_length),
    Rule("sum of short rows", "ReduceSum", "QNN mixes up rows of two or three if their axis is dropped",
         _drops_short_rows, _sum_then_reshape),
    Rule("norm of few elements", "GroupNormalization InstanceNormalization",
         "QNN's variance cancels out for large and nearly equal ones", _normalizes_few_elements, _centre_first),
    Rule("LpNormalization of one element", "LpNormalization", "QNN gives less than 1 for a tiny one",
         lambda site: in_half(site) and site.shape()[site.attributes.get("axis", -1)] == 1,
         lambda site: site.step("Sign", site.input())),
    Rule("long CumSum", "CumSum", "QNN rounds the sum to half precision at every step",
         _is_long_running_sum, _running_sum_by_product),
)
# fmt: on
