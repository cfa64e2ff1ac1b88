"""Lowers nodes of more than four axes, by merging the axes that a node treats alike.

QNN has no tensors of six axes, and with five, many ops fail, crash or are wrong. Each such node is put between
Reshapes, and where two of those meet, the tensor of many axes between them falls away.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graphs import RESHAPING_OPS, dtype_of, inputs_of, outputs_of, produced_by, shape_of
from .floats import clipped, in_half, reduced_axes, shaped
from .indexing import as_gathers, sliced, slices_of
from .ranks import along_axis, reduced
from .rule import Rule, Site
from .scales import one_scale
from .stored import has_signed_input

_ELEMENTWISE = """Abs Add And Asin Atan Cast Ceil Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish LeakyRelu Less LessOrEqual Log Max Mean Min Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round
    Sigmoid Sign Sin Softplus Sqrt Sub Sum Tanh Where Xor"""
_REDUCING = "ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum"
_ROUNDED_REDUCTIONS = ("ReduceL2", "ReduceLogSumExp", "ReduceMean")  # for integers
# Each with its default axis.
_ALONG_ONE_AXIS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "CumSum", "Split"), 0),
    **dict.fromkeys(("LogSoftmax", "LpNormalization", "Softmax", "TopK"), -1),
}


def _stays_a_volume(site: Site) -> bool:
    """Whether QNN's own form for five axes of floats is better: between layers in three dimensions, Reshapes copy."""
    if any(dtype_of(value).kind != "f" for value in site.tensors if not site.editor.is_constant(value)):
        return False
    volumes = [value for value in inputs_of(site.node) if len(shape_of(value) or ()) == 5]
    is_among_layers = any(value.producer() and not produced_by(value, *RESHAPING_OPS) for value in volumes)
    if (op := site.node.op_type) in (
        "Ceil",
        "Floor",
        "Max",
        "Min",
        "Round",
        "Sign",
    ):  # The converter refuses these.
        return False
    return op == "Transpose" or (is_among_layers and op in (*_ELEMENTWISE.split(), "Concat", "Slice", "Split"))


def _rank(site: Site) -> int:
    return max(len(shape_of(value) or ()) for value in site.tensors)


def _has_many_axes(site: Site) -> bool:
    rank = _rank(site)
    op = site.node.op_type
    is_left = site.quantizers and op not in ("Max", "Min") and (op != "MatMul" or has_signed_input(site))
    return rank > 4 and not is_left and not (rank == 5 and _stays_a_volume(site))


def _runs(shapes: Sequence[Sequence[int]], worked_on: Collection[int] = ()) -> list[list[int]]:
    """Group the neighbouring axes over which the same tensors are broadcast. Axes of one element are left out."""

    def kind(axis: int) -> tuple[bool, ...]:
        return (True,) if axis in worked_on else (False, *(shape[axis] == 1 for shape in shapes))

    axes = [axis for axis in range(len(shapes[0])) if axis in worked_on or any(shape[axis] > 1 for shape in shapes)]
    return [list(run) for _, run in itertools.groupby(axes, kind)] or [[]]


def _merged(site: Site, value: ir.Value, shape: Sequence[int], runs: list[list[int]]) -> ir.Value:
    extents, node = [math.prod(shape[axis] for axis in run) for run in runs], produced_by(value, "DequantizeLinear")
    if node and one_scale(weights := Site(site.editor, node)) and weights.array(0) is not None:  # It stays a weight.
        return site.step(node.op_type, site.reshape(weights.input(), extents), *node.inputs[1:], domain=node.domain)
    merged = shaped(site, value, extents)
    # onnxruntime would quantize it too, where the other rules could not see it.
    return merged if merged is value else site.quantized_as(merged, value)


def _restored(site: Site, results: Sequence[ir.Value]) -> list[ir.Value]:
    pairs = zip(results, outputs_of(site.node), strict=True)
    return [shaped(site, result, shape_of(output) or ()) for result, output in pairs]


