"""Rules for the arithmetic of integers, and for ops that have no family of their own."""

import functools

import numpy as np
import onnx_ir as ir

from ..graphs import shape_of
from .floats import Rows
from .rule import Rule, Site

_VECTOR = 32  # integers


def _remainder_by_division(site: Site) -> ir.Value | None:
    if site.dtype().name not in ("int32", "int64"):
        return None
    dividend, divisor, zero = *site.inputs, site.constant(0, site.dtype())
    rest = site.step("Sub", dividend, site.step("Mul", site.step("Div", dividend, divisor), divisor))
    if site.attributes.get("fmod"):
        return rest
    # The result takes the divisor's sign.
    is_below = site.step("And", site.step("Less", rest, zero), site.step("Greater", divisor, zero))
    is_above = site.step("And", site.step("Greater", rest, zero), site.step("Less", divisor, zero))
    return site.step("Where", site.step("Or", is_below, is_above), site.step("Add", rest, divisor), rest)


def _divides_by_a_power_of_two(site: Site) -> bool:
    divisors = site.array(1) if site.dtype().kind == "i" else None
    return divisors is not None and bool(np.any((divisors > 1) & (divisors & (divisors - 1) == 0)))


def _divide_by_the_negative(site: Site) -> ir.Value | None:
    if not np.all((divisors := np.asarray(site.array(1))) > 0):
        return None
    negative = site.again(site.input(), site.constant(-divisors, site.dtype()))
    return site.step("Sub", site.constant(0, site.dtype()), negative)


def _clip_by_comparing(site: Site) -> ir.Value:
    result = site.input()
    for position, op in ((1, "Max"), (2, "Min")):
        if site.has(position):
            result = site.step(op, result, site.input(position))
    return result


def _has_varying_bounds(site: Site) -> bool:
    bounds = (value for value in site.inputs[1:] if value)
    return site.dtype().kind == "f" and not all(map(site.editor.is_constant, bounds))


def _can_sum_large_integers(site: Site) -> bool:
    cast = site.producer(0, "Cast")
    return site.dtype().name in ("int32", "int64") and not (cast and cast.dtype().itemsize == 1)


def _sum_in_two_parts(site: Site) -> ir.Value:
    """Sum the lowest byte apart from the rest. Each of those sums has few enough digits for a float."""
    # A negative divisor, since the other kind needs a rule.
    unit = site.constant(-256, site.dtype())
    high = site.step("Div", site.input(), unit)
    low = site.step("Sub", site.input(), site.step("Mul", high, unit))
    high, low = (site.again(part, *site.inputs[1:]) for part in (high, low))
    return site.step("Add", site.step("Mul", high, unit), low)


def _sums_down_long_rows(site: Site) -> bool:
    is_down = (axis := site.array(1)) is not None and axis.item() in (-2, len(site.shape()) - 2)
    return is_down and site.dtype().kind in "iu" and len(site.shape()) > 1 and site.shape()[-1] > _VECTOR


def _sum_along_rows(site: Site) -> ir.Value:
    rows = Rows(site, site.input(), [len(site.shape()) - 2])
    return rows.restore(site.again(rows.value, site.constant(len(shape_of(rows.value) or ()) - 1)))


def _pair_by_pair(site: Site) -> ir.Value | None:
    if site.opset < 8:  # They did not broadcast yet, and Add did so in another way.
        return None
    op = "Add" if site.node.op_type == "Sum" else site.node.op_type
    return functools.reduce(functools.partial(site.step, op), map(site.input, range(len(site.inputs))))


# fmt: off
RULES = (
    Rule("Sum", "Sum Max Min", "onnxruntime breaks it when it moves a Transpose past it, and QNN sums in floats",
         lambda site: len(site.inputs) > 2 or site.node.op_type == "Sum", _pair_by_pair, is_fusion=True),
    Rule("Mod", "Mod", "QNN divides in half precision, even integers",
         rewrite=_remainder_by_division),
    Rule("Div", "Div", "QNN rounds a negative integer down when it divides by a constant power of two",
         _divides_by_a_power_of_two, _divide_by_the_negative),
    Rule("Clip by inputs", "Clip", "the converter refuses bounds that vary, or drops them before a quantization",
         _has_varying_bounds, _clip_by_comparing),
    Rule("Clip of integers", "Clip", "QNN rounds the bounds to floats",
         lambda site: site.dtype().name in ("int32", "int64"), _clip_by_comparing),
    Rule("LSTM with lengths", "GRU LSTM RNN", "the converter ignores sequence_lens",
         lambda site: site.has(4) and not np.all(site.array(4) == site.shape()[site.attributes.get("layout", 0)])),
    Rule("LSTM with coupled gates", "LSTM", "QNN computes other gates than onnxruntime does",
         lambda site: site.attributes.get("input_forget")),
    Rule("STFT in half precision", "STFT", "QNN gives another spectrum for float16",
         lambda site: site.dtype() == np.float16),
    Rule("CumSum down the rows", "CumSum", "QNN sums other integers if a row is longer than a vector",
         _sums_down_long_rows, _sum_along_rows),
    Rule("sum of integers", "CumSum ReduceSum", "QNN rounds the sum to a float",
         _can_sum_large_integers, _sum_in_two_parts),
    Rule("Attention", "Attention", "the converter ignores left_window_size and right_window_size",
         lambda site: any(site.attributes.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))),
)
# fmt: on
