"""Keeps chosen nodes from the converter, which has no option for that, and puts them back afterwards.

Each is replaced by a stand-in that QNN cannot take: a Loop that waits for the node's inputs and yields tensors like
its results. The converter then cuts the graph around it, as around any node that it refuses.
"""

import collections
from collections.abc import Collection, Iterable
from typing import Any

from onnx import TensorProto, ValueInfoProto, helper

from ..._model import onnx_nodes
from .graph import Graph

_FLAG = helper.make_tensor_type_proto(TensorProto.FLOAT, ())


def with_their_quantization(graph: Graph, held_back: Iterable[str]) -> set[str]:
    """Adds the QuantizeLinear after each such node and the DequantizeLinear before, so that parts meet at integers."""
    held, readers = set(held_back), collections.defaultdict(list)
    for node in graph.nodes:
        for name in onnx_nodes.reads(node):
            readers[name].append(node.name)
    for node in graph.nodes:
        maker, users = graph.makers.get(node.input[0]) if node.input else None, readers[node.output[0]]
        if node.op_type == "QuantizeLinear" and maker and maker.name in held:
            held.add(node.name)
        if node.op_type == "DequantizeLinear" and users and held.issuperset(users):
            held.add(node.name)
    return held


def _loop(graph: Graph, name: str, trips: str, inputs: list[str], outputs: list[str]) -> Any:
    before, after = ([graph.new_name("carried") for _ in range(len(inputs) + 1)] for _ in range(2))
    count = helper.make_tensor_value_info(graph.new_name("trip"), TensorProto.INT64, ())
    body = helper.make_graph(
        [helper.make_node("Identity", [old], [new]) for old, new in zip(before, after, strict=True)],
        "stand-in",
        [count, helper.make_tensor_value_info(before[0], TensorProto.BOOL, ())],
        [helper.make_tensor_value_info(after[0], TensorProto.BOOL, ())],
    )
    body.input.extend(ValueInfoProto(name=name) for name in before[1:])
    body.output.extend(ValueInfoProto(name=name) for name in after[1:])
    return helper.make_node("Loop", [trips, "", *inputs], outputs, name, body=body)


class Split:
    """`model` is for the converter, and has stand-ins for the nodes named in `held`."""

    def __init__(self, graph: Graph, held: Collection[str]) -> None:
        self._graph = graph
        self.offered = [node for node in graph.nodes if node.name not in held]
        self._made = {name for node in self.offered for name in node.output if name}
        read = {name for node in self.offered for name in onnx_nodes.reads(node)}
        self._inputs = graph.described(name for name in graph.inputs if name in read)
        self._outputs = graph.described(name for name in graph.outputs if name in self._made)
        # Each stand-in's flag, by the results of its node: those may be of any type, which a Loop cannot carry.
        self._flags: dict[str, str] = {}
        self._stand_ins: dict[str, tuple[Any, Any]] = {}
        self._trips = self._new_input(helper.make_tensor_type_proto(TensorProto.INT64, ())) if held else ""

        nodes = [self._stand_in(node, read) if node.name in held else node for node in graph.nodes]
        weights = [tensor for name, tensor in graph.weights.items() if name in read]
        self.model = graph.model_of(nodes, self._inputs, self._outputs, weights)
        inner = sorted((self._made | read) - {*graph.inputs, *graph.weights, *(value.name for value in self._outputs)})
        self.model.graph.value_info.extend(graph.described(name for name in inner if graph.shape(name) is not None))

    def _new_input(self, kind: Any) -> str:
        self._inputs.append(helper.make_value_info(self._graph.new_name("stand-in"), kind))
        return str(self._inputs[-1].name)

    def _stand_in(self, node: Any, read: set[str]) -> Any:
        graph, reads = self._graph, onnx_nodes.reads(node)
        waits_for = [name for name in reads if name in self._made]
        waits_for += dict.fromkeys(self._flags[name] for name in reads if name in self._flags)
        results, flag = [name for name in node.output if name in read], graph.new_name("flag")
        seeds = [self._new_input(kind) for kind in (*(graph.types[name] for name in results), _FLAG)]
        unused = [graph.new_name("unused") for _ in waits_for]
        loop = _loop(graph, node.name, self._trips, [*seeds, *waits_for], [*results, flag, *unused])
        self._flags.update((name, flag) for name in node.output if name)
        self._outputs.append(helper.make_value_info(flag, _FLAG))
        self._stand_ins[node.name] = (node, loop)
        return loop

    def restored(self, converted: Iterable[Any]) -> list[Any]:
        """The converter's nodes, with the real ones for the stand-ins, whose tensors it may have renamed."""
        nodes = []
        for found in converted:
            if found.name not in self._stand_ins:
                nodes.append(found)
                continue
            original, loop = self._stand_ins[found.name]
            node = type(original).FromString(original.SerializeToString())
            onnx_nodes.rename(node, {a: b for a, b in zip(loop.input, found.input, strict=True) if a in self._made})
            nodes.append(node)
            for old, new in zip(loop.output, found.output, strict=True):
                if old != new and old in node.output:
                    nodes.append(helper.make_node("Identity", [old], [new]))
        return nodes
