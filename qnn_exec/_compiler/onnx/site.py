"""One node in its graph, as the table of faults looks at it and as a rewrite replaces it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from ..._model import onnx_nodes
from .graph import Graph


class Site:
    def __init__(self, graph: Graph, node: Any) -> None:
        self.graph, self.node = graph, node
        self.inputs: list[str] = list(node.input)
        self.output = onnx_nodes.first_result(node)
        self.opset: int = graph.opsets.get("", 0)
        self.attributes = {
            attribute.name: _plain(helper.get_attribute_value(attribute)) for attribute in node.attribute
        }
        self.replacement: list[Any] = []
        # What a rewrite could not know and took for granted, of which the user is warned.
        self.assumption = ""

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and bool(self.inputs[position])

    def shape(self, position: int = 0) -> tuple[int, ...]:
        return self.graph.shape(self.inputs[position]) or ()

    def dtype(self, position: int = 0) -> np.dtype[Any]:
        return self.graph.dtype(self.inputs[position])

    def value(self, position: int) -> NDArray[Any] | None:
        """None unless that input is given, and is a weight."""
        return self.graph.value(self.inputs[position]) if self.has(position) else None

    def maker(self, position: int = 0) -> Any:
        return self.graph.makers.get(self.inputs[position]) if self.has(position) else None

    def is_among(self, analysis: Callable[[Graph], set[str]]) -> bool:
        """Whether an analysis of the whole graph names this node. It runs once, before any rewrite."""
        return self.node.name in self.graph.findings[analysis]

    @property
    def is_quantized(self) -> bool:
        maker = self.maker()
        return maker is not None and maker.op_type == "DequantizeLinear"

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.graph.shape(self.output) or ()

    @property
    def output_dtype(self) -> np.dtype[Any]:
        return self.graph.dtype(self.output)

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        return self.graph.constant(self.output, value, dtype)

    def step(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Adds a node to the replacement. The last one's result takes the place of this node's."""
        name = self.graph.new_name(f"{self.output}/{op}")
        self.replacement.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def again(self, *inputs: str, **attributes: Any) -> str:
        """A step like this node, with other inputs if any are given. An attribute of None is left out."""
        return self.step(self.node.op_type, *(inputs or self.inputs), **{**self.attributes, **attributes})

    def cast(self, name: str, dtype: Any) -> str:
        return self.step("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def factors(self, values: NDArray[Any]) -> str:
        """Positive constants to multiply the first input's values by, quantized if those are."""
        if not self.is_quantized:
            return self.constant(values, self.dtype())
        stored = self.graph.dtype(self.maker().input[0])
        scale = values.max() / np.iinfo(stored).max
        steps, zero = self.constant(np.rint(values / scale), stored), self.constant(0, stored)
        return self.step(
            "DequantizeLinear", steps, self.constant(scale, self.dtype()), zero, domain=self.maker().domain
        )

    def requantized(self, name: str, position: int = 0) -> str:
        """For a step that only moves that input's values, so that a quantized model stays quantized."""
        maker = self.maker(position)
        if not maker or maker.op_type != "DequantizeLinear" or self.graph.shape(maker.input[1]) not in ((), (1,)):
            return name
        stored = self.step("QuantizeLinear", name, *maker.input[1:], domain=maker.domain)
        return self.step("DequantizeLinear", stored, *maker.input[1:], domain=maker.domain)


def _plain(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
