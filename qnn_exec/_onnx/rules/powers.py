"""Rules for powers and quotients of floats. QNN computes a power from a logarithm, and a quotient from a reciprocal."""

import functools
import math

import numpy as np
import onnx_ir as ir

from ..graphs import produced_by
from .activations import LARGEST_EXPONENT
from .floats import bounds_of, can_exceed, clipped, in_half, number, scalar_of, times
from .ranges import LARGEST_HALF
from .rule import Rule, Site

_SMALLEST_HALF = 2.0**-24
# QNN's reciprocal is right between these. It saturates below them, and is zero above.
_LEAST_DIVISOR, _GREATEST_DIVISOR = 2.0**-16, 2.0**14
_POWERS_AS_OPS: dict[float, tuple[str, ...]] = {
    1: (),
    0.5: ("Sqrt",),
    -0.5: ("Sqrt", "Reciprocal"),
    -1: ("Reciprocal",),
}


def _has_fixed_exponent(site: Site) -> bool:
    # QNN is right for every base with 3 and 5, and the converter knows GELU by its cube.
    is_broadcast = site.shape() != site.output_shape
    return in_half(site) and scalar_of(site.input(1)) not in (None, 0, 3, 5) and not is_broadcast


def _to_a_fixed_power(site: Site) -> ir.Value:
    result, exponent = site.input(), scalar_of(site.input(1)) or 0
    if exponent in _POWERS_AS_OPS:
        for op in _POWERS_AS_OPS[exponent]:
            result = site.step(op, result)
        return result
    if exponent == 2:
        return site.step("Mul", result, result)
    size, reach = site.step("Abs", result), LARGEST_EXPONENT / abs(exponent)
    if reach < -math.log(_SMALLEST_HALF):
        size = clipped(site, size, math.exp(-reach), min(math.exp(reach), LARGEST_HALF))
    power = site.again(size, site.input(1))
    return site.step("Mul", power, site.step("Sign", result)) if exponent % 2 == 1 else power


def _has_fixed_base(site: Site) -> bool:
    return in_half(site) and site.dtype(1) == site.dtype() and (scalar_of(site.input()) or 0) > 0


def _power_of_a_fixed_base(site: Site) -> ir.Value:
    reach = min(LARGEST_EXPONENT / (abs(math.log(scalar_of(site.input()) or 1)) or 1), LARGEST_HALF)
    return site.again(site.input(), clipped(site, site.input(1), -reach, reach))


def _can_be_any_power(site: Site) -> bool:
    return in_half(site) and scalar_of(site.input(1)) is None and not _has_fixed_base(site)


def _guard_the_power(site: Site) -> ir.Value:
    """Keep QNN's power where its logarithm is in range, and take the exponential of that logarithm elsewhere."""
    base, zero = site.input(), number(site, 0)
    exponent = site.input(1) if site.dtype(1) == site.dtype() else site.cast(site.input(1), site.dtype())
    size = site.step("Abs", base)
    logarithm = site.step("Mul", exponent, site.step("Log", site.step("Max", size, number(site, _SMALLEST_HALF))))
    is_in_range = site.step("Less", site.step("Abs", logarithm), number(site, LARGEST_EXPONENT - 1))
    power = site.step("Where", is_in_range, site.again(size, exponent), site.step("Exp", logarithm))
    if bounds_of(base)[0] >= 0:
        return power
    unit = site.step("Where", site.step("Less", base, zero), number(site, -1), number(site, 1))
    return site.step("Mul", power, site.step("Sign", site.again(unit, exponent)))


def _can_raise_to_zero(site: Site) -> bool:
    exponents = site.array(1)
    return (exponents is None or not exponents.all()) and not site.is_quantized and not _has_fixed_base(site)


def _one_for_a_power_of_zero(site: Site) -> ir.Value:
    is_zero = site.step("Equal", site.input(1), site.constant(0, site.dtype(1)))
    return site.step("Where", is_zero, site.constant(1, site.output_dtype), site.again())


def _least_size(site: Site, position: int) -> float:
    if (array := site.array(position)) is not None:
        return float(np.abs(array).min())
    low, high = bounds_of(site.input(position))
    return max(low, -high, 0)


def _can_divide_out_of_range(site: Site) -> bool:
    divisor = site.input(1)
    if not in_half(site) or produced_by(divisor, "Sqrt"):  # The root of any number in half precision is in range.
        return False
    if (array := site.array(1)) is not None:
        sizes = np.abs(array[array != 0])
        return bool(np.any((sizes < _LEAST_DIVISOR) | (sizes > _GREATEST_DIVISOR)))
    return not site.editor.is_constant(divisor) and (
        _least_size(site, 1) < _LEAST_DIVISOR or can_exceed(divisor, _GREATEST_DIVISOR)
    )


def _scale_both_sides(site: Site) -> ir.Value:
    """Bring the divisor into range by a power of two, which changes no digit."""
    up, down, small = _LEAST_DIVISOR / _SMALLEST_HALF, 1 / 4, 4 * _LEAST_DIVISOR
    if (array := site.array(1)) is not None:
        factors = np.select([np.abs(array) < small, np.abs(array) > _GREATEST_DIVISOR], [up, down], 1)
        scale = site.constant(factors, site.dtype())
        return site.again(site.step("Mul", site.input(), scale), site.constant(array * factors, site.dtype()))
    if _least_size(site, 1) >= small:
        return site.again(*(times(site, site.input(position), down) for position in (0, 1)))
    size = site.input(1) if bounds_of(site.input(1))[0] >= 0 else site.step("Abs", site.input(1))
    scale = site.step("Where", site.step("Less", size, number(site, small)), number(site, up), number(site, down))
    return site.again(*(site.step("Mul", value, scale) for value in site.inputs))


def _divide_before_adding(site: Site) -> ir.Value:
    count = len(site.inputs)
    shares = (times(site, site.input(position), 1 / count) for position in range(count))
    return functools.reduce(functools.partial(site.step, "Add"), shares)


# fmt: off
RULES = (
    Rule("Pow with a fixed exponent", "Pow", "QNN takes -0.0 for -2, and wraps around where the power is extreme",
         _has_fixed_exponent, _to_a_fixed_power),
    Rule("Pow with a fixed base", "Pow", "QNN wraps around where the power is extreme",
         _has_fixed_base, _power_of_a_fixed_base),
    Rule("Pow", "Pow", "QNN takes -0.0 for -2, and wraps around where the power is extreme",
         _can_be_any_power, _guard_the_power),
    Rule("Pow of zero", "Pow", "QNN makes 0 to the power of 0 zero",
         _can_raise_to_zero, _one_for_a_power_of_zero),
    Rule("Div of floats", "Div", "QNN's quotient is zero for a divisor beyond 16384, and too small for a tiny one",
         _can_divide_out_of_range, _scale_both_sides),
    Rule("ReduceLogSum", "ReduceLogSum", "the sum can overflow half precision",
         lambda site: site.dtype() == np.float16, is_tolerable=True),
    Rule("Mean", "Mean", "the sum can overflow half precision",
         lambda site: in_half(site) and len(site.inputs) > 1, _divide_before_adding),
)
# fmt: on
