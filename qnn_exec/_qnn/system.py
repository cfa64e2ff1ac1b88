"""What a context binary says about itself, as libQnnSystem reads it."""

import functools
from typing import Any

from .. import _core
from .._model.binary_info import BinaryInfo, GraphInfo, Port
from .._model.specs import make_spec
from .._storage.blob import Blob
from . import abi, libraries
from .abi import ffi
from .errors import check, complaints, forward_log
from .tensors import read_spec


def _port(tensor: Any) -> Port:
    spec = read_spec(tensor)
    if tensor.format == abi.NATIVE_LAYOUT:
        raw = make_spec(spec.name, (spec.nbytes,), "uint8", None)
        return Port(raw, tensor.id, tensor.role, tensor.data_type, tensor.format, spec)
    return Port(spec, tensor.id, tensor.role, tensor.data_type)


def _ports(tensors: Any, count: int, problems: list[str]) -> tuple[Port, ...]:
    ports = []
    for index in range(count):
        try:
            ports.append(_port(tensors[index]))
        except ValueError as error:
            problems.append(str(error))
    return tuple(ports)


def _check_version(version: int, what: str) -> None:
    if not 1 <= version <= 3:
        raise ValueError(f"the binary has {what} info version {version}, and 1 to 3 are known: upgrade qnn-sharedmem")


def _sizes(blob: Any) -> tuple[int, int]:
    """Return the bytes that a loaded graph holds for itself, and those of the weights that it shares."""
    sizes = ffi.cast("htp_graph_blob_v2 *", blob)
    own = sizes.io_nbytes + sizes.op_data_nbytes + sizes.constants_nbytes + sizes.ddr_tensors_nbytes
    return own + blob.spill_fill_nbytes, sizes.shared_weights_nbytes


def parse_info(pointer: Any) -> BinaryInfo:
    version = ffi.cast("uint32_t *", pointer)[0]
    _check_version(version, "binary")
    info = ffi.cast("binary_info_v3 *" if version == 3 else "binary_info_v1 *", pointer)
    is_htp = info.backend_id == abi.HTP_BACKEND_ID
    spill_fill_sizes = [0]
    if is_htp and version < 3 and info.hardware_blob:
        listed = info.hardware_blob[0 : info.hardware_blob_nbytes // ffi.sizeof("htp_hardware_blob")]
        spill_fill_sizes += [blob.spill_fill_nbytes for blob in listed if blob.version == 1]
    graphs = {}
    for graph in (info.graphs[i] for i in range(info.graph_count)):
        _check_version(graph.version, "graph")
        has_blob = is_htp and graph.version == 3 and graph.blob and graph.blob_nbytes >= ffi.sizeof("htp_graph_blob")
        blob = graph.blob if has_blob and graph.blob.version == 1 else None
        spill_fill_sizes.append(blob.spill_fill_nbytes if blob else 0)
        sizes = _sizes(blob) if blob and graph.blob_nbytes >= ffi.sizeof("htp_graph_blob_v2") else ()
        name = abi.text(graph.name)
        problems: list[str] = []
        inputs = _ports(graph.inputs, graph.input_count, problems)
        outputs = _ports(graph.outputs, graph.output_count, problems)
        # Some releases count VTCM in bytes, and others in MiB.
        vtcm_mb = (blob.vtcm >> 20 or blob.vtcm) if blob else None
        graphs[name] = GraphInfo(
            name,
            inputs,
            outputs,
            vtcm_mb,
            blob.optimization if blob else None,
            next(iter(problems), ""),
            spill_fill_sizes[-1],
            *sizes,
        )
    soc = info.soc if version == 3 else 0
    shares_weights = any(graph.shared_bytes for graph in graphs.values())
    return BinaryInfo(
        version, info.backend_id, abi.text(info.build_id), soc, max(spill_fill_sizes), shares_weights, graphs
    )


@functools.cache
def system_interface(backend_path: str) -> Any:
    path = libraries.find(libraries.SYSTEM, beside=backend_path)
    return libraries.interface(path, "system_interface", "QnnSystemInterface_getProviders")


def read_info(binary: Blob, backend_path: str) -> BinaryInfo:
    """Read a binary's metadata with libQnnSystem, which refuses a truncated or foreign file before a backend can."""
    if not binary.nbytes:
        raise ValueError(f"{binary.label} is empty, and not a QNN context binary")
    system = system_interface(backend_path)
    with ffi.from_buffer(binary.contents()) as memory:
        return _core.library_lock.call(_ask, system, memory, binary.label)


def _ask(system: Any, memory: Any, label: str) -> BinaryInfo:
    handle, info = ffi.new("handle *"), ffi.new("void **")
    try:
        check(system.systemContextCreate(handle), "systemContextCreate")
        status = system.systemContextGetBinaryInfo(handle[0], memory, len(memory), info, ffi.new("uint64_t *"))
        if status or not info[0]:
            said = "".join(f" QNN: {line}" for line in complaints(forward_log()))
            raise ValueError(
                f"{label} ({len(memory)} bytes) is truncated, or not a QNN context binary, or from a "
                f"newer QNN (status {status & 0xFFFF}). Copy it again, or compile the model again.{said}"
            )
        return parse_info(info[0])
    finally:
        if handle[0]:
            system.systemContextFree(handle[0])
