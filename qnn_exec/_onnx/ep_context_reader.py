"""Reads an EPContext model, whoever wrote it, as its binaries and a plan."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from .._log import warn_user
from .._model.binary_info import BinaryInfo, GraphInfo, Port
from .._model.plan import CpuPart, GraphPlan, Model, NpuPart
from .._model.specs import TensorSpec, has_fixed_shape
from .._storage.blob import Blob
from . import files, graphs
from .files import OnnxFile
from .graphs import EP_CONTEXT, inputs_of, name_of, outputs_of
from .metadata import Metadata

# A CPU part is one protobuf message, so its weights must stay well under 2 GiB.
_MOST_WEIGHTS_IN_A_PART = 1 << 30
# Later opsets have given these ops only more types, and quantization one more attribute.
_SETTLED_OPSET, _SETTLED_OPS = 21, (*graphs.QUANTIZING, "Cast", "Identity", "Reshape", "Transpose")
_SETTLED_TYPES = range(ir.DataType.FLOAT, ir.DataType.INT4 + 1)


def _text(node: ir.Node, name: str) -> str:
    return str(node.attributes[name].value) if name in node.attributes else ""


def _port_names(node: ir.Node) -> dict[str, str]:
    """Return the binary's name for each of a node's tensors."""
    overrides = dict(pair.partition("=")[::2] for pair in _text(node, "io_name_overrides").split(";"))
    return {name: overrides.get(name, name) for name in map(name_of, (*inputs_of(node), *outputs_of(node)))}


def _tensors_by_port(node: ir.Node, values: Sequence[ir.Value], ports: Sequence[Port]) -> dict[str, str]:
    names, port_names, wanted = list(map(name_of, values)), _port_names(node), [port.spec.name for port in ports]
    found = {port_names[name]: name for name in names if port_names[name] in wanted}
    lone_ports, lone_names = [name for name in wanted if name not in found], set(names) - set(found.values())
    if len(lone_ports) == len(lone_names) == 1:  # Only one pairing is possible.
        found[lone_ports[0]] = lone_names.pop()
    return found


def _graph_of(node: ir.Node, own: int | None, infos: Sequence[BinaryInfo]) -> tuple[int, GraphInfo]:
    positions = range(len(infos)) if own is None else [own]
    known = [(position, graph) for position in positions for graph in infos[position].graphs.values()]
    ports = set(_port_names(node).values())
    for matches in (
        [pair for pair in known if pair[1].name == _text(node, "partition_name")],
        [pair for pair in known if pair[1].name == node.name],
        known,
        [pair for pair in known if {port.spec.name for port in (*pair[1].inputs, *pair[1].outputs)} == ports],
    ):
        if len(matches) == 1:
            return matches[0]
    names = [graph.name for _, graph in known]
    raise ValueError(f"its node {node.name!r} is none of the graphs in its context binaries, which are {names}")


def _spec_of(value: ir.Value) -> TensorSpec:
    dtype, shape = graphs.dtype_of(value), graphs.extents_of(value)
    shape = (-1,) if shape is None else shape
    nbytes = 0 if -1 in shape or dtype.hasobject else math.prod(shape) * dtype.itemsize
    return TensorSpec(name_of(value), shape, dtype, nbytes, None)


def _weight_bytes(node: ir.Node) -> int:
    tensors = (value.const_value for value in inputs_of(node))
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, files.StoredTensor))


def _group_into_parts(graph: ir.Graph) -> list[list[ir.Node]]:
    """Return each EPContext node alone, and between them as few runs of CPU nodes as can be."""
    # CPU nodes take the even turns, and EPContext nodes the odd ones.
    turns: dict[ir.Node | None, int] = {None: 0}
    for node in graph:
        turn = max((turns[value.producer()] for value in inputs_of(node)), default=0)
        turns[node] = turn + (turn % 2 != (node.op_type == EP_CONTEXT))
    groups: list[list[ir.Node]] = []
    last_turn, held = -1, 0
    for node in sorted(graph, key=turns.__getitem__):
        held += (nbytes := _weight_bytes(node))
        if turns[node] % 2 or turns[node] != last_turn or held > _MOST_WEIGHTS_IN_A_PART:
            groups.append([])
            last_turn, held = turns[node], nbytes
        groups[-1].append(node)
    return groups


def _least_opset(node: ir.Node, stamped: int) -> int:
    """Return an opset in which a standard node means what it does in the stamped one."""
    if not onnx.defs.has(node.op_type, stamped):
        return stamped
    if node.op_type in _SETTLED_OPS:
        dtypes = {value.dtype for value in (*inputs_of(node), *outputs_of(node))} - {None}
        attributes = onnx.defs.get_schema(node.op_type, _SETTLED_OPSET).attributes
        if node.attributes.keys() <= attributes.keys() and all(dtype in _SETTLED_TYPES for dtype in dtypes):
            return _SETTLED_OPSET
    is_known = stamped <= onnx.defs.onnx_opset_version()
    return onnx.defs.get_schema(node.op_type, stamped).since_version if is_known else stamped


def _lower_versions(model: ir.Model) -> None:
    """Stamp a model with the versions that it needs. Tools write onnx's newest, which onnxruntime may not know yet."""
    if (stamped := model.opset_imports.get("", 0)) > _SETTLED_OPSET and not model.functions:
        needed = (_least_opset(node, stamped) for node in model.graph.all_nodes() if not node.domain)
        model.opset_imports[""] = max([_SETTLED_OPSET, *needed])
    standard = onnx.helper.make_opsetid("", max(model.opset_imports.get("", 0), _SETTLED_OPSET))
    if standard.version <= onnx.defs.onnx_opset_version():
        model.ir_version = min(model.ir_version, onnx.helper.find_min_ir_version_for([standard]))


