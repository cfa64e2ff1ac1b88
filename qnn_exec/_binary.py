"""A QNN context binary: its bytes, wherever they lie, and what it says about itself."""

import contextlib
import dataclasses
import functools
import hashlib
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any

from . import _abi, _backend, _libraries
from ._abi import ffi
from ._errors import check, complaints, forward_log
from ._files import PathLike, replacing
from ._specs import TensorSpec, read_spec

_CHUNK_BYTES = 1 << 20


class Binary:
    """Bytes in memory, or the first `nbytes` of a file that stays open even if it is replaced or removed."""

    def __init__(self, label: str, data: bytes = b"", fd: int | None = None) -> None:
        self.label = label
        self.nbytes = len(data)
        self.twin: Binary | None = None  # See twin_of in _compiler/binaries.py.
        self._data, self._fd = data, fd
        if fd is not None:
            weakref.finalize(self, os.close, fd).atexit = False
            self._stamp = self._file_stamp()
            self.nbytes = self._stamp[0]

    @classmethod
    def open(cls, path: PathLike) -> "Binary":
        with open(path, "rb") as file:
            if not os.path.isfile(path):
                return cls(os.fspath(path), file.read())  # A pipe cannot be mapped.
            return cls(os.fspath(path), fd=os.dup(file.fileno()))

    def _file_stamp(self) -> tuple[int, int]:
        assert self._fd is not None
        status = os.fstat(self._fd)
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, nbytes: int) -> bytes:
        return self._data[offset : offset + nbytes] if self._fd is None else os.pread(self._fd, nbytes, offset)

    def chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.nbytes, _CHUNK_BYTES):
            yield self.read(offset, min(_CHUNK_BYTES, self.nbytes - offset))
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if self._fd is not None and self._file_stamp() != self._stamp:
            raise OSError(f"{self.label} has been written to since it was loaded: load it again")

    @functools.cached_property
    def signature(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()

    def save(self, path: PathLike, trailer: bytes = b"") -> None:
        with replacing(path) as scratch, scratch.open("wb") as file:
            file.writelines(self.chunks())
            file.write(trailer)

    @contextlib.contextmanager
    def mapped(self) -> Iterator[Any]:
        if not self.nbytes:
            raise ValueError(f"{self.label} is empty, and not a QNN context binary")
        self._check_unchanged()
        with contextlib.ExitStack() as stack:
            memory: Any = self._data
            if self._fd is not None:
                memory = stack.enter_context(mmap.mmap(self._fd, self.nbytes, access=mmap.ACCESS_COPY))
            yield stack.enter_context(ffi.from_buffer(memory))


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output, with what QNN needs to recognise it at a run."""

    spec: TensorSpec
    id: int
    role: int
    data_type: int


@dataclasses.dataclass(frozen=True)
class GraphInfo:
    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    vtcm_mb: int | None
    optimization: int | None


@dataclasses.dataclass(frozen=True)
class BinaryInfo:
    version: int
    backend_id: int
    build_id: str
    soc: int
    spill_fill_size: int
    shares_weights: bool
    graphs: dict[str, GraphInfo]


def _ports(tensors: Any, count: int) -> tuple[Port, ...]:
    return tuple(Port(read_spec(t), t.id, t.role, t.data_type) for t in (tensors[i] for i in range(count)))


def _check_version(version: int, what: str) -> None:
    if not 1 <= version <= 3:
        raise ValueError(f"the binary has {what} info version {version}, and 1 to 3 are known: upgrade qnn-sharedmem")


def parse_info(pointer: Any) -> BinaryInfo:
    version = ffi.cast("uint32_t *", pointer)[0]
    _check_version(version, "binary")
    info = ffi.cast("binary_info_v3 *" if version == 3 else "binary_info_v1 *", pointer)
    is_htp = info.backend_id == _abi.HTP_BACKEND_ID
    spill_fill_sizes = [0]
    if is_htp and version < 3 and info.hardware_blob:
        listed = info.hardware_blob[0 : info.hardware_blob_nbytes // ffi.sizeof("htp_hardware_blob")]
        spill_fill_sizes += [blob.spill_fill_nbytes for blob in listed if blob.version == 1]
    graphs, shares_weights = {}, False
    for graph in (info.graphs[i] for i in range(info.graph_count)):
        _check_version(graph.version, "graph")
        has_blob = is_htp and graph.version == 3 and graph.blob and graph.blob_nbytes >= ffi.sizeof("htp_graph_blob")
        blob = graph.blob if has_blob and graph.blob.version == 1 else None
        spill_fill_sizes.append(blob.spill_fill_nbytes if blob else 0)
        if blob and graph.blob_nbytes >= ffi.sizeof("htp_graph_blob_v2"):
            shares_weights |= ffi.cast("htp_graph_blob_v2 *", blob).shared_weights_nbytes > 0
        name = _abi.text(graph.name)
        inputs, outputs = _ports(graph.inputs, graph.input_count), _ports(graph.outputs, graph.output_count)
        # Some releases count VTCM in bytes, and others in MiB.
        vtcm_mb = (blob.vtcm >> 20 or blob.vtcm) if blob else None
        graphs[name] = GraphInfo(name, inputs, outputs, vtcm_mb, blob.optimization if blob else None)
    soc = info.soc if version == 3 else 0
    return BinaryInfo(
        version, info.backend_id, _abi.text(info.build_id), soc, max(spill_fill_sizes), shares_weights, graphs
    )


@functools.cache
def _system(backend_path: str) -> Any:
    path = _libraries.find(_libraries.SYSTEM, beside=backend_path)
    return _libraries.interface(path, "system_interface", "QnnSystemInterface_getProviders")


def read_info(binary: Binary, backend_path: str) -> BinaryInfo:
    """Ask libQnnSystem, which refuses a truncated or foreign file before any backend sees it."""
    system = _system(backend_path)
    handle, info = ffi.new("handle *"), ffi.new("void **")
    with _backend.starting_something(), binary.mapped() as memory:
        check(system.systemContextCreate(handle), "systemContextCreate")
        try:
            status = system.systemContextGetBinaryInfo(handle[0], memory, len(memory), info, ffi.new("uint64_t *"))
            if status or not info[0]:
                said = "".join(f" QNN: {line}" for line in complaints(forward_log()))
                raise ValueError(
                    f"{binary.label} ({binary.nbytes} bytes) is truncated, or not a QNN context binary, or from a "
                    f"newer QNN (status {status & 0xFFFF}). Copy it again, or compile the model again.{said}"
                )
            return parse_info(info[0])
        finally:
            system.systemContextFree(handle[0])
