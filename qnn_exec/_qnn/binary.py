"""One context binary, loaded on a backend."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from sharedmem.runtime import events

from .. import _core
from .._model.binary_info import BinaryInfo
from .._storage.blob import Blob
from . import abi
from .abi import Structs, ffi
from .backend import Backend, Group
from .compatibility import load_advice
from .costs import profile_events
from .errors import check, failure
from .power import PowerClient, priority_options
from .registrations import Record, Registrations, type_of
from .tensors import describe_tensor


def _raise_failure(names: Sequence[str], status: int, port: int = 0, value: int = 0) -> NoReturn:
    if status:
        raise failure(status, "graphExecute")
    raise ValueError(
        f"{names[port]!r} holds {value}, which is out of range: the NPU computes int64 in 32 bits "
        f"({1 - 2**31} to {2**31 - 1})"
    )


class LoadedBinary:
    """A QNN context with its registrations. Every method needs the lock.

    Its handles belong to a C object, which frees them in order when it is dropped.
    """

    def __init__(
        self, backend: Backend, binary: Blob, info: BinaryInfo, names: Sequence[str], group: Group, record: Record
    ) -> None:
        self.backend, self.info, self.lock = backend, info, group.lock
        self._binary: Blob | None = binary
        self._names, self._graphs = list(names), ffi.new("handle[]", len(names))
        self._spill_fill_size, self._leader, self._priority = group.spill_fill_size, group.leader, group.priority
        self.handles = _core.Handles(abi.address(backend.api), group.lock, group.leader)
        self.registrations = Registrations(self.handles, record, backend.name == "sim")
        self.power = PowerClient(backend, self.handles)
        if group.spill_fill_size and group.leader is None:
            group.leader = self.handles
        backend.binaries.add(self)

    def close(self) -> None:
        self.handles.close()
        self._binary = self._leader = None

    def load(self, contents: Blob | None = None) -> None:
        """Create the context, unless it exists. `contents` saves reading the binary again."""
        if self.handles.context or self._binary is None:
            return
        backend, info, structs = self.backend, self.info, Structs()
        names = structs.new("char *[]", [*map(structs.string, self._names), ffi.NULL])
        with ffi.from_buffer((contents or self._binary).contents()) as memory:
            device, options = abi.address(backend.device_for(info)), abi.address(self._options(structs, names))
            graphs = (abi.address(names), abi.address(self._graphs))
            status, call = self.handles.load(
                abi.address(backend.handle), device, options, abi.address(memory), len(memory), *graphs
            )
        advice = load_advice(self._binary.label, info, backend.own_npu(), backend.version) if status else ""
        check(status, call, advice)

    def _options(self, structs: Structs, names: Any) -> Any:
        options = priority_options(structs, self._priority) if self.backend.is_htp else []
        if len(self._names) < len(self.info.graphs) and self.backend.can(abi.CAN_ENABLE_GRAPHS):
            options.append(structs.new("config *", (abi.ENABLE_GRAPHS_OPTION, names)))
        if self._spill_fill_size:
            first = ffi.cast("handle", self._leader.context if self._leader else 0)
            choice = {"option": abi.HTP_GROUP_OPTION, "group": (first, self._spill_fill_size)}
            options.append(structs.custom_option("htp_context_option", choice))
        return structs.option_list(options)

    def graph_handle(self, name: str) -> Any:
        """Return a pointer to a graph's handle, which changes with each load."""
        return self._graphs + self._names.index(name)

    def new_call(self, name: str, tensor_names: Sequence[str]) -> _core.NpuCall:
        """Prepare a graph's execute call. Its errors use these names for the ports."""
        graph, structs = self.info.graphs[name], Structs()
        ports = (*graph.inputs, *graph.outputs)
        tensors = structs.new("tensor[]", len(ports))
        for tensor, port in zip(tensors, ports, strict=True):
            describe_tensor(tensor, port.contents or port.spec, port.role, port.data_type, structs)
            tensor.id, tensor.format, tensor.nbytes = port.id, port.layout, port.spec.nbytes
        structs.keep(self._graphs)
        return _core.NpuCall(
            self.handles,
            abi.address(self.graph_handle(name)),
            abi.address(tensors),
            structs,
            len(graph.inputs),
            tuple(map(type_of, ports)),
            self.backend.is_htp,
            events.now,
            functools.partial(_raise_failure, tensor_names),
        )

    def profiler(self) -> int:
        """Return the handle of QNN's own profiler, which is created at first use."""
        api = self.backend.api
        address, is_empty = self.handles.cell(_core.PROFILE_CELL, abi.address(api.profileFree))
        cell = ffi.cast("handle *", address)
        if is_empty and (status := api.profileCreate(self.backend.handle, abi.BASIC_PROFILE, cell)):
            self.handles.release_cell(_core.PROFILE_CELL)
            check(status, "profileCreate")
        return abi.address(cell[0])

    def profile_events(self) -> Iterator[Any]:
        return profile_events(self.backend.api, ffi.cast("handle", self.profiler()))
