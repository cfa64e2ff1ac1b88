"""What a check asks of a source model's graph: to cut pieces out of it, and to search it for a wrong node."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from . import files, graphs
from .editor import RANDOM_OPS
from .files import OnnxFile
from .graphs import QUANTIZING, inputs_of, name_of, outputs_of, produced_by

_PASSING_ON = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_NOT_TENSORS = ("SplitToSequence", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "Optional")


@dataclasses.dataclass(frozen=True)
class SourceNode:
    """A node by its short name, with the names of the values that it reads and writes."""

    name: str
    op: str
    tensors: tuple[str, ...]


def _ancestors(values: Iterable[ir.Value], stop_at: Collection[ir.Value] = ()) -> set[ir.Value]:
    found, wanted = set[ir.Value](), list(values)
    while wanted:
        if producer := wanted.pop().producer():
            new = [each for each in inputs_of(producer) if each not in found]
            found.update(new)
            wanted += [each for each in new if each not in stop_at]
    return found


def _described(node: ir.Node) -> SourceNode:
    tensors = (*inputs_of(node), *outputs_of(node))
    return SourceNode(graphs.short_name(node), node.op_type, tuple(map(name_of, tensors)))


class SourceGraph:
    """A model that has compiled, and so is valid. Values are known by their names."""

    def __init__(self, file: OnnxFile) -> None:
        graphs.inline_functions(file.model)
        graphs.sort(file.model)
        self._model, graph = file.model, file.model.graph
        self._values = graphs.values_of(graph)
        nodes = (node for node in graph if "QuantizeLinear" in node.op_type or "QLinear" in node.op_type)
        # The results of its quantized nodes, where integers stand for reals.
        self.quantized = {name_of(outputs_of(node)[0]) for node in nodes}
        # To end a model inside a quantized op would make a float op of it.
        self._inside = {v for n in graph if n.op_type == "QuantizeLinear" for v in (n.inputs[0], n.outputs[0])}
        # What depends on the inputs' values, in order, and what on chance.
        self._variable, self._random = dict.fromkeys(graphs.fed_inputs(graph)), set[ir.Value]()
        for node in graph:
            read, ops = inputs_of(node), {n.op_type for g in ([node], *graphs.subgraphs_of(node)) for n in g}
            if node.op_type not in ("Shape", "Size") and any(value in self._variable for value in read):
                self._variable |= dict.fromkeys(outputs_of(node))
            if ops & RANDOM_OPS - {"Dropout"} or self._random.intersection(read):
                self._random.update(node.outputs)

    @property
    def outputs(self) -> list[str]:
        """The outputs that two runs can agree on, which are those that do not depend on a random op."""
        return list(dict.fromkeys(name_of(value) for value in self._model.graph.outputs if value not in self._random))

    @property
    def intermediates(self) -> list[str]:
        """The tensors at which the model can be cut, in order."""
        computed = (value for value in self._variable if value.producer() and not produced_by(value, *_NOT_TENSORS))
        return [name_of(value) for value in computed if value not in self._inside and value not in self._random]

    def table_size(self, name: str) -> int | None:
        """Return the length of the shortest weight that an input indexes, as an embedding's ids do."""
        wanted, sizes = [self._values[name]], []
        while wanted:
            for node, position in wanted.pop().uses():
                if node.op_type in _PASSING_ON and not position:
                    wanted.append(node.outputs[0])
                elif node.op_type == "Gather" and position:
                    table = inputs_of(produced_by(node.inputs[0], "DequantizeLinear") or node)[0].const_value
                    sizes += [table.shape.numpy()[node.attributes.get_int("axis", 0)]] if table else []
        return min(sizes, default=None)

    def is_probability(self, name: str) -> bool:
        """Whether a value is the result of a Sigmoid, perhaps reshaped or averaged."""
        value = self._values[name]
        while node := produced_by(value, *_PASSING_ON, "ReduceMean"):
            value = inputs_of(node)[0]
        return produced_by(value, "Sigmoid") is not None

    def quantized_pairs(self) -> dict[str, tuple[str, str]]:
        """Return each quantized activation before and after its quantization, by the name that it had in floats."""
        pairs = {}
        for node in (node for node in self._model.graph if node.op_type == "DequantizeLinear"):
            if (quantize := produced_by(node.inputs[0], "QuantizeLinear")) and quantize.inputs[0] in self._variable:
                before = name_of(inputs_of(quantize)[0])
                pairs[re.sub("_(De)?[qQ]uantizeLinear_.*", "", before)] = before, name_of(node.outputs[0])
        return pairs

    def ancestors(self, name: str) -> set[str]:
        return set(map(name_of, _ancestors([self._values[name]])))

    def node_of(self, name: str) -> SourceNode | None:
        """Return the node that computes a value, looking through the quantization of its result."""
        node = self._values[name].producer()
        while node and node.op_type in QUANTIZING and node.inputs[0] in self._inside:
            if not (earlier := inputs_of(node)[0].producer()):
                break
            node = earlier
        return _described(node) if node else None

    def nodes_touching(self, names: Collection[str]) -> list[SourceNode]:
        """Return the nodes that compute these values, or compute with them."""
        nodes = (_described(node) for node in self._model.graph if node.op_type not in ("Shape", "Size"))
        return [node for node in nodes if any(name in names for name in node.tensors)]

    def cut_points(self, outputs: Sequence[str], among: Iterable[str]) -> list[str]:
        """Return the nearest of these values on each way to the outputs. A quantized one gives its stored value."""
        candidates = {self._values[name] for name in among} - {self._values[name] for name in outputs}
        nearest = candidates & _ancestors(map(self._values.__getitem__, outputs), candidates)
        stored = (inputs_of(node)[0] if (node := produced_by(v, "DequantizeLinear")) else v for v in nearest)
        return sorted({name_of(value) for value in stored if value.producer()})

    def write_piece(self, outputs: Sequence[str], given: Mapping[str, NDArray[Any]], path: Path) -> None:
        """Write what computes the outputs from the model's inputs and from the `given` intermediates.

        Its weights stay where they are, so `path` must lie beside the model's own file.
        """
        inputs = [*graphs.fed_inputs(self._model.graph), *(self._values[name] for name in given)]
        piece = graphs.extract(self._model, inputs, [self._values[name] for name in outputs])
        for value in piece.graph.inputs:
            if (array := given.get(name_of(value))) is not None:
                graphs.set_type(value, array.dtype, array.shape)
        files.write(files.to_pieces(piece, with_weights=False), path)

    def first_divergence(self, output: str, diverges: Callable[[str], bool], cleared: Collection[str] = ()) -> str:
        """Bisect the values that lead to a diverging output, for one that diverges although none before it does.

        Each step compiles the model only as far as one value. Asking for all values at once would take one compile,
        but would stop QNN from fusing nodes, and its faults are often in what it fuses.
        """
        guilty, suspects = output, [name for name in self.intermediates if name not in cleared]
        while suspects := list(filter(self.ancestors(guilty).__contains__, suspects)):
            middle = suspects[(len(suspects) - 1) // 2]
            if diverges(middle):
                guilty = middle
            else:
                sound = {middle, *self.ancestors(middle)}
                suspects = [name for name in suspects if name not in sound]
        return guilty
