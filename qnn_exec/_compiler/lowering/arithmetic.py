"""Rules for arithmetic and activations. A built graph says nothing of its values, so these allow for any."""

import math

import numpy as np

from ..._model.builder import Value
from .rule import Rule, Site, op_of, resized

# QNN's exponential wraps around where float32's exponent ends.
_LARGEST_EXPONENT = 87.0
# The arc tangent is within 1e-4 of its limit from here on.
_LARGEST_TANGENT = 16384.0
_SMALLEST_HALF, _LARGEST_HALF = 2.0**-24, 65504.0
# QNN's reciprocal is right between these. It saturates below them, and is zero above.
_LEAST_DIVISOR, _GREATEST_DIVISOR = 2.0**-16, 2.0**14
# log(1 + x) / x, from the highest power down. It gives the logarithm to within 1e-4 for x from 0 to 1.
_LOG1P = (-0.0587527, 0.2256685, -0.4712839, 0.9974442)
# 710 / 113 is a turn, to one part in ten million.
_STEPS_PER_RADIAN, _STEPS_PER_TURN = 113, 710
# Half precision holds the sum of this many numbers up to one.
_MOST_TERMS = 60000
# Up to this length, QNN's running sum stays within 1%.
_LONGEST_PLAIN_SUM = 32


def _clipped(site: Site, value: Value, low: float, high: float) -> Value:
    return site.step("ReluMinMax", value, min_value=low, max_value=high)


def _clip_first(name: str, reason: str, limit: float) -> Rule:
    def rewrite(site: Site) -> None:
        site.again(_clipped(site, site.input(), -limit, limit))

    return Rule(name, f"ElementWise{name}", reason, lambda site: site.has_floats, rewrite)


