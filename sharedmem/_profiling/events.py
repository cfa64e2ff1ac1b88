"""Capturing what the library does, for profiles, tracers and `no_copies`.

A run must not pay for a profile's sums. So the C core (_native/python/capture.c) only appends a record to a queue.
The open profiles take the queue in batches, and whenever one of them is read.
"""

import contextlib
import contextvars
import dataclasses
import os
import sys
import time
from _thread import get_native_id
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .. import _core, _fork
from .._context_manager import ContextManager

# How a tensor reached the backend.
REGISTERED, BY_ADDRESS, COPIED = "registered", "by address", "copied"
# In place of one of those: no copy, but a reason whose fix reports should pass on.
ADVICE = "advice"
# In place of one of those: bytes that the accelerator moves by itself. With a reason, they are a copy.
INSIDE = "inside"

# Why it was copied.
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
# A fix's code is a pair, for before the loop and for in it, where $graph and $tensors stand for their names. Or it is
# one of these two: the user's own line, changed to pass a shared array of the graph's dtype, or of its stored integers.
IN_SHARED_ARRAY, AS_STORED = "in a shared array", "as stored"
CODE: dict[str, tuple[str, str] | str] = {
    **dict.fromkeys((ORDINARY, DTYPE, LAYOUT), IN_SHARED_ARRAY),
    REQUESTED: ("", "graph.run(inputs)"),
    PICKLED: ("tensor = sm.Tensor(shape, dtype, shareable=True)", "queue.put(tensor)"),
}

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
OUR_FOLDERS = tuple(os.path.join(_ROOT, package, "") for package in ("sharedmem", "qnn_exec"))
NOT_THE_USERS = (
    *OUR_FOLDERS,
    os.path.join(os.path.dirname(sys.modules["numpy"].__file__ or ""), ""),
    contextlib.__file__,
    "<frozen ",
)


class CopyError(BufferError, ValueError):
    """Raised in place of a copy that `copy=False` or `no_copies()` forbids. The message gives the reason and a fix."""


@dataclasses.dataclass(slots=True)
class Event:
    """One thing that the library did, as a tracer hears of it and as `Profile.events` lists it.

    Attributes:
        kind: "allocate", "load", "compile", "register", "deregister", "run", "part", "tensor" or "qnn".
        start_ns: When it began, by `time.perf_counter_ns`.
        duration_ns: How long it took, or 0 if it was not timed.
        nbytes: The bytes that it concerned.
        filename: The file of the caller's line.
        lineno: The number of that line.
        name: The graph's name, or for a "qnn" event the backend's own name for it.
        tensor: The tensor's name in a "tensor" event, and the part's label in a "part" event.
        route: How the tensor reached the backend: "registered", "by address" or "copied".
        reason: Why the tensor was not used in place.
        count: How many tensors were registered or deregistered, or the value of a "qnn" event.
        backend: A description of the backend.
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
Line = tuple[str, int]
# kind, start, duration, line, thread, detail, bytes in use, bytes reserved. The detail of each kind is:
#   RUN: (graph, backend, tensors)     ALLOCATION: bytes     ARRAY, ASSIGNMENT: (library, bytes)     EVENT: an Event
Record = tuple[int, int, int, Line, int, Any, int, int]
RUN, ALLOCATION, EVENT = _core.RECORD_RUN, _core.RECORD_ALLOCATION, _core.RECORD_EVENT
ARRAY, ASSIGNMENT = _core.RECORD_ARRAY, _core.RECORD_ASSIGNMENT


class Subscriber:
    """A listener that takes records in batches. `Profile` is the only one."""

    _wants_backend_events = False

    def _take(self, records: list[Record]) -> None:
        raise NotImplementedError

    def _flush_threshold(self) -> int:
        """Return the bytes in use from which it wants each record at once."""
        raise NotImplementedError


# It also guards every profile's totals.
capture = _fork.LockOwner()
_queue: list[Record] = []
# The open profiles.
listeners: list[Subscriber] = []
# Those, and the open `no_copies` blocks. Hot paths test this one list and nothing else.
watchers: list[object] = []
# Work handed to another thread keeps the line that asked for it.
handed_over_from: contextvars.ContextVar[Line | None] = contextvars.ContextVar("sharedmem_line", default=None)
# A ban is a list that is emptied when its block ends, because a task started inside inherits it.
_bans: contextvars.ContextVar[tuple[list[object], ...]] = contextvars.ContextVar("sharedmem_bans", default=())

now = time.perf_counter_ns
user_line, emit_run = _core.user_line, _core.emit_run


def emit(event: Event, tracer: Listener | None = None) -> None:
    """Send an event to the open profiles, and to a model's tracer."""
    if listeners:
        _queue.append(record_of(event))
        flush()
    if tracer is not None and not _is_listening(tracer):
        tracer(event)


