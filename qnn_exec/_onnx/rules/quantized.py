"""Rules for quantized nodes, which stand between a DequantizeLinear and a QuantizeLinear."""

import math

import numpy as np
import onnx_ir as ir

from ..graphs import LAYERS, dtype_of
from .floats import reduced_axes, scalar_of
from .ranks import reduced
from .rule import Rule, Site
from .scales import ELEMENTWISE, Scale, one_scale, range_of, scales_around, unsigned

# With 16 bits, QNN is wrong for finer steps than these: of a Softmax's input, and of a Log's result.
_FINEST_SOFTMAX_STEP, _FINEST_LOG_STEP = 2.0**-18, 2.0**-13
_NEARLY_ONE, _MOST_MAGNIFICATION = 0.99, 256


def _parameters(quantizing: Site) -> list[object]:
    """Return the scale and the zero point of a QuantizeLinear or a DequantizeLinear."""
    return [np.ravel(0 if value is None else value).tolist() for value in map(quantizing.array, (1, 2))]


def _in_floats(site: Site) -> ir.Value:
    """Put a step that changes nothing before the QuantizeLinear, so that the converter sees no quantized op."""
    return site.barrier(site.again())


def _scatters_between_scales(site: Site) -> bool:
    data, updates = site.producer(0, "DequantizeLinear"), site.producer(2, "DequantizeLinear")
    if not (data and updates and site.quantizers):
        return False
    differs = any(_parameters(other) != _parameters(data) for other in (updates, *site.quantizers))
    return differs or site.attributes.get("reduction", "none") in ("add", "mul")


def _compares_across_scales(site: Site) -> bool:
    left, right = (one_scale(site.producer(position, "DequantizeLinear")) for position in (0, 1))
    return bool(left and right and not 1 / 2 < left[0] / right[0] < 2 and site.editor.has_floats)


def _leaves_room_below_zero(site: Site) -> bool:
    """Whether its result's 8 bits have a zero point other than the lowest value, or than 128."""
    zero_points = (each.array(2) for each in site.quantizers)
    usual = {"int8": (-128,), "uint8": (0, 128)}
    return any(
        zero is not None and zero.itemsize == 1 and zero.flat[0] not in usual.get(zero.dtype.name, ())
        for zero in zero_points
    )


def _pads_signed_integers(site: Site) -> bool:
    parameters = one_scale(site.producer(0, "DequantizeLinear"))
    is_constant = site.attributes.get("mode", "constant") == "constant"
    return bool(is_constant and site.quantizers and parameters and parameters[1].dtype.name in ("int8", "int16"))


def _pad_unsigned_integers(site: Site) -> ir.Value | None:
    """Shift the stored integers by half their range, which changes no value."""
    data, result = scales_around(site)
    if not data or not result or (site.has(2) and not site.editor.is_constant(site.input(2))):
        return None
    parameters = result[0], unsigned(result[1])
    return site.quantized(site.again(site.quantized(site.input(), *parameters), *site.inputs[1:]), *parameters)


def _lacks_the_filling(site: Site) -> bool:
    """Whether a Pad's constant lies off the steps of its quantized input."""
    data = one_scale(site.producer(0, "DequantizeLinear"))
    filling = scalar_of(site.input(2)) if site.has(2) else site.attributes.get("value", 0)
    if not data or filling == 0 or site.attributes.get("mode", "constant") != "constant":
        return False
    if filling is None:
        return not site.quantizers
    (low, high), result = range_of(*data), one_scale(site.quantizers[0]) if site.quantizers else None
    return result != data and not (low <= filling <= high and result and result[0] >= data[0])


def _pad_without_the_scale(site: Site) -> ir.Value | None:
    if site.quantizers:
        return _pad_unsigned_integers(site)
    return site.again(site.barrier(site.input()), *site.inputs[1:])


def _has_fine_steps(site: Site) -> bool:
    """Whether its result's range ends below 1, or its input's steps are too fine."""
    data, result = scales_around(site)
    return bool(data and result and (range_of(*result)[1] < _NEARLY_ONE or data[0] < _FINEST_SOFTMAX_STEP))


