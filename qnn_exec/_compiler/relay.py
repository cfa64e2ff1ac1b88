"""Hands a backend's functions to other composers, so that their graphs land in our context."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._model.specs import TensorSpec
from .._os import system
from .._qnn import abi, libraries
from .._qnn.abi import ffi
from .._qnn.tensors import read_spec
from .context_writer import ContextWriter

_GENERAL_ERROR = 1100
# The converter's sessions call into a table until they are destroyed, whenever that is.
_offered: list["Relay"] = []


def _give(result: Any, value: Any) -> int:
    result[0] = value
    return 0


@dataclasses.dataclass
class RelayedGraph:
    name: str  # in the binary
    handle: Any
    inputs: list[TensorSpec] = dataclasses.field(default_factory=list)
    outputs: list[TensorSpec] = dataclasses.field(default_factory=list)


class Relay:
    """The backend's `table` with a few functions replaced. `graphs` has those made so far, by the composer's names."""

    def __init__(self, context: ContextWriter, rename: Callable[[str], str] = str) -> None:
        self.graphs: dict[str, RelayedGraph] = {}
        self._context, self._rename, self._api = context, rename, context.backend.api
        self._callbacks: list[Any] = []
        self._error: BaseException | None = None
        self.table = ffi.new("whole_interface *")
        ffi.memmove(self.table, self._api, ffi.offsetof("whole_interface", "tail"))
        # With our log, QNN's reasons for a failure reach the user.
        self._replace("logCreate", lambda callback, level, log: _give(log, context.backend.log))
        self._replace("logFree", lambda log: 0)
        self._replace("contextCreate", lambda backend, device, options, result: _give(result, context.handle))
        self._replace("contextFree", lambda handle, profile: 0)
        self._replace("graphCreate", self._create_graph)
        self._replace("tensorCreateGraphTensor", self._create_tensor)
        # That is left to our caller, who may first change its mind about how the model is cut.
        self._replace("graphFinalize", lambda graph, profile, signal: 0)
        # The converter insists on saving a binary. Ours is written once, when it has every graph.
        self._replace("contextGetBinarySize", lambda handle, size: _give(size, 1))
        self._replace("contextGetBinary", lambda handle, memory, capacity, size: _give(size, 1))

    def _replace(self, name: str, function: Callable[..., int]) -> None:
        def remember(kind: object, error: BaseException, traceback: object) -> None:
            self._error = self._error or error

        c_type = ffi.typeof(getattr(self.table.known, name))
        self._callbacks.append(ffi.callback(c_type, function, error=_GENERAL_ERROR, onerror=remember))
        setattr(self.table.known, name, self._callbacks[-1])

    def raise_own_error(self) -> None:
        """Raise what one of our functions raised, of which the composer saw only a code."""
        if self._error:
            raise self._error

    def _create_graph(self, context: Any, given_name: Any, options: Any, graph: Any) -> int:
        name = self._rename(abi.text(given_name))
        graph[0] = self._context.create_graph(name, options)
        self.graphs[abi.text(given_name)] = RelayedGraph(name, graph[0])
        return 0

    def _create_tensor(self, graph: Any, tensor: Any) -> int:
        if tensor.role in (abi.INPUT, abi.OUTPUT):
            owner = next(relayed for relayed in self.graphs.values() if relayed.handle == graph)
            (owner.inputs if tensor.role == abi.INPUT else owner.outputs).append(read_spec(tensor))
            if self._context.options.io_handles:
                tensor.memory_type = abi.HANDLE_MEMORY
        return int(self._api.tensorCreateGraphTensor(graph, tensor))

    def as_library(self, folder: Path) -> str:
        """Return a path at which a QNN library offers `table`. The converter finds libQnnSystem beside it."""
        relay = libraries.find_relay()
        _offered.append(self)
        targets = {libraries.HTP: relay, libraries.SYSTEM: libraries.find(libraries.SYSTEM, self._context.backend.path)}
        for name, target in targets.items():
            if not (folder / name).exists():
                system.alias(folder / name, target)
        libraries.load(str(folder / libraries.HTP)).qnn_relay_offer(self.table)
        return str(folder / libraries.HTP)
