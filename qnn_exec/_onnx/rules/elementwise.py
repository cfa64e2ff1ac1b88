"""Rules for elementwise arithmetic, which QNN merges with its neighbours without heeding what they broadcast."""

import math
from collections.abc import Collection

import onnx_ir as ir

from ..graphs import LAYERS, RESHAPING_OPS, produced_by
from .floats import in_half, number, shaped, times
from .rule import Rule, Site

_LONGEST_ADDED_ROW = 2**14
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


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


def _flows_into(node: ir.Node, ops: Collection[str]) -> bool:
    """Whether only sums, products and changes of shape lie between a node and one of these ops."""
    seen, waiting = set[ir.Node](), list(node.successors())
    while waiting:
        if (later := waiting.pop()).op_type in ops:
            return True
        if later.op_type in ("Add", "Cast", "Div", "Mul", "Sub", "Sum", *RESHAPING_OPS) and later not in seen:
            seen.add(later)
            waiting += later.successors()
    return False


def _is_shared_along(site: Site, position: int, axis: int) -> bool:
    shape = (1, 1, 1, *site.shape(position))
    return (shape[axis], shape[axis + 1]) == (1, site.output_shape[axis + 1])


def _folded_axis(site: Site) -> int | None:
    """Find an axis of a few rows that share an operand, as a batch does its positions. QNN cuts them up into eight."""
    shape, positions = site.output_shape, range(len(site.inputs))
    # An image's rows take that place once its channels have moved to the end.
    for axis, least_rank, ops in ((-3, 3, (*_NORMS, "Sigmoid")), (-2, 4, ("Sigmoid",))):
        is_folded = len(shape) >= least_rank and 1 < shape[axis] < 8 and shape[axis + 1] % 8 == 0
        if is_folded and any(_is_shared_along(site, at, axis) for at in positions) and _flows_into(site.node, ops):
            return axis
    return None


def _repeat_the_operand(site: Site) -> ir.Value:
    operands, axis = list(site.inputs), _folded_axis(site) or 0
    for position in range(len(operands)):
        if _is_shared_along(site, position, axis):
            shape = (1,) * (-axis - len(site.shape(position))) + site.shape(position)
            copies = [shaped(site, site.input(position), shape)] * site.output_shape[axis]
            operands[position] = site.step("Concat", *copies, axis=len(shape) + axis)
    return site.again(*operands)


# fmt: off
RULES = (
    Rule("scaled offsets", "Mul", "QNN merges it with the Add before it, and adds the first offset to every element",
         _scaled_offsets, _offsets_first),
    Rule("Add to itself", "Add", "QNN reads stray memory if it is a slice of a product",
         lambda site: site.input() is site.input(1) and in_half(site),
         lambda site: site.step("Mul", site.input(), number(site, 2))),
    Rule("Add of long rows", "Add", "QNN takes minutes to compile a few of them",
         _adds_long_rows, lambda site: site.step("Sub", site.input(), times(site, site.input(1), -1))),
    Rule("Add of zeros", "Add Sub", "QNN drops it, and with it the broadcast, or five axes' whole result",
         lambda site: _beside_zeros(site) is not None, lambda site: _expanded(site, _beside_zeros(site) or 0)),
    Rule("Tile of one", "Tile", "QNN drops it before arithmetic, even such that would not broadcast it",
         _repeats_single_elements, _expanded),
    Rule("broadcast before a norm", "Add Expand Mul Sum", "QNN pairs other rows if a norm or a Sigmoid follows",
         lambda site: in_half(site) and _folded_axis(site), _repeat_the_operand),
)
# fmt: on
