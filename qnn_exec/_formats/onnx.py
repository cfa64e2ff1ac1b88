"""An ONNX model: compiled already, with EPContext nodes, or to be compiled when it is opened."""

from typing import Any

from .._compiler.onnx_models import onnx_binary
from .._model import onnx_files
from .._model.plan import Model
from .._storage.blob import Blob
from .binary import has_known_start
from .descriptions import describe_model
from .format import Format, Request


def _recognises(file: Blob) -> bool:
    # It opens with protobuf's tag for its version. Its name only decides what a damaged one is called.
    return file.read(0, 1) == b"\x08" or (file.label.lower().endswith(".onnx") and not has_known_start(file))


def _describe_source(graph: Any) -> dict[str, Any]:
    import onnx

    def tensor(value: Any) -> dict[str, Any]:
        declared = value.type.tensor_type
        dtype = str(onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)) if declared.elem_type else "?"
        return {"name": value.name, "shape": onnx_files.declared_shape(declared), "dtype": dtype}

    inputs, outputs = map(tensor, onnx_files.inputs_of(graph)), map(tensor, graph.output)
    return {"name": graph.name, "nodes": len(graph.node), "inputs": list(inputs), "outputs": list(outputs)}


def _open_compiled(model: Any, file: Blob) -> Model:
    return Model((onnx_files.context_binary(model, file.label, file.folder),))


def _describe(file: Blob, request: Request) -> dict[str, Any]:
    model = onnx_files.parse(file)
    if onnx_files.is_compiled(model):
        return {"kind": "EPContext ONNX model", **describe_model(_open_compiled(model, file), request)}
    return {"graphs": [_describe_source(model.graph)]}


def _open(file: Blob, request: Request) -> Model:
    model = onnx_files.parse(file)
    if request.shapes is None or onnx_files.is_compiled(model):
        return _open_compiled(model, file)
    binary = onnx_binary(file, model, request.backend, request.init, request.soc, request.shapes, **request.options)
    return Model((binary,), is_compiled_here=True)


FORMAT = Format("ONNX model", _recognises, _describe, _open)
