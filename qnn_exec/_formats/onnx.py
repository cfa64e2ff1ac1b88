"""An ONNX model: compiled already, with EPContext nodes, or to be compiled when it is opened."""

from typing import Any

from .._compiler.request import Request
from .._log import warn_user
from .._model.plan import Model
from .._storage.blob import Blob
from .descriptions import describe_model


def describe(file: Blob, request: Request) -> dict[str, Any]:
    from .._onnx import ep_context_reader, files, interface

    if (read := files.read(file)).is_compiled:
        return {"kind": "EPContext ONNX model", **describe_model(ep_context_reader.open_model(read), request)}
    return {"graphs": [interface.describe(read)]}


def open_model(file: Blob, request: Request) -> Model:
    from .._onnx import ep_context_reader, files

    if (read := files.read(file)).is_compiled:
        return ep_context_reader.open_model(read)
    if not request.compiles_onnx:
        raise ValueError(f"{file.label} is an ONNX model that has not been compiled: use qe.compile_onnx")
    from .._compiler.onnx_models import OnnxGraph, compile_graphs

    graph = OnnxGraph.of(read, request.options)
    compiled = compile_graphs([graph], None, [graph.name], request)
    for warning in compiled.warnings:
        warn_user(warning)
    return compiled.model
