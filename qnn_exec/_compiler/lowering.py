"""Rewrites a built graph into nodes that QNN takes and gets right. Programs keep the graph as it was written."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._model.builder import DEFAULT_PACKAGE, Definition, Node, Value, with_data
from .._model.specs import is_float, make_spec

_SLICE_MASKS = ("begin_mask", "end_mask", "shrink_axes", "new_axes_mask")


class Lowering:
    """Lowers one graph, node by node. `values` are the graph's own, and then those that `nodes_for` adds."""

    def __init__(self, graph: Definition, is_htp: bool) -> None:
        self._graph, self._is_htp = graph, is_htp
        self._names = {value.name for value in graph.values}
        self._read = {index for node in graph.nodes for index in node.inputs}
        self._made: list[Node] = []
        # QNN has no tensors of rank 0.
        self.values = [
            value if value.shape else dataclasses.replace(value, spec=dataclasses.replace(value.spec, shape=(1,)))
            for value in graph.values
        ]

    def nodes_for(self, node: Node) -> list[Node]:
        self._made = []
        inputs = [index for index in node.inputs if index is not None]
        if node.package == DEFAULT_PACKAGE and inputs and len(inputs) == len(node.inputs):
            if node.op == "Cast" and self._is_htp and len(inputs) == len(node.outputs) == 1:
                self._cast(inputs[0], node.outputs[0])
            elif any(not self._graph.values[index].shape for index in (*inputs, *node.outputs)):
                self._keep_ranks(node, inputs)
        return self._made or [node]

    def _new(self, like: int, shape: Sequence[int] | None = None, dtype: Any = None) -> int:
        """Add a tensor like another. With a new dtype it is not quantized."""
        spec = self.values[like].spec
        name = f"{spec.name}::{len(self.values)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        quantization = spec.quantization if dtype is None else None
        spec = make_spec(name, tuple(shape or spec.shape), np.dtype(dtype or spec.dtype), quantization)
        self.values.append(Value(spec, len(self.values)))
        return len(self.values) - 1

    def _zero(self, like: int) -> int:
        index = self._new(like, (1,), self.values[like].dtype)
        self.values[index] = with_data(self.values[index], np.zeros(1))
        return index

    def _op(self, op: str, inputs: Sequence[int], output: int, parameters: Mapping[str, Any] | None = None) -> int:
        self._made.append(Node(op, DEFAULT_PACKAGE, tuple(inputs), (output,), parameters or {}))
        return output

    def _as_int32(self, index: int) -> int:
        return self._op("Cast", [index], self._new(index, dtype="int32"))

    def _cast(self, source: int, target: int) -> None:
        given, wanted = self.values[source].spec, self.values[target].spec
        if wanted.dtype == bool and given.dtype.name in ("float32", "int32", "uint32", "uint8"):
            # HTP casts to uint8 instead: negatives and fractions become false, and 2 stays 2.
            if given.dtype.kind == "u":
                source = self._as_int32(source)
            self._op("ElementWiseNotEqual", [source, self._zero(source)], target)
        elif given.dtype == np.uint8 and wanted.dtype == np.float32 and not given.quantization:
            # HTP takes the bytes for booleans.
            self._op("Cast", [self._as_int32(source)], target)
        elif is_float(given.dtype) and wanted.dtype.name in ("int32", "uint32", "uint8") and target in self._read:
            # HTP merges a cast with the next, so that float to integer to float would keep its fraction.
            whole = self._as_int32(source)
            if wanted.dtype == np.int32 and not wanted.quantization:
                self._op("ElementWiseAdd", [whole, self._zero(whole)], target)
            else:
                self._op("Cast", [self._op("ElementWiseAdd", [whole, self._zero(whole)], self._new(whole))], target)

    def _with_leading_axis(self, index: int) -> int:
        return self._op("Reshape", [index], self._new(index, (1, *self.values[index].shape)))

    def _keep_ranks(self, node: Node, inputs: list[int]) -> None:
        """Rewrite an op on scalars that counts axes, and would find one too many or too few in a vector of one."""
        op, parameters, result = node.op, dict(node.parameters), node.outputs[0]
        shapes = [self._graph.values[index].shape for index in inputs]
        if op in ("ExpandDims", "Squeeze") or (op in ("Pack", "UnPack") and len(inputs) == len(node.outputs) == 1):
            self._op("Reshape", inputs, result)
        elif op == "Pack":
            self._op("Concat", inputs, result, parameters)
        elif op == "UnPack":
            parameters["split_index"] = np.arange(1, len(node.outputs), dtype=np.uint32)
            self._made.append(dataclasses.replace(node, op="Split", parameters=parameters))
        elif op == "Gather" and shapes[1:] == [()] and shapes[0]:
            axis = parameters["axis"].item(0) if "axis" in parameters else 0
            kept = [1 if position == axis else extent for position, extent in enumerate(shapes[0])]
            self._op("Reshape", [self._op(op, inputs, self._new(result, kept), parameters)], result)
        elif op == "OneHot":
            parameters["axis"] = np.array(1, np.uint32)
            row = self._new(result, (1, *self.values[result].shape))
            self._op("Reshape", [self._op(op, inputs, row, parameters)], result)
        elif op in ("GatherNd", "ScatterNd") and len(inputs) > 1:
            self._op(op, [inputs[0], self._with_leading_axis(inputs[1]), *inputs[2:]], result, parameters)
        elif op == "StridedSlice" and "ranges" in parameters and shapes[0]:
            parameters |= {mask: np.array(parameters[mask] * 2) for mask in _SLICE_MASKS if mask in parameters}
            parameters["ranges"] = np.insert(parameters["ranges"], 0, (0, 1, 1), axis=0)
            self._op(op, [self._with_leading_axis(inputs[0])], result, parameters)
