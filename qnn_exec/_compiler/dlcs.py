"""Compiles a DLC, or just lists its graphs. libQnnSystem composes them."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from .._model.binary_info import BinaryInfo, GraphInfo, Port
from .._model.cost import PartCost
from .._model.options import CompileOptions
from .._model.specs import TensorSpec
from .._qnn import abi, socs
from .._qnn.abi import ffi
from .._qnn.errors import check
from .._qnn.system import system_interface
from .._qnn.tensors import type_code
from .._storage.blob import Blob
from . import jobs, results
from .compilation import Compilation
from .context_writer import ContextWriter
from .relay import Relay, RelayedGraph
from .request import Request

_NAME = "model.dlc"
_READING = "reading the DLC"
_GRAPH_INFO_VERSION = 1


def _compose(context: ContextWriter, folder: jobs.JobFolder, label: str) -> list[RelayedGraph]:
    folder.report(_READING)
    backend, dlc = context.backend, ffi.new("handle *")
    system = system_interface(backend.path)
    if status := system.dlcCreateFromFile(ffi.NULL, os.fsencode(folder.input(_NAME)), dlc):
        raise ValueError(
            f"{label} is a damaged DLC, or one that QNN {backend.version} cannot read (status {status & 0xFFFF}). "
            "Copy it again, or convert the model again"
        )

    # The table is passed by value, and grows with each release. On x86-64 the two result pointers follow it on
    # the stack, so we pass a longer one, in which any word will do as either pointer. The relay learns the results.
    relay = Relay(context)
    cells = ffi.new("void *[]", len(relay.table.tail) + 2)
    relay.table.tail = [cells + 2 + position for position in range(len(relay.table.tail))]
    status = system.dlcComposeGraphs(
        dlc[0], ffi.NULL, 0, backend.handle, context.handle, relay.table[0], _GRAPH_INFO_VERSION, cells, cells + 1
    )
    relay.raise_own_error()
    if not relay.graphs:
        raise ValueError(f"{label} is a damaged DLC, or holds no graph that QNN {backend.version} can read")
    advice = f"{label} is damaged, or has an op that SoC {socs.name_of(context.soc)} lacks"
    check(status, "dlcComposeGraphs", f"{advice}. Some SoCs run only quantized models")
    return list(relay.graphs.values())


@dataclasses.dataclass(frozen=True)
class CompileDlc(jobs.Job[Path]):
    label: str

    def run(self, folder: jobs.JobFolder) -> Path:
        context = self.new_context()
        for graph in _compose(context, folder, self.label):
            folder.report(f"graph {graph.name!r} of {self.label}")
            context.finalize(graph.handle, graph.name)
        return results.write(context, folder)


@dataclasses.dataclass(frozen=True)
class ListDlc(jobs.Job[dict[str, GraphInfo]]):
    label: str

    def run(self, folder: jobs.JobFolder) -> dict[str, GraphInfo]:
        def ports(specs: list[TensorSpec], role: int) -> tuple[Port, ...]:
            return tuple(Port(spec, 0, role, type_code(spec)) for spec in specs)

        return {
            graph.name: GraphInfo(
                graph.name, ports(graph.inputs, abi.INPUT), ports(graph.outputs, abi.OUTPUT), None, None
            )
            for graph in _compose(self.new_context(), folder, self.label)
        }


@contextlib.contextmanager
def _blaming_the_file(file: Blob) -> Iterator[None]:
    try:
        yield
    except jobs.CompilerCrash as crash:
        if crash.stage != _READING:
            raise
        raise ValueError(f"{file.label} is a damaged DLC: QNN crashed while reading it. Copy it again") from crash


def dlc_binary(file: Blob, request: Request) -> tuple[Blob, dict[str, PartCost]]:
    """Compile a DLC, and return its binary with its graphs' costs."""
    job = CompileDlc(request.backend.path, request.target_soc, request.options, file.label)
    with _blaming_the_file(file):
        result = Compilation(request, job, lambda: "dlc", {_NAME: file}).result()
    return results.binary_of(result), results.costs_of(result)


def dlc_interface(file: Blob, backend_path: str) -> BinaryInfo:
    """Return the graphs and ports that its binary would have. Nothing else in the result means anything."""
    job = ListDlc(backend_path, socs.number_of(socs.HOST_DEFAULT), CompileOptions(), file.label)
    with _blaming_the_file(file):
        return BinaryInfo(0, 0, "", 0, 0, False, jobs.run(job, {_NAME: file}))
