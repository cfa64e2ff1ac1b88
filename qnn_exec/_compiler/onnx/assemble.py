"""Makes one EPContext model, with the source's own interface, from what the converter took and what it left."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..._model import onnx_nodes, onnx_types
from ..._model.onnx_nodes import QUANTIZING
from ..._model.onnx_notes import Notes
from ..._model.onnx_storage import EP_CONTEXT, OnnxFile
from .prepare import Origin, Prepared
from .split import Split


def _fused_into(prepared: Prepared, node: Any, surviving: set[str]) -> list[str]:
    """onnxruntime names a node that it fuses after the first of its members. Those that read on from it follow."""
    starts = [other for other in prepared.graph.nodes if node.name.startswith(other.name)]
    members = [max(starts, key=lambda other: len(other.name))] if starts else []
    for other in prepared.graph.nodes if members else ():
        if set(members[-1].output).difference(surviving).intersection(other.input):
            members.append(other)
    return [member.name for member in members]


def _stood_for(prepared: Prepared, nodes: Sequence[Any]) -> list[list[Any]]:
    """For each of the result's nodes, the prepared nodes that it computes. The converter fuses and drops some."""
    graph, surviving = prepared.graph, {name for node in nodes for name in node.output}
    by_name = {node.name: node for node in graph.nodes}
    owners = {node.name: index for index, node in enumerate(nodes) if node.name in by_name}
    for index, node in enumerate(nodes):
        if node.op_type != EP_CONTEXT and node.name not in by_name:
            owners = dict.fromkeys(_fused_into(prepared, node, surviving), index) | owners
    for index, node in enumerate(nodes):
        wanted, seen = [] if node.name in by_name else list(node.output), set()
        while wanted:
            maker = graph.makers.get(wanted.pop())
            if maker is not None and maker.name not in seen and owners.setdefault(maker.name, index) == index:
                seen.add(maker.name)
                wanted += onnx_nodes.reads(maker)
    shares: list[list[Any]] = [[] for _ in nodes]
    for node in graph.nodes:
        if node.name in owners:
            shares[owners[node.name]].append(node)
    return shares


def _labels(prepared: Prepared, nodes: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(prepared.origins[node.name].label for node in nodes))


def assemble(
    prepared: Prepared, split: Split, converted: OnnxFile | None, label: str
) -> tuple[OnnxFile, Notes, list[Any]]:
    """The model, its notes, and the prepared nodes that it leaves to the CPU."""
    graph = prepared.graph
    nodes, weights, types = graph.nodes, dict(graph.weights), dict(graph.types)
    if converted and any(node.op_type == EP_CONTEXT for node in converted.model.graph.node):
        found = converted.model.graph
        nodes = split.restored(found.node)
        weights |= {tensor.name: tensor for tensor in found.initializer}
        for value in found.value_info:
            types[value.name] = onnx_types.completed(types.get(value.name), value.type)
        for name in {name for node in nodes for name in node.output} & set(weights):
            del weights[name]
    nodes = onnx_nodes.needed_for(onnx_nodes.in_running_order(nodes, (*graph.inputs, *weights)), graph.outputs)
    used = {*graph.outputs, *(name for node in nodes for name in onnx_nodes.reads(node))}

    kept = [tensor for name, tensor in weights.items() if name in used]
    model = graph.model_of(nodes, graph.described(graph.inputs), graph.described(graph.outputs), kept)
    for domain in {node.domain for node in nodes} - set(graph.opsets):
        model.opset_import.add(domain=domain, version=1)
    for name in (name for node in nodes for name in node.output if name in types and name not in graph.outputs):
        model.graph.value_info.add(name=name).type.CopyFrom(types[name])
    file = OnnxFile(model, label, graph.folder)
    file.load_inner_tensors()

    notes, on_cpu = Notes(warnings=prepared.warnings), []
    for index, (node, share) in enumerate(zip(model.graph.node, _stood_for(prepared, nodes), strict=True)):
        node.name = node.name or graph.new_name(f"node_{index}")
        if not share and node.op_type not in (EP_CONTEXT, "Identity", *QUANTIZING):  # The converter made it.
            prepared.origins.setdefault(node.name, Origin(onnx_nodes.label(node), onnx_nodes.name_nodes([node])))
            share = [node]
        notes.nodes[node.name] = _labels(prepared, share)
        on_cpu += [] if node.op_type == EP_CONTEXT else share
    return file, notes, on_cpu
