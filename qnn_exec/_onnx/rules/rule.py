"""What a rule is, and what it sees of a node."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..editor import Editor, array_of
from ..graphs import dtype_of, inputs_of, merge_type, name_of, outputs_of, produced_by, shape_of
from ..windows import correct_shape


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A form of node that QNN gets wrong, and what to do about it.

    Attributes:
        name: What the tests call it.
        ops: The op types that it is for, with spaces between them, or "" for any node.
        reason: What goes wrong, for the user. It follows the word "as".
        applies: Says whether a node has that form.
        rewrite: Builds a right form and returns its results, or None if it has no form for this node. The other
            rules then see the new nodes. A node that is not rewritten is kept from the NPU.
        selects: In place of `applies`, finds the nodes in the whole graph before any is rewritten.
        is_fusion: It replaces a pattern that ends at the node, so it goes before the rules that could break the
            pattern up. A node that it does not rewrite is left alone. Rules for speed are of this kind.
        is_optional: A node that it does not rewrite goes on to the next rule.
        is_tolerable: Most inputs never meet the fault. Without `cpu_fallback`, a node that it does not rewrite stays
            on the NPU, with a warning.
        is_last: It depends on what the other rules make of later nodes, so it waits for them.
    """

    name: str
    ops: str
    reason: str
    applies: Callable[["Site"], object] = lambda site: True
    rewrite: Callable[["Site"], ir.Value | Sequence[ir.Value] | None] | None = None
    selects: Callable[[Editor], Iterable[ir.Node]] | None = None
    is_fusion: bool = False
    is_optional: bool = False
    is_tolerable: bool = False
    is_last: bool = False

    def is_for(self, node: ir.Node) -> bool:
        return not self.ops or (not node.domain and node.op_type in self.ops.split())


