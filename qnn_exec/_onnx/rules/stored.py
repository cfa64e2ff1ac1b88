"""Rules for how a quantized tensor's integers are stored and read."""

import numpy as np
import onnx_ir as ir

from ..editor import array_of
from ..graphs import inputs_of, produced_by
from .rule import Rule, Site

# Where each op has the scale of its result. The zero point follows it.
_SCALE_OF_RESULT = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6}
_PICKING = ("Concat", "Gather", "ReduceL2", "Resize", "Slice", "TopK", "Where")


def _parameters(node: ir.Node, position: int) -> list[object]:
    scale, zero_point = map(array_of, [*node.inputs, None][position : position + 2])
    return [np.ravel(0 if each is None else each).tolist() for each in (scale, zero_point)]


def _reads_with_another_scale(site: Site) -> bool:
    """Whether it takes stored integers to mean something else than the node that wrote them did."""
    for position in (0,) if site.node.op_type == "DequantizeLinear" else (0, 3):
        writer = produced_by(site.input(position), *_SCALE_OF_RESULT)
        if writer and _parameters(writer, _SCALE_OF_RESULT[writer.op_type]) != _parameters(site.node, position + 1):
            return True
    return False


def has_signed_input(site: Site) -> bool:
    sources = (produced_by(value, "DequantizeLinear") for value in site.inputs)
    stored = (inputs_of(node)[0] for node in sources if node)
    return any(value.dtype in (ir.DataType.INT8, ir.DataType.INT16) and not value.is_initializer() for value in stored)


def _shifts_signed_integers(site: Site) -> bool:
    """Whether five axes of them are picked from, or become floats. Layers and Reshapes keep them right."""
    if max(len(site.shape() if site.has(0) else ()), len(site.output_shape)) < 5 or not has_signed_input(site):
        return False
    op, readers = site.node.op_type, {node.op_type for node in site.output.consumers()}
    return op in _PICKING or (op != "QuantizeLinear" and not readers & {"QuantizeLinear", "Relu", "Clip"})


def _cast_from_floats(site: Site) -> ir.Value:
    return site.again(site.step("Max", site.input(), site.input()))


def _as_quantized_conv(site: Site) -> ir.Value | None:
    """Spell it as a Conv between quantizations, so that the rules for those see it."""
    data_scale, weight_scale = site.array(1), site.array(4)
    if data_scale is None or weight_scale is None:
        return None
    axis = 0 if weight_scale.size > 1 else None
    operands = [
        site.step("DequantizeLinear", *site.inputs[:3]),
        site.step("DequantizeLinear", *site.inputs[3:6], axis=axis),
    ]
    if site.has(8):
        scale = data_scale.item() * weight_scale
        parameters = site.constant(scale, scale.dtype), site.constant(np.zeros(scale.shape), np.int32)
        operands.append(site.step("DequantizeLinear", site.input(8), *parameters, axis=axis))
    return site.step("QuantizeLinear", site.step("Conv", *operands, **site.attributes), *site.inputs[6:8])


# fmt: off
RULES = (
    Rule("read with another scale", "DequantizeLinear QLinearConv QLinearMatMul",
         "the converter gives a tensor one scale, where the model gives it two", _reads_with_another_scale),
    Rule("signed over five axes", "", "QNN shifts signed integers of five axes by half their range",
         _shifts_signed_integers),
    Rule("Cast of signed bytes", "Cast", "QNN holds quantized bytes unsigned, and casts them so",
         lambda site: site.dtype() == np.int8 and produced_by(site.input(), *_SCALE_OF_RESULT)),
    Rule("Cast of a dequantized value", "Cast", "QNN rounds to the nearest integer where ONNX drops the fraction",
         lambda site: site.is_quantized and site.output_dtype.kind in "iu", _cast_from_floats),
    Rule("quantized in blocks", "QuantizeLinear", "onnxruntime would move a Transpose past it, and not its scales",
         lambda site: site.attributes.get("block_size")),
    Rule("QLinearConv", "QLinearConv", "QNN has the same faults as for a Conv",
         lambda site: site.attributes.keys() & {"auto_pad", "dilations", "pads"}, _as_quantized_conv, is_optional=True),
)
# fmt: on
