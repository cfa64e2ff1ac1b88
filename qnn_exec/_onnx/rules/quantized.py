"""Rules for quantized nodes, which stand between a DequantizeLinear and a QuantizeLinear."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ..editor import Editor
from ..graphs import dtype_of, inputs_of, outputs_of, produced_by
from .floats import RESHAPING_OPS, clipped, reduced_axes
from .ranges import LARGEST_HALF
from .ranks import reduced
from .rule import Rule, Site

_ELEMENTWISE = "Add Sub Mul Div Max Min Sum Mean Where Equal Less LessOrEqual Greater GreaterOrEqual"
# Before a Concat, QNN keeps the range of these if it has 16 bits or starts at zero.
_LAYERS = ("Add", "Clip", "Conv", "ConvTranspose", "Gemm", "MatMul", "Mul", "Relu")
_MOVING = (*RESHAPING_OPS, "Gather", "Pad", "Slice", "Split", "Transpose")


def _parameters(quantizing: Site) -> list[object]:
    """Return the scale and the zero point of a QuantizeLinear or a DequantizeLinear."""
    return [np.ravel(0 if value is None else value).tolist() for value in map(quantizing.array, (1, 2))]


def _in_floats(site: Site) -> ir.Value:
    """Put a step that changes nothing before the QuantizeLinear, so that the converter sees no quantized op."""
    result = site.again()
    return site.step("Max", result, result)


def _scatters_between_scales(site: Site) -> bool:
    data, updates = site.producer(0, "DequantizeLinear"), site.producer(2, "DequantizeLinear")
    if not (data and updates and site.quantizers):
        return False
    differs = any(_parameters(other) != _parameters(data) for other in (updates, *site.quantizers))
    return differs or site.attributes.get("reduction", "none") in ("add", "mul")


def _keeps_everything(site: Site) -> bool:
    steps = site.array(4) if site.has(4) else 1
    return bool(site.quantizers) and site.shape() == site.output_shape and bool(np.all(steps == 1))


def _leaves_room_below_zero(site: Site) -> bool:
    """Whether its result's 8 bits have a zero point other than the lowest value, or than 128."""
    zero_points = (each.array(2) for each in site.quantizers)
    usual = {"int8": (-128,), "uint8": (0, 128)}
    return any(
        zero is not None and zero.itemsize == 1 and zero.flat[0] not in usual.get(zero.dtype.name, ())
        for zero in zero_points
    )


def _one_scale(quantizing: Site | None) -> tuple[float, np.integer[Any]] | None:
    """Return the scale and the zero point of a whole tensor, if they are known."""
    if not quantizing or (scale := quantizing.array(1)) is None or scale.size != 1:
        return None
    stored = quantizing.output_dtype if quantizing.node.op_type == "QuantizeLinear" else quantizing.dtype()
    zero_point = quantizing.array(2) if quantizing.has(2) else np.zeros(1, stored)
    return None if zero_point is None or stored.kind not in "iu" else (scale.item(), zero_point.flat[0])


def _pads_signed_integers(site: Site) -> bool:
    parameters = _one_scale(site.producer(0, "DequantizeLinear"))
    is_constant = site.attributes.get("mode", "constant") == "constant"
    return bool(is_constant and site.quantizers and parameters and parameters[1].dtype.name in ("int8", "int16"))


def _pad_unsigned_integers(site: Site) -> ir.Value | None:
    """Shift the stored integers by half their range, which changes no value."""
    data, result = _one_scale(site.producer(0, "DequantizeLinear")), _one_scale(site.quantizers[0])
    if not data or not result or (site.has(2) and not site.editor.is_constant(site.input(2))):
        return None
    scale, zero_point = result
    unsigned = np.dtype(f"u{zero_point.itemsize}").type(int(zero_point) - np.iinfo(zero_point.dtype).min)
    return site.quantized(site.again(site.quantized(site.input(), scale, unsigned), *site.inputs[1:]), scale, unsigned)


def _has_fine_steps(site: Site) -> bool:
    """Whether its result has 8 bits for less than half of the range from 0 to 1."""
    result = _one_scale(site.quantizers[0]) if site.quantizers else None
    return bool(result and result[1].itemsize == 1 and result[0] < 2.0**-9)


def _softmax_in_16_bits(site: Site) -> ir.Value | None:
    if not (data := _one_scale(site.producer(0, "DequantizeLinear"))) or data[1].itemsize > 1:
        return None
    scale, steps_below_zero = data[0], int(data[1]) - np.iinfo(data[1].dtype).min
    wide = site.quantized(site.input(), scale / 256, np.uint16(steps_below_zero * 256))
    return site.quantized(site.again(wide), 2.0**-16, np.uint16(0))


def _required_scale(site: Site) -> tuple[float, np.integer[Any]] | None:
    """Return the only quantization that QNN has for this function's result in 16 bits, if the model has another."""
    given = _one_scale(site.quantizers[0]) if site.quantizers else None
    if not given or given[1].itemsize != 2:
        return None
    is_signed, is_tanh = given[1].dtype.kind == "i", site.node.op_type == "Tanh"
    required = 2.0 ** (-15 if is_signed or is_tanh else -16), type(given[1])(2**15 if is_tanh and not is_signed else 0)
    return None if given == required else required