def _elementwise(site: Site, keeps_last_axis: bool = True) -> list[ir.Value] | None:
    rank = len(site.output_shape)
    shapes = {value: (1,) * (rank - len(s)) + s for value in inputs_of(site.node) if (s := shape_of(value))}
    # The NPU is slow on one long row, so the last axis stays if there is room for it.
    choices = (_runs(list(shapes.values()), kept) for kept in ([rank - 1] * keeps_last_axis, []))
    if not (runs := next((runs for runs in choices if len(runs) <= 4), None)):
        return None
    merged = {value: _merged(site, value, shape, runs) for value, shape in shapes.items()}
    return _restored(site, [site.again(*(value and merged.get(value, value) for value in site.inputs))])


def _reduction(site: Site) -> list[ir.Value] | None:
    if not (axes := reduced_axes(site)):
        return [site.input()] if axes == () and site.node.op_type != "ReduceL2" else None
    result, shape = site.input(), list(site.shape())
    # Taking the axes in turns leaves each turn at most three runs.
    turns = [axes] if len(_runs([shape], axes)) <= 4 else [(axis,) for axis in axes]
    if len(turns) > 1 and site.dtype().kind != "f" and site.node.op_type in _ROUNDED_REDUCTIONS:
        return None
    for turn in turns:
        runs = _runs([shape], turn)
        positions = [position for position, run in enumerate(runs) if run[0] in turn]
        result = reduced(site, site.node.op_type, _merged(site, result, shape, runs), *positions)
        shape = [1 if axis in turn else extent for axis, extent in enumerate(shape)]
    return _restored(site, [result])


def _along_one_axis(site: Site) -> list[ir.Value] | None:
    op, attributes, others = site.node.op_type, dict(site.attributes), site.inputs[1:]
    given: Any = site.array(1) if op == "CumSum" else attributes.get("axis", _ALONG_ONE_AXIS[op])
    if given is None or (op.endswith("Softmax") and site.opset < 13):
        return None
    axis = np.asarray(given).item() % len(site.shape())
    runs = _runs([site.shape()], [axis])
    data = [_merged(site, value, shape_of(value) or (), runs) for value in site.inputs if value and op == "Concat"]
    if op == "CumSum":
        others = [site.constant(runs.index([axis]))]
    else:
        attributes["axis"] = runs.index([axis])
    operands: Sequence[ir.Value | None] = data or [_merged(site, site.input(), site.shape(), runs), *others]
    return _restored(site, site.steps(len(site.node.outputs), op, *operands, **attributes))


def _transposition(site: Site) -> list[ir.Value] | None:
    """Merge the axes that stay neighbours. If that leaves too many, put one run after another in its place."""
    shape = site.shape()
    present = [axis for axis, extent in enumerate(shape) if extent > 1]
    wanted = [axis for axis in site.attributes.get("perm") or reversed(range(len(shape))) if axis in present]
    result = site.input()
    while present != wanted:
        runs = _staying_together(present, wanted)
        order = sorted(range(len(runs)), key=lambda position: wanted.index(runs[position][0]))
        if len(runs) > 4:
            done = next(position for position, axis in enumerate(present) if axis != wanted[position])
            moved = next(run for run in runs if run[0] == wanted[done])
            start = present.index(moved[0])
            runs, order = [present[:done], present[done:start], moved, present[start + len(moved) :]], [0, 2, 1, 3]
        result = site.step("Transpose", _merged(site, result, shape, runs), perm=order)
        present = [axis for position in order for axis in runs[position]]
    return _restored(site, [result])


def _staying_together(present: list[int], wanted: list[int]) -> list[list[int]]:
    shifts = itertools.groupby(present, lambda axis: wanted.index(axis) - present.index(axis))
    return [list(run) for _, run in shifts]


def _slice(site: Site) -> list[ir.Value] | None:
    """Slice one axis after another."""
    if not (slices := slices_of(site)):
        return None
    result, shape = site.input(), list(site.shape())
    for axis, kept in slices.items():
        runs = _runs([shape], [axis])
        result = sliced(site, _merged(site, result, shape, runs), {runs.index([axis]): kept})
        shape[axis] = site.output_shape[axis]
    return _restored(site, [result])


