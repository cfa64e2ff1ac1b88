"""Events and who hears them: the profiler's input, and `no_copies`."""

import contextlib
import contextvars
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping

from .. import _core
from .._scope import Scope
from . import journal

REGISTERED, BY_ADDRESS, COPIED = "registered", "by address", "copied"
# In place of a route: no copy, but a reason whose fix reports should pass on.
ADVICE = "advice"

ORDINARY = "ordinary memory"
DTYPE = "dtype"
LAYOUT = "layout"
REQUESTED = "copy requested"
PICKLED = "pickled"

FIXES = {
    ORDINARY: "allocate it with sm.empty and fill it in place, or make it under sm.numpy_allocator()",
    DTYPE: "produce it in the graph's dtype, in an array from sm.empty(spec.shape, spec.dtype)",
    LAYOUT: "write it into a C-contiguous shared array instead of passing a transposed or strided view",
    REQUESTED: "leave out copy=True",
    PICKLED: "create it with shareable=True and send it through multiprocessing or sm.send",
}

now = time.perf_counter_ns


def add_reasons(fixes: Mapping[str, str]) -> None:
    """Teach errors and reports a runtime's own reasons for a copy, each with its fix."""
    FIXES.update(fixes)


class CopyError(BufferError, ValueError):
    """`copy=False` or `no_copies()` cannot be kept."""


@dataclasses.dataclass(slots=True)
class Event:
    """One thing that the library did.

    `kind` is allocate, load, compile, register, deregister, run, part, tensor or qnn. `name` is the graph's, or
    for a qnn event the backend's own. Only tensor events have `tensor`, `route` and `reason`.
    """

    kind: str
    start_ns: int
    duration_ns: int
    nbytes: int
    filename: str
    lineno: int
    name: str = ""
    tensor: str = ""
    route: str = ""
    reason: str = ""
    count: int = 1
    backend: str = ""


@dataclasses.dataclass(frozen=True)
class Copy:
    """What happened to one tensor at one line: `nbytes` and `seconds` are sums over `count` times."""

    tensor: str
    graph: str
    route: str
    reason: str
    filename: str
    lineno: int
    count: int
    nbytes: int
    seconds: float

    @property
    def fix(self) -> str:
        return FIXES.get(self.reason, "")


Listener = Callable[[Event], object]

# A runtime tests whether these are empty.
listeners, watchers = journal.readers, journal.watchers
handed_over_from = journal.handed_over_from
user_line, emit_run = _core.user_line, _core.emit_run

# A ban is a list that is emptied when its block ends, because a task started inside inherits it.
_bans: contextvars.ContextVar[tuple[list[object], ...]] = contextvars.ContextVar("sharedmem_bans", default=())

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
OUR_FOLDERS = tuple(os.path.join(_ROOT, package, "") for package in ("sharedmem", "qnn_exec"))
NOT_THE_USERS = (
    *OUR_FOLDERS,
    os.path.join(os.path.dirname(sys.modules["numpy"].__file__ or ""), ""),
    contextlib.__file__,
    "<frozen ",
)


def emit(event: Event, tracer: Listener | None = None) -> None:
    if listeners:
        journal.backlog.append(journal.record_of(event))
        journal.catch_up()
    if tracer is not None and not _is_listening(tracer):
        tracer(event)


def _is_listening(tracer: object) -> bool:
    return tracer in listeners


def events_in(record: journal.Record) -> list[Event]:
    kind, start, duration, line, _, detail, _, _ = record
    if kind == journal.ALLOCATION:
        return [Event("allocate", start, 0, detail, *line)]
    if kind != journal.RUN:
        return [detail] if kind == journal.EVENT else []
    graph, backend, tensors = detail
    return [
        Event("run", start, duration, 0, *line, graph, backend=backend),
        *(
            Event("tensor", start, 0, nbytes, *line, graph, name, route, reason)
            for name, nbytes, route, reason in tensors
            if route != ADVICE
        ),
    ]


def _trace_run(record: journal.Record, tracer: Listener) -> None:
    if _is_listening(tracer):
        return
    if isinstance(tracer, journal.Reader):
        with journal.state._lock:
            tracer._take([record])
        return
    for event in events_in(record):
        tracer(event)


_core.set_up_journal(journal.backlog, now, handed_over_from.get, journal.catch_up, _trace_run, NOT_THE_USERS)


def wants_backend_events(tracer: Listener | None) -> bool:
    """Whether this tracer or an open profile asked for the backend's own events."""
    for listener in listeners:
        if listener._wants_backend_events:
            return True
    return tracer is not None and isinstance(tracer, journal.Reader) and tracer._wants_backend_events


class _NoCopies(Scope[None]):
    _ban: list[object] | None = None

    def _open(self) -> None:
        self._ban = [self]
        watchers.append(self)
        _bans.set((*_bans.get(), self._ban))

    def _close(self) -> None:
        if self._ban:
            self._ban.clear()
        journal.set_member(watchers, self, False)
        _bans.set(tuple(filter(None, _bans.get())))


def no_copies() -> Scope[None]:
    """In this thread or task, turn every copy and every tensor in ordinary memory into a `CopyError`."""
    return _NoCopies()


def copies_are_banned() -> bool:
    return any(_bans.get())


def copy_error(what: str, nbytes: int, reason: str) -> CopyError:
    return CopyError(f"{what} ({nbytes} bytes) would be copied; reason: {reason}. Fix: {FIXES[reason]}")


@contextlib.contextmanager
def copying(what: str, nbytes: int, reason: str) -> Iterator[None]:
    """Wraps a copy that the library makes outside a run."""
    if copies_are_banned():
        raise copy_error(f"the argument of {what}", nbytes, reason)
    start = now()
    yield
    if listeners:
        emit(Event("tensor", start, now() - start, nbytes, *user_line(), tensor=what, route=COPIED, reason=reason))
