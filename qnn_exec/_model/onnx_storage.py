"""An ONNX model whose large payloads stay in their files, so that reading or writing it copies none of them."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._storage.atomic import PathLike, replacing
from .._storage.blob import Blob
from . import onnx_nodes, onnx_types, protobuf

EP_CONTEXT, PAYLOAD = "EPContext", "ep_cache_context"
LARGEST_FILE = 2**31 - 1

# Field numbers: of a model, a graph, a node, an attribute and a tensor.
_GRAPH = 7
_NODE, _INITIALIZER = 1, 5
_ATTRIBUTE = 5
_STRING, _REFERENCE = 4, 21
_RAW_DATA = 9

_FIELDS_CHECKED = 64
# No file can have a name that starts so.
_INSIDE = "\0"
_ALIGNMENT = 4096


def attributes_of(node: Any) -> dict[str, Any]:
    return {attribute.name: attribute for attribute in node.attribute}


def stored_tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for node in onnx_nodes.nested(graph.node):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        yield from (tensor for inner in onnx_nodes.subgraphs(node) for tensor in inner.initializer)


def refer(tensor: Any, location: str, offset: int, nbytes: int) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", nbytes)):
        tensor.external_data.add(key=key, value=str(value))


@dataclasses.dataclass(frozen=True)
class OnnxFile:
    """In `model`, large weights are external data and large context binaries are files, which `open` finds."""

    model: Any
    label: str
    folder: Path | None = None
    _opened: dict[str, Blob] = dataclasses.field(default_factory=dict)

    def hold(self, payload: Blob) -> str:
        """A name by which the model can refer to these bytes."""
        name = f"{_INSIDE}{len(self._opened)}"
        self._opened[name] = payload
        return name

    def open(self, name: str) -> Blob:
        if name not in self._opened:
            if self.folder is None:
                raise ValueError(f"the model refers to the file {name!r}: load it from a path, not from bytes")
            # Only the name is checked. It may be a link to anywhere, as in a hub's cache.
            if Path(name).anchor or ".." in Path(name).parts:
                raise ValueError(f"{self.label} refers to {name!r}, outside its own folder")
            if _INSIDE in name or not os.path.isfile(self.folder / name):
                raise FileNotFoundError(f"{self.label} needs {name}, which should be beside it")
            self._opened[name] = Blob.open(self.folder / name)
        return self._opened[name]

    def external_files(self) -> dict[str, Blob]:
        """The files beside it that hold its weights, by the names that it gives them."""
        entries = (entry for tensor in stored_tensors(self.model.graph) for entry in tensor.external_data)
        names = sorted({entry.value for entry in entries if entry.key == "location"})
        return {name: self.open(name) for name in names if not (name.startswith(_INSIDE) and name in self._opened)}

    def load_inner_tensors(self) -> None:
        """Those of attributes and subgraphs. Only the graph's own weights can be moved to another file."""
        for tensor in list(stored_tensors(self.model.graph))[len(self.model.graph.initializer) :]:
            onnx_types.load_data(tensor, self.open)

    def binary_of(self, node: Any) -> Blob | None:
        """The context binary that an EPContext node holds or names. Nodes that name one file get the same blob."""
        attributes = attributes_of(node)
        if PAYLOAD not in attributes or not (payload := attributes[PAYLOAD].s):
            return None
        is_embedded = attributes["embed_mode"].i if "embed_mode" in attributes else True
        return Blob.of(payload, self.label) if is_embedded else self.open(os.fsdecode(payload))

    def _embedding(self, node: Any) -> list[bytes | Blob]:
        if node.op_type != EP_CONTEXT:
            return [node.SerializeToString()]
        binary, bare = self.binary_of(node), type(node).FromString(node.SerializeToString())
        set_payload(bare, None)
        payload = bare.attribute.pop()
        payload.ClearField("s")
        attribute = [payload.SerializeToString(), *protobuf.field(_STRING, [binary])] if binary else None
        return [bare.SerializeToString(), *(protobuf.field(_ATTRIBUTE, attribute) if attribute else ())]

    def whole(self) -> list[bytes | Blob]:
        """The pieces of one file that holds everything. Past 2 GiB, only `read` can read it."""
        rest = type(self.model).FromString(self.model.SerializeToString())
        graph = [piece for node in rest.graph.node for piece in protobuf.field(_NODE, self._embedding(node))]
        for tensor in rest.graph.initializer:
            data = []
            if tensor.data_location == tensor.EXTERNAL:
                data = protobuf.field(_RAW_DATA, [onnx_types.external_data(tensor, self.open)])
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
            graph += protobuf.field(_INITIALIZER, [tensor.SerializeToString(), *data])
        rest.graph.ClearField("node")
        rest.graph.ClearField("initializer")
        graph.append(rest.graph.SerializeToString())
        rest.ClearField("graph")
        return [rest.SerializeToString(), *protobuf.field(_GRAPH, graph)]

    def move_weights_to(self, path: Path) -> None:
        """Writes its external data as one file, which it then refers to."""
        pieces: list[bytes | Blob] = []
        offset = 0
        for tensor in self.model.graph.initializer:
            if tensor.data_location == tensor.EXTERNAL:
                data = onnx_types.external_data(tensor, self.open)
                refer(tensor, path.name, offset, data.nbytes)
                pieces += [data, padding := bytes(-data.nbytes % _ALIGNMENT)]
                offset += data.nbytes + len(padding)
        if pieces:
            write(pieces, path)


