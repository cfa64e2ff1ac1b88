"""Rules that leave nothing between an attention's two products but a mask and a Softmax, which QNN does in one pass."""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from ..editor import Editor
from ..graphs import RESHAPING_OPS, inputs_of, outputs_of, produced_by, shape_of
from .floats import in_half, number, scalar_of, shaped, times
from .masks import Masked, before_broadcast, is_over_rows, rows_in_view, within_half
from .rule import Rule, Site

# Queries that are scaled by less would lose digits in half precision.
_LEAST_SCALE = 1 / 64
# Up to this many queries, the heads that share their keys are faster as the rows of one product.
_MOST_STACKED_QUERIES = 64
_LONGEST_DEAD_CHAIN = 6
# With such a bias in its keys, wav2vec2 has scores of 18,000, whose steps in half precision are 16.
_LARGE_BIAS = 2


def _is_needed(value: ir.Value, steps: int = _LONGEST_DEAD_CHAIN) -> bool:
    """Whether it is read, and not just by nodes that earlier rewrites have left without a purpose."""
    later = (result for node in value.consumers() for result in node.outputs)
    return not steps or value.is_graph_output() or any(_is_needed(result, steps - 1) for result in later)


def _private_producer(site: Site, position: int, *ops: str) -> Site | None:
    """Return an input's producer if it is one of these ops, and works for this node alone."""
    value = site.input(position)
    others = (result for node in value.consumers() if node is not site.node for result in node.outputs)
    if value.is_graph_output() or any(map(_is_needed, others)):
        return None
    copy = site.producer(position, "Identity")
    return _private_producer(copy, 0, *ops) if copy else site.producer(position, *ops)


def _unscaled(site: Site, position: int) -> tuple[Site, int, float]:
    """Skip the constant factors in front of an input. Returns where they begin, and their product."""
    if step := _private_producer(site, position, "Mul", "Div"):
        is_quotient = step.node.op_type == "Div"
        for side in (0,) if is_quotient else (0, 1):
            if (factor := scalar_of(step.input(1 - side))) and step.shape(side) == step.output_shape:
                first, at, earlier = _unscaled(step, side)
                return first, at, earlier / factor if is_quotient else earlier * factor
    return site, position, 1


def _before_regrouping(value: ir.Value) -> ir.Value:
    """Skip the Reshapes that keep the matrices as they are."""
    while (node := produced_by(value, *RESHAPING_OPS)) and _matrix(inputs_of(node)[0]) == _matrix(value):
        value = inputs_of(node)[0]
    return value


def _matrix(value: ir.Value) -> tuple[int, ...]:
    return (shape_of(value) or ())[-2:]


def _before_transposing(value: ir.Value) -> ir.Value | None:
    if not (node := produced_by(_before_regrouping(value), "Transpose")):
        return None
    rank = len(shape_of(source := inputs_of(node)[0]) or ())
    return source if tuple(node.attributes.get_ints("perm", ())) == (*range(rank - 2), rank - 1, rank - 2) else None


def _before_repeating(value: ir.Value | None) -> tuple[ir.Value, int] | None:
    """Recognize heads that are each repeated for a group of queries. Returns them, and the size of a group."""
    if not value or not (node := produced_by(_before_regrouping(value), "Expand")):
        return None
    source, repeated = inputs_of(node)[0], shape_of(node.outputs[0]) or ()
    if len(repeated) != 5 or repeated[2] == 1 or shape_of(source) != (*repeated[:2], 1, *repeated[3:]):
        return None
    return _before_regrouping(source), repeated[2]


