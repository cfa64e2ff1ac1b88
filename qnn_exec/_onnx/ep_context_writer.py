"""Writes plans as EPContext models, which onnxruntime-qnn loads too."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from .._model.binary_info import BinaryInfo
from .._model.plan import CpuPart, GraphPlan, NpuPart
from .._storage.atomic import PathLike
from .._storage.blob import Blob
from . import files, graphs, protobuf, serde
from .graphs import EP_CONTEXT, UniqueNames, name_of
from .metadata import Metadata

_DOMAIN = "com.microsoft"
# Old enough for any onnxruntime that has QNN. CPU parts bring their own.
_IR_VERSION, _OPSET = 8, 17


class _Writer:
    """Builds the model of one plan. `carriers` has the node that is to hold or name each binary."""

    def __init__(self, plan: GraphPlan, infos: Sequence[BinaryInfo]) -> None:
        self._graph = graph = ir.Graph(
            [], [], nodes=[], opset_imports={"": _OPSET, _DOMAIN: 1}, name=plan.name or "main"
        )
        self.model = ir.Model(graph, ir_version=_IR_VERSION, producer_name="qnn-exec")
        self.metadata = Metadata(plan.name, float_edges=sorted(plan.float_edges), state=dict(plan.state))
        self.metadata.quantization = {s.name: s.quantization for s in (*plan.inputs, *plan.outputs) if s.quantization}
        self.metadata.edge_options = {option: list(names) for option, names in plan.edge_options.items()}
        self.metadata.agreement = dict(plan.agreement or {})
        self.carriers: dict[int, ir.Node] = {}
        self._infos = infos

        self._values = {name: ir.Value(name=name) for name in plan.constants}
        for spec in (*plan.inputs, *plan.outputs, *plan.intermediates):
            graphs.set_type(self._values.setdefault(spec.name, ir.Value(name=spec.name)), spec.dtype, spec.shape)
        self._value_names, self._node_names = UniqueNames(self._values), UniqueNames()
        graph.inputs.extend(self._values[name] for name in (*(spec.name for spec in plan.inputs), *plan.state))
        for name, array in plan.constants.items():
            self._values[name].const_value = serde.tensor_from_array(array)
            graph.register_initializer(self._values[name])
        for part in plan.parts:
            self._add_npu_part(part) if isinstance(part, NpuPart) else self._add_cpu_part(part)
        graph.outputs.extend(
            self._values[name] for name in (*(spec.name for spec in plan.outputs), *plan.state.values())
        )

    def _add(self, node: ir.Node, labels: Sequence[str] = ()) -> ir.Node:
        node.name = self._node_names.new(node.name or node.op_type)
        self.metadata.nodes[node.name] = list(labels)
        self._graph.append(node)
        return node

    def _add_npu_part(self, part: NpuPart) -> None:
        info = self._infos[part.binary]
        graph, inputs = info.graphs[part.graph], dict[ir.Value, str]()
        for port in (port.spec.name for port in graph.inputs):
            value = self._values[part.inputs[port]]
            if value in inputs:  # Ports are found by their tensors' names, so no two can share a tensor.
                copy = ir.Value(name=self._value_names.new(name_of(value)), type=value.type, shape=value.shape)
                value = self._add(ir.node("Identity", [value], outputs=[copy])).outputs[0]
            inputs[value] = port
        outputs = {self._values[part.outputs[port.spec.name]]: port.spec.name for port in graph.outputs}
        attributes: dict[str, str | int] = {
            "source": "QNNExecutionProvider",
            "partition_name": part.graph,
            "main_context": int(part.binary not in self.carriers),
            "max_size": info.spill_fill_size,
            "ep_sdk_version": info.build_id,
        }
        if renamed := {name_of(value): port for value, port in (inputs | outputs).items() if value.name != port}:
            if odd := [name for pair in renamed.items() for name in pair if re.search("[;=]", name)]:
                raise ValueError(f"an EPContext model cannot rename {odd[0]!r}, which has ';' or '=' in it")
            attributes["io_name_overrides"] = "".join(f"{name}={port};" for name, port in renamed.items())
        node = ir.node(EP_CONTEXT, list(inputs), attributes, domain=_DOMAIN, outputs=list(outputs), name=part.graph)
        self.carriers.setdefault(part.binary, self._add(node, part.nodes))
        if part.cost:
            self.metadata.costs[name_of(node)] = part.cost

    def _add_cpu_part(self, part: CpuPart) -> None:
        model = serde.deserialize(onnx.ModelProto.FromString(part.model))
        inputs = [self._values[part.inputs[name_of(value)]] for value in model.graph.inputs]
        for ours, theirs in zip(inputs, model.graph.inputs, strict=True):
            ours.type, ours.shape = theirs.type, theirs.shape  # A spec does not say what a sequence holds.
        nodes, outputs = graphs.dissolve(
            model.graph, inputs, self._graph, lambda name: part.outputs.get(name) or self._value_names.new(name)
        )
        self._values |= {name_of(value): value for value in outputs}
        for index, node in enumerate(nodes):
            self._add(node, () if index else part.nodes)
        self.model.opset_imports.update(model.opset_imports)
        self.model.functions.update(model.functions)
        self.model.ir_version = max(self.model.ir_version, model.ir_version)

    def finish(self, binaries: Sequence[Blob | str]) -> ir.Model:
        """Return the model, which embeds each binary that is a blob, and names each that is a file's name."""
        for position, node in self.carriers.items():
            files.set_binary(node, binaries[position])
        self.metadata.add_to(self.model)
        return self.model


def save(binaries: Sequence[Blob], plans: Sequence[GraphPlan], infos: Sequence[BinaryInfo], target: PathLike) -> None:
    """Write one file where that can be. Otherwise the rest go beside it, and it is written last."""
    path = Path(os.fsdecode(target))
    writers = [_Writer(plan, infos) for plan in plans]
    if (
        len(writers) == 1
        and protobuf.size(pieces := files.to_pieces(writers[0].finish(binaries))) <= files.LARGEST_FILE
    ):
        files.write(pieces, path)
        return

    # An ONNX file has one graph, so the others get files of their own over the same binaries.
    others = (f"{index}_{re.sub(r'[^0-9A-Za-z_-]', '_', plan.name)[:40]}" for index, plan in enumerate(plans))
    paths = [path, *[path.with_name(f"{path.stem}_{name}.onnx") for name in others][1:]]
    writers[0].metadata.more_graphs = [other.name for other in paths[1:]]
    # Named by content, so that a model that this one replaces stays whole until it is replaced.
    names = [f"{path.stem}_{binary.signature[:12]}_qnn.bin" for binary in binaries]
    for position in {position for writer in writers for position in writer.carriers}:
        binaries[position].save(path.with_name(names[position]))
    for writer, own in reversed(list(zip(writers, paths, strict=True))):
        files.write_with_external_data(writer.finish(names), own)
