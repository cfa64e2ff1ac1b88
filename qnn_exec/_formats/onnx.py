"""An ONNX model: compiled already, with EPContext nodes, or to be compiled when it is opened."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._compiler.onnx.models import OnnxGraph, compile_together
from .._log import warn_user
from .._model import onnx_files, onnx_storage, onnx_types
from .._model.binary_info import BinaryInfo
from .._model.onnx_model import OnnxModel
from .._model.onnx_nodes import listed
from .._model.onnx_notes import Notes
from .._model.onnx_storage import EP_CONTEXT, OnnxFile
from .._model.plan import GraphPlan, Model
from .._model.program import Program
from .._qnn import socs
from .._storage.blob import Blob
from . import dlc, ep_context, executorch, foreign, litert
from .binary import has_known_start
from .descriptions import describe_model
from .format import Format, Request
from .program import model_of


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
    from google.protobuf.message import EncodeError

    with contextlib.suppress(EncodeError, ValueError):
        if len(data := source.SerializeToString(deterministic=True)) <= onnx_storage.LARGEST_FILE:
            return Blob.of(data, "the given model")
    raise ValueError("the given model is over 2 GiB: save it with save_as_external_data=True, and pass its path")


def read_source(blob: Blob) -> OnnxFile:
    """A model that has yet to be compiled."""
    if loadable := [kind.name for kind in (dlc.FORMAT, executorch.FORMAT, litert.FORMAT) if kind.recognises(blob)]:
        raise ValueError(f"{blob.label} is not an ONNX model: open this {loadable[0]} with qe.load")
    if verdict := foreign.verdict(blob):
        raise ValueError(f"{blob.label} is not an ONNX model: it is {verdict}")
    if onnx_files.is_compiled((file := onnx_storage.read(blob)).model):
        raise ValueError(f"{blob.label} is compiled already: use qe.load")
    return file


def _own_name(file: OnnxFile) -> str:
    name = str(file.model.graph.name)
    return name if name and name.isprintable() else "main"


def read_graphs(models: Sequence[OnnxModel]) -> list[OnnxGraph]:
    """Each source is read once, so that all of its shapes come from the same bytes."""
    sources: dict[str | int, tuple[Blob, OnnxFile]] = {}
    graphs = []
    for model in models:
        path = os.path.abspath(os.fsdecode(model.source)) if isinstance(model.source, str | os.PathLike) else None
        if (key := path or id(model.source)) not in sources:
            sources[key] = (blob := blob_of(model.source)), read_source(blob)
        blob, file = sources[key]
        name = model.name or (Path(path).stem if path and path.isprintable() else _own_name(file))
        graphs.append(OnnxGraph(name, blob, file, model.shapes, model.cpu_fallback, model.quantized_io))
    return graphs


def _warn_of_surprises(graph: OnnxGraph, compiled: OnnxFile, soc: int) -> None:
    notes, label = Notes.of(compiled.model), graph.source.label
    if graph.quantized_io and not notes.quantization:
        warn_user(f"quantized_io changes nothing: {label} quantizes no input and dequantizes no output")
    if not any(node.op_type == EP_CONTEXT for node in compiled.model.graph.node):
        nodes = list(dict.fromkeys(node for labels in notes.nodes.values() for node in labels))
        where = f"the CPU runs {listed(nodes)}" if nodes else "its outputs are constants or inputs"
        advice = f". {socs.quantized_model_advice(soc, is_onnx=True)}" if nodes and socs.lacks_floats(soc) else ""
        warn_user(f"no part of {label} runs on the NPU: {where}{advice}")


def compile_graphs(graphs: Sequence[OnnxGraph], program: Program | None, names: list[str], request: Request) -> Model:
    """One context of these models and of the program's graphs, in the order of `names`."""
    soc = request.backend.target_soc(request.soc)
    binaries, files = compile_together(graphs, program, request.backend, request.init, soc, **request.options)
    for graph, file in zip(graphs, files, strict=True):
        _warn_of_surprises(graph, file, soc)

    def plans(infos: Sequence[BinaryInfo]) -> list[GraphPlan]:
        by_name = {plan.name: plan for plan in model_of(program, binaries[0]).plans(infos)} if program else {}
        for graph, file in zip(graphs, files, strict=True):
            by_name[graph.name] = dataclasses.replace(ep_context.plan_of(file, infos), name=graph.name)
        return [by_name[name] for name in names]

    return Model(binaries, plans, is_compiled_here=True)


def compile_model(blob: Blob, file: OnnxFile, request: Request) -> Model:
    options = dict(request.options)
    own = {name: options.pop(name, False) for name in ("cpu_fallback", "quantized_io")}
    graph = OnnxGraph(_own_name(file), blob, file, request.shapes, **own)
    return compile_graphs([graph], None, [graph.name], dataclasses.replace(request, options=options))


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
