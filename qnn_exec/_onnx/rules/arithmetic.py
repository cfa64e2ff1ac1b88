"""Rules for arithmetic, activations and attention."""

import numpy as np
import onnx_ir as ir

from .rule import Rule, Site

# log(1 + x) / x, from the highest power down. It gives the logarithm to within 1e-4 for x from 0 to 1.
_LOG1P = (-0.0587527, 0.2256685, -0.4712839, 0.9974442)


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


def _one_for_a_power_of_zero(site: Site) -> ir.Value:
    is_zero = site.step("Equal", site.input(1), site.constant(0, site.dtype(1)))
    return site.step("Where", is_zero, site.constant(1, site.output_dtype), site.again())


def _softplus_by_polynomial(site: Site) -> ir.Value:
    small = site.step("Exp", site.step("Neg", site.step("Abs", site.input())))  # It cannot overflow.
    bend = site.step("Mul", small, site.constant(_LOG1P[0], site.dtype()))
    for coefficient in _LOG1P[1:]:
        bend = site.step("Mul", small, site.step("Add", bend, site.constant(coefficient, site.dtype())))
    return site.step("Add", site.step("Relu", site.input()), bend)


def _negative_factor(site: Site) -> tuple[Site, int] | None:
    """Return a Mul or Div in front of the node that has a negative constant, and that constant's position."""
    if product := site.producer(0, "Mul", "Div"):
        for position, factor in enumerate(map(product.array, (0, 1))):
            if factor is not None and factor.size == 1 and factor < 0:
                return product, position
    return None


def _negate_first(site: Site) -> ir.Value | None:
    if not (found := _negative_factor(site)):
        return None
    product, position = found
    factor = site.constant(-np.asarray(product.array(position)), site.dtype())
    other = site.step("Neg", product.input(1 - position))
    return site.again(site.step(product.node.op_type, *((other, factor) if position else (factor, other))))


def _normalizes_one_element(site: Site) -> bool:
    axis = site.attributes.get("axis", -1 if site.opset >= 13 else 1)
    return set(site.shape()[axis:][: 1 if site.opset >= 13 else None]) == {1}


# fmt: off
RULES = (
    Rule("Mod", "Mod", "QNN divides in half precision, even integers",
         rewrite=_remainder_by_division),
    Rule("Div", "Div", "QNN rounds a negative integer down when it divides by a constant power of two",
         _divides_by_a_power_of_two, _divide_by_the_negative),
    Rule("Clip of integers", "Clip", "QNN rounds the bounds to floats",
         lambda site: site.dtype().name in ("int32", "int64"), _clip_by_comparing),
    Rule("Pow", "Pow", "QNN makes 0 to the power of 0 zero",
         lambda site: site.array(1) is None and not site.is_quantized, _one_for_a_power_of_zero),
    Rule("HardSwish in two", "Mul", "the converter makes x * HardSigmoid(x) into x * HardSwish(x)",
         lambda site: site.producer(1, "HardSigmoid"), lambda site: site.again(*reversed(site.inputs))),
    Rule("Softplus", "Softplus", "QNN's approximation is up to 9% off",
         lambda site: not site.is_quantized, _softplus_by_polynomial),
    Rule("Tan", "Tan", "QNN divides by a cosine that is too coarse near the poles"),
    Rule("Softmax", "Softmax", "QNN takes a factor in front of it for its own scale, even a negative one",
         _negative_factor, _negate_first),
    Rule("LogSoftmax", "LogSoftmax", "QNN gives large negative numbers along an axis of one element",
         _normalizes_one_element, lambda site: site.step("Sub", site.input(), site.input())),
    Rule("Attention", "Attention", "the converter ignores left_window_size and right_window_size",
         lambda site: any(site.attributes.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))),
)
# fmt: on