def _at_the_required_scale(site: Site) -> ir.Value | None:
    return site.quantized(site.again(), *required) if (required := _required_scale(site)) else None


def _reduces_an_axis_of_one(site: Site) -> bool:
    extents = [site.shape()[axis] for axis in reduced_axes(site) or ()]
    return bool(site.quantizers) and 1 in extents and max(extents) > 1


def _reduce_longer_axes(site: Site) -> ir.Value:
    axes = [axis for axis in reduced_axes(site) or () if site.shape()[axis] > 1]
    result = reduced(site, site.node.op_type, site.input(), *axes)
    return site.reshape(site.quantized_as_output(result), site.output_shape)


def _range_of(scale: float, zero_point: np.integer[Any]) -> tuple[float, float]:
    limits = np.iinfo(zero_point.dtype)
    return (limits.min - int(zero_point)) * scale, (limits.max - int(zero_point)) * scale


def _unsaturated_inputs(site: Site) -> dict[int, tuple[float, float]]:
    """Find the inputs that QNN would let out of their own range or the result's, with what the two have in common."""
    if not site.quantizers or not (result := _one_scale(site.quantizers[0])):
        return {}
    found, (lowest, highest), step = {}, _range_of(*result), result[0]
    for position in range(len(site.inputs)):
        dequantize = site.producer(position, "DequantizeLinear")
        quantize = dequantize and dequantize.producer(0, "QuantizeLinear")
        if not quantize or not (parameters := _one_scale(dequantize)):
            continue
        (low, high), source = _range_of(*parameters), quantize.input().producer()
        if not source or _reads_floats(Site(site.editor, source)):
            is_lost = max(abs(low - lowest), abs(high - highest)) > step
        else:
            is_kept = source.op_type in _LAYERS and (result[1].itemsize > 1 or low >= 0)
            is_lost = not is_kept and (low > lowest + step or high < highest - step)
        if is_lost:
            found[position] = max(low, lowest), min(high, highest)
    return found


def _clip_inputs(site: Site) -> ir.Value | None:
    if not (result := _one_scale(site.quantizers[0])):
        return None
    inputs = list(site.inputs)
    for position, bounds in _unsaturated_inputs(site).items():
        inputs[position] = site.quantized(clipped(site, site.input(position), *bounds), *result)
    return site.again(*inputs)


def _reads_floats(site: Site) -> bool:
    """Whether a node has a float operand that is not quantized, or the converter dequantizes its operands."""
    if site.node.op_type in ("Clip", "Relu"):  # The converter merges it into a quantized layer before it.
        layer = site.input().producer()
        return not layer or (layer.op_type != "DequantizeLinear" and _reads_floats(Site(site.editor, layer)))
    operands = site.inputs[:1] if site.node.op_type in ("Pad", "Resize", "QuantizeLinear") else site.inputs
    floats = [value for value in operands if value and dtype_of(value).kind == "f"]
    sources = [node for value in floats if (node := produced_by(value, "DequantizeLinear"))]
    has_both_signs = {dtype_of(inputs_of(node)[0]).kind for node in sources} == {"i", "u"}
    is_mixed = has_both_signs and site.node.op_type in _ELEMENTWISE.split()
    is_variadic = site.node.op_type in ("Max", "Min", "Sum") and len(operands) != 2
    return site.node.op_type in ("Cast", "Mean") or is_mixed or is_variadic or len(sources) < len(floats)


def _ends_quantized(node: ir.Node) -> bool:
    readers = node.successors()
    return any(r.op_type == "QuantizeLinear" or (r.op_type in ("Clip", "Relu") and _ends_quantized(r)) for r in readers)


def _is_quantized_node(site: Site) -> bool:
    return (site.output_dtype.kind != "f" or _ends_quantized(site.node)) and not _reads_floats(site)


def _quantized_between_floats(site: Site) -> dict[int, tuple[float, float]]:
    """Find the inputs of a float node that were quantized straight from another's result, with their ranges."""
    found = {}
    for position in range(len(site.inputs)):
        dequantize = site.producer(position, "DequantizeLinear")
        quantize = dequantize and dequantize.producer(0, "QuantizeLinear")
        source = quantize.input().producer() if quantize else None
        if source and (parameters := _one_scale(dequantize)) and _reads_floats(Site(site.editor, source)):
            found[position] = _range_of(*parameters)
    if not found or site.node.op_type == "QuantizeLinear":
        return {}
    return {} if _is_quantized_node(site) else found


def _saturated(site: Site, position: int, bounds: tuple[float, float]) -> ir.Value:
    """Bound an input with a Max and a Min. The converter would drop a Clip beside a quantization."""
    low, high = (site.constant(np.clip(each, -LARGEST_HALF, LARGEST_HALF), site.dtype(position)) for each in bounds)
    return site.step("Min", site.step("Max", site.input(position), low), high)


