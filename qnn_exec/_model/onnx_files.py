"""Reading ONNX files: their shapes and signature, and the context binary inside an EPContext model."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sharedmem import runtime

from .._storage.blob import Blob
from . import protobuf

EP_CONTEXT = "EPContext"

_GRAPH_FIELD, _FIELDS_CHECKED = 7, 64


def _check_outline(source: Blob) -> None:
    """Refuses junk before all of it has been read."""
    if source.nbytes >= 2**31:
        raise ValueError("an ONNX file is under 2 GiB, with larger weights beside it")
    for number, payload in protobuf.fields(source, _FIELDS_CHECKED):
        if number == _GRAPH_FIELD and payload is not None:
            list(protobuf.fields(payload, _FIELDS_CHECKED))


def parse(source: Blob) -> Any:
    """The model, without its external data."""
    try:
        import onnx
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    except ImportError as error:
        raise ImportError("ONNX files need the onnx package: `pip install onnx` (the [qnn] extra)") from error
    try:
        _check_outline(source)
        model = onnx.ModelProto()
        model.ParseFromString(source.contents())
    except (DecodeError, ValueError) as error:
        raise ValueError(f"{source.label} is truncated, or not an ONNX model: {error}") from None
    if not model.graph.node:
        raise ValueError(f"{source.label} is not an ONNX model: it has no nodes")
    return model


def is_compiled(model: Any) -> bool:
    return any(node.op_type == EP_CONTEXT for node in model.graph.node)


def name_nodes(nodes: Iterable[Any]) -> str:
    return ", ".join(f"{node.name or ''.join(node.output[:1])!r} ({node.op_type})" for node in nodes)


def _file_beside(folder: Path | None, name: str, label: str) -> Path:
    if folder is None:
        raise ValueError(f"the model refers to the file {name!r}: load it from a path, not from bytes")
    if os.path.isabs(name) or ".." in Path(name).parts:
        raise ValueError(f"{label} refers to {name!r}, outside its own folder")
    if not (folder / name).is_file():
        raise FileNotFoundError(f"{label} needs {name}, which should be beside it")
    return folder / name


def context_binary(model: Any, label: str, folder: Path | None) -> Blob:
    if not is_compiled(model):
        raise ValueError(f"{label} is an ONNX model that has not been compiled: use qe.compile_onnx")
    if others := [node for node in model.graph.node if node.op_type != EP_CONTEXT]:
        raise ValueError(f"{label} leaves {name_nodes(others)} to the CPU: compile its source with qe.compile_onnx")
    payloads = set()
    for node in model.graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if "ep_cache_context" in attributes and attributes["ep_cache_context"].s:
            is_embedded = attributes["embed_mode"].i if "embed_mode" in attributes else 1
            payloads.add((is_embedded, attributes["ep_cache_context"].s))
    if len(payloads) != 1:
        raise ValueError(f"{label} holds {len(payloads)} context binaries, and a context is one: load each .bin file")
    is_embedded, payload = payloads.pop()
    return Blob.of(payload, label) if is_embedded else Blob.open(_file_beside(folder, os.fsdecode(payload), label))


def inputs_of(graph: Any) -> list[Any]:
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def declared_shape(tensor_type: Any) -> list[int | str]:
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in tensor_type.shape.dim]


def fixed_shapes(model: Any, shapes: Mapping[str, Any]) -> dict[str, list[int]]:
    """Every input's shape. A named dimension that one given shape fixes is fixed for all inputs."""
    inputs = {value.name: value.type.tensor_type for value in inputs_of(model.graph)}
    if unknown := [name for name in shapes if name not in inputs]:
        raise ValueError(f"shapes names {unknown}, but the model's inputs are {list(inputs)}")

    fixed = {name: list(runtime.layout(shape, "uint8")[0]) for name, shape in shapes.items()}
    symbols: dict[int | str, int] = {}
    for name, shape in fixed.items():
        wanted = declared_shape(inputs[name]) if inputs[name].HasField("shape") else shape
        pairs = list(zip(wanted, shape, strict=False))
        if len(wanted) != len(shape) or 0 in shape or any(isinstance(dim, int) and dim != size for dim, size in pairs):
            raise ValueError(f"input {name!r} has shape {wanted}, which {shape} does not fit")
        symbols.update((dim, size) for dim, size in pairs if dim != "?")
    for name in [name for name in inputs if name not in fixed]:
        sizes = [symbols.get(dim, dim) for dim in declared_shape(inputs[name])]
        fixed[name] = [size for size in sizes if isinstance(size, int)]
        if fixed[name] != sizes or not inputs[name].HasField("shape"):
            raise ValueError(f"input {name!r} has the dynamic shape {sizes}: fix it with shapes={{{name!r}: (...)}}")
    return fixed


def _tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield attribute.t
        if attribute.HasField("g"):
            yield from _tensors(attribute.g)


def external_files(model: Any, source: Blob) -> dict[str, Blob]:
    """The files that hold the model's external data, by the names that it gives them."""
    entries = (entry for tensor in _tensors(model.graph) for entry in tensor.external_data)
    names = sorted({entry.value for entry in entries if entry.key == "location"})
    return {name: Blob.open(_file_beside(source.folder, name, source.label)) for name in names}
