"""Estimates how much work each node is, to say what share the CPU has, and which NPU parts are not worth a call."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx_ir as ir

from .._log import listed
from .editor import Editor
from .graphs import EP_CONTEXT, QUANTIZING, extents_of, outputs_of

# A CPU does this many operations in about the 100 µs that a call to the NPU and its cache syncs take.
_WORTH_A_CALL = 200_000
# Where all parts are small, the model is a toy or a test, and its user means it for the NPU.
_NEGLIGIBLE_SHARE = 0.01
_MOST_NODES_NAMED = 3

# For each node of the converted model, the source's nodes that it computes.
Shares = Mapping[ir.Node, Sequence[ir.Node]]


@dataclasses.dataclass(frozen=True)
class CpuWork:
    """What a model leaves to the CPU without having been asked to: its share of all work, why, and in which nodes."""

    share: float = 0
    reason: str = ""
    nodes: list[str] = dataclasses.field(default_factory=list)


class Work:
    """Counts multiplications, or else elements. A length that depends on the data is taken for the longest input's."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._longest = max((extent for value in editor.graph.inputs for extent in extents_of(value) or ()), default=1)
        self._lengths: dict[ir.Value, int] = {}
        self._of = {node: self._count(node) for node in editor.graph}

    def _size(self, value: ir.Value) -> int:
        if value.const_value is not None:
            return value.const_value.size
        extents = extents_of(value)
        known = math.prod(extent for extent in extents or () if extent >= 0)
        return known * self._length(value) if extents is None or -1 in extents else known

    def _length(self, value: ir.Value) -> int:
        return self._lengths.get(value, self._longest)

    def _positions(self, value: ir.Value, channel_axis: int) -> int:
        """Return how many times a layer applies its weights to this value."""
        extents = extents_of(value) or (-1, -1)
        return max(1, self._size(value) // max(1, extents[channel_axis if len(extents) > 1 else 0]))

    def _count(self, node: ir.Node) -> int:
        inputs, outputs, op = list(filter(None, node.inputs)), outputs_of(node), node.op_type
        growth = math.prod(node.attributes.get_ints("strides", ())) if op == "ConvTranspose" else 1
        self._lengths |= dict.fromkeys(outputs, growth * max(map(self._length, inputs), default=1))
        if bodies := [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]:
            return max(sum(map(self._count, body)) for body in bodies)
        variable = [value for value in inputs if not self._editor.is_constant(value)]
        if not variable:
            return 0
        if op.startswith("QLinear") and len(inputs) > 3:
            inputs = inputs[::3]
        if "Conv" in op and len(inputs) > 1:
            return self._positions(inputs[0] if op == "ConvTranspose" else outputs[0], 1) * self._size(inputs[1])
        if op in ("RNN", "GRU", "LSTM"):
            return self._positions(inputs[0], -1) * sum(map(self._size, inputs[1:3]))
        if any(product in op for product in ("MatMul", "Gemm", "Einsum", "Attention")):
            return self._size(outputs[0]) * max(1, (extents_of(inputs[0]) or (1,))[-1])
        return max(map(self._size, (*variable, *outputs)))

    def of(self, nodes: Iterable[ir.Node]) -> int:
        return sum(self._of.get(node, 0) for node in nodes)

    def in_small_parts(self, shares: Shares) -> list[ir.Node]:
        """Return the nodes of a split model's NPU parts that are too small to pay for their call."""
        on_cpu = [node for part, nodes in shares.items() if part.op_type != EP_CONTEXT for node in nodes]
        if all(node.op_type == "Identity" for node in on_cpu):
            return []
        limit = min(_WORTH_A_CALL, _NEGLIGIBLE_SHARE * max(map(self.of, shares.values())))
        parts = (nodes for part, nodes in shares.items() if part.op_type == EP_CONTEXT)
        return [node for nodes in parts if self.of(nodes) < limit for node in nodes]

    def on_cpu(self, nodes: Sequence[ir.Node], reason_for: Callable[[ir.Node], str]) -> CpuWork:
        """Sum up these nodes. The reason is the one behind most of their work, with its heaviest nodes."""
        nodes = [node for node in nodes if node.op_type not in QUANTIZING] or nodes
        by_reason = collections.defaultdict(list)
        for node in sorted(nodes, key=lambda node: -self.of([node])):
            by_reason[reason_for(node)].append(node)
        if not by_reason:
            return CpuWork()
        reason, origin = max(by_reason, key=lambda reason: self.of(by_reason[reason])), self._editor.origin_of
        mentions = list(dict.fromkeys(origin(node).mention for node in by_reason[reason]))
        return CpuWork(
            self.of(nodes) / max(1, self.of(self._of)),
            f"{listed(mentions, _MOST_NODES_NAMED)}, as {reason}",
            list(dict.fromkeys(origin(node).label for node in nodes)),
        )