def _saturate_in_floats(site: Site) -> list[ir.Value]:
    inputs = list(site.inputs)
    for position, bounds in _quantized_between_floats(site).items():
        inputs[position] = _saturated(site, position, bounds)
    attributes: dict[str, Any] = dict(site.node.attributes)
    return site.steps(len(site.node.outputs), site.node.op_type, *inputs, domain=site.node.domain, **attributes)


def _is_moved_into_floats(editor: Editor, value: ir.Value, was_moved: bool = False) -> bool:
    """Whether a quantized value passes only through nodes that move it, to an output or a node in floats."""
    if was_moved and value.is_graph_output() and dtype_of(value).kind == "f":
        return True
    for reader in value.consumers():
        site, moves = Site(editor, reader), reader.op_type in _MOVING
        if moves or reader.op_type in ("QuantizeLinear", "DequantizeLinear"):
            if any(_is_moved_into_floats(editor, result, was_moved or moves) for result in outputs_of(reader)):
                return True
        elif was_moved and dtype_of(value).kind == "f" and not _is_quantized_node(site):
            return True
    return False


def _quantizes_only_to_move(site: Site) -> bool:
    source = site.input().producer()
    if source and (source.op_type == "DequantizeLinear" or not _reads_floats(Site(site.editor, source))):
        return False
    return bool(_one_scale(site)) and _is_moved_into_floats(site.editor, site.output)


def _saturate_first(site: Site) -> ir.Value | None:
    parameters = _one_scale(site)
    return site.again(_saturated(site, 0, _range_of(*parameters)), *site.inputs[1:]) if parameters else None


def _constants_with_many_scales(site: Site) -> dict[int, Site]:
    """Find the constant inputs with a scale for each index of an axis, other than the columns of a MatMul."""
    found = {}
    for position in range(len(site.inputs)):
        source = site.producer(position, "DequantizeLinear")
        if source and source.array(0) is not None and np.prod(source.shape(1)) > 1 and len(source.shape(1)) == 1:
            rank = len(source.shape())
            is_by_column = position == 1 and rank > 1 and source.attributes.get("axis", 1) % rank == rank - 1
            hangs_the_compiler = site.shape() == (1,)
            if not (site.node.op_type == "MatMul" and is_by_column) or hangs_the_compiler:
                found[position] = source
    return found


def _with_float_constants(site: Site) -> ir.Value | None:
    inputs = list(site.inputs)
    for position, source in _constants_with_many_scales(site).items():
        if not (results := site.editor.evaluator.run(source.node)):
            return None
        inputs[position] = site.constant(results[0], results[0].dtype)
    return site.again(*inputs)


# fmt: off
RULES = (
    Rule("constant with many scales", f"{_ELEMENTWISE} MatMul",
         "QNN takes a scale for each channel only in a layer's weights",
         _constants_with_many_scales, _with_float_constants),
    Rule("quantized CumSum", "CumSum", "QNN sums the stored integers, whatever their scales",
         lambda site: site.quantizers, _in_floats),
    Rule("quantized Scatter", "ScatterElements ScatterND", "QNN copies the stored integers, whatever their scales",
         _scatters_between_scales, _in_floats),
    Rule("quantized PRelu", "PRelu", "QNN misreads quantized slopes that are not constant",
         lambda site: site.quantizers and not site.editor.is_constant(site.input(1)), _in_floats),
    Rule("quantized Reciprocal", "Reciprocal", "the converter quantizes the 1 that it divides by the input's scale",
         lambda site: site.quantizers, lambda site: site.step("Div", site.factors(np.ones(())), site.input())),
    Rule("quantized Slice", "Slice", "QNN drops a Slice that keeps everything, and its change of scale with it",
         _keeps_everything, lambda site: site.input()),
    Rule("quantized Pad", "Pad", "the converter miscalculates the filling for signed integers",
         _pads_signed_integers, _pad_unsigned_integers),
    Rule("Sigmoid in 16 bits", "Sigmoid HardSigmoid Tanh", "the converter changes the result's scale, and tells nobody",
         _required_scale, _at_the_required_scale),
    Rule("quantized reduction", "ReduceMax ReduceMean ReduceMin ReduceSum",
         "QNN can compute nothing if one of several axes has one element",
         _reduces_an_axis_of_one, _reduce_longer_axes),
    Rule("quantized Concat", "Concat", "QNN gives the inputs the result's range, so that they no longer saturate",
         _unsaturated_inputs, _clip_inputs),
    Rule("quantized between floats", "", "QNN skips a quantization between two float nodes, and its saturation too",
         _quantized_between_floats, _saturate_in_floats, is_optional=True),
    Rule("quantized only to move", "QuantizeLinear", "QNN moves the floats instead, and they do not saturate",
         _quantizes_only_to_move, _saturate_first, is_optional=True),
    Rule("quantized Softmax", "Softmax", "QNN ignores the zero point of the result",
         _leaves_room_below_zero, _in_floats),
    Rule("Softmax in fine steps", "Softmax", "QNN rounds an 8-bit result to steps of 1/256 first",
         _has_fine_steps, _softmax_in_16_bits),
)
# fmt: on
