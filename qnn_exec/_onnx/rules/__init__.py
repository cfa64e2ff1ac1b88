"""The rules that turn nodes into forms which QNN gets right, with a file for each family of them.

A rule is one row in its file's `RULES`. The faults were seen with QNN 2.51 on x86-64, and each has a test case.
"""

from collections.abc import Sequence

import onnx_ir as ir

from ..editor import Editor, Origin
from ..graphs import inputs_of, name_of
from . import (
    activations,
    angles,
    arithmetic,
    attention,
    bands,
    casts,
    convolutions,
    elementwise,
    indexing,
    layouts,
    masks,
    merging,
    noise,
    norms,
    padding,
    pools,
    powers,
    quantized,
    ranges,
    ranks,
    redundant,
    resizing,
    rounding,
    saturation,
    searches,
    sequences,
    shapes,
    stored,
)
from .rule import Rule, Site

# Of the rules that apply to a node, the first one counts. A fusion that finds no pattern does not.
_FAMILIES = (
    shapes, redundant, ranges, noise, rounding, stored, merging, ranks, quantized, saturation, casts, arithmetic, norms,
    angles, powers, activations, indexing, searches, layouts, padding, pools, convolutions, resizing, masks, attention,
    sequences, bands, elementwise,
)  # fmt: skip
_ADVICE = "With cpu_fallback=True it runs on the CPU"
RULES: list[Rule] = [rule for family in _FAMILIES for rule in family.RULES]


def _apply(editor: Editor, rules: Sequence[Rule], for_new_nodes: Sequence[Rule] = ()) -> None:
    selected = {rule: set(map(name_of, rule.selects(editor))) for rule in rules if rule.selects}
    # The rules whose rewrites made a node. They do not apply to it again.
    history: dict[ir.Node, tuple[Rule, ...]] = {}
    fused: list[tuple[Origin, list[ir.Value]]] = []

    def applies(rule: Rule, site: Site) -> bool:
        if rule in history.get(site.node, ()) or not rule.is_for(site.node):
            return False
        return site.node.name in selected[rule] if rule.selects else bool(rule.applies(site))

    for node in editor.graph:
        if node in history:
            editor.evaluator.infer(node)
            if editor.fold(node):
                continue
        if editor.is_constant(node) or node.name in editor.cpu_reasons or editor.bypass(node):
            continue
        site = Site(editor, node)
        candidates = [*for_new_nodes, *rules] if node in history else rules
        for rule in (rule for rule in candidates if applies(rule, site)):
            read = inputs_of(node)
            if replacement := Site(editor, node).rewrite(rule):
                fused.append((editor.origin_of(node), read))
                history |= dict.fromkeys(replacement, (rule, *history.get(node, ())))
                break
            if rule.is_tolerable and not editor.options.cpu_fallback:
                editor.warnings.append(f"{editor.origin_of(node).mention} can be wrong, as {rule.reason}. {_ADVICE}")
            elif not (rule.is_fusion or rule.is_optional):
                editor.cpu_reasons[name_of(node)] = rule.reason
                break
    editor.note_absorbed(fused)
    editor.prune()


def apply_rules(editor: Editor) -> None:
    """Rewrite the nodes that QNN would get wrong, and keep those from the NPU that have no right form."""
    if editor.options.quantize:
        masks.shrink_for_quantizing(editor)
    if not editor.options.quantized_io:
        stored.store_unsigned(editor)
    # With the rules for shapes, so that no fusion sees a tensor whose shape is unknown.
    _apply(editor, [rule for rule in RULES if rule.is_fusion or rule in shapes.RULES])
    editor.is_to_be_quantized = bool(editor.options.quantize)
    lowerings = [rule for rule in RULES if not rule.is_fusion and not rule.is_last]
    _apply(editor, lowerings)
    if any(node.op_type == "QuantizeLinear" for node in editor.graph):
        _apply(editor, [rule for rule in RULES if rule.is_last], [rule for rule in lowerings if not rule.selects])
