"""A model on a backend: its QNN contexts, their registrations, and the lock around them."""

import atexit
import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, TypeVarTuple

from numpy.typing import NDArray

import sharedmem as sm
from sharedmem import runtime
from sharedmem.runtime import events

from .. import _core
from .._model.binary_info import BinaryInfo
from .._model.init_context import InitContext
from .._model.plan import Model, NpuPart, chosen_graphs
from .._model.specs import TensorSpec
from .._qnn.backend import Backend, Group
from .._qnn.binary import LoadedBinary
from .._qnn.registrations import (
    MAX_PERSISTENT,
    ByAddress,
    SharedTensor,
    TensorType,
    keep_largest,
    shared_tensor,
    type_of,
)
from .._qnn.system import read_info
from .._storage.blob import Blob
from .._weak import WeakSet
from . import reasons

Given = TypeVarTuple("Given")
Result = TypeVar("Result")

_models: WeakSet["LoadedModel"] = WeakSet()


def _why_no_handles(backend: Backend) -> str:
    if os.environ.get("QNN_EXEC_REGISTER", "").strip().lower() in ("0", "false", "no", "off"):
        return reasons.TURNED_OFF
    return "" if backend.takes_handles else reasons.NO_HANDLES


def _read(binary: Blob, backend: Backend) -> tuple[Blob, Blob, BinaryInfo]:
    """Return the binary to load, its bytes, and its info. The file is read once, so all three agree."""
    contents = binary.in_memory()
    info = read_info(contents, backend.path)
    if info.backend_id != backend.api.backend_id:
        raise ValueError(
            f"{binary.label} was compiled for another backend (QNN id {info.backend_id}) than {backend.name} "
            f"(id {backend.api.backend_id}): load it with the backend that compiled it"
        )
    if (loadable := backend.loadable(binary, info)) is not binary:
        contents = loadable.in_memory()
        info = dataclasses.replace(info, graphs=read_info(contents, backend.path).graphs)
    return loadable, contents, info