def _softmax_in_16_bits(site: Site) -> ir.Value | None:
    if not (data := one_scale(site.producer(0, "DequantizeLinear"))):
        return None
    scale, steps_below_zero = data[0], int(unsigned(data[1]))
    step, wide = max(scale / (256 if data[1].itemsize == 1 else 1), _FINEST_SOFTMAX_STEP), site.input()
    if data[1].dtype != np.uint16 or step != scale:
        wide = site.quantized(wide, step, np.uint16(round(steps_below_zero * scale / step)))
    return site.quantized(site.again(wide), 2.0**-16, np.uint16(0))


def _required_scale(site: Site) -> Scale | None:
    """Return a quantization that QNN has for this function's result in 16 bits, if it lacks the model's."""
    given = one_scale(site.quantizers[0]) if site.quantizers else None
    if not given or given[1].itemsize != 2:
        return None
    if site.node.op_type.startswith("Log"):
        return (_FINEST_LOG_STEP, given[1]) if given[0] < _FINEST_LOG_STEP else None
    is_signed, is_tanh = given[1].dtype.kind == "i", site.node.op_type in ("LpNormalization", "Tanh")
    required = 2.0 ** (-15 if is_signed or is_tanh else -16), type(given[1])(2**15 if is_tanh and not is_signed else 0)
    return None if given == required else required


def _at_the_required_scale(site: Site) -> ir.Value | None:
    is_narrow = (result := one_scale(site.quantizers[0])) and range_of(*result)[1] < _NEARLY_ONE
    if site.editor.has_floats and (site.node.op_type == "Tanh" or (is_narrow and "Sigmoid" in site.node.op_type)):
        return _in_floats(site)  # A layer after it would take over the change of scale, and not saturate.
    return site.quantized(site.again(), *required) if (required := _required_scale(site)) else None


def _has_16_bits(site: Site) -> bool:
    return bool(site.quantizers) and all(each.output_dtype.itemsize == 2 for each in site.quantizers)


def _chooses_among_few_rows(site: Site) -> bool:
    sources = (site.producer(position, "DequantizeLinear") for position in (1, 2))
    return any(each and each.dtype().itemsize == 2 for each in sources) and math.prod(site.output_shape[:-1]) in (8, 16)


def _misses_the_bend(site: Site) -> bool:
    data = one_scale(site.producer(0, "DequantizeLinear"))
    if not (data and site.quantizers and site.editor.has_floats):
        return False
    low, high = range_of(*data)
    is_magnified = (result := one_scale(site.quantizers[0])) and data[0] > 16 * result[0]
    return high < 3 or (low > -3 and data[1].itemsize == 2) or bool(is_magnified)


def _magnifies_its_steps(site: Site) -> bool:
    data, result = scales_around(site)
    return bool(data and result and site.editor.has_floats and data[0] > _MOST_MAGNIFICATION * result[0])


def _subtracts_into_finer_steps(site: Site) -> bool:
    data, result = scales_around(site)
    is_affected = _has_16_bits(site) and math.prod(site.shape(1)) == 1 and site.editor.has_floats
    return bool(is_affected and data and result and result[0] < 0.9 * data[0])


def _dilates_16_bit_weights(site: Site) -> bool:
    weights = site.producer(1, "DequantizeLinear") if site.quantizers else None
    return bool(weights and weights.dtype().itemsize == 2 and max(site.attributes.get("dilations", [1])) > 1)


def _outresolves_its_sums(site: Site) -> bool:
    """Whether a 16-bit layer's result has steps hardly larger than those of its products."""
    data, result = scales_around(site)
    weights = site.producer(1, "DequantizeLinear")
    if not (data and result and weights and _has_16_bits(site)) or (scales := weights.array(1)) is None:
        return False
    return site.editor.has_floats and weights.dtype().itemsize == 1 and result[0] < 4 * data[0] * float(scales.max())


def _softplus_by_sigmoid(site: Site) -> ir.Value | None:
    """Compute relu(x) - log(sigmoid(|x|)), whose steps all have known ranges."""
    data, result = scales_around(site)
    if not data or not result:
        return None
    scale, zero_point, source = data[0], np.uint16(unsigned(data[1])), site.input()
    source = source if data[1].dtype == np.uint16 else site.quantized(source, scale, zero_point)
    size = site.quantized(site.step("Abs", source), scale, np.uint16(0))
    share = site.quantized(site.step("Sigmoid", size), 2.0**-16, np.uint16(0))
    bend = site.quantized(site.step("Log", share), _FINEST_LOG_STEP, np.uint16(2**15))
    total = site.step("Sub", site.quantized(site.step("Relu", source), scale, zero_point), bend)
    return total if result[1].dtype == np.uint16 else site.quantized(total, result[0], unsigned(result[1]))


