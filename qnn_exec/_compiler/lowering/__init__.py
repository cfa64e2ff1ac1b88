"""Rewrites a built graph into nodes that QNN takes and gets right. Programs keep the graph as it was written.

It needs no backend, so the caller's process can tell what is left to warn of, whether or not it compiles anything.
"""

import dataclasses
from collections.abc import Sequence

from ..._model.builder import Definition, Node
from . import arithmetic, casts, indexing, layers, quantized, scalars
from .rule import Rule, Site, Tensors, op_of

# A rewrite's steps meet only the rules after its own, so a rule comes before those for the ops that it uses.
RULES = (*casts.RULES, *quantized.RULES, *layers.RULES, *arithmetic.RULES, *indexing.RULES)
_MALFORMED = "its inputs or parameters are not those of its op, so it cannot be checked for QNN's known faults"


@dataclasses.dataclass
class Lowered:
    """What QNN is given for one node, with the reasons for rewriting it, and any for distrusting it still."""

    nodes: list[Node] = dataclasses.field(default_factory=list)
    rewritten: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)


class Lowering:
    """One graph, lowered. `values` are the graph's own and then the new ones, and `of` has its nodes by result."""

    def __init__(self, graph: Definition, is_htp: bool) -> None:
        self._tensors = Tensors(graph)
        self._rules: dict[str, list[tuple[int, Rule]]] = {}
        for position, rule in enumerate(RULES if is_htp else ()):
            for op in rule.ops.split():
                self._rules.setdefault(op, []).append((position, rule))
        self.values = self._tensors.values
        self.of = {node.outputs: self._lowered(node) for node in graph.nodes}

    def _lowered(self, node: Node) -> Lowered:
        lowered, count = Lowered(), len(self.values)
        try:
            self._add(scalars.steps_for(self._tensors, node), 0, lowered)
        except (LookupError, TypeError, ValueError, ZeroDivisionError):
            # The builder takes any op with any operands. QNN says what is wrong with them.
            del self.values[count:]
            return Lowered([node], warnings=[_MALFORMED])
        return lowered

    def _add(self, nodes: Sequence[Node], first_rule: int, lowered: Lowered) -> None:
        for node in nodes:
            site = Site(self._tensors, node)
            for position, rule in self._rules.get(op_of(node), ()):
                if position < first_rule or not rule.applies(site):
                    continue
                if rule.rewrite and rule.can_rewrite(site):
                    rule.rewrite(site)
                    lowered.rewritten.append(rule.reason)
                    self._add(site.steps, position + 1, lowered)
                    break
                lowered.warnings.append(rule.reason)
            else:
                lowered.nodes.append(node)
