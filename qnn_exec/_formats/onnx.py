"""An ONNX model: compiled already, with EPContext nodes, or to be compiled when it is opened."""

import contextlib
import dataclasses
import os
from typing import Any

from .._compiler.onnx.job import compile_file
from .._log import warn_user
from .._model import onnx_files, onnx_storage, onnx_types
from .._model.onnx_nodes import listed
from .._model.onnx_notes import Notes
from .._model.onnx_storage import OnnxFile
from .._model.plan import Model
from .._qnn import socs
from .._storage.blob import Blob
from . import ep_context
from .binary import has_known_start
from .descriptions import describe_model
from .format import Format, Request


def _recognises(file: Blob) -> bool:
    # It opens with protobuf's tag for its version. Its name only decides what a damaged one is called.
    return file.read(0, 1) == b"\x08" or (file.label.lower().endswith(".onnx") and not has_known_start(file))


def _describe_source(graph: Any) -> dict[str, Any]:
    def tensor(value: Any) -> dict[str, Any]:
        declared = value.type.tensor_type
        dtype = onnx_types.dtype_of(value.type).name if declared.elem_type else "?"
        return {"name": value.name, "shape": onnx_files.declared_shape(declared), "dtype": dtype}

    inputs, outputs = map(tensor, onnx_files.inputs_of(graph)), map(tensor, graph.output)
    return {"name": graph.name, "nodes": len(graph.node), "inputs": list(inputs), "outputs": list(outputs)}


def blob_of(source: Any) -> Blob:
    """From a path, bytes or a `ModelProto`."""
    if type(source).__name__ != "ModelProto":
        if not isinstance(source, Blob | str | os.PathLike | bytes | bytearray | memoryview):
            raise TypeError(f"expected an ONNX model as a path, bytes or a ModelProto, not a {type(source).__name__}")
        return Blob.of(source)
    from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

    with contextlib.suppress(EncodeError, ValueError):
        if len(data := source.SerializeToString(deterministic=True)) <= onnx_storage.LARGEST_FILE:
            return Blob.of(data, "the given model")
    raise ValueError("the given model is over 2 GiB: save it with save_as_external_data=True, and pass its path")


def read_source(blob: Blob) -> OnnxFile:
    """A model that has yet to be compiled."""
    if onnx_files.is_compiled((file := onnx_storage.read(blob)).model):
        raise ValueError(f"{blob.label} is compiled already: use qe.load")
    return file


def compile_model(blob: Blob, file: OnnxFile, request: Request) -> Model:
    compiled = compile_file(blob, file, request.backend, request.init, request.soc, request.shapes, **request.options)
    notes = Notes.of(compiled.model)
    if request.options.get("quantized_io") and not notes.quantization:
        warn_user(f"quantized_io changes nothing: {blob.label} quantizes no input and dequantizes no output")
    if not (model := ep_context.open_model(compiled)).binaries:
        nodes = list(dict.fromkeys(label for labels in notes.nodes.values() for label in labels))
        where = f"the CPU runs {listed(nodes)}" if nodes else "its outputs are constants or inputs"
        soc = socs.number_of(request.soc) if request.soc is not None else request.backend.target_soc(None)
        advice = f". {socs.quantized_model_advice(soc, is_onnx=True)}" if nodes and socs.lacks_floats(soc) else ""
        warn_user(f"no part of {blob.label} runs on the NPU: {where}{advice}")
    return dataclasses.replace(model, is_compiled_here=True)


def _describe(blob: Blob, request: Request) -> dict[str, Any]:
    if onnx_files.is_compiled((file := onnx_storage.read(blob)).model):
        return {"kind": "EPContext ONNX model", **describe_model(ep_context.open_model(file), request)}
    return {"graphs": [_describe_source(file.model.graph)]}


def _open(blob: Blob, request: Request) -> Model:
    if onnx_files.is_compiled((file := onnx_storage.read(blob)).model):
        return ep_context.open_model(file)
    if request.shapes is None:
        raise ValueError(f"{blob.label} is an ONNX model that has not been compiled: use qe.compile_onnx")
    return compile_model(blob, file, request)


FORMAT = Format("ONNX model", _recognises, _describe, _open)
