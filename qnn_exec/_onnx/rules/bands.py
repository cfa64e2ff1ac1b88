"""Rules that give elementwise work a shape that fills the NPU's tiles: eight bands of rows, and a long last axis."""

import math

import numpy as np
import onnx_ir as ir

from ..editor import array_of
from ..evaluator import is_small_weight
from ..graphs import QUANTIZING, inputs_of, produced_by, shape_of
from .floats import in_half, scalar_of, shaped
from .masks import is_over_rows
from .rule import Rule, Site

_MOST_CHANNELS, _LEAST_PIXELS = 4, 64 * 64
_TILE_ROWS = 8
_LEAST_ROWS, _LEAST_SIZE = 64, 2**15
_NORMALIZING = ("Add", "Cast", "Div", "Mul", "Sub")
_MOST_STEPS_TO_A_CONV = 6
_CHANNELS_FIRST = (0, 3, 1, 2)


def _before_reshaping(value: ir.Value) -> ir.Value:
    reshape = produced_by(value, "Reshape")
    return inputs_of(reshape)[0] if reshape else value


def _leads_to_a_conv(node: ir.Node, steps: int = _MOST_STEPS_TO_A_CONV) -> bool:
    if node.op_type not in (*_NORMALIZING, "Transpose") or not steps:
        return node.op_type == "Conv"
    return any(_leads_to_a_conv(later, steps - 1) for later in node.successors())


def _by_whole_rows(site: Site) -> ir.Value | None:
    """Cast or normalize an image whose few channels come last, where they would leave most of each vector empty."""
    operands = list(filter(None, site.inputs))
    variable = [value for value in operands if not is_small_weight(value)]
    if len(variable) != 1 or len(site.output_shape) != 4 or shape_of(variable[0]) != site.output_shape:
        return None
    neighbours = {node.op_type for node in (*site.node.predecessors(), *site.node.successors())}
    if site.output_dtype.name not in ("float16", "float32") or neighbours.intersection(QUANTIZING):
        return None
    # onnxruntime would move such a Transpose past this node.
    moved = produced_by(variable[0], "Transpose")
    is_moved = moved is not None and tuple(moved.attributes.get_ints("perm", ())) == _CHANNELS_FIRST
    image = inputs_of(moved)[0] if moved and is_moved else variable[0]
    batch, height, width, channels = shape = shape_of(image) or ()
    if not 1 < channels <= _MOST_CHANNELS or height * width < _LEAST_PIXELS:
        return None

    bands = math.gcd(height, _TILE_ROWS)
    for position, value in enumerate(operands):
        if (array := array_of(value)) is None:
            operands[position] = shaped(
                site, _before_reshaping(image), (batch, bands, height // bands, width * channels)
            )
        elif array.size > 1:
            if array.size != channels or array.shape[-3 if is_moved else -1 :] != (channels, *[1, 1] * is_moved):
                return None
            operands[position] = site.constant(np.tile(array.ravel(), width), array.dtype)
    result = site.reshape(site.again(*operands), shape)
    return site.step("Transpose", result, perm=_CHANNELS_FIRST) if is_moved else result


def _takes_many_steps(site: Site) -> bool:
    """Whether the rules for right numbers would make it a chain of steps, over a large matrix."""
    shape, op = site.output_shape, site.node.op_type
    if len(shape) not in (2, 3) or math.prod(shape) < _LEAST_SIZE or site.is_quantized or not in_half(site):
        return False
    if (rows := math.prod(shape[:-1])) < _LEAST_ROWS or rows % _TILE_ROWS or site.shape() != shape:
        return False
    if op == "LogSoftmax":
        return is_over_rows(site)
    if op == "Pow":
        return scalar_of(site.input(1)) is None and site.shape(1) in (shape, shape[-1:], ())
    if op == "Div":
        return site.shape(1) == shape and not site.editor.is_constant(site.input(1)) and not site.producer(1, "Sqrt")
    return True


def _in_bands(site: Site) -> ir.Value:
    shape, given = site.output_shape, filter(None, site.inputs)
    operands = [
        site.reshape(each, (1, _TILE_ROWS, -1, shape[-1])) if shape_of(each) == shape else each for each in given
    ]
    return site.reshape(site.again(*operands, **({"axis": 3} if site.node.op_type == "LogSoftmax" else {})), shape)


# fmt: off
RULES = (
    Rule("pixels", " ".join(_NORMALIZING), "a few channels fill little of a vector",
         lambda site: site.opset >= 7 and _leads_to_a_conv(site.node), _by_whole_rows, is_fusion=True),
    Rule("many steps", "Div LogSoftmax Pow Softplus", "a matrix fills one row of each tile",
         _takes_many_steps, _in_bands, is_fusion=True),
)
# fmt: on
