"""The native side of a context: its handles, its gate, and the order in which they go."""

import atexit
import collections
import functools
from collections.abc import Iterator
from typing import Any

from sharedmem import Event, runtime
from sharedmem.runtime import events

from . import _abi, _backend, _core
from ._abi import Structs, ffi
from ._backend import Backend
from ._binary import Binary, BinaryInfo
from ._errors import check, failure, warn_on_failure
from ._performance import PowerClient
from ._registry import Registry

_open_sessions: set["Session"] = set()


@functools.cache
def _emulator_gate() -> _core.Gate:
    return _core.Gate()


class Session:
    """Unless it says otherwise, a method needs the gate.

    Contexts that share a spill-fill buffer share a gate. So do all contexts on a host's emulator: it has one
    VTCM, and loading a model for another size frees it under the others. They are therefore unloaded
    first, and loaded again at their next use.
    """

    def __init__(
        self,
        backend: Backend,
        binary: Binary,
        info: BinaryInfo,
        graph_names: list[str],
        tracer: events.Listener | None,
        leader: "Session | None",
        spill_fill_size: int,
    ) -> None:
        self.backend, self.tracer, self.takes_handles = backend, tracer, backend.takes_handles
        with _backend.lock:
            self.gate: _core.Gate = _emulator_gate() if backend.is_emulated else leader.gate if leader else _core.Gate()
        self.closed = self.is_loaded = False
        self.power = PowerClient(backend)
        self.handle: Any = ffi.new("handle *")
        self.graph_handles = {name: ffi.new("handle *") for name in graph_names}
        self.registry = Registry(backend.api, self.handle, self.record)
        self._binary: Binary | None = binary
        self._info = info
        self._vtcm_sizes = {info.graphs[name].vtcm_mb for name in graph_names}
        self._profile: Any = None
        # Listeners are the user's code, so they only hear of events once the gate is open again.
        self._unsent: collections.deque[Event] = collections.deque()
        # A group's first context owns the spill-fill buffer, so it is freed after the last member closes.
        self._leader, self._holders, self._spill_fill_size = leader, 1, spill_fill_size
        with self.gate:
            if leader:
                leader._holders += 1
            _open_sessions.add(self)
            try:
                self._load(binary)
            except BaseException:
                self._tear_down()
                raise

    def check_open(self) -> None:
        """Needs no gate."""
        if self.closed:
            raise ValueError("the context is closed: load the model again, and use it inside the `with` block")

    def make_ready(self) -> None:
        self.check_open()
        if not self.is_loaded and self._binary:
            self._load(self._binary)

    def _options(self, structs: Structs) -> Any:
        options = []
        if len(self.graph_handles) < len(self._info.graphs) and self.backend.can(_abi.CAN_ENABLE_GRAPHS):
            names = structs.new("char *[]", [*map(structs.string, self.graph_handles), ffi.NULL])
            options.append(structs.new("config *", (_abi.ENABLE_GRAPHS_OPTION, names)))
        if self._spill_fill_size:
            group = (self._leader.handle[0] if self._leader else ffi.NULL, self._spill_fill_size)
            choice = {"option": _abi.HTP_GROUP_OPTION, "group": group}
            options.append(structs.custom_option("htp_context_option", choice))
        return structs.option_list(options)

    def _load(self, binary: Binary) -> None:
        backend, info, structs = self.backend, self._info, Structs()
        for other in list(_open_sessions) if backend.is_emulated else ():
            if other.backend.is_emulated and other._vtcm_sizes != self._vtcm_sizes:
                other._unload()
        with _backend.starting_something(), binary.mapped() as memory:
            device = backend.device(info.soc if backend.is_emulated else 0)
            status = backend.api.contextCreateFromBinary(
                backend.handle, device, self._options(structs), memory, len(memory), self.handle, ffi.NULL
            )
        advice = (
            f"{binary.label} was compiled by QNN {info.build_id} for SoC {info.soc}, and this is "
            f"{backend.version}. If it is undamaged, compile it again for this SoC and release"
        )
        if status:
            raise failure(status, "contextCreateFromBinary", advice)
        self.is_loaded = True
        try:
            for name, graph in self.graph_handles.items():
                check(backend.api.graphRetrieve(self.handle[0], name.encode(), graph), "graphRetrieve", advice)
        except BaseException:
            self._unload()
            raise

    def _unload(self) -> None:
        if self.is_loaded:
            self.is_loaded = False
            self.registry.drop_all()
            with _backend.lock:
                warn_on_failure(self.backend.api.contextFree(self.handle[0], ffi.NULL), "contextFree")

    @property
    def is_heard(self) -> bool:
        return bool(self.tracer is not None or events.listeners)

    def record(self, kind: str, start_ns: int, nbytes: int, count: int, name: str = "") -> None:
        if self.is_heard:
            duration, line = events.now() - start_ns, events.user_line()
            self.queue(
                Event(kind, start_ns, duration, nbytes, *line, name, count=count, backend=self.backend.description)
            )

    def queue(self, event: Event) -> None:
        self._unsent.append(event)

    def send_events(self) -> None:
        """Call without the gate."""
        while self._unsent:
            try:
                event = self._unsent.popleft()
            except IndexError:
                return  # Another thread took the last one.
            events.emit(event, self.tracer)

    def profile_handle(self) -> int:
        """QNN's own profiler, if a listener wants its events; else 0."""
        if not any(getattr(listener, "_wants_backend_events", False) for listener in (self.tracer, *events.listeners)):
            return 0
        if self._profile is None:
            profile = ffi.new("handle *")
            check(self.backend.api.profileCreate(self.backend.handle, _abi.BASIC_PROFILE, profile), "profileCreate")
            self._profile = profile[0]
        return _abi.address(self._profile)

    def profile_events(self, parent: int | None = None) -> Iterator[Any]:
        api, ids, count = self.backend.api, ffi.new("uint64_t **"), ffi.new("uint32_t *")
        if parent is None:
            check(api.profileGetEvents(self._profile, ids, count), "profileGetEvents")
        else:
            check(api.profileGetSubEvents(parent, ids, count), "profileGetSubEvents")
        for event_id in [ids[0][i] for i in range(count[0])]:
            event = ffi.new("profile_event *")
            check(api.profileGetEventData(event_id, event), "profileGetEventData")
            yield event
            yield from self.profile_events(event_id)

    def close(self, wait: bool = True) -> None:
        """Call without the gate. A finalizer must not wait, and a forked child leaves everything alone."""
        if wait and self.gate.can_wait:
            with self.gate:
                self._tear_down()
        else:
            self.gate.call_when_free(self._tear_down)
        self.closed = True
        self.send_events()

    def _tear_down(self) -> None:
        if self not in _open_sessions:
            return
        _open_sessions.discard(self)
        self.closed, self._binary = True, None
        self.registry.drop_all()
        self.power.withdraw()
        self._let_go()
        if self._leader:
            self._leader._let_go()

    def _let_go(self) -> None:
        self._holders -= 1
        if self._holders:
            return
        self._unload()
        if self._profile is not None:
            warn_on_failure(self.backend.api.profileFree(self._profile), "profileFree")


def _drop_retired_registrations() -> None:
    for session in list(_open_sessions):
        if len(session.registry):
            session.gate.call_when_free(session.registry.drop_retired)
            if session.gate.can_wait:
                session.send_events()


runtime.retirement_listeners.append(_drop_retired_registrations)


@atexit.register
def _shut_down() -> None:
    if _core.claim_qnn():
        _backend.begin_exit()
        for session in list(_open_sessions):
            session.close()
        _backend.stop_all()
