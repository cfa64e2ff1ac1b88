"""A quantized model's float inputs and outputs, and how `quantized_io` makes them the stored type."""

from typing import Any

import numpy as np
from onnx import helper

from ..._model import onnx_nodes
from ..._model.quantization import Quantization
from .graph import Graph
from .prepare import Prepared
from .site import Site

_STORED_TYPES = ("int8", "uint8", "int16", "uint16")


def _quantization(graph: Graph, node: Any, stored: str) -> Quantization | None:
    """A QuantizeLinear's or DequantizeLinear's, if a spec can hold it."""
    site = Site(graph, node)
    scale, zero_point = site.value(1), site.value(2) if site.has(2) else np.zeros((), np.int64)
    if scale is None or zero_point is None or graph.dtype(stored).name not in _STORED_TYPES:
        return None
    if site.attributes.get("block_size") or not np.all(np.isfinite(scale) & (scale > 0)):
        return None
    if scale.size == 1:
        return Quantization(scale.item(), zero_point.item())
    return Quantization(scale, zero_point, site.attributes.get("axis", 1) % len(site.shape()))


def _readers(graph: Graph, name: str) -> list[Any]:
    return [node for node in graph.nodes if name in onnx_nodes.reads(node)]


def float_edges(graph: Graph) -> dict[str, Quantization]:
    """The inputs that are only quantized, all in one way, and the outputs that are dequantized."""
    edges = {}
    for name in (name for name in graph.inputs if name not in graph.outputs):
        readers = _readers(graph, name)
        if all(node.op_type == "QuantizeLinear" and node.input[0] == name for node in readers):
            ways = {(_quantization(graph, node, node.output[0]), graph.dtype(node.output[0])) for node in readers}
            if len(ways) == 1 and (quantization := ways.pop()[0]):
                edges[name] = quantization
    for name in graph.outputs:
        node = graph.makers.get(name)
        if node and node.op_type == "DequantizeLinear" and (found := _quantization(graph, node, node.input[0])):
            edges[name] = found
    return edges


def _rename(graph: Graph, old: str, new: str) -> None:
    for node in graph.nodes:
        if old in node.output or old in onnx_nodes.reads(node):
            onnx_nodes.rename(node, {old: new})
    graph.types[new] = graph.types[old]


def _merge(prepared: Prepared, source: str, target: str, beside: Any) -> None:
    """Makes two tensors one, under the name that the interface needs. If it needs both, one is a copy."""
    graph = prepared.graph
    if target not in graph.outputs:
        _rename(graph, target, source)
    elif source not in (*graph.inputs, *graph.outputs, *graph.weights):
        _rename(graph, source, target)
    else:
        graph.types[target] = graph.types[source]
        prepared.append(copy := helper.make_node("Identity", [source], [target]), prepared.origins[beside.name])
        prepared.held_back[copy.name] = "the converter would take its tensor for plain integers"


def use_stored_types(prepared: Prepared, names: list[str]) -> None:
    graph = prepared.graph
    for name in names:
        if name in graph.inputs:
            for node in _readers(graph, name):
                graph.nodes.remove(node)
                graph.types[name] = graph.types[node.output[0]]
                _merge(prepared, name, node.output[0], node)
        else:
            node = graph.makers[name]
            _rename(graph, name, graph.new_name(f"{name}/float"))  # Other nodes may still read it.
            _merge(prepared, node.input[0], name, node)
    ordered = onnx_nodes.in_running_order(graph.nodes, (*graph.inputs, *graph.weights))
    graph.nodes = onnx_nodes.needed_for(ordered, graph.outputs)
    graph.makers = {name: node for node in graph.nodes for name in node.output}