def _reduces_an_axis_of_one(site: Site) -> bool:
    extents = [site.shape()[axis] for axis in reduced_axes(site) or ()]
    return bool(site.quantizers) and 1 in extents and max(extents) > 1


def _reduce_longer_axes(site: Site) -> ir.Value:
    axes = [axis for axis in reduced_axes(site) or () if site.shape()[axis] > 1]
    result = reduced(site, site.node.op_type, site.input(), *axes)
    return site.reshape(site.quantized_as_output(result), site.output_shape)


def _constants_with_many_scales(site: Site) -> dict[int, Site]:
    """Find the constant inputs with a scale for each index of an axis, other than the columns of a MatMul."""
    found = {}
    for position in range(len(site.inputs)):
        source = site.producer(position, "DequantizeLinear")
        if source and source.array(0) is not None and np.prod(source.shape(1)) > 1 and len(source.shape(1)) == 1:
            rank = len(source.shape())
            is_by_column = position == 1 and rank > 1 and source.attributes.get("axis", 1) % rank == rank - 1
            is_in_a_layer = site.node.op_type == "Gemm" or (site.node.op_type == "MatMul" and is_by_column)
            hangs_the_compiler = math.prod(site.shape()) == 1
            if not is_in_a_layer or hangs_the_compiler:
                found[position] = source
    return found


def _with_floats(site: Site, constants: dict[int, Site]) -> ir.Value | None:
    inputs = list(site.inputs)
    for position, source in constants.items():
        if not (results := site.editor.evaluator.run(source.node)):
            return None
        inputs[position] = site.constant(results[0], results[0].dtype)
    return site.again(*inputs)


def _transposes_a_shared_value(site: Site) -> bool:
    """Whether floats that are also needed elsewhere are transposed and then quantized."""
    is_shared = site.input().is_graph_output() or len(site.input().consumers()) > 1
    is_quantized_next = any(node.op_type == "QuantizeLinear" for node in site.output.consumers())
    return is_shared and is_quantized_next and not site.is_quantized


def _compares_bytes_with_themselves(site: Site) -> bool:
    """Whether it reads the same 8-bit tensor twice, as a barrier between quantization steps does."""
    is_twice = len(site.inputs) == 2 and site.stored(0) is site.stored(1)
    return is_twice and bool(site.quantizers) and dtype_of(site.stored(0)).itemsize == 1


def _dequantized_scalars(site: Site) -> dict[int, Site]:
    """Find the bounds of a Clip, or the filling of a Pad, that are quantized constants."""
    sources = {position: site.producer(position, "DequantizeLinear") for position in (1, 2)}
    return {position: source for position, source in sources.items() if source and source.array(0) is not None}


