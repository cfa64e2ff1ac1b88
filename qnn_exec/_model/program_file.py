"""The program file: safetensors, with the graphs as JSON in its metadata. docs/reference/formats.md describes it."""

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._storage import kinds
from .._storage.atomic import PathLike, replacing
from .._storage.blob import Blob
from .._storage.digests import sha256
from .._storage.tensor_file import TensorFile
from .builder import Definition, GraphBuilder, Value
from .quantization import Quantization
from .specs import PLAIN_TYPES, make_spec

FORMAT, VERSION = "qnn-exec-program", "1"


def _tensor_entry(value: Value) -> dict[str, Any]:
    quantization = value.spec.quantization and dataclasses.asdict(value.spec.quantization)
    return {"name": value.name, "shape": value.shape, "dtype": value.dtype.name, "quantization": quantization}


def _steps(graph: Definition) -> Iterator[dict[str, Any]]:
    producers = {node.outputs[0]: node for node in graph.nodes}
    for index, value in enumerate(graph.values):
        if value._is_input:
            yield {"step": "input", "tensor": _tensor_entry(value)}
        elif value._key:
            yield {"step": "named", "tensor": _tensor_entry(value), "key": value._key}
        elif value._digest:
            yield {"step": "constant", "tensor": _tensor_entry(value), "sha256": value._digest}
        elif node := producers.get(index):
            parameters = {
                name: {"dtype": array.dtype.name, "shape": array.shape, "hex": array.tobytes().hex()}
                for name, array in node.parameters.items()
            }
            outputs = [_tensor_entry(graph.values[position]) for position in node.outputs]
            yield {"step": "op", "op": node.op, "package": node.package, "inputs": node.inputs} | {
                "outputs": outputs,
                "params": parameters,
            }


def describe(graphs: Sequence[Definition]) -> str:
    entries = [{"name": graph.name, "steps": list(_steps(graph)), "outputs": graph.outputs} for graph in graphs]
    return json.dumps(entries, sort_keys=True, separators=(",", ":"))


def sign(description: str) -> str:
    """Hash a description. It names each constant by its hash, so this covers the weights too."""
    return sha256([description.encode()])


def write(graphs: Sequence[Definition], path: PathLike) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    description = describe(graphs)
    data = {value._digest: value._data for graph in graphs for value in graph.values if value._data is not None}
    metadata = {"format": FORMAT, "version": VERSION, "graphs": description, "signature": sign(description)}
    with replacing(path) as scratch:
        try:
            save_file(data, scratch, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {os.fspath(path)}: {error}") from None


def _field(entry: Any, name: str, kind: type) -> Any:
    if not isinstance(entry, dict) or type(entry.get(name)) is not kind:
        raise ValueError(f"{name!r} is missing or not a {kind.__name__} in {entry!r:.120}")
    return entry[name]


def _layout(entry: Any) -> dict[str, Any]:
    if _field(entry, "dtype", str) not in PLAIN_TYPES:
        raise ValueError(f"unknown dtype {entry['dtype']!r:.40}")
    return {"shape": _field(entry, "shape", list), "dtype": entry["dtype"]}


def _tensor(entry: Any) -> dict[str, Any]:
    fields = {"name": _field(entry, "name", str), **_layout(entry)}
    if entry.get("quantization") is not None:
        fields["quantization"] = Quantization(**_field(entry, "quantization", dict))
    return fields


def _array(data: Any, entry: Any) -> Any:
    layout = _layout(entry)
    if not all(type(extent) is int and extent > 0 for extent in layout["shape"]):
        raise ValueError(f"bad shape {layout['shape']!r:.80}")
    spec = make_spec("", tuple(layout["shape"]), layout["dtype"], None)
    if len(data) != spec.nbytes:
        raise ValueError(f"{spec.dtype}{list(spec.shape)} takes {spec.nbytes} bytes, but {len(data)} are stored")
    return np.frombuffer(data, spec.dtype).reshape(spec.shape)


def _value_at(builder: GraphBuilder, index: Any) -> Value:
    if type(index) is not int or not 0 <= index < len(builder._values):
        raise ValueError(f"tensor index {index!r:.40} is not among the {len(builder._values)} defined before it")
    return builder._values[index]


def _replay(builder: GraphBuilder, step: Any, file: TensorFile) -> None:
    kind = _field(step, "step", str)
    if kind == "input":
        builder.input(**_tensor(step.get("tensor")))
    elif kind == "named":
        builder.constant(**_tensor(step.get("tensor")), key=_field(step, "key", str))
    elif kind == "constant":
        fields, digest = _tensor(step.get("tensor")), _field(step, "sha256", str)
        if digest not in file or (stored := file[digest]).dtype != np.uint8:
            raise ValueError(f"constant {fields['name']!r} is not stored as bytes")
        if builder.constant(value=_array(stored.reshape(-1), fields), **fields)._digest != digest:
            raise ValueError(f"the data of constant {fields['name']!r} does not match its hash")
    elif kind == "op":
        builder.op(
            _field(step, "op", str),
            [None if index is None else _value_at(builder, index) for index in _field(step, "inputs", list)],
            outputs=[_tensor(entry) for entry in _field(step, "outputs", list)],
            params={
                name: _array(bytes.fromhex(_field(entry, "hex", str)), entry)
                for name, entry in _field(step, "params", dict).items()
            },
            package=_field(step, "package", str),
        )
    else:
        raise ValueError(f"unknown step {kind!r:.40}")


def _read(file: TensorFile) -> Iterator[Definition]:
    metadata = file.metadata
    if metadata.get("format") != FORMAT:
        raise ValueError(
            "it is a safetensors file without a graph. "
            "If these weights are a torch model's, give the module to qe.compile_torch. "
            "A program's go in InitContext(named_data=...)"
        )
    if metadata.get("version") != VERSION:
        raise ValueError(f"it has format version {metadata.get('version')}, and this release reads {VERSION}: upgrade")
    if sign(_field(metadata, "graphs", str)) != metadata.get("signature"):
        raise ValueError("its graphs do not match its signature")
    for entry in _field({"graphs": json.loads(metadata["graphs"])}, "graphs", list):
        builder = GraphBuilder(_field(entry, "name", str))
        for step in _field(entry, "steps", list):
            _replay(builder, step, file)
        builder.output(*(_value_at(builder, index) for index in _field(entry, "outputs", list)))
        yield builder._definition()


def _other_kind(file: Blob) -> str:
    """Say what a file is if it is not a program, and what to do with it."""
    kind = kinds.kind_of(file)
    if kind is kinds.Kind.PROGRAM or (kind is kinds.Kind.BINARY and not kinds.starts_like_a_binary(file)):
        return ""
    if kind is kinds.Kind.ONNX:
        return (
            "it is an ONNX model. Use qe.compile_onnx, which names the nodes that QNN refuses, or give qe.compile "
            "a qe.OnnxModel. Once it is compiled, use qe.load"
        )
    if kind is kinds.Kind.FOREIGN:
        return f"it is {kinds.describe_foreign(file)}"
    return f"it is {'an' if kind.value[0] in 'AEIOU' else 'a'} {kind.value}. Use qe.load"


def read(file: Blob) -> list[Definition]:
    """Read and verify a file's graphs. Whatever is wrong inside it is a ValueError."""
    try:
        return list(_read(TensorFile(file)))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        if other := _other_kind(file):
            raise ValueError(f"{file.label} is not a qnn_exec program: {other}") from None
        raise ValueError(f"{file.label} is damaged or not a qnn_exec program: {error}") from None
