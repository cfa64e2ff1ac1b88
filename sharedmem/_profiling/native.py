"""What C libraries allocate, from memray. It allows one tracker, which the open profiles share.

Its file can be read only once it has stopped. So it starts anew whenever such a profile is opened, read or closed.
"""

import collections
import concurrent.futures
import contextlib
import os
import sys
import tempfile
from types import ModuleType
from typing import IO, Any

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


class _Tracking(_fork.LockOwner):
    """Each step is safe to repeat after an interrupt."""

    def __init__(self) -> None:
        super().__init__()
        self.forget()

    def forget(self) -> None:
        """In a forked child, memray has stopped, and the file is the parent's."""
        self._listeners: list[Totals] = []
        self._tracker: Any = None
        self._file: IO[bytes] | None = None

    def _collect(self) -> None:
        if self._tracker is not None:
            # An interrupt may have come before it started, or between stopping it and forgetting it.
            with contextlib.suppress(RuntimeError, AttributeError):
                self._tracker.__exit__(None, None, None)
            self._tracker = None
        file, self._file = self._file, None
        if file is not None:
            with file:
                found = _allocations(_path_of(file)) if file.read(1).strip(b"\0") else {}
            with events.capture._lock:
                events.flush()
                for totals in self._listeners:
                    totals.add_native(found)

    def _start(self) -> None:
        memray = import_memray()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  Having no name, it cannot outlive the process.
        destination = memray.FileDestination(_path_of(self._file), overwrite=True, compress_on_exit=False)
        self._tracker = memray.Tracker(destination=destination)
        try:
            # memray hides as many frames as lay below the call that started it, but only in that thread.
            with concurrent.futures.ThreadPoolExecutor(1) as starter:
                starter.submit(self._tracker.__enter__).result()
        except RuntimeError as error:
            self._tracker = None
            self._file.truncate()
            raise RuntimeError(f"native=True cannot start memray: {error}") from error

    def update(self, totals: Totals, is_listening: bool) -> None:
        """Bring those that listen up to date, and then start or stop listening for this one."""
        with self._lock:
            if is_listening or totals in self._listeners:
                self._collect()
                events.set_member(self._listeners, totals, is_listening)
            if self._listeners and self._tracker is None:
                self._start()


tracking = _Tracking()
_fork.in_child(tracking.forget)
