"""Finds the first node that diverges, by bisection, as `git bisect` finds a commit.

Each step compiles the model only as far as one tensor. Asking for all tensors at once would take one compile, but
would stop QNN from fusing nodes, and its faults are often in what it fuses.
"""

from collections.abc import Callable
from typing import Any

from .._model import onnx_nodes
from .._model.onnx_files import inputs_of


def first_diverging(graph: Any, output: str, diverges: Callable[[str], bool]) -> tuple[Any, str]:
    """A node and its result, which diverges although what the node reads does not. `output` is known to diverge."""
    variable = {value.name for value in inputs_of(graph)}
    nodes = onnx_nodes.in_running_order(graph.node, {*variable, *(tensor.name for tensor in graph.initializer)})
    makers = {name: node for node in nodes for name in node.output}
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and variable.intersection(onnx_nodes.reads(node)):
            variable.update(filter(None, node.output))
    # To end a model inside a quantized op would make a float op of it.
    inside = {name for node in nodes if node.op_type == "QuantizeLinear" for name in (node.input[0], node.output[0])}

    def leading_to(tensor: str) -> list[str]:
        needed = onnx_nodes.needed_for(nodes, [tensor])
        return list(dict.fromkeys(name for node in needed for name in onnx_nodes.reads(node) if name in makers))

    guilty, suspects = output, (variable & set(makers)) - inside
    order = {name: index for index, name in enumerate(makers)}
    while left := sorted(suspects.intersection(leading_to(guilty)), key=order.__getitem__):
        middle = left[(len(left) - 1) // 2]
        if diverges(middle):
            guilty = middle
        else:
            suspects -= {middle, *leading_to(middle)}
    node = makers.get(guilty)
    while node is not None and node.op_type in onnx_nodes.QUANTIZING and node.input[0] in inside & set(makers):
        node = makers[node.input[0]]
    return node, guilty