def _shared_heads(site: Site, queries: ir.Value, keys: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """Add the transposed keys and the values without their repeats, if both have some and the queries are few."""
    shapes = [shape_of(value) or () for value in (queries, keys, site.input(1))]
    if {shape[:-2] for shape in shapes} != {site.output_shape[:2]} or shapes[0][2] > _MOST_STACKED_QUERIES:
        return None
    shared_keys, shared_values = _before_repeating(_before_transposing(keys)), _before_repeating(site.input(1))
    if not shared_keys or not shared_values or shared_keys[1] != shared_values[1] or shapes[0][1] % shared_keys[1]:
        return None
    leading = shapes[0][0], shapes[0][1] // shared_keys[1]
    keys, values = (shaped(site, value, (*leading, *_matrix(value))) for value, _ in (shared_keys, shared_values))
    return site.step("Transpose", keys, perm=[0, 1, 3, 2]), values


def _product_by_groups(site: Site, left: ir.Value, right: ir.Value) -> ir.Value:
    """Multiply each head of `left` by the head of `right` that its group shares."""
    (batch, heads, rows, inner), (_, groups, _, columns) = shape_of(left) or (), shape_of(right) or ()
    stacked = site.reshape(left, (batch, groups, heads // groups * rows, inner))
    return site.reshape(site.step("MatMul", stacked, right), (batch, heads, rows, columns))


@dataclasses.dataclass(frozen=True)
class _Weights:
    """softmax(scale * queries @ keys + mask), with each row times its entry in `column`."""

    queries: ir.Value
    keys: ir.Value
    scale: float
    masked: Masked | None
    column: ir.Value | None
    has_costly_scale: bool

    @staticmethod
    def read_by(site: Site) -> "_Weights | None":
        column = None
        if (rows := _private_producer(site, 0, "Mul")) and rows.shape() == rows.output_shape:
            site, column = rows, rows.input(1)
            if rows.shape(1)[-1:] != (1,) or not rows.producer(1, "Where"):  # As the guard's rule leaves it.
                return None
        softmax = _private_producer(site, 0, "Softmax")
        if not softmax or not is_over_rows(softmax) or not in_half(softmax):
            return None
        masked = Masked.before(softmax) if _private_producer(softmax, 0, "Add", "Where") else None
        reader, position, after = _unscaled(*((masked.site, masked.position) if masked else (softmax, 0)))
        product = _private_producer(reader, position, "MatMul")
        if not product or min(len(product.shape()), len(product.shape(1))) < 2:
            return None
        (left, i, of_queries), (right, j, of_keys) = _unscaled(product, 0), _unscaled(product, 1)
        factors = after, of_queries, of_keys
        if math.prod(factors) < _LEAST_SCALE or not all(0 < factor <= 1 for factor in factors):
            return None
        # Without a mask in between, the Softmax takes a factor for nothing.
        is_costly = of_keys != 1 or (after != 1 and masked is not None and product.shape()[-1] < softmax.shape()[-1])
        return _Weights(left.input(i), right.input(j), math.prod(factors), masked, column, is_costly)


def _attend(site: Site) -> ir.Value | None:
    if len(site.shape(1)) < 2 or not in_half(site) or not (weights := _Weights.read_by(site)):
        return None
    queries, masked = weights.queries, weights.masked
    shared = _shared_heads(site, queries, weights.keys)
    is_idle, levels = masked and masked.sizes == {0}, masked and masked.can_level_a_row
    has_costly_mask = masked and (is_idle or masked.is_broadcast or masked.replaces)
    if not (shared or levels or has_costly_mask or weights.has_costly_scale or weights.column):
        return None

    term = masked.term(site) if masked and not is_idle else None
    if term and levels:
        # Half precision would keep a trace of the scores, so a hidden row gets none.
        term = within_half(site, term)
        queries = site.step("Mul", queries, times(site, rows_in_view(site, term), weights.scale))
    else:
        queries = times(site, queries, weights.scale)
    scores = _product_by_groups(site, queries, shared[0]) if shared else site.step("MatMul", queries, weights.keys)
    scores = site.step("Add", scores, term) if term else scores
    shares = site.step("Softmax", scores, axis=len(site.shape()) - 1)
    result = _product_by_groups(site, shares, shared[1]) if shared else site.again(shares, site.input(1))
    return site.step("Mul", result, weights.column) if weights.column else result


def _only_reader(value: ir.Value) -> ir.Node | None:
    return value.consumers()[0] if len(value.uses()) == 1 and not value.is_graph_output() else None


def _is_scaling(node: ir.Node, value: ir.Value) -> bool:
    return node.op_type in ("Div", "Mul") and node.inputs[0] is value and scalar_of(node.inputs[1]) is not None


def _ends_in_a_softmax(editor: Editor, scores: ir.Value) -> bool:
    """Whether nothing depends on a number that is added to a whole row."""
    while (node := _only_reader(scores)) and (node.op_type == "Add" or _is_scaling(node, scores)):
        scores = node.outputs[0]
    return bool(node and node.op_type == "Softmax" and is_over_rows(Site(editor, node)))


def _without_the_keys_bias(site: Site) -> ir.Value | None:
    """Drop a large bias that all keys share. It adds the same to each of a query's scores, and costs them digits."""
    position = int(site.array(1) is not None)
    bias, keys = site.array(position), site.output
    if bias is None or bias.ndim != 1 or site.shape(1 - position) != site.output_shape or abs(bias).max() < _LARGE_BIAS:
        return None
    shares = np.broadcast_to(bias, site.output_shape)
    while (node := _only_reader(keys)) and (node.op_type in ("Reshape", "Transpose") or _is_scaling(node, keys)):
        keys = node.outputs[0]
        moved = shares.transpose(node.attributes.get_ints("perm")) if node.op_type == "Transpose" else shares
        shares = moved.reshape(shape_of(keys) or -1)
    if not node or node.op_type != "MatMul" or node.inputs[1] is not keys or shares.ndim < 2:
        return None
    is_moot = np.all(shares == shares[..., :1]) and _ends_in_a_softmax(site.editor, node.outputs[0])
    return site.input(1 - position) if is_moot else None


def _with_the_bias(site: Site) -> ir.Value | None:
    """Merge a projection with its bias. onnxruntime does so too, except around an attention after a layer norm."""
    for position in (0, 1):
        product, bias = _private_producer(site, position, "MatMul"), site.input(1 - position)
        if not product or len(product.shape()) != 3 or len(product.shape(1)) != 2 or product.is_quantized:
            continue
        if product.input(1).is_initializer() and bias.is_initializer() and shape_of(bias) == product.shape(1)[1:]:
            rows = site.reshape(product.input(), (-1, product.shape()[-1]))
            return site.reshape(site.step("Gemm", rows, product.input(1), bias), site.output_shape)
    return None


def _is_plain_attention(site: Site) -> bool:
    """Whether it has no window, no cache of varying length, no short mask, and no scores among its results."""
    has_window = any(site.attributes.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    length = site.shape(1)[-2] + (site.shape(4)[-2] if site.has(4) else 0)
    has_odd_mask = site.has(3) and (site.shape(3)[-1:] != (length,) or site.dtype(3) not in (bool, site.dtype()))
    has_scores = any(value.name for value in site.node.outputs[3:])
    return in_half(site) and not (has_window or has_odd_mask or has_scores or site.has(6))


def _by_heads(site: Site, position: int) -> ir.Value:
    """Return the queries, keys or values with an axis for the heads, and after those from the cache."""
    value = site.input(position)
    if len(shape := site.shape(position)) == 3:
        heads = site.attributes["kv_num_heads" if position else "q_num_heads"]
        value = site.step("Transpose", site.reshape(value, (*shape[:2], heads, -1)), perm=[0, 2, 1, 3])
    return (
        site.step("Concat", site.input(position + 3), value, axis=2) if position and site.has(position + 3) else value
    )


def _repeated(site: Site, value: ir.Value, heads: int) -> ir.Value:
    batch, groups, *matrix = shape_of(value) or ()
    if groups == heads:
        return value
    apart = site.reshape(value, (batch, groups, 1, *matrix))
    repeats = site.step("Expand", apart, site.constant((batch, groups, heads // groups, *matrix)))
    return site.reshape(repeats, (batch, heads, *matrix))


def _mask_of(site: Site, rows: int, columns: int) -> ir.Value | None:
    mask = before_broadcast(site.input(3)) if site.has(3) else None
    if mask and site.dtype(3).kind == "b":
        mask = site.step("Where", mask, number(site, 0), number(site, -math.inf))
    if not site.attributes.get("is_causal"):
        return mask
    is_earlier = np.tri(rows, columns, site.shape(4)[-2] if site.has(4) else 0, bool)
    causal = site.constant(np.where(is_earlier, 0, -math.inf), site.dtype())
    return site.step("Add", mask, causal) if mask else causal


def _spell_out(site: Site) -> list[ir.Value]:
    """Write an Attention as torch's exporter would, which the other rules then make fast."""
    queries, keys, values = (_by_heads(site, position) for position in range(3))
    _, heads, rows, depth = shape_of(queries) or ()
    transposed = site.step("Transpose", _repeated(site, keys, heads), perm=[0, 1, 3, 2])
    scores = site.step("MatMul", times(site, queries, site.attributes.get("scale", depth**-0.5)), transposed)
    if (cap := site.attributes.get("softcap", 0)) > 0:
        scores = times(site, site.step("Tanh", times(site, scores, 1 / cap)), cap)
    mask = _mask_of(site, rows, _matrix(keys)[0])
    weights = site.step("Softmax", site.step("Add", scores, mask) if mask else scores, axis=-1)
    if mask:
        weights = site.step("Where", site.step("IsNaN", weights), number(site, 0), weights)
    result = site.step("MatMul", weights, _repeated(site, values, heads))
    if len(site.output_shape) == 3:
        result = site.reshape(site.step("Transpose", result, perm=[0, 2, 1, 3]), site.output_shape)
    wanted = outputs_of(site.node)
    return [new for new, old in zip((result, keys, values), site.node.outputs, strict=False) if old in wanted]


# fmt: off
RULES = (
    Rule("Attention spelled out", "Attention", "the converter refuses bools, and gives a hidden row no zeros",
         _is_plain_attention, _spell_out, is_fusion=True),
    Rule("attention", "MatMul", "each further step is a pass over all the scores",
         rewrite=_attend, is_fusion=True),
    Rule("bias of the keys", "Add", "it can make the scores too large for half precision to tell apart",
         in_half, _without_the_keys_bias, is_fusion=True),
    Rule("bias of a projection", "Add", "a product adds its bias for nothing",
         lambda site: site.opset >= 7 and in_half(site), _with_the_bias, is_fusion=True),
)
# fmt: on
