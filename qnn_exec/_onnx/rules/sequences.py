"""Rules that fold a long sequence into several rows around a 1-D convolution.

The NPU works on tiles of eight rows. QNN folds a plain convolution by itself, but computes a GELU, a strided or a
depthwise convolution on one row, at up to ten times the cost.
"""

import onnx_ir as ir

from ..graphs import inputs_of, produced_by, shape_of
from .activations import after_a_gelu
from .floats import in_half, scalar_of
from .indexing import sliced
from .padding import JOINED_ROWS, padded
from .rule import Rule, Site

_ROWS = 8
# Below these, the folding costs more than it saves.
_LEAST_LENGTH, _LEAST_DEPTHWISE_LENGTH = 256, 500
_LEAST_STRIDED_CHANNELS, _LEAST_GELU_SIZE = 256, 64000
_ELEMENTWISE = "Add Div Erf Gelu LeakyRelu Max Mul Relu Sigmoid Tanh"


def _first(site: Site, attribute: str) -> int:
    return int((site.attributes.get(attribute) or [1])[0])


def _is_slow_on_one_row(site: Site) -> bool:
    if len(site.shape()) != 3 or site.is_quantized or not in_half(site):
        return False
    _, channels, length = site.output_shape
    if length < _LEAST_LENGTH or site.attributes.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return False
    if site.attributes.get("group", 1) > 1:
        return site.shape(1)[1] == 1 and length >= _LEAST_DEPTHWISE_LENGTH
    is_strided = _first(site, "strides") > 1 and channels >= _LEAST_STRIDED_CHANNELS
    return is_strided or (after_a_gelu(site.node) is not None and channels * length >= _LEAST_GELU_SIZE)


def _unfolded(site: Site, rows: ir.Value) -> ir.Value:
    *leading, length = site.output_shape
    joined = site.reshape(rows, (*leading, -1))
    joined.meta[JOINED_ROWS] = True
    return sliced(site, joined, {2: slice(0, length, 1)})


def _convolve_in_rows(site: Site) -> ir.Value | None:
    """Cut the padded input into rows, and continue each with as much of the next as its last windows reach."""
    (batch, channels, length), (filters, depth, size) = site.shape(), site.shape(1)
    stride, dilation = _first(site, "strides"), _first(site, "dilations")
    width, overlap = -(-site.output_shape[2] // _ROWS) * stride, (size - 1) * dilation + 1 - stride
    before = (site.attributes.get("pads") or [0])[0]
    if overlap > width or (after := (_ROWS + 1) * width - length - before) < 0:
        return None
    grid = site.reshape(padded(site, [0, 0, before, 0, 0, after], "constant"), (batch, channels, _ROWS + 1, width))
    rows = sliced(site, grid, {2: slice(0, _ROWS, 1)})
    if overlap > 0:
        continued = sliced(site, grid, {2: slice(1, _ROWS + 1, 1), 3: slice(0, overlap, 1)})
        rows = site.step("Concat", rows, continued, axis=3)
    weights = site.reshape(site.input(1), (filters, depth, 1, size))
    geometry = {"strides": [1, stride], "dilations": [1, dilation], "group": site.attributes.get("group", 1)}
    return _unfolded(site, site.step("Conv", rows, weights, *site.inputs[2:], **geometry))


def _before_unfolding(site: Site, value: ir.Value) -> ir.Value | None:
    """Return the rows that a value of the node's own shape was unfolded from."""
    cut = produced_by(value, "Slice")
    joining = produced_by(inputs_of(cut)[0] if cut else value, "Reshape")  # A Slice of everything has been dropped.
    if not joining or (cut and site.editor.origin_of(cut) is not site.editor.origin_of(joining)):
        return None  # The model's own Slice and Reshape are two nodes of the source.
    rows = inputs_of(joining)[0]
    is_folded = shape_of(value) == site.output_shape and (shape_of(rows) or ())[:3] == (*site.output_shape[:2], _ROWS)
    return rows if is_folded else None


def _before_the_unfolding(site: Site) -> ir.Value | None:
    """Apply an activation, or a step of one, to a convolution's rows."""
    if len(site.output_shape) != 3:
        return None
    given = list(filter(None, site.inputs))
    operands = [value if scalar_of(value) is not None else _before_unfolding(site, value) for value in given]
    return _unfolded(site, site.again(*operands)) if all(operands) else None


# fmt: off
RULES = (
    Rule("long 1-D Conv", "Conv", "one row fills an eighth of each tile",
         _is_slow_on_one_row, _convolve_in_rows, is_fusion=True),
    Rule("activation of folded rows", _ELEMENTWISE, "one row fills an eighth of each tile",
         rewrite=_before_the_unfolding, is_fusion=True),
)
# fmt: on
