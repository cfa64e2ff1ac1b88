"""Rules for how a quantized tensor's integers are stored and read."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..editor import Editor, array_of
from ..graphs import LAYERS, QUANTIZING, dtype_of, inputs_of, produced_by
from .ranges import MOVING_OPS
from .rule import Rule, Site

# Where each op has the scale of its result. The zero point follows it.
_SCALE_OF_RESULT = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6}
_PICKING = ("Concat", "Gather", "ReduceL2", "Resize", "Slice", "TopK", "Where")


def _parameters(node: ir.Node, position: int) -> list[object]:
    scale, zero_point = map(array_of, [*node.inputs, None][position : position + 2])
    return [np.ravel(0 if each is None else each).tolist() for each in (scale, zero_point)]


def _before_moving(value: ir.Value) -> ir.Value:
    while (node := produced_by(value, *MOVING_OPS)) and node.op_type not in ("Cast", "Where"):
        value = inputs_of(node)[0]
    return value


def _writer(value: ir.Value) -> ir.Node | None:
    """Return the node that quantized these integers, which may have been moved about since."""
    return produced_by(_before_moving(value), *_SCALE_OF_RESULT)


def _truncates_a_dequantized_value(site: Site) -> bool:
    return bool(produced_by(_before_moving(site.input()), "DequantizeLinear")) and site.output_dtype.kind in "iu"


def _reads_with_another_scale(site: Site) -> bool:
    """Whether it takes stored integers to mean something else than the node that wrote them did."""
    for position in (0,) if site.node.op_type == "DequantizeLinear" else (0, 3):
        writer = _writer(site.input(position))
        if writer and _parameters(writer, _SCALE_OF_RESULT[writer.op_type]) != _parameters(site.node, position + 1):
            return True
    return False


def has_signed_input(site: Site) -> bool:
    sources = (produced_by(value, "DequantizeLinear") for value in site.inputs)
    stored = (inputs_of(node)[0] for node in sources if node)
    return any(value.dtype in (ir.DataType.INT8, ir.DataType.INT16) and not value.is_initializer() for value in stored)


def _multiplies_by_stored_input(site: Site) -> bool:
    second = site.producer(1, "DequantizeLinear") if site.node.op_type == "MatMul" else None
    return bool(second and second.input().is_graph_input() and site.shape()[:-2] == site.shape(1)[:-2])


def _shifts_signed_integers(site: Site) -> bool:
    """Whether five axes of them are picked from, or become floats or fewer axes. Layers keep them right."""
    if max(len(site.shape() if site.has(0) else ()), len(site.output_shape)) < 5 or not has_signed_input(site):
        return False
    op, readers = site.node.op_type, {node.op_type for node in site.output.consumers()}
    is_from_an_edge = (dequantize := site.producer(0, "DequantizeLinear")) and not _writer(dequantize.input())
    if is_from_an_edge and (len(site.output_shape) < 5 or op == "Pad" or _multiplies_by_stored_input(site)):
        return True
    return op in _PICKING or (op != "QuantizeLinear" and not readers & {"QuantizeLinear", "Relu", "Clip"})


def store_unsigned(editor: Editor) -> None:
    """Shift a model's signed activations by half their range, which changes no value.

    The NPU computes in unsigned integers, and QNN forgets that shift in places. Nothing changes if the stored integers
    themselves are read or returned.
    """
    sites = [Site(editor, node) for node in editor.graph if node.op_type in QUANTIZING]
    signed = [site for site in sites if dtype_of(_stored(site)).name in ("int8", "int16") and not _is_weight(site)]
    if not all(map(_can_shift, signed)):
        return
    zero_points = [
        site.array(2) if site.has(2) else np.zeros(site.shape(1), dtype_of(_stored(site))) for site in signed
    ]
    for site, zero_point in zip(signed, zero_points, strict=True):
        site.node.resize_inputs(3)
        site.node.replace_input_with(2, _shifted(site, zero_point))
        if site.node.op_type == "DequantizeLinear" and site.array(0) is not None:
            site.node.replace_input_with(0, _shifted(site, site.array(0)))
        elif site.node.op_type == "QuantizeLinear":
            site.node.attributes.pop("output_dtype", None)
            site.output.type = inputs_of(site.node)[-1].type


def _stored(quantizing: Site) -> ir.Value:
    return quantizing.output if quantizing.node.op_type == "QuantizeLinear" else quantizing.input()


def _is_weight(dequantize: Site) -> bool:
    is_for_layers = all(node.op_type in LAYERS and position for node, position in dequantize.output.uses())
    return dequantize.array(0) is not None and is_for_layers


def _can_shift(site: Site) -> bool:
    stored = _stored(site)
    is_only_dequantized = all(node.op_type == "DequantizeLinear" for node in stored.consumers())
    is_own = stored.is_initializer() or (produced_by(stored, "QuantizeLinear") and is_only_dequantized)
    return bool(is_own) and not stored.is_graph_output() and (not site.has(2) or site.array(2) is not None)


def _shifted(site: Site, signed: NDArray[Any] | None) -> ir.Value:
    signed = np.asarray(signed)
    return site.constant(signed.astype(np.int32) - np.iinfo(signed.dtype).min, f"u{signed.itemsize}")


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
    Rule("Cast of stored bytes", "Cast", "QNN takes signed ones for unsigned, and dequantizes them for an int64",
         lambda site: (site.dtype() == np.int8 or site.output_dtype == np.int64) and _writer(site.input())),
    Rule("Cast of a dequantized value", "Cast", "QNN rounds to the nearest integer where ONNX drops the fraction",
         _truncates_a_dequantized_value, lambda site: site.again(site.barrier(site.input()))),
    Rule("quantized in blocks", "QuantizeLinear", "onnxruntime would move a Transpose past it, and not its scales",
         lambda site: site.attributes.get("block_size")),
    Rule("QLinearConv", "QLinearConv", "QNN has the same faults as for a Conv",
         lambda site: site.attributes.keys() & {"auto_pad", "dilations", "pads"}, _as_quantized_conv, is_optional=True),
)
# fmt: on
