"""What the rules for floats have in common: the limits of half precision, and what is known of a value ahead."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..editor import array_of
from ..evaluator import is_small
from ..graphs import LAYERS, RESHAPING_OPS, produced_by, shape_of
from .ranks import reduced
from .rule import Site

# These only pick from their first input.
PICKING_OPS = (*RESHAPING_OPS, "Expand", "Gather", "Slice", "Split", "Tile", "Transpose")
# Other ops are computed in floats even between quantization steps: the converter lacks them, or they are rare.
IN_INTEGERS = {
    *LAYERS, *PICKING_OPS, "Abs", "Add", "ArgMax", "ArgMin", "AveragePool", "BatchNormalization", "Clip", "Concat",
    "Cos", "CumSum", "DepthToSpace", "Div", "Einsum", "Elu", "Equal", "Exp", "Gelu", "GlobalAveragePool",
    "GlobalMaxPool", "Greater", "GreaterOrEqual", "GridSample", "GroupNormalization", "HardSigmoid", "HardSwish",
    "InstanceNormalization", "LSTM", "LayerNormalization", "LeakyRelu", "Less", "LessOrEqual", "Log",
    "LpNormalization", "Max", "MaxPool", "Min", "Mul", "Neg", "PRelu", "Pad", "Pow", "QuantizeLinear",
    "RMSNormalization", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Resize", "ScatterElements",
    "ScatterND", "Sigmoid", "SimplifiedLayerNormalization", "Sin", "Softmax", "Softplus", "SpaceToDepth", "Sqrt", "Sub",
    "Sum", "Tanh", "TopK", "Where",
}  # fmt: skip

Bounds = tuple[float, float]
_UNBOUNDED = (-math.inf, math.inf)
_FIXED_BOUNDS = {
    **dict.fromkeys(("Cos", "Erf", "LpNormalization", "Sign", "Sin", "Tanh"), (-1.0, 1.0)),
    **dict.fromkeys(("HardSigmoid", "Sigmoid", "Softmax"), (0.0, 1.0)),
    **dict.fromkeys(("Exp", "ReduceL2", "Softplus", "Sqrt"), (0.0, math.inf)),
}
_KEEPING_BOUNDS = {*PICKING_OPS, "ReduceMax", "ReduceMean", "ReduceMin"}
_MOST_STEPS_BACK = 6
_MOST_AXES = 4  # Of QNN's norms.


def in_half(site: Site) -> bool:
    """Whether the NPU would compute the node in half precision. Between quantization steps, it uses integers."""
    readers = {node.op_type for node in site.output.consumers()}
    is_quantized = readers == {"QuantizeLinear"} and any(produced_by(v, "DequantizeLinear") for v in site.inputs)
    is_quantized &= site.node.op_type in IN_INTEGERS or not site.editor.has_floats
    return site.dtype().name in ("float16", "float32") and not is_quantized and not site.editor.is_to_be_quantized


def scalar_of(value: ir.Value | None) -> float | None:
    """Return a weight's value if it has just one."""
    array = array_of(value) if value and is_small(value) else None
    return float(array.item()) if array is not None and array.size == 1 else None


def bounds_of(value: ir.Value | None, steps_back: int = _MOST_STEPS_BACK) -> Bounds:
    """Return the least and the greatest that a value can be, as far as the few nodes before it tell."""
    if value and is_small(value) and (array := array_of(value)) is not None and array.size:
        return float(array.min()), float(array.max())
    if not value or not steps_back or not (node := value.producer()) or node.domain or not node.inputs:
        return _UNBOUNDED
    if node.op_type in _FIXED_BOUNDS:
        return _FIXED_BOUNDS[node.op_type]
    (low, high), *others = (bounds_of(each, steps_back - 1) for each in node.inputs[:3])
    least_size, most_size = max(low, -high, 0), max(-low, high)
    match node.op_type, others:
        case "Abs", _:
            return least_size, most_size
        case "Neg", _:
            return -high, -low
        case "Relu", _:
            return max(low, 0), max(high, 0)
        case "Add", [other]:
            return low + other[0], high + other[1]
        case "Sub", [other]:
            return low - other[1], high - other[0]
        case "Mul", _ if node.inputs[0] is node.inputs[1]:
            return least_size * least_size, most_size * most_size
        case "Mul", [other]:
            corners = [a * b if a and b else 0 for a in (low, high) for b in other]
            return min(corners), max(corners)
        case "Max", [other]:
            return max(low, other[0]), max(high, other[1])
        case "Min", [other]:
            return min(low, other[0]), min(high, other[1])
        case "Clip", [floor, *rest]:
            floor = floor if node.inputs[1] else (-math.inf, -math.inf)
            ceiling = rest[0] if rest and node.inputs[2] else (math.inf, math.inf)
            return min(max(low, floor[0]), ceiling[0]), min(max(high, floor[1]), ceiling[1])
    return (low, high) if node.op_type in _KEEPING_BOUNDS else _UNBOUNDED


def can_exceed(value: ir.Value, size: float) -> bool:
    """Whether a value can be further from zero than this."""
    return max(map(abs, bounds_of(value))) > size


def number(site: Site, value: float) -> ir.Value:
    """Add a constant of the first input's type."""
    return site.constant(value, site.dtype())


def times(site: Site, value: ir.Value, factor: float) -> ir.Value:
    return value if math.isclose(factor, 1) else site.step("Mul", value, number(site, factor))


def clipped(site: Site, value: ir.Value, low: float, high: float) -> ir.Value:
    if site.opset < 11:
        return site.step("Clip", value, min=float(low), max=float(high))
    return site.step("Clip", value, number(site, low), number(site, high))


def reduced_axes(site: Site) -> tuple[int, ...] | None:
    """Return the axes that a reduction works on, in order and counted from the front, or None if they vary."""
    axes, rank = site.array(1) if site.has(1) else site.attributes.get("axes", ()), len(site.shape())
    if axes is None or not rank:
        return None
    if not len(axes):
        return () if site.attributes.get("noop_with_empty_axes") else tuple(range(rank))
    return tuple(sorted({int(axis) % rank for axis in axes}))


def reduce_rows(site: Site, op: str, rows: ir.Value) -> ir.Value:
    """Add a reduction of the last axis, which stays as an axis of one."""
    return reduced(site, op, rows, len(shape_of(rows) or ()) - 1)


def shaped(site: Site, value: ir.Value, shape: Sequence[int]) -> ir.Value:
    """Reshape a value, unless it has that shape."""
    return value if shape_of(value) == tuple(shape) else site.reshape(value, shape)


class Rows:
    """A tensor with some of its axes merged into the last one, which is where QNN's norms and MatMul work."""

    def __init__(self, site: Site, value: ir.Value, axes: Sequence[int]) -> None:
        shape = shape_of(value) or ()
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        self._site, self._order = site, [*kept, *axes]
        self._moved_shape = [shape[axis] for axis in self._order]
        self.length = math.prod(shape[axis] for axis in axes)
        leading = self._moved_shape[: len(kept)]
        leading = leading if 0 < len(kept) < _MOST_AXES else [math.prod(leading)]
        self.value = shaped(site, self._transposed(value, self._order), [*leading, self.length])

    def _transposed(self, value: ir.Value, order: list[int]) -> ir.Value:
        return value if order == sorted(order) else self._site.step("Transpose", value, perm=order)

    def restore(self, rows: ir.Value) -> ir.Value:
        """Give a result of the rows' shape the axes that the tensor had."""
        return self._transposed(shaped(self._site, rows, self._moved_shape), np.argsort(self._order).tolist())
