"""Rules for trigonometry. Half precision has no fraction from 1024 on, so large angles are reduced in integers."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..graphs import RESHAPING_OPS, dtype_of, inputs_of, produced_by, shape_of
from .floats import PICKING_OPS, in_half, number, shaped, times
from .rule import Rule, Site

# Angles are counted in steps of 1/4096 radian, of which a turn has 25735.9.
_STEPS_PER_RADIAN, _TURN = 4096, 25736
# A frequency also has this many parts of a step. QNN would divide by a power of two in another way.
_PARTS = 8000
# Whole turns that make a count of steps positive, and half a turn. It leaves room for positions up to 250,000.
_OFFSET = 2**30 // _TURN * _TURN + _TURN // 2
# A turn more or less in their inputs is a turn more or less in their results.
_KEEPING_ANGLES = {*PICKING_OPS, "Add", "Cast", "Concat", "Neg", "Sub"}
_CHOOSING_OPS = ("Abs", "Clip", "Concat", "Max", "Min", "Neg", "Pad", "Relu", "Where")


def _is_only_an_angle(value: ir.Value) -> bool:
    """Whether nothing depends on a value but through a sine or a cosine."""
    wanted, seen = [value], set[ir.Node]()
    while wanted:
        value = wanted.pop()
        readers = {node for node in value.consumers() if node.op_type not in ("Sin", "Cos")} - seen
        if value.is_graph_output() or dtype_of(value).kind != "f" or {n.op_type for n in readers} - _KEEPING_ANGLES:
            return False
        seen |= readers
        wanted += [result for node in readers for result in node.outputs]
    return True


def _source(value: ir.Value, *ops: str) -> ir.Value:
    """Follow a float back through these ops and through casts, as far as the first integer."""
    while dtype_of(value).kind == "f" and (node := produced_by(value, "Cast", *ops)) and node.inputs[0]:
        value = node.inputs[0]
    return value


def _is_integer(value: ir.Value) -> bool:
    return dtype_of(value).name in ("int32", "int64")


def _is_exact(value: ir.Value) -> bool:
    """Whether a float is an input or an integer. A computed one has lost as much to rounding as QNN's sine does."""
    source = _source(value, *PICKING_OPS)
    return _is_integer(source) or (source.is_graph_input() and dtype_of(source).kind == "f")


def _is_chosen_from_exact(value: ir.Value, steps_back: int = 3) -> bool:
    """Whether a float is exact, or is picked among exact ones and constants."""
    node = produced_by(_source(value, *PICKING_OPS), *_CHOOSING_OPS)
    if not node or not steps_back:
        return _is_exact(value)
    floats = [each for each in inputs_of(node) if dtype_of(each).kind == "f" and not each.is_initializer()]
    return all(_is_chosen_from_exact(each, steps_back - 1) for each in floats)


def _positions_and_frequencies(site: Site) -> tuple[ir.Value, NDArray[Any]] | None:
    """Return the two sides of a product of exact numbers by constants, element by element."""
    op = site.node.op_type
    if op == "MatMul" and not (site.shape()[-1] == 1 and min(len(site.shape()), len(site.shape(1))) > 1):
        return None
    for position in (1,) if op == "Div" else (0, 1):
        constants, other = site.array(position), site.input(1 - position)
        if constants is not None and _is_exact(other) and _is_only_an_angle(site.output):
            with np.errstate(divide="ignore"):
                frequencies = constants.astype(np.float64) ** (-1 if op == "Div" else 1)
            return (other, frequencies) if np.isfinite(frequencies).all() else None
    return None


def _angles_of_integers(site: Site, positions: ir.Value, frequencies: NDArray[Any]) -> ir.Value:
    """Multiply in fixed point, and drop the whole turns. The result lies between -pi and pi."""

    def by(op: str, value: ir.Value, constant: Any) -> ir.Value:
        return site.step(op, value, site.constant(constant, np.int32))

    turns = frequencies / math.tau
    steps = (turns - np.rint(turns)) * _TURN
    parts = np.rint((steps - np.rint(steps)) * _PARTS)
    count = site.step("Add", by("Mul", positions, np.rint(steps)), by("Div", by("Mul", positions, parts), _PARTS))
    count = by("Add", count, _OFFSET)
    within_a_turn = site.step("Sub", count, by("Mul", by("Div", count, _TURN), _TURN))
    return times(site, site.cast(by("Sub", within_a_turn, _TURN // 2), site.dtype()), 1 / _STEPS_PER_RADIAN)


def _reduced_angles(site: Site, positions: ir.Value, frequencies: NDArray[Any]) -> ir.Value:
    source = _source(positions, *RESHAPING_OPS)  # Even a Reshape rounds it to half precision.
    whole = source if dtype_of(source) == np.int32 else site.cast(source, np.int32)
    whole = shaped(site, whole, shape_of(positions) or ())
    if _is_integer(source):
        return _angles_of_integers(site, whole, frequencies)
    fraction = site.step("Sub", positions, site.cast(whole, site.dtype()))
    # Past 2048, the two sides may be rounded apart, and there is no fraction left to find.
    is_real = site.step("Less", site.step("Abs", fraction), number(site, 2))
    fraction = site.step("Where", is_real, fraction, number(site, 0))
    rest = site.step("Mul", fraction, site.constant(frequencies, site.dtype()))
    return site.step("Add", _angles_of_integers(site, whole, frequencies), rest)


def _reduce_the_product(site: Site) -> ir.Value | None:
    found = _positions_and_frequencies(site)
    return _reduced_angles(site, *found) if found else None


# fmt: off
RULES = (
    Rule("rotary angles", "Mul Div MatMul", "position times frequency needs more digits than half precision has",
         lambda site: in_half(site) and _positions_and_frequencies(site), _reduce_the_product, is_fusion=True),
    Rule("large angle", "Sin Cos", "QNN's error grows with the angle",
         lambda site: in_half(site) and _is_chosen_from_exact(site.input()),
         lambda site: site.again(_reduced_angles(site, site.input(), np.array(1.0)))),
    Rule("Tan", "Tan", "QNN divides by a cosine that is too coarse near the poles"),
)
# fmt: on
