"""An ONNX model: compiled already, with EPContext nodes, or to be compiled when it is opened."""

import dataclasses
from typing import TYPE_CHECKING, Any

from .._compiler.request import Request
from .._log import warn_user
from .._model.plan import Model
from .._qnn import socs
from .._qnn.errors import QnnError
from .._storage.blob import Blob
from .._storage.kinds import is_dlc
from . import dlc
from .descriptions import describe_model

if TYPE_CHECKING:
    from .._onnx.files import OnnxFile


def _describe_cpu_work(file: "OnnxFile", request: Request) -> dict[str, Any]:
    from .._compiler.onnx_models import cpu_work_of

    try:
        work = cpu_work_of(file, request)
    except (ValueError, QnnError, ImportError) as error:
        return {"cpu": {"share": None, "reason": str(error).splitlines()[0], "nodes": []}}
    return {"cpu": dataclasses.asdict(work)}


def _open_compiled(file: "OnnxFile", request: Request) -> Model:
    from .._onnx import ep_context_reader

    def unpack(payload: Blob) -> list[Blob]:
        """A model for several SoCs holds a DLC. A host can run any of them, so it needs no choice."""
        if not is_dlc(payload):
            return [payload]
        soc = request.backend.own_soc() if request.soc is None else socs.number_of(request.soc)
        return dlc.binaries_for(payload, soc)

    return ep_context_reader.open_model(file, unpack)


def open_ready(file: Blob, request: Request) -> Model | None:
    from .._onnx import files

    return _open_compiled(read, request) if (read := files.read(file)).is_compiled else None


def describe(file: Blob, request: Request) -> dict[str, Any]:
    from .._onnx import files, interface

    if (read := files.read(file)).is_compiled:
        return {"kind": "EPContext ONNX model", **describe_model(_open_compiled(read, request), request)}
    return {"graphs": [interface.describe(read)], **_describe_cpu_work(read, request)}


def open_model(file: Blob, request: Request) -> Model:
    from .._onnx import files

    if (read := files.read(file)).is_compiled:
        return _open_compiled(read, request)
    if not request.compiles_onnx:
        raise ValueError(f"{file.label} is an ONNX model that has not been compiled: use qe.compile_onnx")
    from .._compiler.onnx_models import OnnxGraph, compile_graphs

    graph = OnnxGraph.of(read, request.options)
    compiled = compile_graphs([graph], None, [graph.name], request)
    for warning in compiled.warnings:
        warn_user(warning)
    return compiled.model