class _Planner:
    def __init__(self, file: OnnxFile, binaries: dict[str, int], infos: Sequence[BinaryInfo]) -> None:
        self._binaries, self._infos, self._metadata = binaries, infos, Metadata.of(file.model)
        graphs.sort(file.model)
        self._model = graphs.prune(file.model)
        self._values = graphs.values_of(self._model.graph)
        self._specs: dict[str, TensorSpec] = {}
        self._inferred: dict[str, ir.Value] | None = None

    def _take_port(self, name: str, port: Port) -> None:
        """Note the model's own shape with the binary's quantization. Where they disagree, the binary is what runs."""
        declared, actual = self._specs.get(name), dataclasses.replace(port.spec, name=name)
        if declared is None and name in self._values and self._values[name].type:
            declared = _spec_of(self._values[name])
        if declared and (declared.dtype, declared.nbytes) == (actual.dtype, actual.nbytes):
            is_by_axis = actual.quantization is not None and actual.quantization.axis is not None
            actual = actual if is_by_axis else dataclasses.replace(actual, shape=declared.shape)
        elif declared and (name in self._specs or self._metadata.nodes):
            raise ValueError(
                f"its tensor {name!r} is {declared.dtype}{list(declared.shape)}, "
                f"but the context binary has {actual.dtype}{list(actual.shape)}"
            )
        spec = self._specs.setdefault(name, actual)
        if name in self._values and has_fixed_shape(spec):
            graphs.set_type(self._values[name], spec.dtype, spec.shape)

    def _labels(self, nodes: Sequence[ir.Node]) -> tuple[str, ...]:
        labels = (label for node in nodes for label in self._metadata.nodes.get(name_of(node), [graphs.label(node)]))
        return tuple(dict.fromkeys(labels))

    def _npu_part(self, node: ir.Node) -> NpuPart:
        binary, graph = _graph_of(node, self._binaries.get(name_of(node.outputs[0])), self._infos)
        inputs = _tensors_by_port(node, inputs_of(node), graph.inputs)
        outputs = _tensors_by_port(node, outputs_of(node), graph.outputs)
        unfed = [port.spec.name for port in graph.inputs if port.spec.name not in inputs]
        if lacking := unfed + [name for name in map(name_of, outputs_of(node)) if name not in outputs.values()]:
            raise ValueError(f"its node {node.name!r} and the graph {graph.name!r} do not both have {lacking}")
        for port in graph.outputs:
            outputs.setdefault(port.spec.name, f"{graph.name}/unused/{port.spec.name}")
        for tensors, ports in ((inputs, graph.inputs), (outputs, graph.outputs)):
            for port in ports:
                self._take_port(tensors[port.spec.name], port)
        costs = {graph.name: cost} if (cost := self._metadata.costs.get(name_of(node))) else {}
        return NpuPart(binary, graph.name, inputs, outputs, self._labels([node]), costs)

    def _spec(self, value: ir.Value) -> TensorSpec:
        """Return a value's spec. Inference serves a file that does not declare the values between its CPU nodes."""
        if value.type is None:
            self._inferred = graphs.infer_types(self._model) if self._inferred is None else self._inferred
            graphs.merge_type(value, self._inferred.get(name_of(value)))
        if value.type is None:
            raise ValueError(f"it does not give the type of {value.name!r}")
        return self._specs.setdefault(name_of(value), _spec_of(value))

    def _is_weight(self, value: ir.Value) -> bool:
        return value.is_initializer() and value.name not in self._metadata.state

    def _cpu_part(self, nodes: Sequence[ir.Node], wanted: Collection[str]) -> CpuPart:
        results = [value for node in nodes for value in outputs_of(node) if value.name in wanted]
        read = (value for node in nodes for value in inputs_of(node) if not self._is_weight(value))
        members = set(nodes)
        inputs = {name: name for name in (self._spec(v).name for v in read if v.producer() not in members)}
        outputs = {name: name for name in (self._spec(value).name for value in results)}
        model = graphs.model_of(self._model, nodes, results, self._is_weight)
        for value in (value for node in model.graph for value in node.outputs if not value.is_graph_output()):
            value.type = value.shape = None
        for domain in set(model.opset_imports) - {"", *(node.domain for node in model.graph.all_nodes())}:
            if not model.functions:
                del model.opset_imports[domain]
        if not self._metadata.nodes:  # Ours have been through onnxruntime already.
            _lower_versions(model)
        return CpuPart(files.to_bytes(model), inputs, outputs, self._labels(nodes))

    def _constant(self, name: str, tensor: ir.TensorProtocol) -> NDArray[Any]:
        array = np.array(tensor.numpy())
        if tensor.dtype == ir.DataType.STRING:
            array = np.char.decode(array.astype(bytes)).astype(object)
        self._specs.setdefault(name, TensorSpec(name, array.shape, array.dtype, array.nbytes, None))
        return array

    def plan(self) -> GraphPlan:
        graph, metadata = self._model.graph, self._metadata
        groups = _group_into_parts(graph)
        # The binaries' ports come first, since they settle what the file leaves open.
        parts: dict[int, NpuPart | CpuPart]
        parts = {index: self._npu_part(node) for index, (node, *_) in enumerate(groups) if node.op_type == EP_CONTEXT}
        names = [part.graph for part in parts.values() if isinstance(part, NpuPart)]
        wanted = set(map(name_of, graph.outputs))
        for index, nodes in reversed(list(enumerate(groups))):
            if index not in parts:
                parts[index] = self._cpu_part(nodes, wanted)
            wanted.update(parts[index].inputs.values())
        weights = graph.initializers.tensor_items()
        constants = {name: self._constant(name, tensor) for name, tensor in weights if name in wanted}

        fed = [value for value in graph.inputs if not self._is_weight(value)]
        inputs, outputs = ([self._spec(value).name for value in side] for side in (fed, graph.outputs))
        if unknown := [*(metadata.state.keys() - inputs), *(set(metadata.state.values()) - set(outputs))]:
            raise ValueError(f"its state {unknown} is not among its inputs and outputs")
        for name in self._specs.keys() & metadata.quantization.keys():
            self._specs[name] = dataclasses.replace(self._specs[name], quantization=metadata.quantization[name])

        inputs = [name for name in inputs if name not in metadata.state]
        outputs = [name for name in outputs if name not in metadata.state.values()]
        outside = {*inputs, *outputs, *(constants.keys() - metadata.state.keys())}
        return GraphPlan(
            metadata.graph or (names[0] if len(names) == 1 else graph.name or "main"),
            tuple(self._specs[name] for name in inputs),
            tuple(self._specs[name] for name in outputs),
            tuple(parts[index] for index in sorted(parts)),
            tuple(spec for name, spec in self._specs.items() if name not in outside),
            constants,
            metadata.state,
            frozenset(metadata.float_edges),
            metadata.edge_options,
            metadata.agreement or None,
        )


