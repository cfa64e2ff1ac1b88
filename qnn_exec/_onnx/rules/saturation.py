"""Keeps quantized values within their ranges. QNN drops or merges many steps that only bound them."""

import math

import numpy as np
import onnx_ir as ir

from ..editor import Editor
from ..graphs import LAYERS, dtype_of, inputs_of, outputs_of, produced_by
from .floats import IN_INTEGERS, PICKING_OPS, clipped, number, scalar_of
from .ranges import LARGEST_HALF
from .rule import Rule, Site
from .scales import ELEMENTWISE, Scale, one_scale, range_of, scales_around, unsigned

# Before a Concat, QNN keeps the range of these if it starts at zero.
_KEEPING_THEIR_RANGE = (*LAYERS, "Add", "Clip", "Mul", "Relu")
# A bound this many steps inside a range rounds to its end, and yet QNN does not take it for needless.
_INSIDE = 0.45
_MOVING = (*PICKING_OPS, "DepthToSpace", "MaxPool", "SpaceToDepth")
_MERGED_WITH = {
    "Add": ("ConvTranspose", "Mul"), "GlobalAveragePool": ("AveragePool",), "Max": ("Min",), "Min": ("Max",),
    "LeakyRelu": ("Clip",), "PRelu": ("Clip",),
}  # fmt: skip


def _clip_bounds(site: Site) -> tuple[float | None, float | None]:
    low = scalar_of(site.input(1)) if site.has(1) else site.attributes.get("min", -np.inf)
    return low, scalar_of(site.input(2)) if site.has(2) else site.attributes.get("max", np.inf)


def _clips_nothing(site: Site) -> bool:
    data = one_scale(site.producer(0, "DequantizeLinear"))
    low, high = (0, np.inf) if site.node.op_type == "Relu" else _clip_bounds(site)
    if not data or low is None or high is None:
        return False
    lowest, highest = range_of(*data)
    return low <= lowest and highest <= high


def _without_zeros(site: Site) -> ir.Value | None:
    """Return the other operand, if one is a quantized constant of zeros that changes no shape."""
    for position in (1, 0):
        constant = site.producer(position, "DequantizeLinear")
        steps, parameters = constant and constant.array(0), one_scale(constant)
        is_zero = steps is not None and parameters and np.all(steps == parameters[1])
        if is_zero and site.shape(1 - position) == site.output_shape:
            return site.input(1 - position)
    return None


def _clips_one_side(site: Site) -> tuple[float, float] | None:
    """If just one bound lies within the result's range, return both, with the other moved just inside."""
    result, (low, high) = one_scale(site.quantizers[0]) if site.quantizers else None, _clip_bounds(site)
    if not result or low is None or high is None:
        return None
    (lowest, highest), margin = range_of(*result), _INSIDE * result[0]
    if (low > lowest + margin) == (high < highest - margin):
        return None
    return max(low, lowest + margin), min(high, highest - margin)


def _clips_within_the_range(site: Site) -> bool:
    """Whether its bounds are tighter than the range of a QuantizeLinear after it."""
    low, high = (0, np.inf) if site.node.op_type == "Relu" else _clip_bounds(site)
    results = (one_scale(Site(site.editor, n)) for n in site.output.consumers() if n.op_type == "QuantizeLinear")
    if low is None or high is None or not (result := next(results, None)):
        return False
    lowest, highest = range_of(*result)
    return max(low - lowest, highest - high) > result[0]


def _clips_within_16_bits(site: Site) -> bool:
    has_16_bits = any(each.output_dtype.itemsize == 2 for each in site.quantizers)
    return has_16_bits and site.editor.has_floats and _clips_within_the_range(site)


def _moves_to_another_scale(site: Site) -> bool:
    is_first_only = len(site.node.outputs) == 1 or site.node.op_type == "TopK"
    data = one_scale(site.producer(0, "DequantizeLinear"))
    result = one_scale(site.quantizers[0]) if site.quantizers and is_first_only else None
    adds_values = site.node.op_type == "Pad" and site.attributes.get("mode", "constant") == "constant"
    return bool(data and result and data != result and not adds_values)