def _trace_run(record: Record, tracer: Listener) -> None:
    if _is_listening(tracer):
        return
    if isinstance(tracer, Subscriber):
        with capture._lock:
            tracer._take([record])
        return
    for event in events_in(record):
        tracer(event)


def _is_listening(tracer: object) -> bool:
    return tracer in listeners


def wants_backend_events(tracer: Listener | None) -> bool:
    """Return whether this tracer or an open profile asked for the backend's own events."""
    for listener in listeners:
        if listener._wants_backend_events:
            return True
    return tracer is not None and isinstance(tracer, Subscriber) and tracer._wants_backend_events


def record_of(event: Event) -> Record:
    _, in_use, _, reserved, *_ = _core.counters()
    line, thread = (event.filename, event.lineno), get_native_id()
    return EVENT, event.start_ns, event.duration_ns, line, thread, event, in_use, reserved


def events_in(record: Record) -> list[Event]:
    kind, start, duration, line, _, detail, _, _ = record
    if kind == ALLOCATION:
        return [Event("allocate", start, 0, detail, *line)]
    if kind != RUN:
        return [detail] if kind == EVENT else []
    graph, backend, tensors = detail
    return [
        Event("run", start, duration, 0, *line, graph, backend=backend),
        *(
            Event("tensor", start, 0, nbytes, *line, graph, name, route, reason)
            for name, nbytes, route, reason in tensors
            if route not in (ADVICE, INSIDE)
        ),
    ]


def flush() -> None:
    """Give the queued records to the open profiles."""
    with capture._lock:
        # Other threads append without the lock.
        if count := len(_queue):
            batch, _queue[:count] = _queue[:count], []
            for listener in tuple(listeners):
                listener._take(batch)
            _configure_core()


def _configure_core() -> None:
    _core.set_capture(bool(listeners), min((each._flush_threshold() for each in listeners), default=sys.maxsize))


def set_member(members: list[Any], member: object, is_in: bool) -> None:
    if is_in and member not in members:
        members.append(member)
    elif not is_in and member in members:
        members.remove(member)


def set_listening(subscriber: Subscriber, is_listening: bool) -> None:
    """Start or stop giving it records. This is safe to repeat after an interrupt."""
    with capture._lock:
        flush()
        set_member(listeners, subscriber, is_listening)
        set_member(watchers, subscriber, is_listening)
        _configure_core()


_core.set_up_capture(_queue, now, handed_over_from.get, flush, _trace_run, NOT_THE_USERS)


class _NoCopies(ContextManager[None]):
    _ban: list[object] | None = None

    def _open(self) -> None:
        self._ban = [self]
        watchers.append(self)
        _bans.set((*_bans.get(), self._ban))

    def _close(self) -> None:
        if self._ban:
            self._ban.clear()
        set_member(watchers, self, False)
        _bans.set(tuple(filter(None, _bans.get())))


def no_copies() -> ContextManager[None]:
    """Return a context manager inside which this library raises `CopyError` instead of copying.

    A graph's input or output in ordinary memory counts as a copy, since a device would make one. The setting belongs
    to the thread or asyncio task.
    """
    return _NoCopies()


def copies_are_banned() -> bool:
    """Return whether this thread or task is inside `no_copies`."""
    return any(_bans.get())


def add_reasons(fixes: Mapping[str, str], code: Mapping[str, tuple[str, str] | str] | None = None) -> None:
    """Add a runtime's own reasons for a copy, each with its fix for errors and reports, and any code for reports."""
    FIXES.update(fixes)
    CODE.update(code or {})


def copy_error(what: str, nbytes: int, reason: str) -> CopyError:
    """Return the error for a forbidden copy."""
    return CopyError(f"{what} ({nbytes} bytes) would be copied; reason: {reason}. Fix: {FIXES[reason]}")


@contextlib.contextmanager
def copying(what: str, nbytes: int, reason: str) -> Iterator[None]:
    """Report, or forbid, the copy that the library makes inside this block. Runs report their own."""
    if copies_are_banned():
        raise copy_error(f"the argument of {what}", nbytes, reason)
    start = now()
    yield
    if listeners:
        emit(Event("tensor", start, now() - start, nbytes, *user_line(), tensor=what, route=COPIED, reason=reason))
