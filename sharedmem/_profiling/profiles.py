"""`Profile`, which adds up captured events. `reports.py` presents its totals."""

import functools
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Self

from .. import _core, _fork
from . import events
from .events import Event
from .totals import NO_LINE, Copy, ProfiledLine, Temporary, Totals


@functools.cache
def _import_the_rest() -> None:
    """Import, with the first profile, what would slow down `import sharedmem`."""
    with _fork.start_up_lock:
        from . import libraries, reports, sampling  # noqa: F401


def _native() -> ModuleType:
    with _fork.start_up_lock:
        from . import native
    return native


class Profile(_core.ContextManagerBase, events.Subscriber):
    """A record of each line's time, and of the allocations, registrations, runs and copies that it caused.

    Inside a `with` block it records every thread of the process, and it may be entered again to add more. As a
    model's tracer it records that model alone. It can be read at any time, and its memory is bounded: totals stay
    exact, and only detail is dropped.

    Args:
        qnn: Also record the backend's own profile events.
        libraries: Also record the arrays that numpy, torch and OpenCV make inside the block, and their copies into
            existing arrays.
        native: Also record what C libraries allocate for themselves. This needs memray, and is an `ImportError`
            without it and a `NotImplementedError` on Windows.
    """

    def __init__(self, *, qnn: bool = False, libraries: bool = False, native: bool = False) -> None:
        _import_the_rest()
        from .sampling import LineTimer

        if native:
            _native().import_memray()
        self._wants_backend_events = qnn
        self._totals, self._timer = Totals(libraries, native), LineTimer(is_detailed=libraries or native)

    if TYPE_CHECKING:

        def __enter__(self) -> Self: ...

    def _open(self) -> Self:
        from . import libraries

        if self._totals.counts_libraries:
            libraries.set_watching(self, True)
            self._totals.has_watched_libraries = True
        with events.capture._lock:
            _flush()
            self._totals.sample_pool(self._totals.remap_from)
            events.set_listening(self, True)
        self._track_native(True)
        self._timer.start()
        return self

    _reopen = _open

    def _close(self) -> None:
        from . import libraries

        # It is open still if another thread has entered it meanwhile.
        with events.capture._lock:
            if not self._is_open:
                self._timer.stop()
            _flush()
            events.set_listening(self, self._is_open)
            self._totals.pause()
        if self._totals.counts_libraries:
            libraries.set_watching(self, self._is_open)
        self._track_native(self._is_open)

    def _track_native(self, is_tracking: bool) -> None:
        if self._totals.counts_native:
            _native().tracking.update(self._totals, is_tracking)

    def __call__(self, event: Event) -> None:
        """Record one event, as a tracer does. A subclass that overrides this method hears of every event."""
        with events.capture._lock:
            events.flush()
            self._totals.add([events.record_of(event)])

    def _take(self, records: list[events.Record]) -> None:
        if type(self).__call__ is Profile.__call__:
            self._totals.add(records)
            return
        self._totals.add([record for record in records if record[0] in (events.ARRAY, events.ASSIGNMENT)])
        for record in records:
            if record[0] == events.RUN:
                self._totals.add_notes(record, 1)
            for event in events.events_in(record):
                self(event)

    def _flush_threshold(self) -> int:
        return self._totals.remap_from if type(self).__call__ is Profile.__call__ else 0

    def _current(self) -> Totals:
        _flush()
        return self._totals

    def _with_native(self) -> Totals:
        self._track_native(self._is_open)
        return self._current()

    def _render(self, format: str, top: int = sys.maxsize) -> str:
        from . import reports

        return reports.render(self._with_native(), self._timer, format, top)

    @property
    def lines(self) -> list[ProfiledLine]:
        """The program's lines, most time first. Time inside an installed package goes to the line that called it."""
        from . import reports

        return [
            ProfiledLine(
                *(line[field] for field in ("filename", "lineno", "seconds", "nbytes", "source")),
                tuple(dict.fromkeys(cause["fix"] for cause in line["causes"])),
            )  # type: ignore[call-arg]
            for line in reports.summary(self._with_native(), self._timer)["lines"]
        ]

    @property
    def copied_bytes(self) -> int:
        """The bytes that this library copied or converted."""
        return self._current().of(events.COPIED).nbytes

    @property
    def by_address_bytes(self) -> int:
        """The bytes handed to the backend by address, which a device would copy."""
        return self._current().of(events.BY_ADDRESS).nbytes

    @property
    def registered_bytes(self) -> int:
        """The bytes that the backend read or wrote in place."""
        return self._current().of(events.REGISTERED).nbytes

    @property
    def runs(self) -> int:
        """The number of times that a graph ran."""
        return self._current().of("run").calls

    @property
    def registrations(self) -> int:
        """The number of tensors that were registered with the backend."""
        return self._current().of("register").count

    @property
    def tensors(self) -> list[Copy]:
        """What happened to each tensor at each line, whether it was copied or not, most bytes first."""
        return self._current().tensor_rows()

    @property
    def copies(self) -> list[Copy]:
        """Those of `tensors` that were copied or went by address."""
        return [row for row in self.tensors if row.route != events.REGISTERED]

    @property
    def temporaries(self) -> list[Temporary]:
        """With `libraries=True`, the arrays made at each line, most bytes first."""
        return self._current().array_rows(self._totals.arrays[events.ARRAY])

    @property
    def assignments(self) -> list[Temporary]:
        """With `libraries=True`, the copies into existing arrays at each line, most bytes first."""
        return self._current().array_rows(self._totals.arrays[events.ASSIGNMENT])

    @property
    def native_allocations(self) -> list[Temporary]:
        """With `native=True`, what C libraries allocated at each line besides `temporaries`, most bytes first."""
        return self._with_native().array_rows(self._totals.native)

    @property
    def events(self) -> list[Event]:
        """The latest 10,000 events, oldest first."""
        return [event for event, _ in self._current().latest_events()]

    def table(self, top: int = 10) -> str:
        """Return a report for a terminal: the totals, then the `top` lines that take the most time."""
        return self._render("table", top)

    def to_json(self) -> str:
        """Return the totals, lines, tensors, temporaries, memory samples and region map as JSON."""
        return self._render("json")

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write a report to a file.

        Args:
            path: The file, which is overwritten.
            format: "table", "json", "trace" (for Perfetto or Chrome) or "html". By default the path's ending
                decides: .txt, .json, .trace.json or .html.
        """
        from . import reports

        format = format or reports.report_format_of(path)
        text = self._render(format)
        with open(path, "w", encoding="utf-8") as file:
            file.write(text + "\n" if format == "table" else text)

    def __str__(self) -> str:
        return self.table()


def _flush() -> None:
    """Bring the open profiles up to date, also with the tensors that torch made where no line could be asked for."""
    with events.capture._lock:
        events.flush()
        count, nbytes = _core.take_unattributed_arrays()
        for listener in events.listeners if count else ():
            if isinstance(listener, Profile) and listener._totals.counts_libraries:
                listener._totals.add_arrays(events.ARRAY, "torch", NO_LINE, count, nbytes)


def profile(*, qnn: bool = False, libraries: bool = False, native: bool = False) -> Profile:
    """Return a new `Profile`, as in `with sm.profile() as p:`. The arguments are those of `Profile`."""
    return Profile(qnn=qnn, libraries=libraries, native=native)
