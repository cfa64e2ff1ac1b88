"""Rules for exponentials, and for the activations that are built on them."""

import math

import numpy as np
import onnx_ir as ir

from ..graphs import RESHAPING_OPS
from .floats import Rows, can_exceed, clipped, in_half, number, reduce_rows, reduced_axes, scalar_of, shaped, times
from .ranges import LARGEST_HALF
from .rule import Rule, Site

# QNN's exponential wraps around where float32's exponent ends. Within this, a form is as right on the CPU.
LARGEST_EXPONENT = 87
# Half precision holds the sum of this many numbers up to one.
_MOST_TERMS = 60000
# The arc tangent is within 1e-4 of its limit from here on.
_LARGEST_TANGENT = 16384
# log(1 + x) / x, from the highest power down. It gives the logarithm to within 1e-4 for x from 0 to 1.
_LOG1P = (-0.0587527, 0.2256685, -0.4712839, 0.9974442)
_GELU_STEPS = ("Add", "Div", "Erf", "Gelu", "Max", "Mul")


def _clip_first(name: str, reason: str, limit: float) -> Rule:
    return Rule(
        name,
        name,
        reason,
        lambda site: in_half(site) and can_exceed(site.input(), limit),
        lambda site: site.again(clipped(site, site.input(), -limit, limit)),
    )


def _clip_by_max_and_min(site: Site) -> ir.Value:
    result, shape = site.input(), () if site.opset >= 8 else site.shape()  # Before that, nothing is broadcast.
    for op, name in (("Max", "min"), ("Min", "max")):
        if abs(bound := site.attributes.get(name, math.inf)) <= LARGEST_HALF:
            result = site.step(op, result, site.constant(np.full(shape, bound), site.dtype()))
    return result


def _softplus_by_polynomial(site: Site) -> ir.Value:
    small = site.step("Exp", site.step("Neg", site.step("Abs", site.input())))
    bend = site.step("Mul", small, number(site, -_LOG1P[0]))
    for coefficient in _LOG1P[1:]:
        bend = site.step("Mul", small, site.step("Add", bend, number(site, -coefficient)))
    # QNN would merge an Add with the Tanh of a Mish, which it then computes more coarsely.
    return site.step("Sub", site.step("Relu", site.input()), bend)


def after_a_gelu(layer: ir.Node) -> set[ir.Node] | None:
    """Return the nodes that read the GELU of a layer's result, be that one node or spelled out. None if it has none."""
    seen, waiting = set[ir.Node](), list(layer.successors())
    while waiting:
        if (node := waiting.pop()) not in seen and node.op_type in _GELU_STEPS:
            waiting += node.successors()
        seen.add(node)
    is_gelu = any(node.op_type in ("Erf", "Gelu") for node in seen)
    return {node for node in seen if node.op_type not in _GELU_STEPS} if is_gelu else None


def _starts_a_stack_of_gelus(layer: ir.Node, count: int = 2) -> bool:
    """Whether GELUs and convolutions follow it in turns, with no norm between them."""
    later = (node for node in after_a_gelu(layer) or () if node.op_type == "Conv")
    return any(count == 1 or _starts_a_stack_of_gelus(node, count - 1) for node in later)


def _is_unusual_hard_sigmoid(site: Site) -> bool:
    """Whether it is anything but MobileNet's, which QNN gets right after a plain layer."""
    is_of_hard_swish = np.allclose([site.attributes.get("alpha", 0.2), site.attributes.get("beta", 0.5)], [1 / 6, 0.5])
    return in_half(site) and bool(not is_of_hard_swish or site.producer(0, "ConvTranspose", "Reshape", "Transpose"))


def _hard_sigmoid_spelled_out(site: Site) -> ir.Value:
    alpha, beta = site.attributes.get("alpha", 0.2), site.attributes.get("beta", 0.5)
    source = site.barrier(site.input())  # So that QNN merges nothing into the layer before.
    return clipped(site, site.step("Add", times(site, source, alpha), number(site, beta)), 0, 1)


def _has_a_slope_for_each_element(site: Site) -> bool:
    product = site.first_of(*RESHAPING_OPS).producer(0, "Gemm", "MatMul")
    is_by_row = math.prod(site.shape(1)) > 1 == site.shape(1)[-1] and product is not None
    return in_half(site) and (is_by_row or sum(extent > 1 for extent in site.shape(1)) > 1)


def _prelu_spelled_out(site: Site) -> ir.Value:
    below_zero = site.step("Mul", site.step("Min", site.input(), number(site, 0)), site.input(1))
    return site.step("Add", site.step("Relu", site.input()), below_zero)


def _negative_factor(site: Site) -> tuple[Site, int] | None:
    """Return a Mul or Div in front of the node that has a negative constant, and that constant's position."""
    if product := site.producer(0, "Mul", "Div"):
        for position, factor in enumerate(map(product.array, (0, 1))):
            if factor is not None and factor.size == 1 and factor < 0:
                return product, position
    return None


def _negate_first(site: Site) -> ir.Value | None:
    if not (found := _negative_factor(site)):
        return None
    product, position = found
    factor = site.constant(-np.asarray(product.array(position)), site.dtype())
    other = site.step("Neg", product.input(1 - position))
    return site.again(site.step(product.node.op_type, *((other, factor) if position else (factor, other))))