# fmt: off
RULES = (
    Rule("quantized scalar", "Clip Pad", "the converter reads it with the scale of another tensor",
         _dequantized_scalars, lambda site: _with_floats(site, _dequantized_scalars(site)), is_fusion=True),
    Rule("constant with many scales", f"{ELEMENTWISE} Gemm MatMul",
         "QNN takes a scale for each channel only in a layer's weights",
         _constants_with_many_scales, lambda site: _with_floats(site, _constants_with_many_scales(site))),
    Rule("quantized CumSum", "CumSum", "QNN sums the stored integers, whatever their scales",
         lambda site: site.quantizers, _in_floats),
    Rule("quantized Scatter", "ScatterElements ScatterND", "QNN copies the stored integers, whatever their scales",
         _scatters_between_scales, _in_floats),
    Rule("quantized PRelu", "PRelu", "QNN misreads quantized slopes that are not constant",
         lambda site: site.quantizers and not site.editor.is_constant(site.input(1)), _in_floats),
    Rule("cubic Resize in 16 bits", "Resize", "QNN gives zeros",
         lambda site: site.attributes.get("mode") == "cubic" and _has_16_bits(site), _in_floats),
    Rule("GridSample in 16 bits", "GridSample", "QNN gives zeros for an image of one row",
         lambda site: 1 in site.shape()[2:] and _has_16_bits(site), _in_floats),
    Rule("BatchNormalization in 16 bits", "BatchNormalization", "the converter rounds its factors to 8 bits",
         lambda site: _has_16_bits(site) and site.editor.has_floats, _in_floats),
    Rule("Elu in 16 bits", "Elu", "QNN wraps around below zero if the steps are fine",
         lambda site: _has_16_bits(site) and site.editor.has_floats, _in_floats),
    Rule("Sub in 16 bits", "Sub", "QNN loses a scalar if the result has finer steps and a product follows",
         _subtracts_into_finer_steps, _in_floats),
    Rule("HardSwish of low values", "HardSwish", "QNN is far off if the input has few steps from -3 to 3",
         _misses_the_bend, lambda site: site.again(*site.behind_barriers([0]))),
    Rule("bounds in finer steps", "Clip Gelu Max Min Relu", "QNN overflows where it scales what it cuts off",
         _magnifies_its_steps, lambda site: site.again(*site.behind_barriers([0]))),
    Rule("Where in 16 bits", "Where", "QNN folds 8 or 16 rows of the values and of the condition in different ways",
         _chooses_among_few_rows, lambda site: site.again(*site.behind_barriers((1, 2)))),
    Rule("scaling Conv in 16 bits", "Conv", "QNN gives other values for a depthwise kernel of one element",
         lambda site: _has_16_bits(site) and math.prod(site.shape(1)[1:]) == 1 < site.shape()[1], _in_floats),
    Rule("dilated Conv of 16-bit weights", "Conv", "QNN computes other sums",
         _dilates_16_bit_weights, _in_floats),
    Rule("layer in fine steps", " ".join(LAYERS), "QNN drops the lowest bits of its sums",
         _outresolves_its_sums, _in_floats),
    Rule("comparison across scales", "Equal Greater GreaterOrEqual Less LessOrEqual",
         "QNN rounds both sides to the coarser steps first",
         _compares_across_scales, lambda site: site.again(*site.behind_barriers((0, 1)))),
    Rule("Cast to many scales", "QuantizeLinear", "the converter merges it with the Cast, and drops the scales",
         lambda site: site.producer(0, "Cast") and math.prod(site.shape(1)) > 1,
         lambda site: site.again(site.barrier(site.input()), *site.inputs[1:])),
    Rule("Transpose, then quantized", "Transpose", "onnxruntime quantizes its input instead, for other readers too",
         _transposes_a_shared_value, Site.after_a_barrier),
    Rule("Max of itself", "Max Min", "QNN then corrupts other tensors of the graph",
         _compares_bytes_with_themselves, lambda site: site.step("Mul", site.input(), site.factors(np.ones(1)))),
    Rule("quantized Reciprocal", "Reciprocal", "the converter quantizes the 1 that it divides by the input's scale",
         lambda site: site.quantizers, lambda site: site.step("Div", site.factors(np.ones(())), site.input())),
    Rule("filling of a quantized Pad", "Pad", "QNN rounds the filling to the input's steps and range",
         _lacks_the_filling, _pad_without_the_scale),
    Rule("quantized Pad", "Pad", "the converter miscalculates the filling for signed integers",
         _pads_signed_integers, _pad_unsigned_integers),
    Rule("Sigmoid in 16 bits", "HardSigmoid Log LogSoftmax LpNormalization Sigmoid Tanh",
         "the converter changes the result's scale, or QNN wraps around at its end",
         _required_scale, _at_the_required_scale),
    Rule("Softplus in 16 bits", "Softplus", "QNN is up to 9% off, and wraps around far below zero",
         _has_16_bits, _softplus_by_sigmoid),
    Rule("quantized reduction", "ReduceMax ReduceMean ReduceMin ReduceSum",
         "QNN can compute nothing if one of several axes has one element",
         _reduces_an_axis_of_one, _reduce_longer_axes),
    Rule("quantized Softmax", "Softmax", "QNN ignores the zero point of the result",
         _leaves_room_below_zero, _in_floats),
    Rule("Softmax in fine steps", "Softmax", "QNN computes the whole range from 0 to 1, whatever the result's",
         _has_fine_steps, _softmax_in_16_bits),
)
# fmt: on
