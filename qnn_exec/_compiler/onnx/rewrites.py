"""Forms that QNN gets right, for nodes that it gets wrong. Each means exactly what its node does, on the CPU too."""

import numpy as np

from .site import Site


def cast_through_int32(site: Site) -> None:
    site.cast(site.cast(site.inputs[0], np.int32), site.output_dtype)


def compare_with_zero(site: Site) -> None:
    source, dtype = site.inputs[0], site.dtype()
    if dtype.name not in ("int32", "int64"):
        source, dtype = site.cast(source, np.int32), np.dtype(np.int32)
    site.step("Not", site.step("Equal", source, site.constant(0, dtype)))


def wrap_then_cast(site: Site) -> None:
    source = site.inputs[0] if site.dtype() == np.int32 else site.cast(site.inputs[0], np.int32)
    site.again(site.step("Mod", source, site.constant(256, np.int32)))


def keep_casts_apart(site: Site) -> None:
    # Adding 0 would be optimized away.
    source, dtype = site.inputs[0], site.dtype()
    if dtype.name not in ("int32", "int64"):
        source, dtype = site.cast(source, np.int32), np.dtype(np.int32)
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


def clip_by_comparing(site: Site) -> None:
    result = site.inputs[0]
    for position, op in ((1, "Max"), (2, "Min")):
        if site.has(position):
            result = site.step(op, result, site.inputs[position])


def gather_by_flat_indices(site: Site) -> None:
    gathered = site.again(site.inputs[0], site.step("Reshape", site.inputs[1], site.constant([-1])))
    site.step("Reshape", site.requantized(gathered), site.constant(site.output_shape))


def count_indices_from_the_start(site: Site) -> None:
    indices, dtype = site.inputs[1], site.dtype(1)
    is_by_axis = site.node.op_type != "ScatterND"
    extents = site.shape()[site.attributes.get("axis", 0)] if is_by_axis else site.shape()[: site.shape(1)[-1]]
    is_negative = site.step("Less", indices, site.constant(0, dtype))
    wrapped = site.step("Where", is_negative, site.step("Add", indices, site.constant(extents, dtype)), indices)
    site.again(site.inputs[0], wrapped, *site.inputs[2:])


def one_for_a_power_of_zero(site: Site) -> None:
    is_zero = site.step("Equal", site.inputs[1], site.constant(0, site.dtype(1)))
    site.step("Where", is_zero, site.constant(1, site.output_dtype), site.again())


def softplus_by_logarithm(site: Site) -> None:
    source = site.inputs[0]
    small = site.step("Exp", site.step("Neg", site.step("Abs", source)))  # It cannot overflow.
    bend = site.step("Log", site.step("Add", small, site.constant(1, site.dtype())))
    site.step("Add", site.step("Relu", source), bend)


def zeros(site: Site) -> None:
    site.step("Sub", site.inputs[0], site.inputs[0])


def without_empty_inputs(site: Site) -> None:
    site.again(*(name for position, name in enumerate(site.inputs) if 0 not in site.shape(position)))
