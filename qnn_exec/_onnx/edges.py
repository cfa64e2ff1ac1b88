"""Gives a model's inputs and outputs the layout and the type that the NPU computes in."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from .._model.options import CompileOptions
from . import graphs, quantized_io
from .editor import Editor, Origin
from .graphs import QUANTIZING, dtype_of, name_of, produced_by, shape_of
from .rules.rule import Site

_MOST_IMAGE_CHANNELS = 4
# Arithmetic is not among them: on three channels that come last, it costs more than the transpose does.
_PASSING_ON = ("Cast", "Identity", *QUANTIZING)


class _Edge:
    """Builds the nodes between one input or output and the rest of the graph."""

    def __init__(self, editor: Editor, value: ir.Value, option: str) -> None:
        self._editor, self._name, self._option = editor, name_of(value), option
        self.nodes: list[ir.Node] = []

    def step(self, op: str, *inputs: ir.Value | None, like: ir.Node | None = None, **attributes: Any) -> ir.Value:
        node = self._editor.new_node(self._name, op, inputs, attributes=attributes, domain=like.domain if like else "")
        label = f"{self._name} ({self._option})"
        self._editor.name_node(node, Origin(label, label, f"the {op} that {self._option} adds to {self._name!r}"))
        self.nodes.append(node)
        return node.outputs[0]

    def requantized(self, value: ir.Value, like: ir.Node | None) -> ir.Value:
        """Quantize a value as a node does and dequantize it again, which makes its neighbour a quantized op."""
        if like is None:
            return value
        site = Site(self._editor, like)
        dtype = site.output_dtype if like.op_type == "QuantizeLinear" else site.dtype()
        parameters = site.input(1), site.input(2) if site.has(2) else site.constant(0, dtype)
        stored = self.step("QuantizeLinear", value, *parameters, like=like)
        return self.step("DequantizeLinear", stored, *parameters, like=like)


Change = Callable[[_Edge, ir.Value], ir.Value]


def _change_input(editor: Editor, value: ir.Value, option: str, outer: ir.Value, restore: Change) -> None:
    """Put `outer` in an input's place, and compute the input from it."""
    edge, graph = _Edge(editor, value, option), editor.graph
    inner = restore(edge, outer)
    value.replace_all_uses_with(inner)
    graph.inputs[graph.inputs.index(value)] = outer
    if len(graph):
        graph.insert_before(graph[0], edge.nodes)
    else:
        graph.extend(edge.nodes)
    for node in edge.nodes:
        editor.evaluator.infer(node)


def _change_output(editor: Editor, value: ir.Value, option: str, change: Change) -> None:
    edge, graph = _Edge(editor, value, option), editor.graph
    outer = change(edge, value)
    graph.extend(edge.nodes)
    graph.outputs[:] = [outer if each is value else each for each in graph.outputs]
    outer.name, value.name = value.name, editor.names.new(f"{value.name}/inner")
    for node in edge.nodes:
        editor.evaluator.infer(node)


def _new_input(value: ir.Value, dtype: Any, shape: tuple[int, ...]) -> ir.Value:
    graphs.set_type(outer := ir.Value(name=value.name), np.dtype(dtype), shape)
    return outer


def _put_channels_last(editor: Editor, value: ir.Value, is_quantized: bool) -> None:
    shape = shape_of(value) or ()
    if len(shape) < 3:
        has = f"the shape {list(shape)}" if shape_of(value) is not None else "no fixed shape"
        raise ValueError(f"channels_last needs a batch, channels and a further axis, and {value.name!r} has {has}")
    rank = len(shape)
    if value.is_graph_input():
        quantize = value.consumers()[0] if is_quantized else None

        def restore(edge: _Edge, outer: ir.Value) -> ir.Value:
            return edge.step("Transpose", edge.requantized(outer, quantize), perm=[0, rank - 1, *range(1, rank - 1)])

        outer = _new_input(value, dtype_of(value), (shape[0], *shape[2:], shape[1]))
        _change_input(editor, value, "channels_last", outer, restore)
        return

    def move(edge: _Edge, inner: ir.Value) -> ir.Value:
        moved = edge.step("Transpose", inner, perm=[0, *range(2, rank), 1])
        return edge.requantized(moved, produced_by(inner, "DequantizeLinear") if is_quantized else None)

    _change_output(editor, value, "channels_last", move)


def _halve(editor: Editor, value: ir.Value) -> None:
    def cast_to(dtype: ir.DataType) -> Change:
        return lambda edge, source: edge.step("Cast", source, to=dtype.value)

    if value.is_graph_input():
        outer = _new_input(value, np.float16, shape_of(value) or ())
        _change_input(editor, value, "half_io", outer, cast_to(ir.DataType.FLOAT))
    else:
        _change_output(editor, value, "half_io", cast_to(ir.DataType.FLOAT16))


def _edges(graph: ir.Graph) -> list[ir.Value]:
    """Return the inputs and outputs that can change. An input that is also an output must stay as it is."""
    values = dict.fromkeys((*graph.inputs, *graph.outputs))
    return [value for value in values if not (value.is_graph_input() and value.is_graph_output())]


def change_edges(editor: Editor, options: CompileOptions) -> None:
    """Apply `channels_last` and `half_io`. The edges that `quantized_io` will change are left to it."""
    if not options.channels_last and not options.half_io:
        return
    quantized = quantized_io.float_edges(editor)
    edges = {name_of(value): value for value in _edges(editor.graph)}
    for name in options.channels_last:
        if name not in edges:
            raise ValueError(
                f"channels_last names {name!r}, but the inputs and outputs that can move are {list(edges)}"
            )
        _put_channels_last(editor, edges[name], name in quantized and quantized[name].axis is None)
    for value in _edges(editor.graph) if options.half_io else ():
        is_left = options.quantized_io and value.name in quantized
        if dtype_of(value) == np.float32 and shape_of(value) is not None and not is_left:
            _halve(editor, value)


def _feeds_a_convolution(value: ir.Value) -> bool:
    """Whether convolutions, and nothing else, take this value as their input."""
    return bool(value.uses()) and all(
        not position
        and (node.op_type == "Conv" or (node.op_type in _PASSING_ON and _feeds_a_convolution(node.outputs[0])))
        for node, position in value.uses()
    )


def _images(graph: ir.Graph) -> Iterator[ir.Value]:
    for value in graph.inputs:
        shape = shape_of(value) or ()
        if len(shape) == 4 and 1 < shape[1] <= _MOST_IMAGE_CHANNELS and _feeds_a_convolution(value):
            yield value


def possible_options(editor: Editor, quantized: Collection[str]) -> dict[str, list[str]]:
    """Return the inputs that `channels_last` and `half_io` would spare a transpose and a cast."""
    floats = (v for v in editor.graph.inputs if dtype_of(v) == np.float32 and v.name not in quantized and v.uses())
    found = {"channels_last": list(map(name_of, _images(editor.graph))), "half_io": list(map(name_of, floats))}
    return {option: names for option, names in found.items() if names}