class LoadedModel(_core.Finalized):
    """What a `Context` shares with its graphs and bindings: the loaded binaries, the lock and the unsent events.

    It refers to none of those three, so there is no cycle, and it is freed as soon as the last of them is.
    """

    _is_closed = True  # Until there is something to close.

    def __init__(self, backend: Backend, model: Model, init: InitContext, group: Group) -> None:
        start = events.now()
        self.backend, self.lock, self.why_no_handles = backend, group.lock, _why_no_handles(backend)
        self.takes_handles, self.has_warned_of_refusal = not self.why_no_handles, False
        self.description, self.tracer = backend.description, init.tracer
        # Listeners are the user's code, so events wait here until the lock is released.
        self._unsent: collections.deque[sm.Event] = collections.deque()
        self._allocator = init.allocator or sm.Buffer
        self._descriptions_seen = 0
        # The block's serial for each address and size that the user asked to have registered, handle or not.
        self._registered: collections.OrderedDict[tuple[int, int], int] = collections.OrderedDict()
        read = [_read(binary, backend) for binary in model.binaries]
        self.infos = [info for _, _, info in read]
        self.all_plans = plans = model.plans(self.infos)
        chosen = set(chosen_graphs([plan.name for plan in plans], init.method_name))
        self.plans = {plan.name: plan for plan in plans if plan.name in chosen}
        self._usable = [plan for plan in self.plans.values() if not plan.problem(self.infos)]
        for plan in self._usable:
            plan.check(self.infos)
        self.binaries: dict[int, LoadedBinary] = {}
        # The type that a binary's graphs register an array of a shape and dtype as. Only they know if it is quantized.
        self._types: dict[tuple[LoadedBinary, tuple[int, ...], Any], TensorType] = {}
        self._is_closed = False
        _models.add(self)
        try:
            self.locked(self._load, read, group, start)
        except BaseException:
            # The traceback may live on, and should not keep the DSP's memory.
            self.close()
            raise

    def _load(self, read: Sequence[tuple[Blob, Blob, BinaryInfo]], group: Group, start: int) -> None:
        unsent, description, tracer = self._unsent, self.description, self.tracer

        # The binaries keep this function, so it must not refer to the model.
        def record(kind: str, start_ns: int, nbytes: int, count: int, name: str = "") -> None:
            if tracer is not None or events.listeners:
                duration, line = events.now() - start_ns, events.user_line()
                unsent.append(sm.Event(kind, start_ns, duration, nbytes, *line, name, count=count, backend=description))

        for position, (binary, contents, info) in enumerate(read):
            parts = [
                (plan, part)
                for plan in self._usable
                for part in plan.parts
                if isinstance(part, NpuPart) and part.binary == position
            ]
            if not parts:
                continue
            names = list(dict.fromkeys(part.graph for _, part in parts))
            loaded = self.binaries[position] = LoadedBinary(self.backend, binary, info, names, group, record)
            loaded.load(contents)
            for plan, part in parts:
                specs = {spec.name: spec for spec in (*plan.inputs, *plan.outputs)}
                for name, port in part.ports(info):
                    if spec := specs.get(name):
                        self._types[loaded, spec.shape, spec.dtype] = type_of(port)
            record("load", start, binary.nbytes, 1, binary.label)
        self.register_described_tensors()

    @property
    def closed(self) -> bool:
        # Exit closes the contexts directly.
        return self._is_closed or any(binary.handles.closed for binary in self.binaries.values())

    @property
    def has_listeners(self) -> bool:
        return bool(self.tracer is not None or events.listeners)

    def send_events(self) -> None:
        """Pass the waiting events to the listeners. Call it without the lock."""
        while self._unsent:
            try:
                event = self._unsent.popleft()
            except IndexError:
                return  # Another thread took the last one.
            events.emit(event, self.tracer)

    def check_open(self) -> None:
        if self.closed:
            raise ValueError("the context is closed: load the model again, and use it inside the `with` block")

    def locked(self, work: Callable[[*Given], Result], *arguments: *Given) -> Result:
        """Call `work` with the lock held, and then send its events."""
        try:
            return self.lock.call(work, *arguments)
        finally:
            self.send_events()

    def ensure_loaded(self) -> None:
        """Raise if it is closed, and load again any binary that the emulator has unloaded. Needs the lock."""
        self.check_open()
        for binary in self.binaries.values():
            binary.load()

    def new_buffer(self, nbytes: int) -> sm.Buffer:
        """Allocate memory that lives as long as the model, or as one of its bindings."""
        buffer = self._allocator(nbytes)
        if not isinstance(buffer, sm.Buffer):
            raise TypeError(f"the allocator must return an sm.Buffer, not a {type(buffer).__name__}")
        return buffer

    def new_array(self, spec: TensorSpec) -> NDArray[Any]:
        array = self.new_buffer(spec.nbytes).tensor(spec.shape, spec.dtype).numpy()
        array.fill(0)
        return array

    def register(self, wanted: Sequence[SharedTensor], only_if_useful: bool = False) -> None:
        """Register tensors persistently. `only_if_useful` skips those that no graph could use. Needs the lock."""
        self.ensure_loaded()
        for binary in self.binaries.values() if self.takes_handles else ():
            tensors: ByAddress = {}
            for tensor in wanted:
                known = self._types.get((binary, tensor.array.shape, tensor.array.dtype))
                if not only_if_useful or (known and tensor.lease.address not in binary.registrations):
                    keep_largest(tensors, tensor._replace(type=known or tensor.type))
            binary.registrations.acquire(tensors, persistent=True, allows_partial=only_if_useful)
        self._registered.update(((lease.address, lease.nbytes), lease.serial) for _, lease, _ in wanted)
        while len(self._registered) > 2 * MAX_PERSISTENT:
            self._registered.popitem(last=False)

    def was_registered(self, array: NDArray[Any]) -> bool:
        """Whether this very array was given to `register`, and not just an earlier one at its address."""
        lease = runtime.lease_of(array, "an output")
        return lease is not None and self._registered.get((lease.address, lease.nbytes)) == lease.serial

    def register_described_tensors(self) -> None:
        """Register what `add_custom_mem_tensor_info` has described, if a graph here could use it. Needs the lock."""
        self._descriptions_seen, infos = runtime.described_tensors(self._descriptions_seen)
        if infos:
            self.register(list(self._tensors_of(infos)), only_if_useful=True)

    def _tensors_of(self, infos: Iterable[sm.CustomMemTensorInfo]) -> Iterable[SharedTensor]:
        for info in infos:
            if any((binary, info.shape, info.dtype) in self._types for binary in self.binaries.values()):
                try:
                    yield shared_tensor(array_of(info))
                except ValueError:
                    continue  # Another thread has just freed it.

    def close(self) -> None:
        """Free the binaries, now or, if this thread holds a lock, once ours is free. A forked child frees nothing."""
        if self.lock.can_wait:
            self.locked(self._close)
        else:
            self.lock.call_when_free(self._close)
        self._is_closed = True

    def _finalize(self) -> None:
        """Close a dropped model so that listeners hear of it. Otherwise its binaries free themselves."""
        if not self._is_closed and self.has_listeners:
            self.lock.call_when_free(self._close)
            if self.lock.can_wait:
                self.send_events()

    def _close(self) -> None:
        self._is_closed = True
        for binary in self.binaries.values():
            try:
                binary.registrations.drop_all()
            finally:
                binary.close()

    def drop_regions(self, regions: list[int], wait: bool) -> None:
        """Deregister the tensors in regions that the pool wants to free."""
        for binary in list(self.binaries.values()):
            if not binary.registrations.holds_any(regions):
                continue
            if wait and self.lock.can_wait:
                self.lock.call(_drop_retired, binary)
            else:
                self.lock.call_when_free(functools.partial(_drop_retired, binary))
            if self.lock.can_wait:
                self.send_events()


def array_of(info: sm.CustomMemTensorInfo) -> NDArray[Any]:
    return sm.Buffer.from_address(info.tensor_addr).tensor(info.shape, info.dtype).numpy()


def _drop_retired(binary: LoadedBinary) -> None:
    # Asked again, because a new region may have one of the old addresses by the time the lock is free.
    binary.registrations.drop_regions(runtime.retired_regions())


@atexit.register
def _close_all() -> None:
    """Close every model at exit, so that no daemon thread is inside a part, even one on the CPU."""
    for model in _models:
        model.close()


def _drop_retired_everywhere(wait: bool) -> None:
    if regions := runtime.retired_regions():
        for model in _models:
            model.drop_regions(regions, wait)


runtime.on_retirement(_drop_retired_everywhere)