class Site:
    """One node in its graph, as a rule reads it and builds its replacement. Inputs are given by position."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.editor, self.node, self.inputs = editor, node, node.inputs
        self.output = outputs_of(node)[0]
        self.opset = editor.graph.opset_imports[""]
        self.attributes: dict[str, Any] = {name: attribute.value for name, attribute in node.attributes.items()}
        # What a rewrite could not know and took for granted, of which the user is warned.
        self.assumption = ""
        self._steps: list[ir.Node] = []
        self._has_invalid_step = False

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def input(self, position: int = 0) -> ir.Value:
        value = self.inputs[position]
        assert value is not None
        return value

    def shape(self, position: int = 0) -> tuple[int, ...]:
        return shape_of(self.input(position)) or ()

    def dtype(self, position: int = 0) -> np.dtype[Any]:
        return dtype_of(self.input(position))

    def array(self, position: int) -> NDArray[Any] | None:
        """Return an input's data if it is given and is a weight."""
        return array_of(self.inputs[position]) if self.has(position) else None

    def producer(self, position: int, *ops: str) -> "Site | None":
        """Returns an input's producer if it is one of these ops, and is not kept from the NPU."""
        node = produced_by(self.inputs[position], *ops) if self.has(position) else None
        return Site(self.editor, node) if node and node.name not in self.editor.cpu_reasons else None

    def first_of(self, *ops: str) -> "Site":
        """Follow the first input back through these ops, and return the last one reached, or else this node."""
        site = self
        while earlier := site.producer(0, *ops):
            site = earlier
        return site

    def source(self, position: int, *ops: str) -> "Site | None":
        """Return an input's producer as `producer` does, looking through the input's quantization."""
        dequantize = self.producer(position, "DequantizeLinear")
        if not (quantize := dequantize and dequantize.producer(0, "QuantizeLinear")):
            return self.producer(position, *ops)
        return quantize.producer(0, *ops) or quantize.source(0, *ops)

    def stored(self, position: int) -> ir.Value:
        """Return the integers that an input is dequantized from, or else the input itself."""
        dequantize = self.producer(position, "DequantizeLinear")
        return dequantize.input() if dequantize else self.input(position)

    @property
    def is_quantized(self) -> bool:
        return self.producer(0, "DequantizeLinear") is not None

    @property
    def quantizers(self) -> list["Site"]:
        """The QuantizeLinear nodes that read the result of a quantized node."""
        readers = self.output.consumers() if self.is_quantized else ()
        return [Site(self.editor, node) for node in readers if node.op_type == "QuantizeLinear"]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return shape_of(self.output) or ()

    @property
    def output_dtype(self) -> np.dtype[Any]:
        return dtype_of(self.output)

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.int64) -> ir.Value:
        return self.editor.add_constant(name_of(self.output), np.asarray(value, dtype))

    def steps(
        self, count: int, op: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any
    ) -> list[ir.Value]:
        """Add a node to the replacement, and return its `count` results with their types."""
        node = self.editor.new_node(name_of(self.output), op, inputs, count, attributes=attributes, domain=domain)
        self._steps.append(node)
        found = self.editor.evaluator.infer_by_schema(node)
        self._has_invalid_step |= not found  # The model's opset lacks this op, or lacks it for these types.
        for value in node.outputs:
            merge_type(value, found.get(name_of(value)))
        correct_shape(node)
        return list(node.outputs)

    def step(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Add a node to the replacement, and return its result. An attribute of None is left out."""
        return self.steps(1, op, *inputs, **attributes)[0]

    def again(self, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Add a node like this one, with other inputs if any are given."""
        return self.step(self.node.op_type, *(inputs or self.inputs), **{**self.node.attributes, **attributes})

    def cast(self, value: ir.Value, dtype: DTypeLike) -> ir.Value:
        return self.step("Cast", value, to=ir.DataType.from_numpy(np.dtype(dtype)).value)

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.step("Reshape", value, self.constant(shape))

    def barrier(self, value: ir.Value) -> ir.Value:
        """Add a step that changes nothing, across which neither QNN nor its converter merges nodes."""
        if dtype_of(value).kind in "iu" and self.opset < 12:  # Max took only floats.
            one = self.constant(1, dtype_of(value))
            return self.step("Sub", self.step("Add", value, one), one)
        return self.step("And" if dtype_of(value).kind == "b" else "Max", value, value)

    def quantized_barrier(self, value: ir.Value) -> ir.Value:
        """Add a barrier for the first input, or a value like it, that stays in integers if that is quantized."""
        if not self.is_quantized:
            return self.barrier(value)
        # After a Pad, QNN gets a Max of integers wrong.
        return self.quantized_as(self.step("Mul", value, self.factors(np.ones(1))), value)

    def behind_barriers(self, positions: Collection[int]) -> list[ir.Value | None]:
        """Return the inputs, with a barrier after each of these."""
        return [self.barrier(self.input(at)) if at in positions else value for at, value in enumerate(self.inputs)]

    def after_a_barrier(self) -> ir.Value:
        """Add a node like this one, which QNN cannot merge with the node that makes its first input."""
        return self.again(self.quantized_barrier(self.input()), *self.inputs[1:])

    def factors(self, values: NDArray[Any]) -> ir.Value:
        """Add positive constants to multiply the first input by, quantized if that input is."""
        if not (dequantize := self.producer(0, "DequantizeLinear")):
            return self.constant(values, self.dtype())
        stored = dequantize.dtype()
        scale = values.max() / np.iinfo(stored).max
        levels, zero = self.constant(np.rint(values / scale), stored), self.constant(0, stored)
        return self.step(
            "DequantizeLinear", levels, self.constant(scale, self.dtype()), zero, domain=dequantize.node.domain
        )

    def requantized(self, value: ir.Value, position: int = 0) -> ir.Value:
        """Quantize a step's result as an input is, for a step that only moves that input's values."""
        return self._quantized_like(value, self.producer(position, "DequantizeLinear"))

    def quantized_as(self, value: ir.Value, source: ir.Value) -> ir.Value:
        """Quantize a step's result as the value is that it was moved from."""
        dequantize = produced_by(source, "DequantizeLinear")
        return self._quantized_like(value, Site(self.editor, dequantize) if dequantize else None)

    def quantized_as_output(self, value: ir.Value) -> ir.Value:
        """Quantize a step's result as the node's own is, where the steps after it only move values."""
        quantizers = self.quantizers
        return self._quantized_like(value, quantizers[0] if quantizers and len(self.output.uses()) == 1 else None)

    def quantized(self, value: ir.Value, scale: float, zero_point: np.integer[Any]) -> ir.Value:
        """Quantize a value of a quantized node anew, in the zero point's type."""
        parameters = self.constant(scale, self.dtype()), self.constant(zero_point, zero_point.dtype)
        domain = "com.microsoft" if zero_point.itemsize > 1 and self.opset < 21 else ""
        stored = self.step("QuantizeLinear", value, *parameters, domain=domain)
        return self.step("DequantizeLinear", stored, *parameters, domain=domain)

    def _quantized_like(self, value: ir.Value, quantizing: "Site | None") -> ir.Value:
        if not quantizing or shape_of(quantizing.input(1)) not in ((), (1,)):
            return value
        dtype = quantizing.dtype() if quantizing.node.op_type == "DequantizeLinear" else quantizing.output_dtype
        # A QuantizeLinear has its type from the zero point.
        zero_point = quantizing.input(2) if quantizing.has(2) else self.constant(np.zeros(quantizing.shape(1)), dtype)
        parameters, domain = (quantizing.input(1), zero_point), quantizing.node.domain
        stored = self.step("QuantizeLinear", value, *parameters, domain=domain)
        return self.step("DequantizeLinear", stored, *parameters, domain=domain)

    def rewrite(self, rule: Rule) -> list[ir.Node]:
        """Replace the node as a rule says. Returns the new nodes, or none if the rule has no form for it."""
        found = rule.rewrite(self) if rule.rewrite else None
        results = [found] if isinstance(found, ir.Value) else found or []
        if self._has_invalid_step or len(results) != len(outputs_of(self.node)):
            for step in self._steps:
                step.resize_inputs(0)
            return []
        if self.assumption:
            self.editor.warnings.append(f"{self.editor.origin_of(self.node).mention} {self.assumption}")
        return self.editor.replace(self.node, self._steps, results)

    @property
    def tensors(self) -> list[ir.Value]:
        """All that the node reads and writes."""
        return [*inputs_of(self.node), *outputs_of(self.node)]
