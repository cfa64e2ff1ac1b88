"""From a DLC to a context binary, or just to a list of its graphs."""

import dataclasses
import functools
from typing import Any

from .._model.binary_info import BinaryInfo, GraphInfo, Port
from .._model.init_context import InitContext
from .._model.quantization import Quantization
from .._model.specs import make_spec
from .._qnn import abi, socs
from .._qnn.backend import Backend
from .._qnn.errors import QnnError
from .._qnn.tensors import type_code
from .._storage.blob import Blob
from . import jobs
from .caching import compiled
from .options import CompileOptions

_NAME = "model.dlc"


def _run(task: str, file: Blob, backend_path: str, options: CompileOptions) -> Any:
    try:
        return jobs.run(task, backend_path, options, files={_NAME: file}, model=_NAME, label=file.label)
    except QnnError as crash:
        if not (str(crash).startswith(jobs.CRASHED) and f"at: reading {file.label}" in str(crash)):
            raise
        raise ValueError(f"{file.label} is a damaged DLC: QNN crashed while reading it. Copy it again") from crash


def dlc_binary(
    file: Blob,
    backend: Backend,
    init: InitContext,
    soc: str | int | None = None,
    *,
    vtcm_mb: int | None = None,
    optimization: int | None = None,
    io_handles: bool = False,
    cache: bool = True,
) -> Blob:
    options = CompileOptions(backend.target_soc(soc), vtcm_mb, optimization, bool(io_handles))
    key = ["dlc", file.signature, dataclasses.asdict(options)]
    return compiled(functools.partial(_run, "dlc", file, backend.path, options), key if cache else None, backend, init)


def _ports(rows: list[dict[str, Any]], role: int) -> tuple[Port, ...]:
    specs = (
        make_spec(
            row["name"], tuple(row["shape"]), row["dtype"], row["quantization"] and Quantization(**row["quantization"])
        )
        for row in rows
    )
    return tuple(Port(spec, 0, role, type_code(spec)) for spec in specs)


def dlc_interface(file: Blob, backend_path: str) -> BinaryInfo:
    """The graphs and ports that its binary would have. Nothing else in the result means anything."""
    graphs = {
        name: GraphInfo(name, _ports(inputs, abi.INPUT), _ports(outputs, abi.OUTPUT), None, None)
        for name, inputs, outputs in _run(
            "list dlc", file, backend_path, CompileOptions(socs.number_of(socs.HOST_DEFAULT))
        )
    }
    return BinaryInfo(0, 0, "", 0, 0, False, graphs)
