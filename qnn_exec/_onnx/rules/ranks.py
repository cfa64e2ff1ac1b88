"""Rules for ops that go wrong on many axes, mostly five, and are right on fewer."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ..graphs import RESHAPING_OPS, dtype_of, shape_of
from .rule import Rule, Site
from .stored import has_signed_input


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


def reduced(site: Site, op: str, value: ir.Value, *axes: int) -> ir.Value:
    """Add a reduction that keeps its axes."""
    if site.opset < (13 if op == "ReduceSum" else 18):
        return site.step(op, value, axes=list(axes))
    return site.step(op, value, site.constant(axes))


def _has_int64_over_five_axes(site: Site) -> bool:
    variable = (value for value in site.tensors if not site.editor.is_constant(value))
    return any(dtype_of(value) == np.int64 and len(shape_of(value) or ()) == 5 for value in variable)


def _broadcasts_over_five_axes(site: Site) -> bool:
    shapes = {site.shape(position) for position in range(len(site.inputs))} - {()}
    return len(site.output_shape) > 4 and site.output_shape[0] > 1 and len(shapes) > 1


def _broadcasts_matrices_over_five_axes(site: Site) -> bool:
    left, right = site.shape(), site.shape(1)
    is_broadcast = len(right) > 4 and len(left) > 1 and left[:-2] != right[:-2]
    # Signed integers of five axes at the model's edge would be shifted on their way into the rewrite's Reshape.
    differs_in_batch = is_broadcast and left[0] != right[0] and not has_signed_input(site)
    return differs_in_batch or (is_broadcast and site.editor.is_constant(site.input(1)))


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


def _normalizes_a_batch_of_rows(site: Site) -> bool:
    """Whether its rows lie along several axes, and are short, come from outside, or leave a tile part empty."""
    *leading, length = site.shape()
    is_by_row = site.attributes.get("axis", -1) in (-1, len(leading)) and len(site.shape(1)) == 1
    sequences = (1, 1, *leading)[-2]
    is_computed = site.first_of(*RESHAPING_OPS).producer(0, "Add", "Gemm", "MatMul", "Mul")
    is_read_in_place = (site.dtype() == np.float16 or site.editor.options.half_io) and not is_computed
    is_affected = (length < 64 or is_read_in_place) and math.prod(leading[:-1]) > 1
    return is_by_row and (is_affected or (sequences > 8 and sequences % 8 != 0))


def _as_matrix(site: Site) -> ir.Value:
    rows = site.requantized(site.reshape(site.input(), [-1, site.shape()[-1]]))
    return site.reshape(site.quantized_as_output(site.again(rows, *site.inputs[1:], axis=-1)), site.output_shape)


def _as_images(site: Site) -> ir.Value:
    images = site.requantized(site.reshape(site.input(), [*site.shape()[:2], math.prod(site.shape()[2:-1]), -1]))
    return site.reshape(site.quantized_as_output(site.again(images, *site.inputs[1:])), site.output_shape)


def _multiplies_regrouped_rows(site: Site) -> bool:
    """Whether it multiplies two matrices between Reshapes that change the length of a row, and then restore it."""
    before, after = site.producer(0, "Reshape"), [node for node in site.output.consumers() if node.op_type == "Reshape"]
    is_plain = len(site.shape()) == len(site.shape(1)) == 2 and site.dtype().kind == "f"
    return bool(is_plain and after and before and before.shape()[-1:] != site.shape()[-1:])


def _is_outer_product(site: Site) -> bool:
    is_of_matrices = min(len(site.shape()), len(site.shape(1))) > 1
    return site.shape()[-1] == 1 and (not site.quantizers or (is_of_matrices and len(site.output_shape) > 4))


def _multiply_elements(site: Site) -> ir.Value:
    product = site.step("Mul", *site.inputs)
    return product if shape_of(product) == site.output_shape else site.reshape(product, site.output_shape)


def _multiplies_a_batch_of_rows(site: Site) -> bool:
    is_by_a_matrix = len(site.shape()) == 4 and len(site.shape(1)) == 2 and site.dtype().kind == "f"
    return is_by_a_matrix and site.shape()[0] > 1 and 1 in site.shape()[1:3]


def _multiply_one_matrix(site: Site) -> ir.Value:
    rows = site.requantized(site.reshape(site.input(), [-1, site.shape()[-1]]))
    product = site.step("Gemm", rows, site.input(1))
    # The converter would merge the Reshapes with the Gemm again.
    product = site.quantized_as_output(product) if site.quantizers else site.barrier(product)
    return site.reshape(product, site.output_shape)


def _multiplies_rows_of_a_vector(site: Site) -> bool:
    source = site.first_of(*RESHAPING_OPS)
    is_reshaped = any(node.op_type == "Reshape" for node in site.output.consumers())
    return is_reshaped and 1 in (len(source.shape()), len(site.shape())) and site.dtype().kind == "f"


def _spreads_a_product_over_five_axes(site: Site) -> bool:
    """Whether it reshapes a product to five axes, other than as an attention cuts its columns into heads."""
    if len(site.output_shape) != 5 or site.dtype().kind != "f":
        return False
    if not (product := site.first_of("Add", *RESHAPING_OPS).producer(0, "Gemm", "MatMul")):
        return False
    heads = site.output_shape[2:]
    return len(product.shape(1)) != 2 or heads[0] == 1 or math.prod(heads) != product.output_shape[-1]


def _broadcasts_over_a_reshaped_batch(site: Site) -> bool:
    left, right = site.shape(), site.shape(1)
    is_broadcast = len(left) == 4 and left[0] > 1 and (len(right) == 3 or (len(right) == 4 and right[0] == 1))
    return is_broadcast and site.source(0, "Expand", *RESHAPING_OPS) is not None and site.dtype().kind == "f"


def _widened_products(site: Site) -> list[int]:
    """Find the inputs of an Add that are the one column of a product or a sum, which it broadcasts to several."""
    columns = (position for position in (0, 1) if site.shape(position)[-1:] == (1,) != site.output_shape[-1:])
    return [position for position in columns if site.producer(position, "Add", "MatMul")]


# fmt: off
RULES = (
    Rule("int64 over five axes", "", "QNN cannot read or write five axes of 64-bit integers",
         _has_int64_over_five_axes),
    Rule("RMS of one element", "RMSNormalization SimplifiedLayerNormalization", "QNN gives any value for a lone zero",
         lambda site: math.prod(site.shape()[site.attributes.get("axis", -1) :]) == 1),
    Rule("RMSNormalization", "RMSNormalization SimplifiedLayerNormalization",
         "QNN mixes up the rows of a batch, and writes past them", _normalizes_a_batch_of_rows, _as_matrix),
    Rule("GroupNormalization", "GroupNormalization", "QNN is right only for four axes",
         lambda site: len(site.shape()) != 4, _as_images),
    Rule("Where", "Where", "QNN broadcasts wrongly over five axes",
         _broadcasts_over_five_axes, _over_four_axes),
    Rule("MatMul", "MatMul", "the converter crashes when it broadcasts over five axes",
         _broadcasts_matrices_over_five_axes, _over_four_axes),
    Rule("outer product", "MatMul", "QNN can read stray memory where a row has one element",
         _is_outer_product, _multiply_elements),
    Rule("MatMul of a batch", "MatMul", "QNN reads stray memory if a Reshape has given a batch an axis of one",
         _multiplies_a_batch_of_rows, _multiply_one_matrix),
    Rule("MatMul between Reshapes", "MatMul", "the converter drops the Reshapes, and then refuses the product",
         _multiplies_regrouped_rows, lambda site: site.step("Gemm", *site.inputs)),
    Rule("Add to a column", "Add", "QNN takes the other operand for the column's bias, and is wrong or fails",
         _widened_products, lambda site: site.again(*site.behind_barriers(_widened_products(site)))),
    Rule("Gemm between Reshapes", "Gemm MatMul", "QNN reads stray memory if the rows were cut from a vector",
         _multiplies_rows_of_a_vector, Site.after_a_barrier),
    Rule("MatMul of a reshaped batch", "MatMul", "QNN reads stray memory if the batch shares the other operand",
         _broadcasts_over_a_reshaped_batch, Site.after_a_barrier),
    Rule("product of five axes", " ".join(RESHAPING_OPS), "QNN merges it with the product, and writes past the result",
         _spreads_a_product_over_five_axes, Site.after_a_barrier),
)
# fmt: on
