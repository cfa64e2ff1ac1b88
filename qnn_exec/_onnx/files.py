"""Reads and writes ONNX files. Large weights and context binaries stay in their files, and are never copied whole."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError
from numpy.typing import NDArray

from .._storage import kinds
from .._storage.atomic import PathLike, replacing
from .._storage.blob import Blob
from . import protobuf, serde
from .graphs import EP_CONTEXT
from .metadata import Metadata
from .protobuf import Pieces

LARGEST_FILE = 2**31 - 1
PAYLOAD = "ep_cache_context"

# Field numbers: of a model, a graph, a node, an attribute and a tensor.
_GRAPH = 7
_NODE, _INITIALIZER = 1, 5
_ATTRIBUTE = 5
_STRING = 4
_RAW_DATA = 9

_FIELDS_CHECKED = 64
# Starts the mark that stands in for a payload which was left unread. No file's name can start so.
_UNREAD = "\0"
_LARGEST_INLINE_WEIGHT = 1 << 16
_ALIGNMENT = 4096
_SAMPLED_BYTES = 256


class StoredTensor(ir.ExternalTensor):
    """A weight that is read through a blob. onnx-ir would map its file, and a mapped file that shrinks is fatal."""

    def __init__(
        self, like: ir.TensorProtocol, location: str, offset: int | None, nbytes: int | None, file: Callable[[], Blob]
    ) -> None:
        super().__init__(location, offset, nbytes, like.dtype, shape=ir.Shape(like.shape.numpy()), name=like.name or "")
        self._file = file

    def data(self) -> Blob:
        file, offset = self._file(), self.offset or 0
        try:
            return file.span(offset, file.nbytes - offset if self.length is None else self.length)
        except ValueError as error:
            raise ValueError(f"cannot read the weight {self.name!r} from {self.location}: {error}") from None

    def load(self) -> ir.TensorProtocol:
        return serde.tensor_from_bytes(self.dtype, self.shape, self.data())

    def numpy(self) -> NDArray[Any]:
        return self.load().numpy()

    def tobytes(self) -> bytes:
        return bytes(self.data().contents())


def _data_of(tensor: ir.TensorProtocol) -> Blob:
    return tensor.data() if isinstance(tensor, StoredTensor) else Blob.of(tensor.tobytes())


@dataclasses.dataclass(frozen=True, eq=False)
class OnnxFile:
    """A model, the bytes that it was read from, and the names of the files beside it that hold its weights."""

    model: ir.Model
    source: Blob
    data_files: set[str] = dataclasses.field(default_factory=set)
    _opened: dict[str, Blob] = dataclasses.field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.source.label

    @property
    def has_npu_part(self) -> bool:
        return any(node.op_type == EP_CONTEXT for node in self.model.graph)

    @property
    def is_compiled(self) -> bool:
        """Whether it is an EPContext model. One that we compiled may have no part for the NPU."""
        return self.has_npu_part or Metadata.is_in(self.model)

    def open(self, name: str) -> Blob:
        """Open a file that the model refers to, once."""
        if name not in self._opened:
            if (folder := self.source.folder) is None:
                raise ValueError(f"the model refers to the file {name!r}: load it from a path, not from bytes")
            # Only the name is checked. It may be a link to anywhere, as in a hub's cache.
            if Path(name).anchor or ".." in Path(name).parts:
                raise ValueError(f"{self.label} refers to {name!r}, outside its own folder")
            if _UNREAD in name or not os.path.isfile(folder / name):
                raise FileNotFoundError(f"{self.label} needs {name}, which should be beside it")
            self._opened[name] = Blob.open(folder / name)
        return self._opened[name]

    def binary_of(self, node: ir.Node) -> Blob | None:
        """Return the context binary that an EPContext node embeds or names. Each file gives one blob."""
        payload: Blob | None = node.meta.get(PAYLOAD)
        if payload is None or "embed_mode" not in node.attributes or node.attributes["embed_mode"].value:
            return payload
        return self.open(os.fsdecode(payload.read(0, _LARGEST_INLINE_WEIGHT)))


def _parse(source: Blob, unread: dict[str, Blob]) -> onnx.ModelProto:
    """Parse a model. Each large payload goes into `unread`, and leaves its key there in a string field."""

    def mark(payload: Blob) -> str:
        unread[key := f"{_UNREAD}{len(unread)}"] = payload
        return key

    def skip_string(payload: Blob) -> bytes:
        return onnx.AttributeProto(ref_attr_name=mark(payload)).SerializeToString()

    def skip_raw_data(payload: Blob) -> bytes:
        return onnx.TensorProto(external_data=[onnx.StringStringEntryProto(key=mark(payload))]).SerializeToString()

    for number, payload in protobuf.fields(source, _FIELDS_CHECKED):  # Junk is refused before all of it is read.
        if number == _GRAPH and payload is not None:
            list(protobuf.fields(payload, _FIELDS_CHECKED))
    skipped: protobuf.Replacements = {
        _GRAPH: {_NODE: {_ATTRIBUTE: {_STRING: skip_string}}, _INITIALIZER: {_RAW_DATA: skip_raw_data}}
    }
    return onnx.ModelProto.FromString(protobuf.without_large_fields(source, skipped))


def _read_model(source: Blob, own_name: str) -> ir.Model:
    unread: dict[str, Blob] = {}
    proto, payloads = _parse(source, unread), dict[int, Blob]()
    for position, node in enumerate(proto.graph.node):
        for attribute in node.attribute:
            if (data := unread.get(attribute.ref_attr_name)) is not None:
                attribute.ClearField("ref_attr_name")
            if (node.op_type, attribute.name) == (EP_CONTEXT, PAYLOAD) and (data or attribute.s):
                payloads[position], attribute.s = data or Blob.of(attribute.s, source.label), b""
            elif data is not None:
                attribute.s = bytes(data.contents())
    weights = {t.name: unread[e.key] for t in proto.graph.initializer for e in t.external_data if e.key in unread}

    model = serde.deserialize(proto)
    for position, each in enumerate(model.graph):
        each.meta[PAYLOAD] = payloads.get(position)
    for name, value in model.graph.initializers.items():
        if (data := weights.get(name)) and value.const_value:
            offset = data.offset - source.offset
            value.const_value = StoredTensor(value.const_value, own_name, offset, data.nbytes, lambda: source)
    return model


def _attach_external_data(file: OnnxFile) -> None:
    def attached(tensor: ir.TensorProtocol | None, is_main_weight: bool = False) -> ir.TensorProtocol | None:
        if not isinstance(tensor, ir.ExternalTensor) or isinstance(tensor, StoredTensor):
            return tensor
        file.data_files.add(name := os.fsdecode(tensor.location))
        stored = StoredTensor(tensor, name, tensor.offset, tensor.length, functools.partial(file.open, name))
        # Only the main graph's weights are written as external data again.
        return stored if is_main_weight else ir.LazyTensor(stored.load, stored.dtype, stored.shape, name=stored.name)

    for graph in file.model.graphs():
        for value in graph.initializers.values():
            value.const_value = attached(value.const_value, graph is file.model.graph)
        for node in graph:
            for attribute in [each for each in node.attributes.values() if each.type == ir.AttributeType.TENSOR]:
                node.attributes.add(ir.Attr(attribute.name, attribute.type, attached(attribute.value)))


def read(source: Blob, *, any_size: bool = False, own_name: str = _UNREAD) -> OnnxFile:
    """Read a model. Its large weights become external data, in a file called `own_name` that is `source` itself."""
    try:
        if source.nbytes > LARGEST_FILE and not any_size:
            raise ValueError("an ONNX file is under 2 GiB, with larger weights beside it")
        file = OnnxFile(_read_model(source, own_name), source)
    except (DecodeError, ValueError) as error:
        raise ValueError(f"{source.label} is truncated, or not an ONNX model: {error}") from None
    if not file.model.graph.outputs:
        raise ValueError(f"{source.label} is not an ONNX model: it has no outputs")
    _attach_external_data(file)
    return file


def _blob_of(source: object) -> Blob:
    if isinstance(source, Blob | str | os.PathLike | bytes | bytearray | memoryview):
        return Blob.of(source)
    if not isinstance(source, onnx.ModelProto):
        raise TypeError(f"expected an ONNX model as a path, bytes or a ModelProto, not a {type(source).__name__}")
    with contextlib.suppress(EncodeError, ValueError):
        if len(data := source.SerializeToString(deterministic=True)) <= LARGEST_FILE:
            return Blob.of(data, "the given model")
    raise ValueError("the given model is over 2 GiB: save it with save_as_external_data=True, and pass its path")


def read_source(source: object) -> OnnxFile:
    """Read a model that has yet to be compiled, from a path, bytes or a `ModelProto`."""
    blob = _blob_of(source)
    if (kind := kinds.kind_of(blob)) in (kinds.Kind.DLC, kinds.Kind.EXECUTORCH, kinds.Kind.LITERT):
        raise ValueError(f"{blob.label} is not an ONNX model: open this {kind.value} with qe.load")
    if kind is kinds.Kind.FOREIGN:
        raise ValueError(f"{blob.label} is not an ONNX model: it is {kinds.describe_foreign(blob)}")
    if (file := read(blob)).is_compiled:
        raise ValueError(f"{blob.label} is compiled already: use qe.load")
    return file


def weight_samples(file: OnnxFile) -> set[tuple[Hashable, int]]:
    """Return the two ends and the size of each weight. That is enough to decide whether QNN should compare them."""
    tensors = [tensor for graph in file.model.graphs() for tensor in graph.initializers.tensors()]
    attributes = (attribute for node in file.model.graph.all_nodes() for attribute in node.attributes.values())
    tensors += [attribute.as_tensor() for attribute in attributes if attribute.type == ir.AttributeType.TENSOR]
    return {
        (data.read(0, _SAMPLED_BYTES) + data.read(max(data.nbytes - _SAMPLED_BYTES, 0), _SAMPLED_BYTES), data.nbytes)
        for data in (_data_of(tensor) for tensor in tensors if tensor.dtype != ir.DataType.STRING)
    }


def set_binary(node: ir.Node, binary: Blob | str | None) -> None:
    """Have an EPContext node embed its context binary, or name the file that holds it, or do neither."""
    node.attributes.pop(PAYLOAD, None)
    node.attributes.add(ir.AttrInt64("embed_mode", int(not isinstance(binary, str))))
    node.meta[PAYLOAD] = Blob.of(os.fsencode(binary)) if isinstance(binary, str) else binary


def to_pieces(model: ir.Model, with_weights: bool = True) -> Pieces:
    """Return the pieces of a model's file. Past 2 GiB, only `read` can read that file.

    Without `with_weights`, those that are external data stay outside it.
    """
    proto, graph = serde.serialize(model), Pieces()
    for node, message in zip(model.graph, proto.graph.node, strict=True):
        payload = Pieces()
        if (data := node.meta.get(PAYLOAD)) is not None:
            heading = onnx.AttributeProto(name=PAYLOAD, type=onnx.AttributeProto.STRING).SerializeToString()
            payload = protobuf.field(_ATTRIBUTE, [heading, *protobuf.field(_STRING, [data])])
        graph += protobuf.field(_NODE, [message.SerializeToString(), *payload])
    for tensor, weight in zip(model.graph.initializers.tensors(), proto.graph.initializer, strict=True):
        payload = Pieces()
        if with_weights and isinstance(tensor, StoredTensor):
            payload = protobuf.field(_RAW_DATA, [tensor.data()])
            weight.ClearField("external_data")
            weight.ClearField("data_location")
        graph += protobuf.field(_INITIALIZER, [weight.SerializeToString(), *payload])
    proto.graph.ClearField("node")
    proto.graph.ClearField("initializer")
    graph.append(proto.graph.SerializeToString())
    proto.ClearField("graph")
    return [proto.SerializeToString(), *protobuf.field(_GRAPH, graph)]


def to_bytes(model: ir.Model) -> bytes:
    """Serialize a model with all its weights inside."""
    return b"".join(piece.contents() if isinstance(piece, Blob) else piece for piece in to_pieces(model))


def write(pieces: Pieces, path: PathLike) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.writelines(protobuf.chunks(pieces))


def write_with_external_data(model: ir.Model, path: Path) -> None:
    """Write a model's large weights into one file beside `path`, which it then refers to, and then the model."""
    data_path, pieces, offset = path.with_name(f"{path.name}.data"), Pieces(), 0
    for value in model.graph.initializers.values():
        if (tensor := value.const_value) is None or tensor.dtype == ir.DataType.STRING:
            continue
        if isinstance(tensor, StoredTensor) or tensor.nbytes > _LARGEST_INLINE_WEIGHT:
            data = _data_of(tensor)
            value.const_value = StoredTensor(tensor, data_path.name, offset, data.nbytes, lambda: Blob.open(data_path))
            pieces += [data, padding := bytes(-data.nbytes % _ALIGNMENT)]
            offset += data.nbytes + len(padding)
    if pieces:
        write(pieces, data_path)
    write(to_pieces(model, with_weights=False), path)