def _move_then_rescale(site: Site) -> list[ir.Value]:
    moved, *indices = site.steps(len(site.node.outputs), site.node.op_type, *site.inputs, **site.attributes)
    return [site.requantized(moved), *indices]


def _unsaturated_inputs(site: Site) -> list[int]:
    """Find the inputs that QNN would let out of their own range or the result's."""
    if not site.quantizers or not (result := one_scale(site.quantizers[0])):
        return []
    found, (lowest, highest), step = [], range_of(*result), result[0]
    for position in range(len(site.inputs)):
        dequantize = site.producer(position, "DequantizeLinear")
        quantize = dequantize and dequantize.producer(0, "QuantizeLinear")
        if not quantize or not (parameters := one_scale(dequantize)):
            continue
        (low, high), source = range_of(*parameters), quantize.input().producer()
        if source and source.op_type in _KEEPING_THEIR_RANGE and not _reads_floats(Site(site.editor, source)):
            is_lost = low < 0 and (low > lowest + step or high < highest - step)
        else:
            is_lost = max(abs(low - lowest), abs(high - highest)) > step
        if is_lost:
            found.append(position)
    return found


def _requantize_inputs(site: Site) -> ir.Value | None:
    """Change their scale in a step of its own."""
    if not (result := one_scale(site.quantizers[0])):
        return None
    inputs = list(site.inputs)
    for position in _unsaturated_inputs(site):
        inputs[position] = site.quantized(site.input(position), *result)
    return site.again(*inputs)


def _reaches_further(one: Scale, other: Scale) -> bool:
    (lowest, highest), (low, high) = range_of(*one), range_of(*other)
    return max(low - lowest, highest - high) > max(one[0], other[0])


def _widens_a_sum(site: Site) -> bool:
    """Whether a QuantizeLinear widens the range of a sum, or of another change of scale."""
    dequantize = site.producer(0, "DequantizeLinear")
    quantize = dequantize and dequantize.producer(0, "QuantizeLinear")
    old, new = one_scale(quantize), one_scale(site)
    is_merged = quantize and quantize.producer(0, "Add", "DequantizeLinear")
    return bool(is_merged and old and new and site.editor.has_floats and _reaches_further(new, old))


def _reads_a_rescaled_value(site: Site) -> bool:
    """Whether a quantized layer's input has just been given a narrower range, or in 16 bits another zero point."""
    new, earlier = one_scale(site.producer(0, "DequantizeLinear")), site.source(0, "DequantizeLinear")
    while new and site.quantizers and earlier and (old := one_scale(earlier)):
        if _reaches_further(old, new) or (new[1].itemsize == 2 and unsigned(old[1]) != unsigned(new[1])):
            return True
        quantize = earlier.producer(0, "QuantizeLinear")
        earlier = quantize.producer(0, "DequantizeLinear") if quantize else None
    return False


def _multiplies_by_a_centred_product(site: Site) -> bool:
    """Whether its second operand comes from a layer or a sum in 8 bits, with a zero point close to the middle."""
    reader, position = site, 1
    while moving := reader.source(position, *_MOVING):
        reader, position = moving, 0
    is_affected = site.quantizers and reader.source(position, "Add", "Sub", *LAYERS)
    second = one_scale(site.producer(1, "DequantizeLinear")) if is_affected else None
    return bool(second and second[1].itemsize == 1 and 1 < abs(int(unsigned(second[1])) - 128) < 18)


def _can_merge(site: Site) -> bool:
    is_scalar = site.node.op_type == "Add" and 1 in (math.prod(site.shape()), math.prod(site.shape(1)))
    return len(site.inputs) == 1 or site.node.op_type == "Clip" or is_scalar or _has_a_weight(site)


def _merged_inputs(site: Site) -> list[int]:
    """Find the inputs whose quantized nodes QNN would merge with this one, leaving out the range in between."""
    found = []
    for position in range(len(site.inputs)) if site.quantizers else ():
        ops, bound = _MERGED_WITH[site.node.op_type], site.source(position, "Relu")
        earlier = bound.source(0, *ops) if bound else site.source(position, *ops)  # A Relu is merged first.
        if earlier and earlier.quantizers and _can_merge(earlier) and (bound or _can_merge(site)):
            found.append(position)
    return found


