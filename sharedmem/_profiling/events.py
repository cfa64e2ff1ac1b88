"""Events and who hears them: the profiler's input, and `no_copies`."""

import contextlib
import contextvars
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from .. import _core

REGISTERED, BY_ADDRESS, COPIED = "registered", "by address", "copied"

ORDINARY = "ordinary memory"
DTYPE = "dtype"
LAYOUT = "layout"
QUANTIZATION = "quantization"
NO_HANDLES = "a backend without handles"
SAME_PLACE = "same place as another tensor"
REQUESTED = "copy requested"
PICKLED = "pickled"

FIXES = {
    ORDINARY: "allocate it with sm.empty and fill it in place, or make it under sm.numpy_allocator()",
    DTYPE: "produce it in the graph's dtype, in an array from sm.empty(spec.shape, spec.dtype)",
    LAYOUT: "write it into a C-contiguous shared array instead of passing a transposed or strided view",
    QUANTIZATION: "keep the data in the graph's integer type, or convert once with spec.quantize(x, out=...)",
    NO_HANDLES: "run on a device's htp backend, or on sim to follow its code path",
    SAME_PLACE: "start it at another offset: one place has one registered shape",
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

_wants_sites = False
_bans: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("sharedmem_bans", default=())
# Work handed to another thread keeps the line that asked for it.
handed_over_from: contextvars.ContextVar[tuple[str, int] | None] = contextvars.ContextVar(
    "sharedmem_line", default=None
)

_lock = threading.RLock()
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_NOT_THE_USERS = (
    *(os.path.join(_ROOT, package, "") for package in ("sharedmem", "qnn_exec")),
    os.path.join(os.path.dirname(sys.modules["numpy"].__file__ or ""), ""),
    contextlib.__file__,
    "<frozen ",
)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def user_line() -> tuple[str, int]:
    """The innermost line outside this library and numpy."""
    if line := handed_over_from.get():
        return line
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def want_allocation_sites(wanted: bool) -> None:
    global _wants_sites
    with _lock:
        _wants_sites = wanted
        _core.report_allocations(_wants_sites or bool(listeners))


def listen(listener: Listener) -> None:
    with _lock:
        listeners.append(listener)
        watchers.append(listener)
        _core.report_allocations(True)


def stop_listening(listener: Listener) -> None:
    with _lock:
        listeners.remove(listener)
        watchers.remove(listener)
        _core.report_allocations(_wants_sites or bool(listeners))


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
        emit(Event("tensor", start_ns, 0, nbytes, *line, graph, name, route, reason), tracer)


def wants_backend_events(tracer: Listener | None) -> bool:
    """Whether this tracer or an open profile asked for the backend's own events."""
    return any(getattr(listener, "_wants_backend_events", False) for listener in (tracer, *listeners))


@contextlib.contextmanager
def no_copies() -> Iterator[None]:
    """In this thread or task, turn every copy and every tensor in ordinary memory into a `CopyError`."""
    ban = object()
    token = _bans.set((*_bans.get(), ban))
    watchers.append(ban)
    try:
        yield
    finally:
        watchers.remove(ban)
        _bans.reset(token)


def copies_are_banned() -> bool:
    # A task started inside the block inherits the ban, which must still end with the block.
    return any(ban in watchers for ban in _bans.get())


def copy_error(what: str, nbytes: int, reason: str) -> CopyError:
    return CopyError(f"{what} ({nbytes} bytes) would be copied; reason: {reason}. Fix: {FIXES[reason]}")


@contextlib.contextmanager
def copying(what: str, nbytes: int, reason: str) -> Iterator[None]:
    """Wraps a copy that the library makes outside a run."""
    if watchers and copies_are_banned():
        raise copy_error(f"the argument of {what}", nbytes, reason)
    start = now()
    yield
    if listeners:
        emit(Event("tensor", start, now() - start, nbytes, *user_line(), tensor=what, route=COPIED, reason=reason))