def _has_a_nested_index(site: Site) -> bool:
    axis = site.attributes.get("axis", 0) % len(site.shape())
    picks_bytes = axis == len(site.shape()) - 1 and (site.dtype().kind == "b" or site.is_quantized)
    return len(site.shape(1)) > 1 and (math.prod(site.shape(1)) == 1 or picks_bytes)


def _gather(site: Site) -> list[ir.Value] | None:
    axis, indices = site.attributes.get("axis", 0) % len(site.shape()), site.reshape(site.input(1), [-1])
    result = along_axis(site, site.input(), axis, lambda value, at: site.step("Gather", value, indices, axis=at))
    return _restored(site, [site.requantized(result)])


def _product(site: Site) -> list[ir.Value] | None:
    """Merge the axes of the batch."""
    left, right = site.shape(), site.shape(1) if len(site.shape(1)) > 1 else (*site.shape(1), 1)
    rank = max(len(left), len(right))
    shapes = [(1,) * (rank - len(shape)) + shape for shape in (left, right)]
    if len(runs := _runs([shape[:-2] for shape in shapes])) > 2:
        return None
    runs += [[rank - 2], [rank - 1]]
    product = site.again(*(_merged(site, site.input(at), shapes[at], runs) for at in (0, 1)))
    return _restored(site, [site.quantized_as_output(product)])


def _before_reshaping(site: Site) -> ir.Value:
    """Return the tensor that the input was reshaped from, if it has many axes, and otherwise the input itself."""
    value = site.input()
    while len(shape_of(value) or ()) > 4 and (node := produced_by(value, *RESHAPING_OPS)):
        if shape_of(source := inputs_of(node)[0]) is None:
            break
        value = source
    return value


def _scales_columns_of_a_batch(site: Site) -> bool:
    shapes = site.shape(), site.shape(1)
    is_by_image = any(len(shape) == 4 and shape[0] == math.prod(shape) > 1 for shape in shapes)
    return is_by_image and site.output_shape[3:] == (1,) and in_half(site) and shapes[0] != shapes[1]


def _reads_a_batch_of_volumes(site: Site) -> bool:
    source = site.first_of(*RESHAPING_OPS)
    return in_half(site) and any(len(each.shape()) == 5 and each.shape()[0] > 1 for each in (site, source))


_SATURATING = 30  # a Sigmoid, in half precision
_TOO_MANY = "QNN has too few axes for it"
# fmt: off
RULES = (
    Rule("Reshape of a Reshape", " ".join(RESHAPING_OPS), _TOO_MANY,
         lambda site: _before_reshaping(site) is not site.input(),
         lambda site: shaped(site, _before_reshaping(site), site.output_shape)),
    Rule("Sigmoid of five axes", "Sigmoid", "QNN computes only part of a batch that comes straight from an input",
         _reads_a_batch_of_volumes, lambda site: site.again(clipped(site, site.input(), -_SATURATING, _SATURATING))),
    Rule("Mul of columns", "Mul", "QNN loses the batch if it merges this with a Mul before it",
         _scales_columns_of_a_batch, lambda site: _elementwise(site, keeps_last_axis=False)),
    Rule("many axes, elementwise", _ELEMENTWISE, _TOO_MANY, _has_many_axes, _elementwise, is_optional=True),
    Rule("many axes, reduced", _REDUCING, _TOO_MANY, _has_many_axes, _reduction, is_optional=True),
    Rule("many axes, along one", " ".join(_ALONG_ONE_AXIS), _TOO_MANY, _has_many_axes, _along_one_axis,
         is_optional=True),
    Rule("many axes, transposed", "Transpose", _TOO_MANY, _has_many_axes, _transposition),
    Rule("many axes, gathered", "Gather", _TOO_MANY, lambda site: _rank(site) > 4, _gather),
    Rule("Gather by a nested index", "Gather", "QNN gathers from other rows, if it picks one element or single bytes",
         _has_a_nested_index, _gather),
    Rule("many axes, sliced", "Slice", _TOO_MANY, _has_many_axes, _slice, is_optional=True),
    Rule("many axes, tiled", "Tile", _TOO_MANY, _has_many_axes, as_gathers, is_optional=True),
    Rule("many axes, multiplied", "MatMul", _TOO_MANY, _has_many_axes, _product, is_optional=True),
)
# fmt: on