def set_payload(node: Any, name: str | None) -> None:
    """Has an EPContext node name its binary's file, or with None embed one. The payload comes last."""
    from onnx import helper

    kept = [attribute for attribute in node.attribute if attribute.name not in (PAYLOAD, "embed_mode")]
    given = {"embed_mode": int(name is None), PAYLOAD: os.fsencode(name or "")}
    attributes = [type(attribute).FromString(attribute.SerializeToString()) for attribute in kept]
    node.ClearField("attribute")
    node.attribute.extend([*attributes, *(helper.make_attribute(*item) for item in given.items())])


def write(pieces: list[bytes | Blob], path: PathLike) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        for piece in pieces:
            file.writelines(piece.chunks() if isinstance(piece, Blob) else [piece])


def _check_outline(source: Blob) -> None:
    """Refuses junk before all of it has been read."""
    for number, payload in protobuf.fields(source, _FIELDS_CHECKED):
        if number == _GRAPH and payload is not None:
            list(protobuf.fields(payload, _FIELDS_CHECKED))


def _skim(source: Blob, file: OnnxFile) -> bytes:
    import onnx

    def string(payload: Blob) -> bytes:
        return bytes(onnx.AttributeProto(ref_attr_name=file.hold(payload)).SerializeToString())

    def raw_data(payload: Blob) -> bytes:
        reference = onnx.TensorProto()
        refer(reference, file.hold(payload), 0, payload.nbytes)
        return bytes(reference.SerializeToString())

    inside: dict[int, Callable[[Blob], bytes] | dict[int, Any]]
    inside = {_NODE: {_ATTRIBUTE: {_STRING: string}}, _INITIALIZER: {_RAW_DATA: raw_data}}
    return protobuf.without_large_fields(source, {_GRAPH: inside})


def read(source: Blob, any_size: bool = False) -> OnnxFile:
    try:
        import onnx
        from google.protobuf.message import DecodeError
    except ImportError as error:
        raise ImportError("ONNX files need the onnx package: `pip install onnx` (the [qnn] extra)") from error
    file = OnnxFile(onnx.ModelProto(), source.label, source.folder)
    try:
        if source.nbytes > LARGEST_FILE and not any_size:
            raise ValueError("an ONNX file is under 2 GiB, with larger weights beside it")
        _check_outline(source)
        file.model.ParseFromString(_skim(source, file))
    except (DecodeError, ValueError) as error:
        raise ValueError(f"{source.label} is truncated, or not an ONNX model: {error}") from None
    if not file.model.graph.output:
        raise ValueError(f"{source.label} is not an ONNX model: it has no outputs")
    for node in file.model.graph.node:
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name in file._opened]:
            name = attribute.ref_attr_name
            if (node.op_type, attribute.name) == (EP_CONTEXT, PAYLOAD):
                set_payload(node, name)
            else:
                attribute.s = bytes(file.open(name).contents())
                attribute.ClearField("ref_attr_name")
    return file