def _drop_whole_turns(site: Site) -> None:
    """Reduce the angle's whole part in integers, since half precision has too few digits for that."""
    angle = site.input()
    # Arithmetic after the cast keeps QNN from merging it with the cast back.
    whole = site.step("ElementWiseAdd", site.cast(angle, np.int32), 0)
    fraction = site.step("ElementWiseSubtract", angle, site.cast(whole, angle.dtype))
    # Enough turns to make any count positive, and half a turn to centre what is left.
    offset = int(_LARGEST_HALF // 6) * _STEPS_PER_TURN + _STEPS_PER_TURN // 2
    count = site.step("ElementWiseAdd", site.step("ElementWiseMultiply", whole, _STEPS_PER_RADIAN), offset)
    turns = site.step("ElementWiseMultiply", site.step("ElementWiseDivide", count, _STEPS_PER_TURN), _STEPS_PER_TURN)
    rest = site.step("ElementWiseSubtract", site.step("ElementWiseSubtract", count, turns), _STEPS_PER_TURN // 2)
    radians = site.step("ElementWiseMultiply", site.cast(rest, angle.dtype), 1 / _STEPS_PER_RADIAN)
    site.again(site.step("ElementWiseAdd", radians, fraction))


def _is_plain_softplus(site: Site) -> bool:
    return site.node.parameters.keys() <= {"operation"}


def _softplus_by_polynomial(site: Site) -> None:
    small = site.step("ElementWiseExp", site.step("ElementWiseNeg", site.step("ElementWiseAbs", site.input())))
    bend = site.step("ElementWiseMultiply", small, _LOG1P[0])
    for coefficient in _LOG1P[1:]:
        bend = site.step("ElementWiseMultiply", small, site.step("ElementWiseAdd", bend, coefficient))
    site.step("ElementWiseAdd", site.step("Relu", site.input()), bend, into=site.result)


def _raises_only_to(site: Site, *exponents: int) -> bool:
    given = site.array(1)
    return given is not None and site.input().shape == site.result.shape and any(np.all(given == n) for n in exponents)


def _guard_the_power(site: Site) -> None:
    """Keep QNN's power where its logarithm is in range, and take the exponential of that logarithm elsewhere."""
    base, exponent = site.input(), site.input(1)
    if _raises_only_to(site, 2):
        site.step("ElementWiseMultiply", base, base, into=site.result)
        return
    size = site.step("ElementWiseAbs", base)
    logarithm = site.step("ElementWiseLog", site.step("ElementWiseMaximum", size, _SMALLEST_HALF))
    logarithm = site.step("ElementWiseMultiply", logarithm, exponent)
    without_negative_zero = site.select(site.is_less(base, 0), base, size)
    power = site.again(without_negative_zero, into=site.like(site.result))
    is_in_range = site.is_less(site.step("ElementWiseAbs", logarithm), _LARGEST_EXPONENT - 1)
    power = site.select(is_in_range, power, site.step("ElementWiseExp", logarithm))
    is_zero = site.step("ElementWiseEqual", exponent, 0, into=site.like(exponent, dtype=bool))
    site.select(is_zero, site.constant(1), power, into=site.result)


def _can_divide_out_of_range(site: Site) -> bool:
    if not site.has_floats:
        return False
    if (divisors := site.array(1)) is not None:
        sizes = np.abs(divisors[divisors != 0])
        return bool(np.any((sizes < _LEAST_DIVISOR) | (sizes > _GREATEST_DIVISOR)))
    # The root of any number in half precision is in range.
    return not ((root := site.producer(1)) and op_of(root.node) == "ElementWiseSquareRoot")


def _scale_both_sides(site: Site) -> None:
    """Bring the divisor into range by a power of two, which changes no digit."""
    is_small = site.is_less(site.step("ElementWiseAbs", site.input(1)), 4 * _LEAST_DIVISOR)
    scale = site.select(is_small, site.constant(_LEAST_DIVISOR / _SMALLEST_HALF), site.constant(1 / 4))
    site.again(*(site.step("ElementWiseMultiply", site.input(position), scale) for position in (0, 1)))


def _divides_by_a_power_of_two(site: Site) -> bool:
    divisors = site.array(1) if site.has_integers and site.input(1).dtype == np.int32 else None
    return divisors is not None and bool(np.any((divisors > 1) & (divisors & (divisors - 1) == 0)))


def _divide_by_the_negative(site: Site) -> None:
    negative = site.again(site.input(), site.constant(-np.asarray(site.array(1))), into=site.like(site.result))
    site.step("ElementWiseSubtract", 0, negative, into=site.result)


def _log_softmax_from_the_peak(site: Site) -> None:
    rows, axis = site.input(), site.parameter("axis", len(site.result.shape) - 1)

    def reduced(op: str, value: Value) -> Value:
        return site.step(op, value, into=site.like(value, resized(value.shape, axis, 1)), axes=[axis], keep_dims=True)

    if (beta := site.parameter("beta", 1)) != 1:
        rows = site.step("ElementWiseMultiply", rows, beta)
    below = site.step("ElementWiseSubtract", rows, reduced("ReduceMax", rows))
    terms, shrink = site.step("ElementWiseExp", below), math.ceil(rows.shape[axis] / _MOST_TERMS)
    total = site.step("ElementWiseLog", reduced("ReduceSum", site.step("ElementWiseMultiply", terms, 1 / shrink)))
    site.step("ElementWiseSubtract", below, site.step("ElementWiseAdd", total, math.log(shrink)), into=site.result)


def _has_negative_scale(site: Site) -> bool:
    if (product := site.producer()) and op_of(product.node) in ("ElementWiseMultiply", "ElementWiseDivide"):
        factors = (product.array(position) for position in (0, 1))
        if any(factor is not None and factor.size == 1 and factor < 0 for factor in factors):
            return site.has_floats
    return bool(site.parameter("beta", 1) < 0)


def _scale_apart(site: Site) -> None:
    """Apply beta first, and keep QNN from taking any factor for the Softmax's own."""
    scaled = site.step("ElementWiseMultiply", site.input(), site.parameter("beta", 1))
    site.again(_clipped(site, scaled, -_LARGEST_HALF, _LARGEST_HALF), beta=1.0)


def _has_rows_on_many_axes(site: Site) -> bool:
    leading = site.input().shape[:-1]
    is_by_row = site.parameter("axes") == [len(leading)] and len(site.input(1).shape) == 1
    return is_by_row and math.prod(leading[:-1]) > 1


def _as_matrix(site: Site) -> None:
    rows = site.reshape(site.input(), (-1, site.input().shape[-1]))
    site.step("Reshape", site.again(rows, into=site.like(site.result, rows.shape), axes=[1]), into=site.result)


def _as_images(site: Site) -> None:
    images = site.reshape(site.input(), (site.input().shape[0], 1, -1, site.input().shape[-1]))
    site.step("Reshape", site.again(images, into=site.like(site.result, images.shape)), into=site.result)


def _is_shared_by_matrices(site: Site, value: Value) -> bool:
    return (1, 1, 1, *value.shape)[-3:-1] == (1, site.result.shape[-2])


def _broadcasts_before_a_norm(site: Site) -> bool:
    """Whether a few matrices share an operand, as a batch does its positions, in a graph with a norm or Sigmoid."""
    shape = site.result.shape
    if len(shape) < 3 or not 1 < shape[-3] < 8 or shape[-2] % 8 or not site.has_floats:
        return False
    is_shared = any(_is_shared_by_matrices(site, site.input(position)) for position in (0, 1))
    return is_shared and any(op_of(node) in ("LayerNorm", "RmsNorm", "Sigmoid") for node in site.tensors.graph.nodes)


def _repeat_the_operand(site: Site) -> None:
    def repeated(value: Value) -> Value:
        shape, count = (1,) * (3 - len(value.shape)) + value.shape, site.result.shape[-3]
        into = site.like(value, resized(shape, axis := len(shape) - 3, count))
        return site.step("Concat", *[site.reshape(value, shape)] * count, into=into, axis=axis)

    site.again(*(repeated(v) if _is_shared_by_matrices(site, v) else v for v in (site.input(), site.input(1))))


# fmt: off
RULES = (
    Rule("Softplus", "ElementWiseSoftplus", "QNN's approximation is up to 9% off",
         lambda site: site.has_floats, _softplus_by_polynomial, _is_plain_softplus),
    Rule("Power", "ElementWisePower", "QNN takes -0.0 for -2, and wraps around where the power is extreme",
         lambda site: site.has_floats and not _raises_only_to(site, 3, 5), _guard_the_power,
         lambda site: len(site.result.shape) <= 4 or _raises_only_to(site, 2)),
    Rule("LogSoftmax", "LogSoftmax", "QNN shifts a row of one value, or with a value far below its greatest",
         lambda site: site.has_floats, _log_softmax_from_the_peak),
    _clip_first("Exp", "QNN's result wraps around for arguments beyond 88", _LARGEST_EXPONENT),
    _clip_first("Atan", "QNN's result overflows for arguments beyond 32768", _LARGEST_TANGENT),
    Rule("large angle", "ElementWiseSin ElementWiseCos", "QNN's error grows with the angle",
         lambda site: site.has_floats, _drop_whole_turns),
    Rule("Divide", "ElementWiseDivide", "QNN's quotient is zero for a divisor beyond 16384, and wrong for a tiny one",
         _can_divide_out_of_range, _scale_both_sides),
    Rule("Divide of integers", "ElementWiseDivide", "QNN rounds down when it divides by a constant power of two",
         _divides_by_a_power_of_two, _divide_by_the_negative, lambda site: np.min(np.asarray(site.array(1))) > 0),
    Rule("Softmax", "Softmax", "QNN overflows with a negative beta, or a negative factor in front of it",
         _has_negative_scale, _scale_apart, lambda site: site.has_floats),
    Rule("broadcast before a norm", "ElementWiseAdd ElementWiseMultiply",
         "QNN pairs other rows if it merges this with a norm", _broadcasts_before_a_norm, _repeat_the_operand),
    Rule("RmsNorm", "RmsNorm", "QNN mixes up rows that lie along several axes",
         _has_rows_on_many_axes, _as_matrix),
    Rule("GroupNorm", "GroupNorm", "QNN is right only for four axes",
         lambda site: len(site.input().shape) != 4, _as_images),
    Rule("InstanceNorm", "InstanceNorm", "QNN overflows where it divides a lone element by epsilon's root",
         lambda site: site.has_floats and math.prod(site.input().shape[1:-1]) == 1),
    Rule("long CumulativeSum", "CumulativeSum", "QNN rounds the sum to half precision at every step",
         lambda site: site.has_floats and site.result.shape[site.parameter("axis")] > _LONGEST_PLAIN_SUM),
    Rule("IsNan", "IsNan", "QNN takes infinity and numbers beyond 65504 for NaN",
         lambda site: site.input().dtype == np.float32),
)
# fmt: on
