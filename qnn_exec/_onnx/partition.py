"""Keeps chosen nodes from the converter, which has no option for that, and puts them back afterwards.

Each is replaced by a stand-in that QNN cannot take: a Loop that waits for the node's inputs and yields tensors like
its results. The converter then cuts the graph around it, as around any node that it refuses.
"""

from collections.abc import Collection, Iterable

import onnx_ir as ir

from . import graphs
from .editor import Editor, Origin
from .graphs import EP_CONTEXT, QUANTIZING, inputs_of, name_of, outputs_of


def with_their_quantization(graph: ir.Graph, names: Iterable[str]) -> set[str]:
    """Add the QuantizeLinear after each such node and the DequantizeLinear before, so that parts meet at integers."""
    held = set(names)
    for node in graph:
        producer = node.inputs[0].producer() if node.op_type == "QuantizeLinear" and node.inputs[0] else None
        users = set(map(name_of, node.successors())) if node.op_type == "DequantizeLinear" else None
        if (producer and producer.name in held) or (users and users <= held):
            held.add(name_of(node))
    return held


def _loop_body(editor: Editor, carried: int) -> ir.Graph:
    """Return a body that passes on its condition and its carried values."""
    trip = ir.val(editor.names.new("trip"), ir.DataType.INT64, ir.Shape([]))
    before = [ir.Value(name=editor.names.new("carried")) for _ in range(carried + 1)]
    copies = [editor.new_node("carried", "Identity", [value]) for value in before]
    after = [copy.outputs[0] for copy in copies]
    for condition in (before[0], after[0]):
        condition.type, condition.shape = ir.TensorType(ir.DataType.BOOL), ir.Shape([])
    return ir.Graph([trip, *before], after, nodes=copies, name="stand-in")


class Partition:
    """A model's nodes, divided. `model` is for the converter, and has stand-ins for the nodes named in `held`."""

    def __init__(self, editor: Editor, held: Collection[str]) -> None:
        self._editor = editor
        self.offered = [node for node in editor.graph if node.name not in held]
        self._stand_ins: dict[str, ir.Node] = {}

        model = editor.model.clone()
        graph = model.graph
        offered = {node for node in graph if node.name not in held}
        read = {value for node in offered for value in inputs_of(node)}
        graph.inputs[:] = [value for value in graph.inputs if value in read]
        graph.outputs[:] = [value for value in graph.outputs if value.producer() in offered]
        trips = self._new_input(graph, ir.val("", ir.DataType.INT64, ir.Shape([]))) if held else None
        # Each stand-in has a flag for later ones to wait for: a node's results may be of types that no Loop carries.
        flags: dict[ir.Node | None, ir.Value] = {}
        for node in [node for node in graph if node not in offered]:
            producers = {value: value.producer() for value in inputs_of(node)}
            awaited = [value for value, producer in producers.items() if producer in offered]
            awaited += dict.fromkeys(flags[producer] for producer in producers.values() if producer in flags)
            results = [value for value in node.outputs if value in read]
            loop = self._stand_in(graph, node, trips, results, awaited)
            flags[node] = flags[loop] = flag = loop.outputs[len(results)]
            graph.outputs.append(flag)
        for value in (value for node in graph for value in node.outputs):
            if graphs.shape_of(value) is None and not value.is_graph_output():
                value.type = value.shape = None
        self.model = graphs.prune(model) if graph.outputs else model

    def _new_input(self, graph: ir.Graph, like: ir.Value) -> ir.Value:
        graph.inputs.append(ir.Value(name=self._editor.names.new("stand-in"), type=like.type, shape=like.shape))
        return graph.inputs[-1]

    def _stand_in(
        self, graph: ir.Graph, node: ir.Node, trips: ir.Value | None, results: list[ir.Value], awaited: list[ir.Value]
    ) -> ir.Node:
        flag = ir.val("", ir.DataType.FLOAT, ir.Shape([]))
        carried = [*(self._new_input(graph, value) for value in (*results, flag)), *awaited]
        body = _loop_body(self._editor, len(carried))
        loop = self._editor.new_node(
            "stand-in", "Loop", [trips, None, *carried], len(carried), attributes={"body": body}
        )
        loop.name, self._stand_ins[name_of(node)] = node.name, loop
        graphs.merge_type(loop.outputs[len(results)], flag)
        ir.convenience.replace_nodes_and_values(graph, node, [], [loop], results, loop.outputs[: len(results)])
        return loop

    def _restore(self, node: ir.Node, converted: ir.Node) -> list[ir.Node]:
        """Return a held node under the names that the converter gave its stand-in's values."""
        loop, nodes = self._stand_ins[name_of(node)], [node]
        renamed = {old.name: new for old, new in zip(loop.inputs, converted.inputs, strict=True) if old}
        for reader in (node, *(inner for graph in graphs.subgraphs_of(node) for inner in graph)):
            for position, value in enumerate(reader.inputs):
                if value and value.graph is node.graph and value.name in renamed:
                    reader.replace_input_with(position, renamed[value.name])
        results = {value.name: value for value in node.outputs}
        for old, new in zip(loop.outputs, converted.outputs, strict=True):
            if old.name != new.name and old.name in results:
                copy = ir.Value(name=new.name, type=new.type, shape=new.shape)
                nodes.append(ir.node("Identity", [results[old.name]], outputs=[copy], name=""))
        return nodes

    def merge(self, converted: ir.Model | None) -> ir.Model:
        """Return the converter's result, with the source's interface and with the real nodes for the stand-ins."""
        model = self._editor.model.clone()
        if converted is None or not any(node.op_type == EP_CONTEXT for node in converted.graph):
            return model
        graph, own = model.graph, {node.name: node for node in model.graph}
        typed = graphs.values_of(graph)
        nodes = [
            node
            for found in converted.graph
            for node in (self._restore(own[found.name], found) if found.name in self._stand_ins else [found])
        ]
        # Until now, the two graphs have only their values' names in common.
        weights = {**graph.initializers, **converted.graph.initializers}
        produced = {name_of(value): value for node in nodes for value in outputs_of(node)}
        values = {**weights, **{name_of(value): value for value in graph.inputs}, **produced}
        outer = {value for node in nodes for value in inputs_of(node)}
        outputs = [values[name_of(value)] for value in graph.outputs]
        for each in (graph, converted.graph):
            each.outputs.clear()
            each.initializers.clear()
            each.remove(list(each))
        graph.extend(nodes)
        graph.initializers.update({name: value for name, value in weights.items() if name not in produced})
        for value in outer:
            value.replace_all_uses_with(values[name_of(value)])
        graph.outputs.extend(outputs)
        for name, value in produced.items():
            graphs.merge_type(value, typed.get(name))
        model.opset_imports.update({node.domain: 1 for node in nodes if node.domain not in model.opset_imports})
        graph.sort()
        return graphs.prune(model)


