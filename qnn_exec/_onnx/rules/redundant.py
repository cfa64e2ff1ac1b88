"""Drops the nodes that change nothing. QNN drops them too, and the other rules must see the neighbours that it sees."""

import math

import numpy as np
import onnx_ir as ir

from ..graphs import RESHAPING_OPS
from .floats import bounds_of, reduced_axes, scalar_of, shaped
from .padding import pad_widths
from .rule import Rule, Site

_COPYING = f"{' '.join(RESHAPING_OPS)} Cast Concat Expand Pad Resize Slice Split Tile Transpose"
_OF_ANY_NUMBER = "Max Mean Min Sum"
_REDUCING = "GlobalAveragePool GlobalMaxPool ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum"


def _copies(site: Site) -> bool:
    if (site.shape(), site.dtype()) != (site.output_shape, site.output_dtype):
        return False
    match site.node.op_type:
        case "Identity":
            return False
        case "Pad":
            return (widths := pad_widths(site)) is not None and not widths.any()
        case "Resize":
            scales = site.array(1 if len(site.inputs) == 2 else 2)
            is_whole = site.has(3) or (scales is not None and bool(np.all(scales == 1)))
            mode = site.attributes.get("coordinate_transformation_mode", "")
            return is_whole and not mode.startswith("tf_") and "keep_aspect_ratio_policy" not in site.attributes
        case "Slice":
            return not site.has(4) or ((steps := site.array(4)) is not None and bool(np.all(steps > 0)))
        case "Transpose":
            return list(site.attributes.get("perm") or range(len(site.shape()))[::-1]) == [*range(len(site.shape()))]
        case "Concat" | "Max" | "Mean" | "Min" | "Sum":
            return len(site.inputs) == 1
    return True


def _reshaped(site: Site) -> ir.Value:
    result = shaped(site, site.input(), site.output_shape)
    return site.requantized(result) if site.quantizers and result is not site.input() else result


def _only_value(site: Site) -> float | None:
    """Return the constant of a Max or a Min, if its other operand never lies beyond that."""
    for position in (0, 1) if len(site.inputs) == 2 else ():
        bound, (low, high) = scalar_of(site.input(position)), bounds_of(site.input(1 - position))
        if bound is not None and (high <= bound if site.node.op_type == "Max" else low >= bound):
            return bound
    return None


# fmt: off
RULES = (
    Rule("copy", f"{_COPYING} {_OF_ANY_NUMBER}", "QNN drops it, and a change of scale around it too",
         _copies, lambda site: site.input(), is_fusion=True),
    Rule("reduction of one element", _REDUCING, "QNN computes other values where there is nothing to reduce",
         lambda site: math.prod(site.shape()) == math.prod(site.output_shape), _reshaped, is_fusion=True),
    Rule("TopK of one element", "TopK", "QNN takes minutes to compile it for many rows",
         lambda site: site.shape()[site.attributes.get("axis", -1)] == 1 and site.shape() == site.output_shape,
         lambda site: [site.input(), site.constant(np.zeros(site.shape()))], is_fusion=True),
    Rule("reduction over no axes", "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare",
         "the converter reduces over all of them", lambda site: reduced_axes(site) == ()),
    Rule("Mul by zero", "Mul", "QNN crashes on it after a Transpose of five axes",
         lambda site: len(site.output_shape) > 4 and (0, 0) in map(bounds_of, site.inputs),
         lambda site: site.constant(np.zeros(site.output_shape), site.output_dtype)),
    Rule("bounds that cross", "Max Min", "QNN merges them into one Clip, which then fails",
         lambda site: _only_value(site) is not None,
         lambda site: site.constant(np.full(site.output_shape, _only_value(site)), site.output_dtype)),
)
# fmt: on