def _softmax_axes(site: Site) -> range:
    rank = len(site.shape())
    axis = site.attributes.get("axis", -1 if site.opset >= 13 else 1) % rank
    return range(axis, axis + 1 if site.opset >= 13 else rank)


def _is_scaled_across_rows(site: Site) -> bool:
    product = site.producer(0, "Mul", "Div") if _softmax_axes(site)[-1] < len(site.shape()) - 1 else None
    return product is not None and any(scalar_of(value) for value in product.inputs)


def _certainty(site: Site) -> ir.Value:
    result = float(site.node.op_type == "Softmax")
    # An IsNaN can stay on the NPU only after a Softmax, so it must be folded away.
    if site.is_quantized or any(node.op_type == "IsNaN" for node in site.output.consumers()):
        return site.constant(np.full(site.shape(), result), site.dtype())
    # QNN has faults of its own where a layer's data is a constant.
    return site.step("Add", site.step("Sub", site.input(), site.input()), number(site, result))


def _log_sum_exp(site: Site, rows: Rows) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return each row's greatest value, the rows less that value, and the log of the sum of their exponentials."""
    peak = reduce_rows(site, "ReduceMax", rows.value)
    below = site.step("Sub", rows.value, peak)
    shrink = math.ceil(rows.length / _MOST_TERMS)
    total = site.step("Log", reduce_rows(site, "ReduceSum", times(site, site.step("Exp", below), 1 / shrink)))
    return peak, below, site.step("Add", total, number(site, math.log(shrink))) if shrink > 1 else total


def _log_softmax_from_the_peak(site: Site) -> ir.Value:
    rows = Rows(site, site.input(), _softmax_axes(site))
    _, below, total = _log_sum_exp(site, rows)
    return rows.restore(site.step("Sub", below, total))


def _log_sum_exp_from_the_peak(site: Site) -> ir.Value:
    peak, _, total = _log_sum_exp(site, Rows(site, site.input(), reduced_axes(site) or ()))
    return shaped(site, site.step("Add", peak, total), site.output_shape)


def _probabilities(site: Site) -> Site | None:
    producer = site.producer(0, "Sigmoid", "Softmax")
    return producer if producer and in_half(producer) else None


def _log_in_one_step(site: Site) -> ir.Value | None:
    if not (producer := _probabilities(site)):
        return None
    if producer.node.op_type == "Softmax":
        return site.step("LogSoftmax", producer.input(), **producer.attributes)
    return site.step("Neg", site.step("Softplus", site.step("Neg", producer.input())))


# fmt: off
RULES = (
    Rule("Clip by attributes", "Clip", "the converter ignores the bounds before opset 11",
         lambda site: site.attributes, _clip_by_max_and_min),
    _clip_first("Exp", "QNN's result wraps around for arguments beyond 88", LARGEST_EXPONENT),
    _clip_first("Atan", "QNN's result overflows for arguments beyond 32768", _LARGEST_TANGENT),
    Rule("stack of GELUs", "Conv", "a GELU that QNN merges into a layer has a bias of 0.003, which the next sums up",
         lambda site: in_half(site) and _starts_a_stack_of_gelus(site.node),
         lambda site: site.barrier(site.again()), is_fusion=True),
    Rule("HardSwish in two", "Mul", "the converter makes x * HardSigmoid(x) into x * HardSwish(x)",
         lambda site: site.producer(1, "HardSigmoid"), lambda site: site.again(*reversed(site.inputs))),
    Rule("HardSigmoid", "HardSigmoid", "the converter's own steps for it go wrong after some layers",
         _is_unusual_hard_sigmoid, _hard_sigmoid_spelled_out),
    Rule("PRelu", "PRelu", "QNN merges it into the layer before it, with one slope for each channel",
         _has_a_slope_for_each_element, _prelu_spelled_out),
    Rule("Mish", "Mish", "the converter lacks it",
         rewrite=lambda site: site.step("Mul", site.input(), site.step("Tanh", site.step("Softplus", site.input())))),
    Rule("Softplus", "Softplus", "QNN's approximation is up to 9% off",
         lambda site: not site.quantizers, _softplus_by_polynomial),
    Rule("Softmax of one", "Softmax LogSoftmax", "QNN can give any value along an axis of one element",
         lambda site: all(site.shape()[axis] == 1 for axis in _softmax_axes(site)), _certainty, is_fusion=True),
    Rule("Softmax", "Softmax", "QNN takes a factor in front of it for its own scale, even a negative one",
         _negative_factor, _negate_first),
    Rule("scaled Softmax", "Softmax", "QNN fails if it takes a factor for its own scale along another axis",
         _is_scaled_across_rows, Site.after_a_barrier),
    Rule("LogSoftmax", "LogSoftmax", "QNN shifts a row that has 65 values, or one far below the greatest",
         in_half, _log_softmax_from_the_peak),
    Rule("ReduceLogSumExp", "ReduceLogSumExp", "QNN's exponentials wrap around, and their sum can overflow",
         lambda site: in_half(site) and reduced_axes(site), _log_sum_exp_from_the_peak),
    Rule("Log of a probability", "Log", "a small probability is zero in half precision",
         _probabilities, _log_in_one_step, is_fusion=True),
)
# fmt: on
