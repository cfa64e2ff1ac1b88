"""What a `SessionOptions` holds but has no getter for. It is found out from how a copy of it behaves."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._model.onnx_files import inputs_of
from .._model.onnx_nodes import listed


def _unstarted_session(options: Any, inputs: list[Any]) -> Any:
    """Of a model that returns its inputs. The public class would start the user's providers, and write their files."""
    from onnx import helper
    from onnxruntime.capi import _pybind_state

    graph = helper.make_graph([], "probe", inputs, inputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    is_profiling, options.enable_profiling = options.enable_profiling, False
    try:
        return _pybind_state.InferenceSession(options, model.SerializeToString(), False, False)
    finally:
        options.enable_profiling = is_profiling


def _override_sizes(copy: Any, inputs: list[Any]) -> None:
    copy.optimized_model_filepath, copy.log_severity_level = "", 4
    session = _unstarted_session(copy, inputs)
    # The overrides come first, whatever other options then make of a model with no nodes.
    with contextlib.suppress(Exception):
        session.initialize_session([], [], set())
    for value, seen in zip(inputs, session.inputs_meta, strict=True):
        for dimension, size in zip(value.type.tensor_type.shape.dim, seen.shape, strict=False):
            if isinstance(size, int):
                dimension.dim_value = size


def _was_added(add: Callable[..., object], *arguments: Any) -> bool:
    try:
        add(*arguments)
    except RuntimeError as error:
        return "already been added" in str(error)
    return False


def _replaced_weights(copy: Any, graph: Any) -> Iterator[str]:
    import onnxruntime

    value = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    for name in dict.fromkeys(weight.name for weight in graph.initializer):
        if _was_added(copy.add_initializer, name, value) or _was_added(copy.add_external_initializers, [name], [value]):
            yield name


def take(options: Any, model: Any) -> list[str]:
    """Gives the model's inputs the sizes that the options override. Returns what cannot be honoured."""
    from onnx import TensorProto, helper

    try:
        copy = _unstarted_session(options, [helper.make_tensor_value_info("x", TensorProto.FLOAT, [])]).session_options
        if inputs := [value for value in inputs_of(model.graph) if value.type.HasField("tensor_type")]:
            _override_sizes(copy, inputs)
        replaced = list(_replaced_weights(copy, model.graph))
    except Exception as error:  # onnxruntime's exceptions have no base of their own.
        return [f"any added initializers and free dimension overrides (they cannot be read: {error})"]
    return [f"added initializers (the model's own are used for {listed(replaced)})"] if replaced else []
