"""An ONNX graph that is built node by node, and knows each tensor's type, shape and value as soon as it can.

onnxruntime would work these out too, but only inside the converter, where it is too late to act on them.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import external_data_helper, helper, numpy_helper

from ..._model import onnx_nodes, onnx_types
from ..._model.onnx_nodes import QUANTIZING
from ..._storage.blob import Blob

# Larger constants are weights, which onnxruntime folds itself. Shapes, axes and indices are smaller.
_MOST_FOLDED = 1 << 16
_RANDOM = {"Bernoulli", "Dropout", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}
# Quantized weights must reach the converter as they are stored.
_NEVER_FOLDED = {*_RANDOM, "DequantizeLinear"}


def cpu_session(model: bytes, optimized: Path | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.optimized_model_filepath = str(optimized or "")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


def _as_loaded(model: bytes, path: Path) -> Any:
    """A model's graph once onnxruntime has loaded it, with the types that it found for the outputs."""
    outputs = cpu_session(model, path).get_outputs()
    graph = onnx.ModelProto.FromString(path.read_bytes()).graph
    for value, found in zip(graph.output, outputs, strict=True):
        if tensor := re.fullmatch(r"tensor\((\w+)\)", found.type):
            # It shows an unknown rank just as it does a scalar. ONNX's inference tells them apart for its own ops.
            is_scalar = bool(graph.input) and all(onnx_types.static_shape(given.type) == () for given in graph.input)
            shape = found.shape if found.shape or (is_scalar and graph.node[0].domain) else None
            value.type.CopyFrom(helper.make_tensor_type_proto(getattr(onnx.TensorProto, tensor[1].upper()), shape))
    return graph


def reason_in(error: Exception) -> str:
    """onnxruntime's message, without the codes in front."""
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error).strip())


