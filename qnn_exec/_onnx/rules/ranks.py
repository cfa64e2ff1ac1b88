"""Rules for ops that go wrong on many axes, mostly five, and are right on fewer."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graphs import dtype_of, inputs_of, outputs_of, produced_by, shape_of
from .rule import Rule, Site


def along_axis(site: Site, value: ir.Value, axis: int, build: Callable[[ir.Value, int], ir.Value]) -> ir.Value:
    """Add an op that changes one axis alone, on a tensor of three axes if `value` has more than four.

    `build` adds the op, given its input and its axis. `value` must be quantized as the site's first input is.
    """
    shape = shape_of(value) or ()
    if len(shape) <= 4:
        return build(value, axis)
    before, after = shape[:axis], shape[axis + 1 :]
    merged = site.requantized(site.reshape(value, [math.prod(before), shape[axis], math.prod(after)]))
    return site.reshape(site.requantized(build(merged, 1)), [*before, -1, *after])


def reduced(site: Site, op: str, value: ir.Value, axis: int) -> ir.Value:
    """Add a reduction that keeps its axis."""
    if site.opset < (13 if op == "ReduceSum" else 18):
        return site.step(op, value, axes=[axis])
    return site.step(op, value, site.constant([axis]))


def _sum_axis_by_axis(site: Site) -> ir.Value | None:
    given = site.array(1) if site.has(1) else site.attributes.get("axes", ())
    if given is None:
        return None
    result, rank = site.input(), len(site.shape())
    for axis in given if len(given) or site.attributes.get("noop_with_empty_axes") else range(rank):
        result = along_axis(site, result, axis % rank, lambda value, axis: reduced(site, "ReduceSum", value, axis))
    return site.reshape(result, site.output_shape)


def _is_int64_over_five_axes(site: Site, value: ir.Value | None) -> bool:
    if value is None or site.editor.is_constant(value):
        return False
    return dtype_of(value) == np.int64 and len(shape_of(value) or ()) == 5


def _widens_over_five_axes(site: Site) -> bool:
    return site.dtype() == np.int32 and _is_int64_over_five_axes(site, site.output)


def _in_int32(site: Site) -> list[ir.Value] | None:
    """Compute in 32 bits, as the NPU would. The Cast back falls away if the readers are rewritten in their turn."""
    if not (schema := site.editor.evaluator.schema(site.node)):
        return None
    inputs = list(site.inputs)
    for position, value in enumerate(site.inputs):
        types = schema.inputs[min(position, len(schema.inputs) - 1)].types
        if value and dtype_of(value) == np.int64 and "tensor(int32)" in types:
            if (cast := produced_by(value, "Cast")) and dtype_of(source := inputs_of(cast)[0]) == np.int32:
                inputs[position] = source
            elif not _is_int64_over_five_axes(site, value):  # That is on the CPU, and may need all its bits.
                inputs[position] = site.cast(value, np.int32)
    attributes: dict[str, Any] = dict(site.node.attributes)
    if site.node.op_type == "Cast" and site.output_dtype == np.int64 and site.dtype().itemsize < 4:
        attributes["to"] = ir.DataType.INT32.value
    outputs = outputs_of(site.node)
    results = site.steps(len(outputs), site.node.op_type, *inputs, **attributes)
    if any(_is_int64_over_five_axes(site, value) for value in (*inputs, *results)):
        return None
    pairs = zip(results, map(dtype_of, outputs), strict=True)
    return [result if dtype_of(result) == dtype else site.cast(result, dtype) for result, dtype in pairs]


def _broadcasts_over_five_axes(site: Site) -> bool:
    shapes = {site.shape(position) for position in range(len(site.inputs))} - {()}
    return len(site.output_shape) > 4 and site.output_shape[0] > 1 and len(shapes) > 1


def _broadcasts_matrices_over_five_axes(site: Site) -> bool:
    left, right = site.shape(), site.shape(1)
    is_broadcast = len(right) > 4 and len(left) > 1 and left[:-2] != right[:-2]
    return is_broadcast and (site.editor.is_constant(site.input(1)) or left[0] != right[0])


def _over_four_axes(site: Site) -> ir.Value:
    """Merge the leading axes, over which each input is broadcast first."""
    leading, operands = site.output_shape[:-3], []
    for position in range(len(site.inputs)):
        value = site.input(position)
        if len(site.shape(position)) > 3:
            shape = (1,) * (len(site.output_shape) - len(site.shape(position))) + site.shape(position)
            steps = [("Reshape", (*shape[:-3], -1)), ("Expand", (*leading, 1)), ("Reshape", (-1, *shape[-3:]))]
            for op, extents in steps if shape[:-3] != leading else steps[-1:]:
                value = site.requantized(site.step(op, value, site.constant(extents)), position)
        operands.append(value)
    return site.reshape(site.again(*operands), site.output_shape)


def _normalizes_short_rows(site: Site) -> bool:
    *leading, length = site.shape()
    is_by_row = site.attributes.get("axis", -1) in (-1, len(leading)) and len(site.shape(1)) == 1
    return is_by_row and length < 64 and sum(extent > 1 for extent in leading) > 1


def _as_matrix(site: Site) -> ir.Value:
    rows = site.requantized(site.reshape(site.input(), [-1, site.shape()[-1]]))
    return site.reshape(site.quantized_as_output(site.again(rows, *site.inputs[1:], axis=-1)), site.output_shape)


def _multiplies_regrouped_rows(site: Site) -> bool:
    """Whether it multiplies two matrices between Reshapes that change the length of a row, and then restore it."""
    before, after = site.producer(0, "Reshape"), [node for node in site.output.consumers() if node.op_type == "Reshape"]
    is_plain = len(site.shape()) == len(site.shape(1)) == 2 and site.dtype().kind == "f"
    return bool(is_plain and after and before and before.shape()[-1:] != site.shape()[-1:])


# fmt: off
RULES = (
    Rule("Cast to int64 over five axes", "Cast", "the converter crashes if a result has five axes of 64-bit integers",
         _widens_over_five_axes),
    Rule("int64 over five axes", "", "QNN cannot read or write five axes of 64-bit integers",
         lambda site: any(_is_int64_over_five_axes(site, value) for value in site.tensors), _in_int32),
    Rule("ReduceSum", "ReduceSum", "QNN reads and writes stray memory when it sums integers over five axes",
         lambda site: len(site.shape()) > 4 and site.dtype().kind in "iu", _sum_axis_by_axis),
    Rule("RMSNormalization", "RMSNormalization SimplifiedLayerNormalization",
         "QNN mixes up short rows that lie along several axes", _normalizes_short_rows, _as_matrix),
    Rule("Where", "Where", "QNN broadcasts wrongly over five axes",
         _broadcasts_over_five_axes, _over_four_axes),
    Rule("MatMul", "MatMul", "the converter crashes when it broadcasts over five axes",
         _broadcasts_matrices_over_five_axes, _over_four_axes),
    Rule("MatMul between Reshapes", "MatMul", "the converter drops the Reshapes, and then refuses the product",
         _multiplies_regrouped_rows, lambda site: site.step("Gemm", *site.inputs)),
)
# fmt: on
