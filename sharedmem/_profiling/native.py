"""What C libraries allocate, from memray. It allows one tracker, which the open profiles share.

Its file can be read only once it has stopped. So it starts anew whenever such a profile is opened, read or closed.
"""

import collections
import os
import sys
import tempfile
from _thread import allocate_lock, start_new_thread
from collections.abc import Callable
from types import ModuleType
from typing import IO

from .. import _fork
from . import events, libraries
from .totals import NO_NATIVE_LINE, SMALLEST_NATIVE_BYTES, Totals

_PROFILER = os.path.join(os.path.dirname(__file__), "")
_RUNTIME = events.OUR_FOLDERS[1]


def import_memray() -> ModuleType:
    if sys.platform == "win32":
        raise NotImplementedError("native=True needs memray, which does not run on Windows: leave it out")
    try:
        import memray
    except ImportError as error:
        raise ImportError("native=True needs memray: pip install 'qnn-sharedmem[native]'") from error
    return memray


def _place(stack: list[tuple[str, str, int]], installed: tuple[str, ...]) -> tuple[str, events.Line] | None:
    """Return who allocated, and the line to charge as for an array; or None if it was the profiler itself."""
    lines = [(filename, lineno) for _, filename, lineno in stack]
    if any(filename.startswith(_PROFILER) for filename, _ in lines):
        return None
    outside = [line for line in lines if not line[0].startswith(events.NOT_THE_USERS)]
    line = next((line for line in outside if not line[0].startswith(installed)), (*outside, NO_NATIVE_LINE)[0])
    return "backend" if lines and lines[0][0].startswith(_RUNTIME) else "native", line


def _path_of(file: IO[bytes]) -> str:
    return f"/proc/self/fd/{file.fileno()}"


def _allocations(path: str) -> collections.Counter[tuple[str, events.Line, int]]:
    """Count a file's allocations by library, line and size."""
    memray, installed = import_memray(), libraries.installed_folders()
    # Mappings are mostly reserves, from which an allocator hands out what is counted here.
    ignored = {memray.AllocatorType.MMAP, memray.AllocatorType.MUNMAP}
    places: dict[int, tuple[str, events.Line] | None] = {}
    found: collections.Counter[tuple[str, events.Line, int]] = collections.Counter()
    with memray.FileReader(path) as reader:
        for record in reader.get_allocation_records():
            if record.size >= SMALLEST_NATIVE_BYTES and record.allocator not in ignored:
                if record.stack_id not in places:
                    places[record.stack_id] = _place(record.stack_trace(), installed)
                if place := places[record.stack_id]:
                    found[*place, record.size] += 1
    return found


class _Recording:
    """One run of memray's tracker. It may be stopped at any moment, even before it has started, and more than once."""

    def __init__(self) -> None:
        memray = import_memray()
        self.file = tempfile.TemporaryFile()  # noqa: SIM115  Having no name, it cannot outlive the process.
        destination = memray.FileDestination(_path_of(self.file), overwrite=True, compress_on_exit=False)
        self._tracker = memray.Tracker(destination=destination)
        self._lock = allocate_lock()
        self.has_started = self._is_stopped = False
        self._error: Exception | None = None

    def start(self) -> None:
        # memray hides as many frames as lay below the call that started it, but only in that thread.
        done = allocate_lock()
        done.acquire()
        start_new_thread(self._start_here, (done.release,))
        done.acquire()
        if self._error:
            raise RuntimeError(f"native=True cannot start memray: {self._error}") from self._error

    def _start_here(self, notify: Callable[[], None]) -> None:
        try:
            with self._lock:
                if not self._is_stopped:
                    self._tracker.__enter__()
                    self.has_started = True
        except Exception as error:
            self._error = error
        finally:
            notify()

    def stop(self) -> None:
        with self._lock:
            if self.has_started and not self._is_stopped:
                self._tracker.__exit__(None, None, None)
            self._is_stopped = True


class _Tracking(_fork.LockOwner):
    """Each step is safe to repeat after an interrupt."""

    def __init__(self) -> None:
        super().__init__()
        self.forget()

    def forget(self) -> None:
        """In a forked child, memray has stopped, and the file is the parent's."""
        self._listeners: list[Totals] = []
        self._recording: _Recording | None = None

    def _collect(self) -> None:
        if (recording := self._recording) is None:
            return
        recording.stop()
        found = _allocations(_path_of(recording.file)) if recording.has_started else {}
        with events.capture._lock:
            events.flush()
            self._recording = None
            for totals in self._listeners:
                totals.add_native(found)
        recording.file.close()

    def update(self, totals: Totals, is_listening: bool) -> None:
        """Bring those that listen up to date, and then start or stop listening for this one."""
        with self._lock:
            if is_listening or totals in self._listeners:
                self._collect()
                events.set_member(self._listeners, totals, is_listening)
            if self._listeners and self._recording is None:
                self._recording = _Recording()
                self._recording.start()


tracking = _Tracking()
_fork.in_child(tracking.forget)
