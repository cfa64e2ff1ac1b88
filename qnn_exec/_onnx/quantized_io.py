"""Finds a quantized model's float inputs and outputs, and gives them their stored type for `quantized_io`."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from .._model.quantization import Quantization
from . import graphs
from .editor import Editor
from .graphs import dtype_of, name_of, produced_by
from .rules.rule import Site

_STORED_TYPES = ("int8", "uint8", "int16", "uint16")


def _quantization(site: Site, stored: ir.Value) -> Quantization | None:
    """Return a QuantizeLinear's or DequantizeLinear's parameters, if a spec can hold them."""
    scale, zero_point = site.array(1), site.array(2) if site.has(2) else np.zeros((), np.int64)
    if scale is None or zero_point is None or dtype_of(stored).name not in _STORED_TYPES:
        return None
    if site.attributes.get("block_size") or not np.all(np.isfinite(scale) & (scale > 0)):
        return None
    if scale.size == 1:
        return Quantization(scale.item(), zero_point.item())
    return Quantization(scale, zero_point, site.attributes.get("axis", 1) % len(site.shape()))


def float_edges(editor: Editor) -> dict[str, Quantization]:
    """Find the inputs that are only quantized, all in one way, and the outputs that are dequantized."""
    graph, edges = editor.graph, {}
    for value in (value for value in graph.inputs if not value.is_graph_output()):
        if all(node.op_type == "QuantizeLinear" and not index and node.graph is graph for node, index in value.uses()):
            sites = [Site(editor, node) for node in value.consumers()]
            ways = {(_quantization(site, site.output), site.output_dtype) for site in sites}
            if len(ways) == 1 and (quantization := ways.pop()[0]):
                edges[name_of(value)] = quantization
    for value in graph.outputs:
        node = produced_by(value, "DequantizeLinear")
        if node and (quantization := _quantization(site := Site(editor, node), site.input())):
            edges[name_of(value)] = quantization
    return edges


def _expose(editor: Editor, stored: ir.Value, output: ir.Value, beside: ir.Node) -> None:
    """Put `stored` in an output's place, under that output's name. If it needs its own name too, a copy goes there."""
    if stored.producer() is None or stored.is_graph_output():
        copy = editor.new_node(name_of(output), "Identity", [stored])
        editor.name_node(copy, editor.origin_of(beside))
        editor.cpu_reasons[name_of(copy)] = "the converter would take its tensor for plain integers"
        editor.graph.append(copy)
        graphs.merge_type(copy.outputs[0], stored)
        stored = copy.outputs[0]
    stored.name, output.name = output.name, editor.names.new(f"{output.name}/float")  # Other nodes may still read it.
    editor.graph.outputs[editor.graph.outputs.index(output)] = stored


def use_stored_types(editor: Editor, names: Iterable[str]) -> None:
    for value in map(graphs.values_of(editor.graph).__getitem__, names):
        if node := value.producer():
            _expose(editor, Site(editor, node).input(), value, node)
            continue
        for node in value.consumers():
            stored = node.outputs[0]
            value.type = stored.type
            if stored.is_graph_output():
                _expose(editor, value, stored, node)
            stored.replace_all_uses_with(value)
    editor.prune()
