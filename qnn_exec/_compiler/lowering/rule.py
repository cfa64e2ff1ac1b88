"""A rule is one known fault of the HTP, and a site is the node that a rule looks at and replaces."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..._model.builder import DEFAULT_PACKAGE, Definition, Node, Value, make_parameter, with_data
from ..._model.quantization import Quantization
from ..._model.specs import make_spec

# QNN has these ops twice: under their own names, and as an `operation` of a general op.
_OPERATIONS = {
    "ElementWiseUnary": {2: "ElementWiseAtan", 4: "ElementWiseCos", 5: "ElementWiseExp", 14: "ElementWiseSin"},
    "ElementWiseBinary": {2: "ElementWiseDivide", 13: "ElementWiseMultiply", 16: "ElementWisePower"},
    "ElementWiseNeuron": {6: "Sigmoid", 7: "ElementWiseSoftplus"},
}


def op_of(node: Node) -> str:
    """Return the name by which the rules know a node's op, or '' if it is of another package."""
    if node.package != DEFAULT_PACKAGE:
        return ""
    operation = node.parameters.get("operation")
    is_chosen = operation is not None and operation.size == 1
    return _OPERATIONS.get(node.op, {}).get(np.asarray(operation).item(), node.op) if is_chosen else node.op


def resized(shape: Sequence[int], axis: int, extent: int) -> tuple[int, ...]:
    return (*shape[:axis], extent, *shape[axis + 1 :])


class Tensors:
    """A graph's tensors, and then those that its rewrites add."""

    def __init__(self, graph: Definition) -> None:
        self.graph = graph
        self.producers = {index: node for node in graph.nodes for index in node.outputs}
        self.read = {index for node in graph.nodes for index in node.inputs}
        self._names = {value.name for value in graph.values}
        # QNN has no tensors of rank 0.
        self.values = [
            value if value.shape else dataclasses.replace(value, spec=dataclasses.replace(value.spec, shape=(1,)))
            for value in graph.values
        ]

    def add(self, stem: str, shape: Sequence[int], dtype: DTypeLike, quantization: Quantization | None) -> Value:
        name = f"{stem}::{len(self.values)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        self.values.append(Value(make_spec(name, tuple(map(int, shape)), dtype, quantization), len(self.values)))
        return self.values[-1]


class Site:
    """One node, and the `steps` that are to replace it. A rewrite's last step writes `into` the node's result."""

    def __init__(self, tensors: Tensors, node: Node) -> None:
        self.tensors, self.node = tensors, node
        self.operands = [None if index is None else tensors.values[index] for index in node.inputs]
        self.results = [tensors.values[index] for index in node.outputs]
        self.result = self.results[0]
        self.steps: list[Node] = []

    def input(self, position: int = 0) -> Value:
        if (value := self.operands[position]) is None:
            raise LookupError(position)
        return value

    def array(self, position: int) -> NDArray[Any] | None:
        """Return what an input stores, if it is a constant whose data is at hand."""
        value = self.input(position)
        return None if value._data is None else value._data.view(value.dtype).reshape(value.shape)

    def parameter(self, name: str, default: object = None) -> Any:
        """Return a parameter as a Python number or list. Without a `default`, the node must have it."""
        return self.node.parameters[name].tolist() if default is None or name in self.node.parameters else default

    def producer(self, position: int = 0) -> "Site | None":
        """Return the node of the graph as it was written that computes an input."""
        node = self.tensors.producers.get(self.input(position)._index)
        return Site(self.tensors, node) if node else None

    @property
    def has_floats(self) -> bool:
        """Whether it computes in half precision."""
        return self.input().dtype.name in ("float16", "float32") and self.result.dtype == self.input().dtype

    @property
    def has_integers(self) -> bool:
        return self.input().dtype.kind in "iu" and not self.input().spec.quantization

    def like(self, value: Value, shape: Sequence[int] | None = None, dtype: DTypeLike | None = None) -> Value:
        """Add a tensor like another. With a new dtype it is not quantized."""
        quantization = value.spec.quantization if dtype is None else None
        return self.tensors.add(self.result.name, shape or value.shape, dtype or value.dtype, quantization)

    def constant(
        self, contents: ArrayLike, dtype: DTypeLike | None = None, quantization: Quantization | None = None
    ) -> Value:
        """Add a constant, by default of the first input's dtype."""
        array = np.atleast_1d(contents)
        value = self.tensors.add(self.result.name, array.shape, dtype or self.input().dtype, quantization)
        value = with_data(value, array)
        self.tensors.values[value._index] = value
        return value

    def step(self, op: str, *inputs: Value | float, into: Value | None = None, **parameters: object) -> Value:
        """Add a node. A number becomes a constant of its neighbour's dtype.

        Without `into`, the result is like the first tensor among the inputs, in the shape that they broadcast to.
        """
        first = next(each for each in inputs if isinstance(each, Value))
        values = [each if isinstance(each, Value) else self.constant(each, first.dtype) for each in inputs]
        into = into or self.like(first, np.broadcast_shapes(*(value.shape for value in values)))
        given = {name: make_parameter(op, name, each) for name, each in parameters.items()}
        self.steps.append(Node(op, DEFAULT_PACKAGE, tuple(value._index for value in values), (into._index,), given))
        return into

    def again(self, *inputs: Value, into: Value | Sequence[Value] | None = None, **changes: object) -> Value:
        """Add the node itself, with other first inputs or parameters. By default it writes its own results."""
        results = [into] if isinstance(into, Value) else into or self.results
        changed = {name: make_parameter(self.node.op, name, each) for name, each in changes.items()}
        indices = (*(value._index for value in inputs), *self.node.inputs[len(inputs) :])
        outputs = tuple(value._index for value in results)
        self.steps.append(Node(self.node.op, DEFAULT_PACKAGE, indices, outputs, {**self.node.parameters, **changed}))
        return results[0]

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        return self.step("Cast", value, into=self.like(value, dtype=dtype))

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        """Add a Reshape, unless it changes nothing. One extent may be -1."""
        shape = np.broadcast_to(0, value.shape).reshape(shape).shape
        return value if shape == value.shape else self.step("Reshape", value, into=self.like(value, shape))

    def is_less(self, value: Value, limit: float) -> Value:
        return self.step("ElementWiseLess", value, limit, into=self.like(value, dtype=bool))

    def select(self, condition: Value, chosen: Value, other: Value, into: Value | None = None) -> Value:
        into = into or self.like(other, np.broadcast_shapes(condition.shape, chosen.shape, other.shape))
        return self.step("ElementWiseSelect", condition, chosen, other, into=into)


@dataclasses.dataclass(frozen=True)
class Rule:
    """A fault of the ops named in `ops`, which a node meets if `applies`.

    The node is rewritten if there is a `rewrite` and `can_rewrite`. Otherwise the user is warned, with the `reason`.
    """

    name: str
    ops: str
    reason: str
    applies: Callable[[Site], object]
    rewrite: Callable[[Site], object] | None = None
    can_rewrite: Callable[[Site], object] = lambda site: True