def plan_of(file: OnnxFile, infos: Sequence[BinaryInfo], binaries: dict[str, int] | None = None) -> GraphPlan:
    """Return a model's plan. `binaries` has the position of a node's own binary, by the node's first output."""
    try:
        for warning in Metadata.of(file.model).warnings:
            warn_user(f"in {file.label}, the node {warning}")
        return _Planner(file, binaries or {}, infos).plan()
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file.label} is not an EPContext model that can run: {error}") from None


def open_model(first: OnnxFile, unpack: Callable[[Blob], Sequence[Blob]] = lambda payload: [payload]) -> Model:
    """Return the binaries and plans of a model, and of the files beside it that hold its other graphs.

    `unpack` gives the binaries in a node's payload.
    """
    others = [files.read(first.open(name)) for name in dict.fromkeys(Metadata.of(first.model).more_graphs)]
    binaries: list[Blob] = []
    unpacked: dict[object, range] = {}
    positions: dict[OnnxFile, dict[str, int]] = {file: {} for file in (first, *others)}
    for file, own in positions.items():
        for node in (node for node in file.model.graph if node.op_type == EP_CONTEXT):
            if not (source := _text(node, "source")).lower().startswith("qnn") and source:
                raise ValueError(
                    f"{file.label} was compiled for {source}, not QNN: compile its source with qe.compile_onnx"
                )
            if not node.outputs:
                raise ValueError(f"{file.label} is damaged: its node {node.name!r} has no outputs")
            if (payload := file.binary_of(node)) is not None:
                # Files that lie beside the model have labels of their own.
                key = payload.label if payload.label != file.label else id(payload)
                if key not in unpacked:
                    start = len(binaries)
                    binaries += unpack(payload)
                    unpacked[key] = range(start, len(binaries))
                if len(unpacked[key]) == 1:
                    own[name_of(node.outputs[0])] = unpacked[key][0]
    return Model(tuple(binaries), lambda infos: [plan_of(file, infos, own) for file, own in positions.items()])
