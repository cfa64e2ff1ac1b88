"""Asks ONNX and onnxruntime about one node at a time: its results' types, their values, and what it expands into.

onnxruntime would work these out for the whole graph, but only inside the converter, too late for the rules.
"""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from . import files, graphs, serde
from .graphs import QUANTIZING, dtype_of, inputs_of, name_of, outputs_of, shape_of
from .windows import correct_shape

# Larger constants are weights, which onnxruntime folds itself. Shapes, axes and indices are smaller.
_MOST_FOLDED = 1 << 16
# onnxruntime has these whatever the model's opset. Each is given with the schema that fits it.
_AT_EVERY_OPSET = {
    "LayerNormalization": ("LayerNormalization", 17),
    "SimplifiedLayerNormalization": ("RMSNormalization", 23),
}


def is_small(value: ir.Value) -> bool:
    shape = shape_of(value)
    return shape is not None and math.prod(shape) <= _MOST_FOLDED


def is_small_weight(value: ir.Value) -> bool:
    return value.is_initializer() and is_small(value)


def reason_in(error: Exception) -> str:
    """Return onnxruntime's message, without the codes in front."""
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error).strip())


def _cpu_session(model: bytes, expanded: Path | None = None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.optimized_model_filepath = str(expanded or "")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


def _as_loaded(model: bytes, path: Path) -> ir.Graph:
    """Return a model's graph once onnxruntime has loaded it, with the types that it found for the outputs."""
    outputs = _cpu_session(model, path).get_outputs()
    graph = serde.deserialize(onnx.ModelProto.FromString(path.read_bytes())).graph
    for value, found in zip(graph.outputs, outputs, strict=True):
        if tensor := re.fullmatch(r"tensor\((\w+)\)", found.type):
            # It shows an unknown rank just as it does a scalar. ONNX's inference tells them apart for its own ops.
            is_scalar = graph.inputs and all(shape_of(given) == () for given in graph.inputs) and graph[0].domain
            value.type = ir.TensorType(ir.DataType[tensor[1].upper()])
            value.shape = ir.Shape(found.shape) if found.shape or is_scalar else None
    return graph


class Evaluator:
    """Serves the nodes of one model. onnxruntime writes the graphs that it expands to `scratch_file`."""

    def __init__(self, model: ir.Model, scratch_file: Path) -> None:
        self._scratch_file = scratch_file
        # Only the versions are kept, since pruning replaces the model.
        empty = ir.Graph([], [], nodes=[], opset_imports=dict(model.opset_imports))
        self._versions = ir.Model(empty, ir_version=model.ir_version)
        self._opsets = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
        self._results: dict[bytes, list[NDArray[Any]] | None] = {}
        self._loaded: dict[bytes, ir.Graph | None] = {}

    def schema(self, node: ir.Node) -> onnx.defs.OpSchema | None:
        try:
            if node.domain == "com.microsoft" and node.op_type in QUANTIZING:  # How older opsets get 16 bits.
                return onnx.defs.get_schema(node.op_type, 21)
            if node.op_type in _AT_EVERY_OPSET:
                return onnx.defs.get_schema(*_AT_EVERY_OPSET[node.op_type])
            return onnx.defs.get_schema(node.op_type, self._versions.opset_imports.get(node.domain, 1), node.domain)
        except onnx.defs.SchemaError:
            return None

    def _alone(self, node: ir.Node, is_weight: Callable[[ir.Value], bool] = is_small_weight) -> ir.Model:
        """Return a model of just this node. Its values are numbered, so that repeated layers give equal bytes."""
        model = graphs.model_of(self._versions, [node], outputs_of(node), is_weight)
        copy = model.graph[0]
        copy.name, copy.doc_string = "", None
        copy.metadata_props.clear()
        for index, value in enumerate((*inputs_of(copy), *outputs_of(copy))):
            value.name, value.doc_string = f"#{index}", None
            value.metadata_props.clear()
        for value in outputs_of(copy):
            value.type = value.shape = None
        return model

    def are_alike(self, first: ir.Node, second: ir.Node) -> bool:
        """Whether two nodes differ only in their names and large weights, as in a model's repeated layers."""
        return first.op_type == second.op_type and len({files.to_bytes(self._alone(n)) for n in (first, second)}) == 1

    def load_alone(self, node: ir.Node, with_weights: bool = True) -> ir.Graph | None:
        """Return the graph that onnxruntime's CPU provider runs for this node, or None if it has no kernel.

        A node that it finds invalid is a ValueError.
        """
        model = files.to_bytes(self._alone(node, is_small_weight if with_weights else lambda value: False))
        if model not in self._loaded:
            try:
                self._loaded[model] = _as_loaded(model, self._scratch_file)
            except Exception as error:  # onnxruntime's exceptions have no base of their own.
                is_typed = all(value.type for value in inputs_of(node))
                # An op may have a kernel on the NPU alone, and ONNX may know one that onnxruntime does not yet.
                if is_typed and "NOT_IMPLEMENTED" not in str(error) and not self.infer_by_schema(node):
                    raise ValueError(f"node {graphs.mention(node)}: {reason_in(error)}") from None
                self._loaded[model] = None
        return self._loaded[model]

    def infer_by_schema(self, node: ir.Node) -> dict[str, ir.Value]:
        """Return the types of a node's results by name, or nothing if ONNX lacks the op or finds fault with it."""
        if not (schema := self.schema(node)):
            return {}
        types = {name_of(value): serde.serialize_type(value) for value in inputs_of(node)}
        weights = {
            name_of(value): ir.serde.serialize_tensor(
                tensor.load() if isinstance(tensor, files.StoredTensor) else tensor
            )
            for value in inputs_of(node)
            if is_small_weight(value) and (tensor := value.const_value)
        }
        try:
            message = ir.serde.serialize_node(node)
            found = onnx.shape_inference.infer_node_outputs(schema, message, types, weights, None, self._opsets)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return {}
        return {name: serde.deserialize_type(kind) for name, kind in found.items()}

    def infer(self, node: ir.Node) -> None:
        """Set the types of a node's results. What the model declares only fills in what stays unknown."""
        results, inferred = outputs_of(node), self.infer_by_schema(node)
        found = [inferred.get(name_of(value)) for value in results]
        is_known = all(value and shape_of(value) is not None for value in found)
        if not is_known and not graphs.subgraphs_of(node) and (alone := self.load_alone(node)):
            for position, loaded in enumerate(alone.outputs):
                graphs.merge_type(merged := ir.Value(type=loaded.type, shape=loaded.shape), found[position])
                found[position] = merged
        for value, kind in zip(results, found, strict=True):
            graphs.merge_type(value, kind)
        correct_shape(node)

    def run(self, node: ir.Node) -> list[NDArray[Any]] | None:
        """Return the results of a node that reads only small weights, or None if onnxruntime cannot run it."""
        if (model := files.to_bytes(self._alone(node))) not in self._results:
            try:
                self._results[model] = _cpu_session(model).run(None, {})
            except Exception:
                self._results[model] = None
        return self._results[model]

    def run_on(self, node: ir.Node, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]] | None:
        """Return a node's result for each array as its first input. Its other inputs must be small weights."""
        model = self._alone(node, lambda value: is_small_weight(value) and value is not node.inputs[0])
        graphs.set_type(model.graph.inputs[0], arrays[0].dtype, arrays[0].shape)
        try:
            session = _cpu_session(files.to_bytes(model))
            return [session.run(None, {"#0": np.ascontiguousarray(array)})[0] for array in arrays]
        except Exception:
            return None

    def fold(self, node: ir.Node, is_constant: bool) -> Sequence[NDArray[Any]] | None:
        """Return a node's results if they are small and depend on no input's values."""
        results = outputs_of(node)
        if (
            node.op_type in ("Shape", "Size")
            and not node.domain
            and (shape := shape_of(inputs_of(node)[0])) is not None
        ):
            extents = shape[node.attributes.get_int("start") : node.attributes.get_int("end")]
            return [np.array(extents if node.op_type == "Shape" else math.prod(shape), np.int64)]
        if not all(dtype_of(value).kind in "biuf" and dtype_of(value).isbuiltin == 1 for value in results):
            return None
        if all(0 in (shape_of(value) or ()) for value in results):
            return [np.empty(shape_of(value) or (), dtype_of(value)) for value in results]
        is_large = any(shape_of(value) is not None and not is_small(value) for value in results)
        return self.run(node) if is_constant and all(map(is_small_weight, inputs_of(node))) and not is_large else None
