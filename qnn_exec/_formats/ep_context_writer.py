"""Writes plans as EPContext ONNX models, which onnxruntime-qnn loads too."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._model import onnx_nodes, onnx_storage, onnx_types, protobuf
from .._model.binary_info import BinaryInfo
from .._model.onnx_notes import Notes
from .._model.onnx_storage import EP_CONTEXT, OnnxFile
from .._model.plan import CpuPart, GraphPlan, NpuPart
from .._storage.atomic import PathLike
from .._storage.blob import Blob

_DOMAIN = "com.microsoft"
# Old enough for any onnxruntime that has QNN. CPU parts bring their own.
_IR_VERSION, _OPSET = 8, 17
_LARGEST_INLINE_WEIGHT = 1 << 16


class _Writer:
    def __init__(self, plan: GraphPlan, infos: Sequence[BinaryInfo], label: str) -> None:
        import onnx

        self.file = OnnxFile(onnx.ModelProto(ir_version=_IR_VERSION, producer_name="qnn-exec"), label)
        self.notes = Notes(plan.name, float_edges=sorted(plan.float_edges), state=dict(plan.state))
        # The node that carries each binary.
        self.carriers: dict[int, Any] = {}
        self._infos, self._graph = infos, self.file.model.graph
        self._opsets: dict[str, int] = {}
        specs = (*plan.inputs, *plan.outputs, *plan.intermediates)
        self._values = {spec.name: onnx_types.described(spec) for spec in specs}
        self._tensors = {*self._values, *plan.constants}

        for part in plan.parts:
            self._add_npu_part(part) if isinstance(part, NpuPart) else self._add_cpu_part(part)
        for name, array in plan.constants.items():
            self._add_weight(onnx.numpy_helper.from_array(array, name))
        inputs = [*(spec.name for spec in plan.inputs), *plan.state]
        outputs = [*(spec.name for spec in plan.outputs), *plan.state.values()]
        self._graph.name = plan.name or "main"
        self._graph.input.extend(self._values[name] for name in inputs)
        self._graph.output.extend(self._values[name] for name in outputs)
        self._graph.value_info.extend(value for name, value in self._values.items() if name not in (*inputs, *outputs))
        for domain, version in {"": _OPSET, _DOMAIN: 1, **self._opsets}.items():
            self.file.model.opset_import.add(domain=domain, version=version)
        self.notes.quantization = {s.name: s.quantization for s in (*plan.inputs, *plan.outputs) if s.quantization}

    def _new_tensor(self, stem: str) -> str:
        while stem in self._tensors:
            stem += "_"
        self._tensors.add(stem)
        return stem

    def _add(self, node: Any, labels: Sequence[str] = ()) -> Any:
        while not node.name or node.name in self.notes.nodes:
            node.name = f"{node.name or node.op_type}_{len(self.notes.nodes)}"
        self.notes.nodes[node.name] = list(labels)
        self._graph.node.append(node)
        return self._graph.node[-1]

    def _add_weight(self, tensor: Any) -> None:
        if len(data := tensor.raw_data) > _LARGEST_INLINE_WEIGHT:
            onnx_storage.refer(tensor, self.file.hold(Blob.of(data)), 0, len(data))
        self._graph.initializer.append(tensor)

    def _add_npu_part(self, part: NpuPart) -> None:
        from onnx import helper

        info = self._infos[part.binary]
        graph, inputs = info.graphs[part.graph], {}
        for port in (port.spec.name for port in graph.inputs):
            name = part.inputs[port]
            if name in inputs:  # Ports are found by their tensors' names, so no two can share a tensor.
                self._add(helper.make_node("Identity", [name], [name := self._new_tensor(name)]))
            inputs[name] = port
        outputs = {part.outputs[port.spec.name]: port.spec.name for port in graph.outputs}
        attributes: dict[str, Any] = {
            "source": "QNNExecutionProvider",
            "partition_name": part.graph,
            "main_context": int(part.binary not in self.carriers),
            "max_size": info.spill_fill_size,
            "ep_sdk_version": info.build_id,
        }
        if renamed := {name: port for name, port in (inputs | outputs).items() if name != port}:
            if odd := [name for pair in renamed.items() for name in pair if re.search("[;=]", name)]:
                raise ValueError(f"an EPContext model cannot rename {odd[0]!r}, which has ';' or '=' in it")
            attributes["io_name_overrides"] = "".join(f"{name}={port};" for name, port in renamed.items())
        node = helper.make_node(EP_CONTEXT, list(inputs), list(outputs), part.graph, domain=_DOMAIN, **attributes)
        self.carriers.setdefault(part.binary, self._add(node, part.nodes))

    def _add_cpu_part(self, part: CpuPart) -> None:
        model = type(self.file.model).FromString(part.model)
        names = {**part.inputs, **part.outputs}
        for value in (*model.graph.input, *model.graph.output):
            self._values[names[value.name]].type.CopyFrom(value.type)  # A spec does not say what a sequence holds.
        names |= {name: self._new_tensor(name) for name in sorted(onnx_nodes.defined_in(model.graph) - set(names))}
        for tensor in model.graph.initializer:
            tensor.name = names[tensor.name]
            self._add_weight(tensor)
        for index, node in enumerate(model.graph.node):
            onnx_nodes.rename(node, names)
            self._add(node, () if index else part.nodes)
        self._opsets |= {entry.domain: entry.version for entry in model.opset_import}
        self.file.model.ir_version = max(self.file.model.ir_version, model.ir_version)
        self.file.model.functions.extend(f for f in model.functions if f not in self.file.model.functions)


def _write_whole(writer: _Writer, binaries: Sequence[Blob], path: Path) -> bool:
    """False if it would be more than an ONNX file can hold."""
    for position, node in writer.carriers.items():
        onnx_storage.set_payload(node, writer.file.hold(binaries[position]))
    writer.notes.add_to(writer.file.model)
    pieces = writer.file.whole()
    if fits := protobuf.size(pieces) <= onnx_storage.LARGEST_FILE:
        onnx_storage.write(pieces, path)
    return fits


def save(binaries: Sequence[Blob], plans: Sequence[GraphPlan], infos: Sequence[BinaryInfo], target: PathLike) -> None:
    """One file where that can be. Otherwise the rest go beside it, and it is written last."""
    path = Path(os.fsdecode(target))
    writers = [_Writer(plan, infos, str(path)) for plan in plans]
    if len(writers) == 1 and _write_whole(writers[0], binaries, path):
        return

    # An ONNX file has one graph, so the others get files of their own over the same binaries.
    others = (f"{index}_{re.sub(r'[^0-9A-Za-z_-]', '_', plan.name)[:40]}" for index, plan in enumerate(plans))
    paths = [path, *[path.with_name(f"{path.stem}_{name}.onnx") for name in others][1:]]
    writers[0].notes.more_graphs = [other.name for other in paths[1:]]
    # Named by content, so that a model that this one replaces stays whole until it is replaced.
    names = [f"{path.stem}_{binary.signature[:12]}_qnn.bin" for binary in binaries]
    for position in {position for writer in writers for position in writer.carriers}:
        binaries[position].save(path.with_name(names[position]))
    for writer, own in reversed(list(zip(writers, paths, strict=True))):
        for position, node in writer.carriers.items():
            onnx_storage.set_payload(node, names[position])
        writer.file.move_weights_to(own.with_name(f"{own.name}.data"))
        writer.notes.add_to(writer.file.model)
        onnx_storage.write([writer.file.model.SerializeToString()], own)
