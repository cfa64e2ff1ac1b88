"""One context binary on a backend. Its handles belong to a C object, which frees them when it is dropped."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from sharedmem.runtime import events

from .. import _core
from .._model.binary_info import BinaryInfo, Port
from .._storage.blob import Blob
from . import abi
from .abi import Structs, ffi
from .backend import Backend, Group
from .errors import check, failure
from .memory import Form
from .power import PowerClient, priority_options
from .tensors import describe_tensor


def form_of(port: Port) -> Form:
    return Form((port.contents or port.spec).shape, port.data_type, port.spec.nbytes)


def _raise_failure(names: Sequence[str], status: int, port: int = 0, value: int = 0) -> NoReturn:
    if status:
        raise failure(status, "graphExecute")
    raise ValueError(
        f"{names[port]!r} holds {value}, which is out of range: the NPU computes int64 in 32 bits "
        f"({1 - 2**31} to {2**31 - 1})"
    )


class QnnContext:
    """Every method needs the gate."""

    def __init__(self, backend: Backend, binary: Blob, info: BinaryInfo, names: Sequence[str], group: Group) -> None:
        self.backend, self.info, self.gate = backend, info, group.gate
        self._binary: Blob | None = binary
        self._names, self._graphs = list(names), ffi.new("handle[]", len(names))
        self._spill_fill_size, self._leader = group.spill_fill_size, group.leader
        self.native = _core.Context(abi.address(backend.api), group.gate, group.leader)
        self.power = PowerClient(backend, self.native)
        if group.spill_fill_size and group.leader is None:
            group.leader = self.native
        backend.contexts.add(self)

    def close(self) -> None:
        self.native.close()
        self._binary = self._leader = None

    def load(self, contents: Blob | None = None) -> None:
        """Does nothing if it is loaded. `contents` spares reading the binary again."""
        if self.native.handle or self._binary is None:
            return
        backend, info, structs = self.backend, self.info, Structs()
        names = structs.new("char *[]", [*map(structs.string, self._names), ffi.NULL])
        with ffi.from_buffer((contents or self._binary).contents()) as memory:
            device, options = abi.address(backend.device_for(info)), abi.address(self._options(structs, names))
            graphs = (abi.address(names), abi.address(self._graphs))
            status, call = self.native.load(
                abi.address(backend.handle), device, options, abi.address(memory), len(memory), *graphs
            )
        advice = (
            f"{self._binary.label} was compiled by QNN {info.build_id} for SoC {info.soc}, and this is "
            f"{backend.version}. If it is undamaged, compile it again for this SoC and release"
        )
        check(status, call, advice)

    def _options(self, structs: Structs, names: Any) -> Any:
        options = priority_options(structs) if self.backend.is_htp else []
        if len(self._names) < len(self.info.graphs) and self.backend.can(abi.CAN_ENABLE_GRAPHS):
            options.append(structs.new("config *", (abi.ENABLE_GRAPHS_OPTION, names)))
        if self._spill_fill_size:
            first = ffi.cast("handle", self._leader.handle if self._leader else 0)
            choice = {"option": abi.HTP_GROUP_OPTION, "group": (first, self._spill_fill_size)}
            options.append(structs.custom_option("htp_context_option", choice))
        return structs.option_list(options)

    def graph_handle(self, name: str) -> Any:
        """Points to where the handle is kept, since each load gives a new one."""
        return self._graphs + self._names.index(name)

    def new_call(self, name: str, tensor_names: Sequence[str]) -> tuple[_core.Call, Any]:
        """A graph's execute call, and the tensor structs that it passes. Errors use these names for its ports."""
        graph, structs = self.info.graphs[name], Structs()
        ports = (*graph.inputs, *graph.outputs)
        tensors = structs.new("tensor[]", len(ports))
        for tensor, port in zip(tensors, ports, strict=True):
            describe_tensor(tensor, port.contents or port.spec, port.role, port.data_type, structs)
            tensor.id, tensor.format, tensor.nbytes = port.id, port.layout, port.spec.nbytes
        structs.keep(self._graphs)
        handle, forms = abi.address(self.graph_handle(name)), tuple(map(form_of, ports))
        call = _core.Call(
            self.native,
            handle,
            abi.address(tensors),
            structs,
            len(graph.inputs),
            forms,
            self.backend.is_htp,
            events.now,
            functools.partial(_raise_failure, tensor_names),
        )
        return call, tensors

    def profiler(self) -> int:
        """The handle of QNN's own profiler."""
        api = self.backend.api
        address, is_empty = self.native.cell(_core.PROFILE_CELL, abi.address(api.profileFree))
        cell = ffi.cast("handle *", address)
        if is_empty and (status := api.profileCreate(self.backend.handle, abi.BASIC_PROFILE, cell)):
            self.native.release_cell(_core.PROFILE_CELL)
            check(status, "profileCreate")
        return abi.address(cell[0])

    def profile_events(self, parent: int | None = None) -> Iterator[Any]:
        api, ids, count = self.backend.api, ffi.new("uint64_t **"), ffi.new("uint32_t *")
        if parent is None:
            check(api.profileGetEvents(ffi.cast("handle", self.profiler()), ids, count), "profileGetEvents")
        else:
            check(api.profileGetSubEvents(parent, ids, count), "profileGetSubEvents")
        for event_id in [ids[0][i] for i in range(count[0])]:
            event = ffi.new("profile_event *")
            check(api.profileGetEventData(event_id, event), "profileGetEventData")
            yield event
            yield from self.profile_events(event_id)
