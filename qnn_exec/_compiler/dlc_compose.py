"""Has libQnnSystem compose the graphs of a DLC. Runs in the worker process."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._model.specs import describe_tensors
from .._qnn import socs
from .._qnn.abi import ffi
from .._qnn.errors import check
from .._qnn.system import system_interface
from .context_writer import ContextWriter
from .relay import Relay, RelayedGraph

_GRAPH_INFO_VERSION = 1


def _compose(context: ContextWriter, path: Path, label: str, report: Callable[[str], None]) -> list[RelayedGraph]:
    report(f"reading {label}")
    backend, dlc = context.backend, ffi.new("handle *")
    system = system_interface(backend.path)
    if status := system.dlcCreateFromFile(ffi.NULL, os.fsencode(path), dlc):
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
    advice = f"{label} is damaged, or has an op that SoC {socs.name_of(context.options.soc)} lacks"
    check(status, "dlcComposeGraphs", f"{advice}. Some SoCs run only quantized models")
    return list(relay.graphs.values())


def add_graphs(context: ContextWriter, path: Path, label: str, report: Callable[[str], None]) -> None:
    for graph in _compose(context, path, label, report):
        report(f"graph {graph.name!r} of {label}")
        context.finalize(graph.handle, graph.name)


def list_graphs(context: ContextWriter, path: Path, label: str, report: Callable[[str], None]) -> list[Any]:
    """Each graph's name, inputs and outputs, for JSON. Nothing is compiled."""
    graphs = _compose(context, path, label, report)
    return [[graph.name, describe_tensors(graph.inputs), describe_tensors(graph.outputs)] for graph in graphs]