def _keep_apart(site: Site, positions: list[int]) -> ir.Value:
    inputs = list(site.inputs)
    for position in positions:
        inputs[position] = site.requantized(site.barrier(site.input(position)), position)
    return site.again(*inputs)


def _saturated_gates(site: Site) -> list[int]:
    """Find the operand that is a Sigmoid of the other, if its range cannot hold all that the Sigmoid can give."""
    for position in (0, 1) if site.quantizers else ():
        if not (gate := site.source(position, "Sigmoid")) or gate.stored(0) is not site.stored(1 - position):
            continue
        data, result = (one_scale(site.producer(at, "DequantizeLinear")) for at in (1 - position, position))
        if data and result and range_of(*result)[1] + result[0] < 1 / (1 + math.exp(-range_of(*data)[1])):
            return [position]
    return []


def _reads_floats(site: Site) -> bool:
    """Whether a node has a float operand that is not quantized, or the converter dequantizes its operands."""
    if site.node.op_type in ("Clip", "Relu"):  # The converter merges a needless one into a quantized layer.
        layer = site.input().producer()
        if layer and layer.op_type == "DequantizeLinear":
            return False
        return not layer or _clips_within_the_range(site) or _reads_floats(Site(site.editor, layer))
    operands = site.inputs[:1] if site.node.op_type in ("Pad", "Resize", "QuantizeLinear") else site.inputs
    floats = [value for value in operands if value and dtype_of(value).kind == "f"]
    sources = [node for value in floats if (node := produced_by(value, "DequantizeLinear"))]
    return site.node.op_type not in IN_INTEGERS or len(sources) < len(floats) or _mixes_types(site, sources)


def _mixes_types(site: Site, sources: list[ir.Node]) -> bool:
    types = [dtype_of(inputs_of(node)[0]) for node in sources]
    if site.node.op_type in LAYERS:
        return types[0] == np.int8 != types[1] or any(each.output_dtype != types[0] for each in site.quantizers)
    is_of_one_type = site.node.op_type in ("Concat", "Pow", *ELEMENTWISE.split())
    return is_of_one_type and len({*types, *(each.output_dtype for each in site.quantizers)}) > 1


def _ends_quantized(node: ir.Node) -> bool:
    readers = node.successors()
    return any(r.op_type == "QuantizeLinear" or (r.op_type in ("Clip", "Relu") and _ends_quantized(r)) for r in readers)


def _is_quantized_node(site: Site) -> bool:
    return (site.output_dtype.kind != "f" or _ends_quantized(site.node)) and not _reads_floats(site)


def _is_moved_into_floats(editor: Editor, value: ir.Value, was_moved: bool = False) -> bool:
    """Whether a quantized value passes only through nodes that move it, to an output or a node in floats."""
    if was_moved and value.is_graph_output() and dtype_of(value).kind == "f":
        return True
    for reader in value.consumers():
        site, moves = Site(editor, reader), reader.op_type in (*_MOVING, "Concat", "Pad")
        is_norm = reader.op_type.endswith("Normalization")  # QNN computes those in floats.
        if moves or reader.op_type in ("QuantizeLinear", "DequantizeLinear"):
            if any(_is_moved_into_floats(editor, result, was_moved or moves) for result in outputs_of(reader)):
                return True
        elif was_moved and dtype_of(value).kind == "f" and (is_norm or not _is_quantized_node(site)):
            return True
    return False


def _narrows(site: Site) -> bool:
    """Whether a quantized node's result has less range than its input."""
    data, result = scales_around(site)
    return bool(data and result and _reaches_further(data, result))


def _has_a_weight(site: Site) -> bool:
    sources = (site.producer(position, "DequantizeLinear") for position in range(len(site.inputs)))
    return any(source and source.array(0) is not None for source in sources)


