"""What the rules for quantized nodes have in common: a tensor's scale, zero point and range."""

from typing import Any

import numpy as np

from .rule import Site

ELEMENTWISE = "Add Sub Mul Div Max Min Sum Mean Where Equal Less LessOrEqual Greater GreaterOrEqual"
# With its zero point.
Scale = tuple[float, np.integer[Any]]


def one_scale(quantizing: Site | None) -> Scale | None:
    """Return the scale and the zero point of a whole tensor, if they are known."""
    if not quantizing or (scale := quantizing.array(1)) is None or scale.size != 1:
        return None
    stored = quantizing.output_dtype if quantizing.node.op_type == "QuantizeLinear" else quantizing.dtype()
    zero_point = quantizing.array(2) if quantizing.has(2) else np.zeros(1, stored)
    return None if zero_point is None or stored.kind not in "iu" else (scale.item(), zero_point.flat[0])


def scales_around(site: Site) -> tuple[Scale | None, Scale | None]:
    """Return the quantization of a node's first input, and that of its result."""
    return one_scale(site.producer(0, "DequantizeLinear")), one_scale(next(iter(site.quantizers), None))


def range_of(scale: float, zero_point: np.integer[Any]) -> tuple[float, float]:
    limits = np.iinfo(zero_point.dtype)
    return (limits.min - int(zero_point)) * scale, (limits.max - int(zero_point)) * scale


def unsigned(zero_point: np.integer[Any]) -> np.integer[Any]:
    """Return the zero point that gives the same range in unsigned integers."""
    stored = np.uint8 if zero_point.itemsize == 1 else np.uint16
    return stored(int(zero_point) - np.iinfo(zero_point.dtype).min)
