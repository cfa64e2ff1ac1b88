"""A model on its way to the converter, with what the passes have decided about its nodes."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from .._model.options import CompileOptions
from . import graphs, serde
from .evaluator import Evaluator
from .graphs import UniqueNames, inputs_of, name_of, outputs_of

RANDOM_OPS = {"Bernoulli", "Dropout", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}
# Quantized weights must reach the converter as they are stored.
_NEVER_FOLDED = {*RANDOM_OPS, "DequantizeLinear"}


@dataclasses.dataclass(frozen=True)
class Origin:
    """The source model's node that a node stands for, as users, `Graph.parts` and messages call it."""

    name: str
    label: str
    mention: str

    @staticmethod
    def of(node: ir.Node) -> "Origin":
        return Origin(graphs.short_name(node), graphs.label(node), graphs.mention(node))


def array_of(value: ir.Value | None) -> NDArray[Any] | None:
    """Return a weight's data, or None for any other value."""
    return value.const_value.numpy() if value and value.is_initializer() and value.const_value else None


class Editor:
    """Edits a sorted model. Each node has a name of its own, by which it is known through pruning and conversion."""

    def __init__(self, model: ir.Model, folder: Path) -> None:
        self.model = model
        self.names = UniqueNames(ir.convenience.create_value_mapping(model.graph))
        self.evaluator = Evaluator(model, folder / "qnn-exec-expanded.onnx")
        self.origins: dict[str, Origin] = {}
        # The nodes that must not go to the NPU, and why.
        self.cpu_reasons: dict[str, str] = {}
        self.warnings: list[str] = []
        # The source's nodes that a fusion has merged into each, by their labels.
        self.absorbed: dict[str, list[str]] = {}
        # Whether its floats will become integers, so that the limits of half precision do not matter.
        self.is_to_be_quantized = False
        self.options = CompileOptions()
        # Whether the NPU computes any floats.
        self.has_floats = True
        self._node_names = UniqueNames()
        # The values that onnxruntime will compute from weights alone.
        self._computed_constants: set[str] = set()
        for node in model.graph:
            self.name_node(node, Origin.of(node))

    @property
    def graph(self) -> ir.Graph:
        return self.model.graph

    def name_node(self, node: ir.Node, origin: Origin) -> None:
        node.name = self._node_names.new(node.name or origin.label)
        self.origins[node.name] = origin

    def origin_of(self, node: ir.Node) -> Origin:
        return self.origins[name_of(node)]

    def nodes_called(self, names: Collection[str]) -> list[ir.Node]:
        """Return the nodes that stand for these of the source's nodes."""
        origins = ((node, self.origin_of(node)) for node in self.graph)
        return [node for node, origin in origins if origin.name in names or origin.label in names]

    def labels_of(self, node: ir.Node) -> list[str]:
        """Return the labels of the source's nodes that a node works for."""
        label = self.origin_of(node).label
        return [*self.absorbed.get(label, ()), label]

    def note_absorbed(self, fused: Sequence[tuple[Origin, Sequence[ir.Value]]]) -> None:
        """Count the nodes that fusions have left unread as part of those, each given with what it used to read."""
        live = set[ir.Node]()
        for node in reversed(self.graph):
            if any(value.is_graph_output() or live.intersection(value.consumers()) for value in node.outputs):
                live.add(node)
        for origin, values in fused:
            wanted, found = list(values), list[str]()
            while wanted:
                if (dead := wanted.pop().producer()) and dead.graph is self.graph and dead not in live:
                    live.add(dead)
                    found[:0] = self.labels_of(dead)
                    wanted += inputs_of(dead)
            self.absorbed[origin.label] = list(dict.fromkeys([*found, *self.absorbed.get(origin.label, ())]))

    def prune(self) -> None:
        self.model = graphs.prune(self.model)

    def add_weight(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        weight = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()))
        weight.const_value = tensor
        self.graph.register_initializer(weight)
        return weight

    def add_constant(self, stem: str, array: NDArray[Any]) -> ir.Value:
        return self.add_weight(self.names.new(f"{stem}/constant"), serde.tensor_from_array(array))

    def new_node(self, stem: str, op: str, inputs: Sequence[ir.Value | None], count: int = 1, **fields: Any) -> ir.Node:
        """Return a node with `count` outputs that is not in the graph yet. `fields` are for `ir.node`."""
        outputs = [ir.Value(name=self.names.new(f"{stem}/{op}")) for _ in range(count)]
        return ir.node(op, inputs, outputs=outputs, name="", **fields)

    def is_constant(self, item: ir.Node | ir.Value) -> bool:
        """Whether a value or a node depends on weights alone, among the nodes that `fold` has seen."""
        if isinstance(item, ir.Value):
            return item.is_initializer() or item.name in self._computed_constants
        is_foldable = item.op_type not in _NEVER_FOLDED and not graphs.subgraphs_of(item)
        return is_foldable and all(map(self.is_constant, inputs_of(item)))

    def fold(self, node: ir.Node) -> bool:
        """Replace a node by weights if its results are small constants, and say whether it did."""
        if node.op_type == "Constant" and (tensor := node.attributes.get_tensor("value")) is not None:
            tensors = [tensor]
        elif (arrays := self.evaluator.fold(node, self.is_constant(node))) is not None:
            tensors = list(map(serde.tensor_from_array, arrays))
        else:
            self._computed_constants.update(map(name_of, outputs_of(node)) if self.is_constant(node) else ())
            return False
        for value, tensor in zip(outputs_of(node), tensors, strict=True):
            value.replace_all_uses_with(self.add_weight(name_of(value), tensor), replace_graph_outputs=True)
        self.graph.remove(node, safe=True)
        return True

    def bypass(self, node: ir.Node) -> bool:
        """Remove an Identity that other nodes read, and say whether it did. It then counts as part of the first."""
        if node.op_type != "Identity" or node.outputs[0].is_graph_output() or not (readers := node.successors()):
            return False
        if any(reader.graph is not self.graph for reader in readers):
            return False
        if (label := self.origin_of(readers[0]).label) != self.origin_of(node).label:
            self.absorbed[label] = [*self.labels_of(node), *self.absorbed.get(label, ())]
        node.outputs[0].replace_all_uses_with(inputs_of(node)[0])
        self.graph.remove(node, safe=True)
        return True

    def replace(self, node: ir.Node, nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> list[ir.Node]:
        """Put new nodes in a node's place, and return them. A loop over the graph comes to them next.

        `results` take over the names, types and uses of its outputs.
        """
        nodes, results = list(nodes), list(results)
        for position, value in enumerate(results):
            if value.producer() not in nodes or value in results[:position]:  # It cannot take another name.
                nodes.append(self.new_node(name_of(value), "Identity", [value]))
                results[position] = nodes[-1].outputs[0]
        for new in nodes:
            new.name = ""
            self.name_node(new, self.origin_of(node))
        ir.convenience.replace_nodes_and_values(self.graph, node, [node], nodes, outputs_of(node), results)
        return nodes
