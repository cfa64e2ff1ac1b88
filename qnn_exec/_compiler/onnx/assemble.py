"""Makes one EPContext model, with the source's own interface, from what the converter took and what it left."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..._model import onnx_nodes, onnx_storage, onnx_types
from ..._model.onnx_notes import Notes
from ..._model.onnx_storage import EP_CONTEXT, OnnxFile
from .prepare import Prepared
from .split import Split


def _stood_for(prepared: Prepared, nodes: Sequence[Any]) -> list[list[Any]]:
    """For each of the result's nodes, the prepared nodes that it computes. The converter fuses and drops some."""
    graph = prepared.graph
    by_name = {node.name: node for node in graph.nodes}
    owners = {node.name: index for index, node in enumerate(nodes) if node.name in by_name}
    for index, node in enumerate(nodes):
        wanted = [] if node.name in by_name else list(node.output)
        while wanted:
            maker = graph.makers.get(wanted.pop())
            if maker is not None and maker.name not in owners:
                owners[maker.name] = index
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
    for tensor in list(onnx_storage.stored_tensors(model.graph))[len(kept) :]:
        onnx_types.load_data(tensor, file.open)  # Only the graph's own weights can be stored apart.

    notes, on_cpu = Notes(warnings=prepared.warnings), []
    for index, (node, share) in enumerate(zip(model.graph.node, _stood_for(prepared, nodes), strict=True)):
        node.name = node.name or graph.new_name(f"node_{index}")
        notes.nodes[node.name] = _labels(prepared, share)
        on_cpu += [] if node.op_type == EP_CONTEXT else share
    return file, notes, on_cpu
