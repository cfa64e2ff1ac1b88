"""A loaded model."""

import dataclasses
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import sharedmem as sm
from sharedmem import runtime
from sharedmem.runtime import events, view_of

from . import _performance, _soc
from ._backend import Backend
from ._binary import Binary, BinaryInfo, read_info
from ._compiler.binaries import twin_of
from ._errors import QnnError
from ._files import PathLike
from ._graph import Graph, GraphState, slots_of
from ._init_context import InitContext
from ._operands import block_around
from ._registry import Form, Places, claim_place
from ._session import Session
from ._specs import PLAIN_TYPES, TensorSpec


def chosen_graphs(names: Iterable[str], method_name: str | None) -> list[str]:
    names = list(names)
    if method_name is not None and method_name not in names:
        raise ValueError(f"unknown graph {method_name!r}: the model has {names}")
    return names if method_name is None else [method_name]


class Context:
    """Graphs on a backend, from `load` or `compile`. Closing it leaves every array valid."""

    _session: Session

    def __init__(
        self,
        backend: Backend,
        binary: Binary,
        info: BinaryInfo,
        init: InitContext,
        leader: Session | None = None,
        spill_fill_size: int = 0,
    ) -> None:
        start = events.now()
        if info.backend_id != backend.api.backend_id:
            raise ValueError(
                f"{binary.label} was compiled for another backend (QNN id {info.backend_id}) than {backend.name} "
                f"(id {backend.api.backend_id}): load it with the backend that compiled it"
            )
        self._names = chosen_graphs(info.graphs, init.method_name)
        self._binary: Binary | None = binary
        if info.shares_weights and backend.is_emulated:
            binary = twin_of(binary, backend)
            info = dataclasses.replace(info, graphs=read_info(binary, backend.path).graphs)
        self._info = info
        self._allocator = init.allocator or sm.Buffer
        # Graphs hold the context and not the reverse, so dropping the last of them frees it at once.
        self._graphs: weakref.WeakValueDictionary[str, Graph] = weakref.WeakValueDictionary()
        self._states: dict[str, GraphState] = {}
        self._forms = {
            (slot.spec.shape, slot.spec.dtype): slot.form
            for name in self._names
            for slot in slots_of(info.graphs[name])
        }
        self._descriptions_seen = 0
        self._session = Session(backend, binary, info, self._names, init.tracer, leader, spill_fill_size)
        weakref.finalize(self, self._session.close, wait=False).atexit = False
        with self._session.gate:
            self._session.record("load", start, binary.nbytes, 1, binary.label)
            self._session.make_ready()
            self._register_described_tensors()
        self._session.send_events()

    @property
    def graph_names(self) -> list[str]:
        return list(self._names)

    @property
    def backend(self) -> str:
        return self._session.backend.name

    @property
    def takes_handles(self) -> bool:
        """Whether the backend registers memory. If not, shared arrays go by address."""
        return self._session.takes_handles

    @property
    def soc(self) -> str | None:
        """The SoC that the binary was compiled for, if it says."""
        return _soc.name_of(self._info.soc) if self._info.soc else None

    @property
    def spill_fill_size(self) -> int:
        """The bytes of scratch memory that the graphs need beyond VTCM."""
        return self._info.spill_fill_size

    @property
    def signature(self) -> str:
        """The SHA-256 of the context binary."""
        return self._open_binary().signature

    @property
    def closed(self) -> bool:
        return self._session.closed

    def graph(self, name: str | None = None) -> Graph:
        """The graph of this name, or the only one."""
        if name is None and len(self._names) != 1:
            raise ValueError(f"the model has several graphs, so name one of {self._names}")
        (name,) = chosen_graphs(self._names, name)
        with self._session.gate:
            self._session.check_open()
            if name not in self._states:
                self._states[name] = GraphState(self._session, self._info.graphs[name])
            graph = self._graphs.get(name)
            if graph is None:
                graph = self._graphs[name] = Graph(self, self._states[name])
        return graph

    def register(self, tensors: Any) -> None:
        """Register shared memory ahead of any run, in one call, and keep it registered while its region lives.

        Takes a tensor, an array, an arena or a `CustomMemTensorInfo`, or a list or mapping of those.
        """
        places: Places = {}
        for array in _arrays_in(tensors):
            what = f"a {array.dtype}{list(array.shape)} tensor"
            if (
                not array.size
                or array.dtype.name not in PLAIN_TYPES
                or not array.dtype.isnative
                or array.nbytes >= 2**32
            ):
                raise ValueError(f"QNN cannot hold {what}")
            if not array.flags.c_contiguous:
                raise events.copy_error(what, array.nbytes, events.LAYOUT)
            if (block := block_around(array, what)) is None:
                raise events.copy_error(what, array.nbytes, events.ORDINARY)
            # A quantized tensor has a QNN type of its own, which only the graph knows.
            form = self._forms.get((array.shape, array.dtype)) or Form(
                array.shape, PLAIN_TYPES[array.dtype.name], array.nbytes
            )
            claim_place(places, runtime.address_of(array), form, block)
        try:
            with self._session.gate:
                self._session.make_ready()
                if self.takes_handles:
                    self._session.registry.acquire(places, ahead=True)
        finally:
            self._session.send_events()

    def set_performance(self, mode: str) -> bool:
        """Vote for HTP clocks: burst, high_performance, balanced, power_saver or default.

        A refusal is a `RuntimeWarning`, and the result is then False.
        """
        if mode not in _performance.MODES:
            raise ValueError(f"unknown performance mode {mode!r}: choose one of {', '.join(_performance.MODES)}")
        try:
            with self._session.gate:
                self._session.check_open()
                self._session.power.vote(mode)
        except QnnError as error:
            warnings.warn(f"performance mode {mode!r} was refused: {error}", RuntimeWarning, stacklevel=2)
            return False
        return True

    def save(self, path: PathLike) -> None:
        """Write the plain QNN context binary, atomically."""
        self._open_binary().save(path)

    def close(self) -> None:
        """Wait for a run in progress, deregister all memory, and free the graphs."""
        self._session.close()
        self._binary = None
        for state in self._states.values():
            state.stand_ins.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a context cannot be pickled or copied: save it, and load the file where it is needed")

    def __repr__(self) -> str:
        return f"<Context on {self.backend} with {self._names}{', closed' if self.closed else ''}>"

    def _open_binary(self) -> Binary:
        binary = self._binary
        self._session.check_open()
        assert binary is not None
        return binary

    def _allocate(self, spec: TensorSpec) -> NDArray[Any]:
        buffer = self._allocator(spec.nbytes)
        if not isinstance(buffer, sm.Buffer):
            raise TypeError(f"the allocator must return an sm.Buffer, not a {type(buffer).__name__}")
        array = buffer.tensor(spec.shape, spec.dtype).numpy()
        array.fill(0)
        return array

    def _register_described_tensors(self) -> None:
        """Register what `add_custom_mem_tensor_info` has described, if a graph here could use it. Needs the gate."""
        manager, registry = sm.SharedBuffer.instance(), self._session.registry
        added = manager._infos_added
        if not self.takes_handles or added == self._descriptions_seen:
            return
        self._descriptions_seen = added
        places = {}
        for info, ahead in manager._live_infos().items():
            form, block = self._forms.get((info.shape, info.dtype)), runtime.lease_at(info.tensor_addr)
            if ahead and form and block and info.tensor_addr not in registry:
                places[info.tensor_addr] = (form, block)
        registry.acquire(places, ahead=True)


def _arrays_in(tensors: Any) -> Iterator[NDArray[Any]]:
    if isinstance(tensors, sm.CustomMemTensorInfo):
        tensors = sm.Buffer.from_address(tensors.tensor_addr).tensor(tensors.shape, tensors.dtype)
    if isinstance(tensors, sm.Buffer):
        raise TypeError("a registration needs a shape and dtype: pass buffer.tensor(shape, dtype)")
    if (array := view_of(tensors)) is not None:
        yield array
    elif isinstance(tensors, Iterable) and not isinstance(tensors, str | np.generic):
        for item in tensors.values() if isinstance(tensors, Mapping) else tensors:
            yield from _arrays_in(item)
    else:
        raise TypeError(f"cannot register a {type(tensors).__name__}: pass a tensor, an array or an arena")