class Graph:
    """`folder` holds the model's external data."""

    def __init__(self, model: Any, folder: Path) -> None:
        self.name, self.folder = model.graph.name or "main", folder
        self.opsets = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}
        self.opsets.setdefault("", 17)
        self.ir_version = max(model.ir_version, 4)  # Before that, every weight had to be an input too.
        self.inputs: list[str] = []
        self.outputs = list(dict.fromkeys(value.name for value in model.graph.output))
        self.nodes: list[Any] = []
        self.makers: dict[str, Any] = {}
        self.types: dict[str, Any] = {}
        self.weights: dict[str, Any] = {}
        # The weights, and what onnxruntime will compute from them alone.
        self.constants: set[str] = set()
        self._declared = {value.name: value.type for value in (*model.graph.value_info, *model.graph.output)}
        graphs = [model.graph, *(g for node in onnx_nodes.nested(model.graph.node) for g in onnx_nodes.subgraphs(node))]
        self._taken = {name for graph in graphs for name in onnx_nodes.defined_in(graph)}
        # What analyses of the whole graph have found.
        self.findings: dict[Callable[[Graph], set[str]], set[str]] = {}
        self._numbers = itertools.count(1)
        self._folded: dict[bytes, list[Any] | None] = {}
        self._resolved: dict[bytes, Any] = {}

    def new_name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{next(self._numbers)}"
        self._taken.add(name)
        return name

    def add_input(self, name: str, declared: Any) -> None:
        self.inputs.append(name)
        self.types[name] = declared

    def add_weight(self, tensor: Any) -> None:
        self.weights[tensor.name] = tensor
        self.types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        self.constants.add(tensor.name)

    def constant(self, stem: str, value: Any, dtype: Any = np.int64) -> str:
        name = self.new_name(f"{stem}/constant")
        self.add_weight(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def declare(self, names: Iterable[str]) -> None:
        """Keeps what is known of these tensors for when other nodes make them."""
        self._declared.update((name, self.types[name]) for name in names if name)

    def shape(self, name: str) -> tuple[int, ...] | None:
        """None unless it is a tensor whose every extent is known."""
        return onnx_types.static_shape(self.types[name])

    def dtype(self, name: str) -> np.dtype[Any]:
        return onnx_types.dtype_of(self.types[name])

    def loaded(self, name: str) -> Any:
        """A weight, with its data inside it."""
        tensor = self.weights[name]
        if external_data_helper.uses_external_data(tensor):
            tensor = onnx.TensorProto.FromString(tensor.SerializeToString())
            onnx_types.load_data(tensor, lambda location: Blob.open(self.folder / location))
        return tensor

    def value(self, name: str) -> NDArray[Any] | None:
        return numpy_helper.to_array(self.loaded(name)) if name in self.weights else None

    def described(self, names: Iterable[str]) -> list[Any]:
        return [helper.make_value_info(name, self.types[name]) for name in names]

    def model_of(self, nodes: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any], weights: Any = ()) -> Any:
        opsets = [helper.make_opsetid(*entry) for entry in self.opsets.items()]
        model = onnx.ModelProto(ir_version=self.ir_version, opset_import=opsets)
        model.graph.name = self.name
        for field, values in (("node", nodes), ("input", inputs), ("output", outputs), ("initializer", weights)):
            getattr(model.graph, field).extend(values)
        return model

    def schema(self, node: Any) -> Any:
        try:
            if node.domain == "com.microsoft" and node.op_type in QUANTIZING:  # How older opsets get 16 bits.
                return onnx.defs.get_schema(node.op_type, 21)
            return onnx.defs.get_schema(node.op_type, self.opsets.get(node.domain, 1), node.domain)
        except onnx.defs.SchemaError:
            return None

    def can_have(self, node: Any) -> bool:
        """Whether the model's opset has this op for these types. If so, its results' types become known."""
        found = self._inferred(node)
        self.types |= found
        return bool(found)

    def is_small(self, name: str) -> bool:
        shape = self.shape(name)
        return shape is not None and math.prod(shape) <= _MOST_FOLDED

    def _small_weights(self, node: Any) -> dict[str, Any]:
        return {name: self.loaded(name) for name in node.input if name in self.weights and self.is_small(name)}

    def _alone(self, node: Any, weights: dict[str, Any]) -> bytes:
        """A model of just this node. Its tensors are numbered, so that repeated layers give equal bytes."""
        read, made = onnx_nodes.reads(node), [name for name in node.output if name]
        model = self.model_of(
            [node],
            self.described(name for name in read if name not in weights),
            [onnx.ValueInfoProto(name=name) for name in made],
            list(weights.values()),
        )
        graph, numbered = model.graph, {name: f"#{index}" for index, name in enumerate((*read, *made))}
        graph.node[0].name = graph.node[0].doc_string = ""
        graph.node[0].ClearField("metadata_props")
        onnx_nodes.rename(graph.node[0], numbered)
        for value in (*graph.input, *graph.output, *graph.initializer):
            value.name = numbered[value.name]
        return bytes(model.SerializeToString())

    def are_alike(self, first: Any, second: Any) -> bool:
        """Whether they differ only in their names and large weights, as in a model's repeated layers."""
        if first.op_type != second.op_type:
            return False
        return len({self._alone(node, self._small_weights(node)) for node in (first, second)}) == 1

    def resolved(self, node: Any, with_values: bool = True) -> Any:
        """The graph that onnxruntime's CPU provider runs for this node alone, or None if it cannot."""
        model = self._alone(node, self._small_weights(node) if with_values else {})
        if model not in self._resolved:
            try:
                self._resolved[model] = _as_loaded(model, self.folder / self.new_name("resolved.onnx"))
            except Exception as error:  # onnxruntime's exceptions have no base of their own.
                is_typed = all(self.types[name].WhichOneof("value") for name in onnx_nodes.reads(node))
                # An op may have a kernel on the NPU alone, and ONNX may know one that onnxruntime does not yet.
                if is_typed and "NOT_IMPLEMENTED" not in str(error) and not self._inferred(node):
                    raise ValueError(f"node {onnx_nodes.name_nodes([node])}: {reason_in(error)}") from None
                self._resolved[model] = None
        return self._resolved[model]

    def run_on(self, node: Any, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]] | None:
        """Its result for each of these as its first input. None if it reads anything else but small weights."""
        probe = type(node).FromString(node.SerializeToString())
        probe.input[0] = self.new_name("probe")
        code = helper.np_dtype_to_tensor_dtype(arrays[0].dtype)
        self.types[probe.input[0]] = helper.make_tensor_type_proto(code, arrays[0].shape)
        try:
            session = cpu_session(self._alone(probe, self._small_weights(probe)))
            return [session.run(None, {"#0": np.ascontiguousarray(array)})[0] for array in arrays]
        except Exception:
            return None

    def _inferred(self, node: Any) -> dict[str, Any]:
        """Nothing if ONNX does not know the op, or finds fault with the node."""
        if not (schema := self.schema(node)):
            return {}
        types = {name: self.types[name] for name in onnx_nodes.reads(node)}
        opsets = [helper.make_opsetid(*entry) for entry in self.opsets.items()]
        try:
            return onnx.shape_inference.infer_node_outputs(schema, node, types, self._small_weights(node), None, opsets)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return {}

    def infer(self, node: Any) -> None:
        """Works out the types of its results. What the model declares only fills in what is left unknown."""
        made, found = [name for name in node.output if name], self._inferred(node)
        is_known = all(name in found and onnx_types.static_shape(found[name]) is not None for name in made)
        if not is_known and not onnx_nodes.subgraphs(node) and (alone := self.resolved(node)):
            for name, value in zip(made, alone.output, strict=True):
                found[name] = onnx_types.completed(found.get(name), value.type)
        for name in made:
            self.types[name] = onnx_types.completed(found.get(name), self._declared.get(name))

    def _evaluate(self, node: Any) -> list[Any] | None:
        if node.op_type in ("Shape", "Size") and not node.domain and (shape := self.shape(node.input[0])) is not None:
            span = {attribute.name: attribute.i for attribute in node.attribute}
            extents = shape[span.get("start") : span.get("end")]
            return [np.array(extents if node.op_type == "Shape" else math.prod(shape), np.int64)]
        weights, made = self._small_weights(node), [name for name in node.output if name]
        if not all(self.dtype(name).kind in "biuf" and self.dtype(name).isbuiltin == 1 for name in made):
            return None
        if all(0 in (self.shape(name) or ()) for name in made):
            return [np.empty(self.shape(name) or (), self.dtype(name)) for name in made]
        if not self.is_constant(node) or any(name not in weights for name in onnx_nodes.reads(node)):
            return None
        if any(self.shape(name) is not None and not self.is_small(name) for name in made):
            return None
        model = self._alone(node, weights)
        if model not in self._folded:
            try:
                self._folded[model] = cpu_session(model).run(None, {})
            except Exception:
                self._folded[model] = None
        return self._folded[model]

    def is_constant(self, node: Any) -> bool:
        is_foldable = node.op_type not in _NEVER_FOLDED and not onnx_nodes.subgraphs(node)
        return is_foldable and self.constants.issuperset(onnx_nodes.reads(node))

    def fold(self, node: Any) -> bool:
        """Turns its results into weights, if they are small and depend on no input's values."""
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            tensor = onnx.TensorProto()
            tensor.CopyFrom(node.attribute[0].t)
            tensor.name = node.output[0]
            self.add_weight(tensor)
            return True
        if (values := self._evaluate(node)) is None:
            return False
        for name, value in zip(filter(None, node.output), values, strict=True):
            self.add_weight(numpy_helper.from_array(value, name))
        return True

    def append(self, node: Any) -> None:
        self.nodes.append(node)
        self.makers.update((name, node) for name in node.output if name)
        if self.is_constant(node):
            self.constants.update(filter(None, node.output))