def _fused_into(editor: Editor, node: ir.Node, surviving: set[str]) -> list[ir.Node]:
    """Return the nodes that onnxruntime fused into this one, which it names after the first of them."""
    starts = [other for other in editor.graph if name_of(node).startswith(name_of(other))]
    members = [max(starts, key=lambda other: len(name_of(other)))] if starts else []
    while members and (readers := [r for v in members[-1].outputs if v.name not in surviving for r in v.consumers()]):
        members.append(readers[0])
    return members


def trace_origins(editor: Editor, merged: ir.Graph) -> dict[ir.Node, list[ir.Node]]:
    """Return for each merged node the editor's nodes that it computes. The converter fuses and drops some."""
    own, values = {node.name: node for node in editor.graph}, graphs.values_of(editor.graph)
    surviving = {name_of(value) for node in merged for value in node.outputs}
    owners = {own[node.name]: node for node in merged if node.name in own}
    added = [node for node in merged if node.name not in own]
    for node in (node for node in added if node.op_type != EP_CONTEXT):
        owners = dict.fromkeys(_fused_into(editor, node, surviving), node) | owners
    for node in added:
        wanted, seen = [values[name] for name in map(name_of, node.outputs) if name in values], set()
        while wanted:
            producer = wanted.pop().producer()
            if producer and producer not in seen and owners.setdefault(producer, node) is node:
                seen.add(producer)
                wanted += inputs_of(producer)
    shares: dict[ir.Node, list[ir.Node]] = {node: [] for node in merged}
    for node in (node for node in editor.graph if node in owners):
        shares[owners[node]].append(node)
    for node in added:
        editor.name_node(node, Origin.of(node))
        if not shares[node] and node.op_type not in (EP_CONTEXT, "Identity", *QUANTIZING):  # The converter made it.
            shares[node] = [node]
    return shares
