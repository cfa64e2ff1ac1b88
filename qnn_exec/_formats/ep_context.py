"""From an EPContext ONNX model, whoever wrote it, to its binaries and a plan."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._log import warn_user
from .._model import onnx_nodes, onnx_storage, onnx_types
from .._model.binary_info import BinaryInfo, GraphInfo, Port
from .._model.onnx_files import inputs_of
from .._model.onnx_notes import Notes
from .._model.onnx_storage import EP_CONTEXT, OnnxFile, attributes_of
from .._model.plan import CpuPart, GraphPlan, Model, NpuPart
from .._model.specs import TensorSpec
from .._storage.blob import Blob

# A CPU part is one protobuf message, so its weights must stay well under 2 GiB.
_MOST_WEIGHTS_IN_A_PART = 1 << 30


def _text(node: Any, name: str) -> str:
    attribute = attributes_of(node).get(name)
    return str(attribute.s.decode(errors="replace")) if attribute else ""


def _port_names(node: Any) -> dict[str, str]:
    """Each of its tensors, by the name that the binary has for it."""
    overrides = dict(pair.partition("=")[::2] for pair in _text(node, "io_name_overrides").split(";"))
    return {name: overrides.get(name, name) for name in (*node.input, *node.output)}


def _tensors_by_port(node: Any, names: Sequence[str], ports: Sequence[Port]) -> dict[str, str]:
    port_names, wanted = _port_names(node), [port.spec.name for port in ports]
    found = {port_names[name]: name for name in names if port_names[name] in wanted}
    lone_ports, lone_names = [name for name in wanted if name not in found], set(names) - {"", *found.values()}
    if len(lone_ports) == len(lone_names) == 1:  # Only one pairing is possible.
        found[lone_ports[0]] = lone_names.pop()
    return found


def _graph_of(node: Any, own: int | None, infos: Sequence[BinaryInfo]) -> tuple[int, GraphInfo]:
    positions = range(len(infos)) if own is None else [own]
    graphs = [(position, graph) for position in positions for graph in infos[position].graphs.values()]
    ports = set(_port_names(node).values())
    for matches in (
        [pair for pair in graphs if pair[1].name == _text(node, "partition_name")],
        [pair for pair in graphs if pair[1].name == node.name],
        graphs,
        [pair for pair in graphs if {port.spec.name for port in (*pair[1].inputs, *pair[1].outputs)} == ports],
    ):
        if len(matches) == 1:
            return matches[0]
    names = [graph.name for _, graph in graphs]
    raise ValueError(f"its node {node.name!r} is none of the graphs in its context binaries, which are {names}")


def _spec(name: str, declared: Any) -> TensorSpec:
    dtype, shape = onnx_types.dtype_of(declared), onnx_types.extents_of(declared)
    shape = (-1,) if shape is None else shape
    return TensorSpec(
        name, shape, dtype, 0 if -1 in shape or dtype.hasobject else math.prod(shape) * dtype.itemsize, None
    )


class _Planner:
    def __init__(self, file: OnnxFile, binaries: dict[str, int], infos: Sequence[BinaryInfo]) -> None:
        self._file, self._binaries, self._infos = file, binaries, infos
        self._graph, self._notes = file.model.graph, Notes.of(file.model)
        self._weights = {tensor.name: tensor for tensor in self._graph.initializer}
        self._inputs = [value.name for value in inputs_of(self._graph) if value.name not in self._notes.state]
        self._outputs = list(dict.fromkeys(value.name for value in self._graph.output))
        self._types = {v.name: v.type for v in (*self._graph.value_info, *self._graph.output, *self._graph.input)}
        self._specs: dict[str, TensorSpec] = {}

    def _take_port(self, name: str, port: Port) -> None:
        """The model's own shape, with the binary's quantization. Where the two disagree, the binary is what runs."""
        declared, actual = self._specs.get(name), dataclasses.replace(port.spec, name=name)
        if declared is None and name in self._types:
            declared = _spec(name, self._types[name])
        if declared and (declared.dtype, declared.nbytes) == (actual.dtype, actual.nbytes):
            is_by_axis = actual.quantization is not None and actual.quantization.axis is not None
            actual = actual if is_by_axis else dataclasses.replace(actual, shape=declared.shape)
        elif declared and (name in self._specs or self._notes.nodes):
            raise ValueError(
                f"its tensor {name!r} is {declared.dtype}{list(declared.shape)}, "
                f"but the context binary has {actual.dtype}{list(actual.shape)}"
            )
        self._specs.setdefault(name, actual)

    def _labels(self, nodes: Sequence[Any]) -> tuple[str, ...]:
        labels = (label for node in nodes for label in self._notes.nodes.get(node.name, [onnx_nodes.label(node)]))
        return tuple(dict.fromkeys(labels))

    def _npu_part(self, node: Any) -> NpuPart:
        binary, graph = _graph_of(node, self._binaries.get(node.output[0]), self._infos)
        inputs = _tensors_by_port(node, node.input, graph.inputs)
        outputs = _tensors_by_port(node, node.output, graph.outputs)
        unfed = [port.spec.name for port in graph.inputs if port.spec.name not in inputs]
        if lacking := unfed + [name for name in node.output if name and name not in outputs.values()]:
            raise ValueError(f"its node {node.name!r} and the graph {graph.name!r} do not both have {lacking}")
        for port in graph.outputs:
            outputs.setdefault(port.spec.name, f"{graph.name}/unused/{port.spec.name}")
        for tensors, ports in ((inputs, graph.inputs), (outputs, graph.outputs)):
            for port in ports:
                self._take_port(tensors[port.spec.name], port)
        return NpuPart(binary, graph.name, inputs, outputs, self._labels([node]))

    def _loaded(self, name: str) -> Any:
        tensor = type(self._weights[name]).FromString(self._weights[name].SerializeToString())
        onnx_types.load_data(tensor, self._file.open)
        return tensor

    @functools.cached_property
    def _inferred(self) -> dict[str, Any]:
        """For a file that does not declare the tensors between its CPU nodes."""
        import onnx

        model = onnx.ModelProto.FromString(self._file.model.SerializeToString())
        model.graph.value_info.extend(onnx_types.described(spec) for spec in self._specs.values())
        try:
            return {value.name: value.type for value in onnx.shape_inference.infer_shapes(model).graph.value_info}
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return {}

    def _described(self, name: str) -> Any:
        from onnx import helper

        if name in self._specs and not self._specs[name].dtype.hasobject and -1 not in self._specs[name].shape:
            return onnx_types.described(self._specs[name])
        if (declared := self._types.get(name) or self._inferred.get(name)) is None:
            raise ValueError(f"it does not give the type of {name!r}")
        self._specs[name] = _spec(name, declared)
        return helper.make_value_info(name, declared)

    def _cpu_part(self, nodes: Sequence[Any], wanted: set[str]) -> CpuPart:
        source = self._file.model
        made = [name for node in nodes for name in node.output if name]
        read = dict.fromkeys(name for node in nodes for name in onnx_nodes.reads(node))
        weights = [name for name in read if name in self._weights and name not in self._notes.state]
        inputs = [name for name in read if name not in {*made, *weights}]
        outputs = [name for name in made if name in wanted]
        model = type(source)(ir_version=max(source.ir_version, 4), functions=source.functions)
        domains = {"", *(node.domain for node in onnx_nodes.nested(nodes))}
        model.opset_import.extend(entry for entry in source.opset_import if entry.domain in domains or source.functions)
        model.graph.name = self._graph.name or "main"
        model.graph.node.extend(nodes)
        model.graph.input.extend(map(self._described, inputs))
        model.graph.output.extend(map(self._described, outputs))
        for tensor in onnx_storage.stored_tensors(model.graph):
            onnx_types.load_data(tensor, self._file.open)
        model.graph.initializer.extend(map(self._loaded, weights))
        tensors = ({name: name for name in names} for names in (inputs, outputs))
        return CpuPart(model.SerializeToString(), *tensors, self._labels(nodes))  # type: ignore[call-arg,arg-type]

    def _weight_bytes(self, node: Any) -> int:
        weights = (self._weights[name] for name in onnx_nodes.reads(node) if name in self._weights)
        return sum(
            onnx_types.external_data(w, self._file.open).nbytes for w in weights if w.data_location == w.EXTERNAL
        )

    def _groups(self) -> list[list[Any]]:
        """Each EPContext node alone, and between them as few runs of CPU nodes as can be."""
        given = (*self._inputs, *self._notes.state, *self._weights)
        nodes = onnx_nodes.needed_for(onnx_nodes.in_running_order(self._graph.node, given), self._outputs)
        # CPU nodes take the even turns, and EPContext nodes the odd ones.
        turns, ready = [], dict.fromkeys(given, 0)
        for node in nodes:
            turn = max((ready[name] for name in onnx_nodes.reads(node)), default=0)
            turns.append(turn + (turn % 2 != (node.op_type == EP_CONTEXT)))
            for name in filter(None, node.output):
                if name in ready:
                    raise ValueError(f"it makes {name!r} twice")
                ready[name] = turns[-1]
        if missing := [name for name in self._outputs if name not in ready]:
            raise ValueError(f"no node makes its outputs {missing}")
        groups: list[list[Any]] = []
        last_turn, held = -1, 0
        for turn, node in sorted(zip(turns, nodes, strict=True), key=lambda pair: pair[0]):
            held += (nbytes := self._weight_bytes(node))
            if turn % 2 or turn != last_turn or held > _MOST_WEIGHTS_IN_A_PART:
                groups.append([])
                last_turn, held = turn, nbytes
            groups[-1].append(node)
        return groups

    def _constant(self, name: str) -> Any:
        from onnx import numpy_helper

        array = np.array(numpy_helper.to_array(self._loaded(name)))
        self._specs.setdefault(name, TensorSpec(name, array.shape, array.dtype, array.nbytes, None))
        return array

    def plan(self) -> GraphPlan:
        groups, notes = self._groups(), self._notes
        # The binaries' ports come first, since they settle what the file leaves open.
        parts: dict[int, NpuPart | CpuPart]
        parts = {index: self._npu_part(node) for index, (node, *_) in enumerate(groups) if node.op_type == EP_CONTEXT}
        names = [part.graph for part in parts.values() if isinstance(part, NpuPart)]
        wanted = set(self._outputs)
        for index, nodes in reversed(list(enumerate(groups))):
            if index not in parts:
                parts[index] = self._cpu_part(nodes, wanted)
            wanted.update(parts[index].inputs.values())
        constants = {name: self._constant(name) for name in self._weights if name in wanted}
        for name in (*self._inputs, *self._outputs, *notes.state):
            self._described(name)
        if unknown := [name for name in notes.state.values() if name not in self._outputs]:
            raise ValueError(f"its state {unknown} is not among its outputs")
        for name in self._specs.keys() & notes.quantization.keys():
            self._specs[name] = dataclasses.replace(self._specs[name], quantization=notes.quantization[name])

        outputs = [name for name in self._outputs if name not in notes.state.values()]
        outside = {*self._inputs, *outputs, *(constants.keys() - notes.state.keys())}
        return GraphPlan(
            notes.graph or (names[0] if len(names) == 1 else self._graph.name or "main"),
            tuple(self._specs[name] for name in self._inputs),
            tuple(self._specs[name] for name in outputs),
            tuple(parts[index] for index in sorted(parts)),
            tuple(spec for name, spec in self._specs.items() if name not in outside),
            constants,
            notes.state,
            frozenset(notes.float_edges),
        )


def plan_of(file: OnnxFile, infos: Sequence[BinaryInfo], binaries: dict[str, int] | None = None) -> GraphPlan:
    """`binaries` has the position of each node's own binary, by its first output. Other nodes are found by name."""
    try:
        for warning in Notes.of(file.model).warnings:
            warn_user(f"in {file.label}, the node {warning}")
        return _Planner(file, binaries or {}, infos).plan()
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file.label} is not an EPContext model that can run: {error}") from None


def open_model(first: OnnxFile) -> Model:
    files = [first, *(onnx_storage.read(first.open(name)) for name in dict.fromkeys(Notes.of(first.model).more_graphs))]
    blobs: dict[Any, Blob] = {}
    positions: list[dict[str, int]] = []
    for file in files:
        positions.append({})
        for node in (node for node in file.model.graph.node if node.op_type == EP_CONTEXT):
            if not (source := _text(node, "source")).lower().startswith("qnn") and source:
                raise ValueError(
                    f"{file.label} was compiled for {source}, not QNN: compile its source with qe.compile_onnx"
                )
            if not node.output:
                raise ValueError(f"{file.label} is damaged: its node {node.name!r} has no outputs")
            if (binary := file.binary_of(node)) is not None:
                # Files that lie beside the model have labels of their own.
                key = binary.label if binary.label != file.label else id(binary)
                blobs.setdefault(key, binary)
                positions[-1][node.output[0]] = list(blobs).index(key)

    def plans(infos: Sequence[BinaryInfo]) -> list[GraphPlan]:
        return [plan_of(file, infos, own) for file, own in zip(files, positions, strict=True)]

    return Model(tuple(blobs.values()), plans)
