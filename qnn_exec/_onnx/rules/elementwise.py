"""Rules for elementwise arithmetic, which QNN merges with its neighbours without heeding what they broadcast."""

import math

import onnx_ir as ir

from ..graphs import LAYERS, inputs_of, produced_by, shape_of
from .floats import in_half, number, shaped, times
from .rule import Rule, Site

_LONGEST_ADDED_ROW = 2**14


def _scaled_offsets(site: Site) -> tuple[Site, int] | None:
    """Find an Add of several offsets, other than a layer's bias, that is multiplied by one number for each image."""
    for position in (0, 1):
        if (add := site.producer(position, "Add")) and math.prod(site.shape(1 - position)[-3:]) == 1:
            is_offset = add.array(1) is not None or add.shape(1) != add.output_shape
            if is_offset and math.prod(add.shape(1)) > 1 and not produced_by(add.input(), *LAYERS):
                return add, position
    return None


def _offsets_first(site: Site) -> ir.Value | None:
    if not (found := _scaled_offsets(site)):
        return None
    add, position = found
    if add.array(0) is not None or add.shape() != add.output_shape:  # Both are offsets.
        return site.again(*site.behind_barriers([position]))
    return site.again(site.step("Add", *reversed(add.inputs)), site.input(1 - position))


def _adds_long_rows(site: Site) -> bool:
    """Whether it adds a few rows of a vocabulary's length, other than as a layer's bias."""
    is_long = min((site.shape(position) or (1,))[-1] for position in (0, 1)) > _LONGEST_ADDED_ROW
    is_bias = any(produced_by(value, *LAYERS) for value in site.inputs) and site.editor.is_constant(site.input(1))
    return is_long and math.prod(site.output_shape[:-1]) < 8 and in_half(site) and not is_bias


def _adds_back(site: Site) -> bool:
    """Whether it computes (a - x) + x."""
    difference = site.source(0, "Sub")
    return bool(difference and difference.stored(1) is site.stored(1))


def _beside_zeros(site: Site) -> int | None:
    """Return the position of an operand that gets only zeros added, if it is widened or has five axes."""
    for position in (0,) if site.node.op_type == "Sub" else (0, 1):
        is_affected = site.shape(position) != site.output_shape or len(site.output_shape) > 4
        if is_affected and (array := site.array(1 - position)) is not None and not array.any():
            return position
    return None


def _expanded(site: Site, position: int = 0) -> ir.Value:
    if site.shape(position) == site.output_shape:
        return site.input(position)
    return site.step("Expand", site.input(position), site.constant(site.output_shape))


def _repeats_single_elements(site: Site) -> bool:
    pairs = zip(site.shape(), site.output_shape, strict=True)
    return site.dtype().kind == "f" and all(old in (1, new) for old, new in pairs)


def _axes_to_repeat(site: Site, position: int) -> set[int]:
    """Find the axes of a few rows that share an operand, as a batch does its positions. QNN cuts them up into eight."""
    shape, operand = site.output_shape, (1, 1, 1, *site.shape(position))
    candidates = [(-3, -2)] * (len(shape) > 2)
    if len(shape) > 2 and not any(produced_by(value, "Gemm", "MatMul") for value in site.inputs):
        candidates.append((-3 if len(shape) == 3 else -2, -1))  # The channels may have moved to the end.
    folded = ((rows, columns) for rows, columns in candidates if 1 < shape[rows] < 8 and shape[columns] % 8 == 0)
    return {rows for rows, columns in folded if (operand[rows], operand[columns]) == (1, shape[columns])}


def _broadcasts_over_a_few_rows(site: Site) -> bool:
    is_shared = any(_axes_to_repeat(site, position) for position in range(len(site.inputs)))
    is_a_mask = {node.op_type for node in site.output.consumers()} == {"Softmax"}  # That is not folded.
    return is_shared and in_half(site) and not is_a_mask


def _repeat_the_operand(site: Site) -> ir.Value:
    operands = inputs_of(site.node)
    for position in range(len(operands)):
        for axis in sorted(_axes_to_repeat(site, position)):
            shape = (1,) * (-axis - len(given := shape_of(operands[position]) or ())) + given
            copies = [shaped(site, operands[position], shape)] * site.output_shape[axis]
            operands[position] = site.step("Concat", *copies, axis=len(shape) + axis)
    return site.again(*operands)


# fmt: off
RULES = (
    Rule("scaled offsets", "Mul", "QNN merges it with the Add before it, and adds the first offset to every element",
         _scaled_offsets, _offsets_first),
    Rule("Add to itself", "Add", "QNN reads stray memory if it is a slice of a product",
         lambda site: site.input() is site.input(1) and in_half(site),
         lambda site: site.step("Mul", site.input(), number(site, 2))),
    Rule("Add of what was subtracted", "Add", "QNN cancels the two, and loses the broadcast",
         _adds_back, lambda site: site.again(*reversed(site.inputs))),
    Rule("Add of long rows", "Add", "QNN takes minutes to compile a few of them",
         _adds_long_rows, lambda site: site.step("Sub", site.input(), times(site, site.input(1), -1))),
    Rule("Add of zeros", "Add Sub", "QNN drops it, and with it the broadcast, or five axes' whole result",
         lambda site: _beside_zeros(site) is not None, lambda site: _expanded(site, _beside_zeros(site) or 0)),
    Rule("Tile of one", "Tile", "QNN drops it before arithmetic, even such that would not broadcast it",
         _repeats_single_elements, _expanded),
    Rule("broadcast over a few rows", "Add Expand Mean Mul PRelu Sum",
         "QNN pairs other rows if it folds them for a later norm, Sigmoid or product",
         _broadcasts_over_a_few_rows, _repeat_the_operand),
)
# fmt: on
