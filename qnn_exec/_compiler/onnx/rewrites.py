"""Forms that QNN gets right, for nodes that it gets wrong. Their steps may yet end up on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .site import Site

# Of half precision's values. Some ops leave infinity as the largest, and others as more than that.
_JUST_BELOW_LARGEST = 65472
# log(1 + x) / x, from the highest power down. It gives the logarithm to within 1e-4 for x from 0 to 1.
_LOG1P = (-0.0587527, 0.2256685, -0.4712839, 0.9974442)


def cast_through_int32(site: Site) -> None:
    site.cast(site.cast(site.inputs[0], np.int32), site.output_dtype)


def _as_wide_integers(site: Site) -> tuple[str, np.dtype[Any]]:
    if site.dtype().name in ("int32", "int64"):
        return site.inputs[0], site.dtype()
    return site.cast(site.inputs[0], np.int32), np.dtype(np.int32)


def compare_with_zero(site: Site) -> None:
    source, dtype = _as_wide_integers(site)
    site.step("Not", site.step("Equal", source, site.constant(0, dtype)))


def wrap_then_cast(site: Site) -> None:
    source = site.inputs[0] if site.dtype() == np.int32 else site.cast(site.inputs[0], np.int32)
    site.again(site.step("Mod", source, site.constant(256, np.int32)))


def keep_casts_apart(site: Site) -> None:
    # Adding 0 would be optimized away.
    source, dtype = _as_wide_integers(site)
    one = site.constant(1, dtype)
    site.again(site.step("Sub", site.step("Add", source, one), one))


def remainder_by_division(site: Site) -> None:
    dtype = site.dtype()
    if dtype.name not in ("int32", "int64"):
        return
    dividend, divisor, zero = *site.inputs, site.constant(0, dtype)
    rest = site.step("Sub", dividend, site.step("Mul", site.step("Div", dividend, divisor), divisor))
    if not site.attributes.get("fmod"):  # The result takes the divisor's sign.
        is_below = site.step("And", site.step("Less", rest, zero), site.step("Greater", divisor, zero))
        is_above = site.step("And", site.step("Greater", rest, zero), site.step("Less", divisor, zero))
        site.step("Where", site.step("Or", is_below, is_above), site.step("Add", rest, divisor), rest)


def divide_by_the_negative(site: Site) -> None:
    if np.all((divisors := np.asarray(site.value(1))) > 0):
        negative = site.again(site.inputs[0], site.constant(-divisors, site.dtype()))
        site.step("Sub", site.constant(0, site.dtype()), negative)


def negative_factor(site: Site) -> int | None:
    """Where a Mul or Div in front of this node has one, its position."""
    if (maker := site.maker()) is None or maker.op_type not in ("Mul", "Div"):
        return None
    values = map(site.graph.value, maker.input)
    return next((at for at, value in enumerate(values) if value is not None and value.size == 1 and value < 0), None)


def negate_first(site: Site) -> None:
    maker, position = site.maker(), negative_factor(site) or 0
    factor = site.constant(-np.asarray(site.graph.value(maker.input[position])), site.dtype())
    other = site.step("Neg", maker.input[1 - position])
    site.again(site.step(maker.op_type, *((other, factor) if position else (factor, other))))


def clip_by_comparing(site: Site) -> None:
    result = site.inputs[0]
    for position, op in ((1, "Max"), (2, "Min")):
        if site.has(position):
            result = site.step(op, result, site.inputs[position])


def gather_by_flat_indices(site: Site) -> None:
    gathered = site.again(site.inputs[0], site.step("Reshape", site.inputs[1], site.constant([-1])))
    site.step("Reshape", site.requantized(gathered), site.constant(site.output_shape))


def _from_the_start(site: Site, position: int, extents: Sequence[int]) -> str:
    indices, dtype = site.inputs[position], site.dtype(position)
    added = site.constant(extents if len(extents) > 1 else extents[0], dtype)
    is_negative = site.step("Less", indices, site.constant(0, dtype))
    return site.step("Where", is_negative, site.step("Add", indices, added), indices)


def count_indices_from_the_start(site: Site) -> None:
    if site.node.op_type.endswith("ND"):
        extents = site.shape()[site.attributes.get("batch_dims", 0) :][: site.shape(1)[-1]]
    else:
        extents = site.shape()[site.attributes.get("axis", 0) :][:1]
    site.again(site.inputs[0], _from_the_start(site, 1, extents), *site.inputs[2:])


def count_classes_from_the_start(site: Site) -> None:
    if site.dtype().kind == "i":
        depth, indices = site.output_shape[site.attributes.get("axis", -1)], site.inputs[0]
        is_outside = site.step("Less", indices, site.constant(-depth, site.dtype()))  # It must stay outside.
        site.again(site.step("Where", is_outside, indices, _from_the_start(site, 0, [depth])), *site.inputs[1:])


def over_four_axes(site: Site) -> None:
    """Merges the leading axes, over which each input is broadcast first."""
    leading, operands = site.output_shape[:-3], []
    for position, name in enumerate(site.inputs):
        if len(site.shape(position)) > 3:
            shape = (1,) * (len(site.output_shape) - len(site.shape(position))) + site.shape(position)
            steps = [("Reshape", (*shape[:-3], -1)), ("Expand", (*leading, 1)), ("Reshape", (-1, *shape[-3:]))]
            for op, extents in steps if shape[:-3] != leading else steps[-1:]:
                name = site.requantized(site.step(op, name, site.constant(extents)), position)
        operands.append(name)
    site.step("Reshape", site.again(*operands), site.constant(site.output_shape))


def infinite_input(site: Site) -> int | None:
    values = {position: site.value(position) for position in (0, 1) if site.dtype(position).kind == "f"}
    return next((at for at, value in values.items() if value is not None and np.isinf(value).any()), None)


def beyond_half_precision(site: Site) -> None:
    """As in half precision proper, whatever lies past its largest value counts as infinite."""
    position = infinite_input(site) or 0
    if (infinity := np.asarray(site.value(position))).size == 1:
        # QNN's comparisons are false for such values, so they are first scaled into range.
        quarter = site.step("Mul", site.inputs[1 - position], site.constant(np.sign(infinity) / 4, site.dtype()))
        site.step("Greater", quarter, site.constant(_JUST_BELOW_LARGEST / 4, site.dtype()))


def one_for_a_power_of_zero(site: Site) -> None:
    is_zero = site.step("Equal", site.inputs[1], site.constant(0, site.dtype(1)))
    site.step("Where", is_zero, site.constant(1, site.output_dtype), site.again())


def softplus_by_polynomial(site: Site) -> None:
    source = site.inputs[0]
    small = site.step("Exp", site.step("Neg", site.step("Abs", source)))  # It cannot overflow.
    bend = site.step("Mul", small, site.constant(_LOG1P[0], site.dtype()))
    for coefficient in _LOG1P[1:]:
        bend = site.step("Mul", small, site.step("Add", bend, site.constant(coefficient, site.dtype())))
    site.step("Add", site.step("Relu", source), bend)


def swap_inputs(site: Site) -> None:
    site.again(*reversed(site.inputs))


def zeros(site: Site) -> None:
    site.step("Sub", site.inputs[0], site.inputs[0])


def without_empty_inputs(site: Site) -> None:
    site.again(*(name for position, name in enumerate(site.inputs) if 0 not in site.shape(position)))
