"""Rules for quantized nodes, which stand between a DequantizeLinear and a QuantizeLinear."""

import numpy as np
import onnx_ir as ir

from .rule import Rule, Site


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


def _constants_with_many_scales(site: Site) -> dict[int, Site]:
    """Find the constant inputs with a scale for each index of an axis, other than the columns of a MatMul."""
    found = {}
    for position in range(len(site.inputs)):
        source = site.producer(position, "DequantizeLinear")
        if source and source.array(0) is not None and np.prod(source.shape(1)) > 1 and len(source.shape(1)) == 1:
            rank = len(source.shape())
            is_by_column = position == 1 and rank > 1 and source.attributes.get("axis", 1) % rank == rank - 1
            if not (site.node.op_type == "MatMul" and is_by_column):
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
    Rule("constant with many scales",
         "Add Sub Mul Div Max Min Sum Mean Where Equal Less LessOrEqual Greater GreaterOrEqual MatMul",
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
    Rule("quantized Softmax", "Softmax", "QNN ignores the zero point of the result",
         _leaves_room_below_zero, _in_floats),
)
# fmt: on
