"""Events and who hears them: the profiler's input, and `no_copies`."""

import contextlib
import contextvars
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .. import _core, _fork
from .._scope import Scope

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

    `kind` is allocate, load, compile, register, deregister, run, tensor or qnn. `name` is the graph's, or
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


Listener = Callable[[Event], object]

listeners: list[Listener] = []
# Not empty while anything listens or forbids copies. Hot paths test this one list and nothing else.
watchers: list[object] = []

# A ban is a list that is emptied when its block ends, because a task started inside inherits it.
_bans: contextvars.ContextVar[tuple[list[object], ...]] = contextvars.ContextVar("sharedmem_bans", default=())
# Work handed to another thread keeps the line that asked for it.
handed_over_from: contextvars.ContextVar[tuple[str, int] | None] = contextvars.ContextVar(
    "sharedmem_line", default=None
)

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_NOT_THE_USERS = (
    *(os.path.join(_ROOT, package, "") for package in ("sharedmem", "qnn_exec")),
    os.path.join(os.path.dirname(sys.modules["numpy"].__file__ or ""), ""),
    contextlib.__file__,
    "<frozen ",
)


class _Audience(_fork.Guarded):
    wants_sites = False


_audience = _Audience()


def user_line() -> tuple[str, int]:
    """The innermost line outside this library and numpy."""
    if line := handed_over_from.get():
        return line
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def want_allocation_sites(wanted: bool) -> None:
    with _audience._lock:
        _audience.wants_sites = wanted
        _core.report_allocations(wanted or bool(listeners))


def _set_member(members: list[Any], member: object, is_in: bool) -> None:
    if is_in and member not in members:
        members.append(member)
    elif not is_in and member in members:
        members.remove(member)


def set_listening(listener: Listener, is_listening: bool) -> None:
    """Safe to repeat after an interrupt."""
    with _audience._lock:
        _set_member(listeners, listener, is_listening)
        _set_member(watchers, listener, is_listening)
        _core.report_allocations(_audience.wants_sites or bool(listeners))


def emit(event: Event, tracer: Listener | None = None) -> None:
    current = tuple(listeners)
    for listener in current:
        listener(event)
    if tracer is not None and tracer not in current:
        tracer(event)


def emit_run(
    start_ns: int,
    duration_ns: int,
    graph: str,
    backend: str,
    tensors: tuple[tuple[str, int, str, str], ...],
    tracer: Listener | None,
) -> None:
    """Report one run and its tensors, each as (name, bytes, route, reason)."""
    line = user_line()
    emit(Event("run", start_ns, duration_ns, 0, *line, graph, backend=backend), tracer)
    for name, nbytes, route, reason in tensors:
        if route != ADVICE:
            emit(Event("tensor", start_ns, 0, nbytes, *line, graph, name, route, reason), tracer)


def wants_backend_events(tracer: Listener | None) -> bool:
    """Whether this tracer or an open profile asked for the backend's own events."""
    return any(getattr(listener, "_wants_backend_events", False) for listener in (tracer, *listeners))


class _NoCopies(Scope[None]):
    _ban: list[object] | None = None

    def _open(self) -> None:
        self._ban = [self]
        watchers.append(self)
        _bans.set((*_bans.get(), self._ban))

    def _close(self) -> None:
        if self._ban:
            self._ban.clear()
        _set_member(watchers, self, False)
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
