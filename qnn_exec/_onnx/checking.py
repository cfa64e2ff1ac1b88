"""What `verify` asks of a model's graph: to cut it short, and to find the first node that diverges."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir

from . import files, graphs
from .files import OnnxFile
from .graphs import QUANTIZING, inputs_of, name_of, outputs_of, produced_by

_PASSING_ON = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")


@dataclasses.dataclass(frozen=True)
class Divergence:
    """A node whose result diverges although what it reads does not."""

    node: str
    op: str
    result: str
    inputs: list[str]


def _ancestors(value: ir.Value) -> set[ir.Value]:
    found, wanted = set[ir.Value](), [value]
    while wanted:
        if producer := wanted.pop().producer():
            wanted += (new := [each for each in inputs_of(producer) if each not in found])
            found.update(new)
    return found


class CheckedModel:
    """A source model that has compiled, and so is valid."""

    def __init__(self, file: OnnxFile) -> None:
        graphs.sort(file.model)
        self._model, self._values = file.model, graphs.values_of(file.model.graph)
        nodes = (node for node in file.model.graph if "QuantizeLinear" in node.op_type or "QLinear" in node.op_type)
        # The values of its quantized nodes, where integers stand for reals.
        self.quantized = {name_of(outputs_of(node)[0]) for node in nodes}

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

    def write_as_far_as(self, outputs: Sequence[str], path: Path) -> None:
        """Write the part of the model that computes these values, with all the model's inputs."""
        inputs = graphs.fed_inputs(self._model.graph)
        files.write_with_external_data(graphs.extract(self._model, inputs, [self._values[n] for n in outputs]), path)

    def first_divergence(self, output: str, diverges: Callable[[str], bool]) -> Divergence | None:
        """Bisect the values that lead to a diverging output, as `git bisect` does commits.

        Each step compiles the model only as far as one value. Asking for all values at once would take one compile,
        but would stop QNN from fusing nodes, and its faults are often in what it fuses.
        """
        graph = self._model.graph
        variable = dict.fromkeys(graphs.fed_inputs(graph))
        for node in graph:
            if node.op_type not in ("Shape", "Size") and any(value in variable for value in inputs_of(node)):
                variable |= dict.fromkeys(outputs_of(node))
        # To end a model inside a quantized op would make a float op of it.
        inside = {v for node in graph if node.op_type == "QuantizeLinear" for v in (node.inputs[0], node.outputs[0])}
        guilty, suspects = self._values[output], [v for v in variable if v.producer() and v not in inside]
        while suspects := list(filter(_ancestors(guilty).__contains__, suspects)):
            middle = suspects[(len(suspects) - 1) // 2]
            if diverges(name_of(middle)):
                guilty = middle
            else:
                cleared = {middle, *_ancestors(middle)}
                suspects = [value for value in suspects if value not in cleared]
        if not (blamed := guilty.producer()):
            return None
        while (
            blamed.op_type in QUANTIZING and blamed.inputs[0] in inside and (earlier := inputs_of(blamed)[0].producer())
        ):
            blamed = earlier
        read = [name_of(value) for value in blamed.inputs if value]
        return Divergence(graphs.short_name(blamed), blamed.op_type, name_of(guilty), read)