def _may_be_skipped(site: Site) -> bool:
    """Whether a QuantizeLinear reads floats, and QNN may find no need for integers after it."""
    if not site.editor.has_floats or not one_scale(site):
        return False
    if not (source := site.input().producer()):
        has_channels = len(site.shape()) > 2  # The converter may move those to the end.
        return not site.editor.options.quantized_io and _is_moved_into_floats(site.editor, site.output, has_channels)
    if source.op_type == "DequantizeLinear" or source.name in site.editor.cpu_reasons:
        return False
    results = [node.outputs[0] for node in site.output.consumers() if node.op_type == "DequantizeLinear"]
    uses = [(Site(site.editor, node), position) for value in results for node, position in value.uses()]
    is_norm = source.op_type.endswith("Normalization")
    if is_norm and any(reader.node.op_type == "Mul" and _has_a_weight(reader) for reader, _ in uses):
        return True
    is_rescaled = is_norm or (source.op_type == "Resize" and _narrows(Site(site.editor, source)))
    if is_rescaled and _is_moved_into_floats(site.editor, site.output, was_moved=True):
        return True
    is_for_layers = not any(value.is_graph_output() for value in results) and all(
        reader.node.op_type in LAYERS and not position and _is_quantized_node(reader) for reader, position in uses
    )
    return _reads_floats(Site(site.editor, source)) and not is_for_layers


def _saturate_first(site: Site) -> ir.Value | None:
    """Bound the floats just inside the range. QNN would drop wider bounds, and the converter any Clip."""
    if not (parameters := one_scale(site)):
        return None
    ends = np.clip(range_of(*parameters), -LARGEST_HALF, LARGEST_HALF).astype(np.float16)
    low, high = (number(site, each) for each in np.nextafter(ends, ends[::-1]))
    return site.again(site.step("Min", site.step("Max", site.input(), low), high), *site.inputs[1:])


# fmt: off
RULES = (
    Rule("needless Clip", "Clip Relu", "QNN drops it, and a change of scale around it too",
         _clips_nothing, lambda site: site.input(), is_fusion=True),
    Rule("needless Add", "Add", "QNN drops it, and then wraps around where the result should saturate",
         lambda site: site.quantizers, _without_zeros, is_fusion=True),
    Rule("Clip in 16 bits", "Clip", "QNN merges it into a layer, a sum or a product, and drops it",
         _clips_within_16_bits, lambda site: site.again(*site.behind_barriers([0]))),
    Rule("quantized Clip", "Clip", "QNN drops it after a layer if the result's range makes one bound needless",
         _clips_one_side, lambda site: clipped(site, site.input(), *_clips_one_side(site) or ())),
    Rule("moved to another scale", " ".join((*_MOVING, "Pad", "TopK")),
         "QNN can skip the change of scale, and its saturation too",
         _moves_to_another_scale, _move_then_rescale),
    Rule("quantized Concat", "Concat", "QNN gives the inputs the result's range, so that they no longer saturate",
         _unsaturated_inputs, _requantize_inputs),
    Rule("merged pair", " ".join(_MERGED_WITH), "QNN merges it with the node before it, which then no longer saturates",
         _merged_inputs, lambda site: _keep_apart(site, _merged_inputs(site))),
    Rule("saturated gate", "Mul", "QNN merges it with the Sigmoid before it, which then no longer saturates",
         _saturated_gates, lambda site: _keep_apart(site, _saturated_gates(site))),
    Rule("layer at another scale", " ".join(LAYERS), "QNN merges the change of scale into it, and does not saturate",
         _reads_a_rescaled_value, Site.after_a_barrier),
    Rule("product of a product", "MatMul", "QNN moves the zero point to the middle, which cuts one end off the range",
         _multiplies_by_a_centred_product, lambda site: _keep_apart(site, [1])),
    Rule("sum at another scale", "QuantizeLinear", "QNN merges it into the node before, which then no longer saturates",
         _widens_a_sum, lambda site: site.again(*site.behind_barriers([0]))),
    Rule("quantized from floats", "QuantizeLinear", "QNN skips it if floats follow, and its saturation too",
         _may_be_skipped, _saturate_first, is_optional=True, is_last=True),
)
# fmt: on
