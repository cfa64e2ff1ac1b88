"""`Profile`, which adds up captured events. `reports.py` presents its totals."""

import functools
import os
from typing import TYPE_CHECKING, Self

from .. import _core, _fork
from . import events
from .events import Event
from .totals import NO_LINE, Copy, Temporary, Totals


@functools.cache
def _import_the_rest() -> None:
    """Import, with the first profile, what would slow down `import sharedmem`."""
    with _fork.start_up_lock:
        from . import libraries, reports  # noqa: F401


class Profile(_core.ContextManagerBase, events.Subscriber):
    """A record of allocations, registrations, runs and copies, with the line that caused each.

    Inside a `with` block it records every thread of the process, and it may be entered again to add more. As a
    model's tracer it records that model alone. It can be read at any time, and its memory is bounded: totals stay
    exact, and only detail is dropped.

    Args:
        qnn: Also record the backend's own profile events.
        libraries: Also record the arrays that numpy, torch and OpenCV make inside the block, and their copies into
            existing arrays.
    """

    def __init__(self, *, qnn: bool = False, libraries: bool = False) -> None:
        _import_the_rest()
        self._wants_backend_events = qnn
        self._totals = Totals(libraries)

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
        return self

    _reopen = _open

    def _close(self) -> None:
        from . import libraries

        # It is open still if another thread has entered it meanwhile.
        with events.capture._lock:
            _flush()
            events.set_listening(self, self._is_open)
            self._totals.pause()
        if self._totals.counts_libraries:
            libraries.set_watching(self, self._is_open)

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
        return self._current().array_rows(events.ARRAY)

    @property
    def events(self) -> list[Event]:
        """The latest 10,000 events, oldest first."""
        return [event for event, _ in self._current().latest_events()]

    def table(self, top: int = 10) -> str:
        """Return a report for a terminal: the totals, then the `top` lines that move the most bytes."""
        from . import reports

        return reports.render(self._current(), "table", top)

    def to_json(self) -> str:
        """Return the totals, lines, tensors, temporaries, memory samples and region map as JSON."""
        from . import reports

        return reports.render(self._current(), "json")

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write a report to a file.

        Args:
            path: The file, which is overwritten.
            format: "table", "json", "trace" (for Perfetto or Chrome) or "html". By default the path's ending
                decides: .txt, .json, .trace.json or .html.
        """
        from . import reports

        format = format or reports.report_format_of(path)
        text = reports.render(self._current(), format)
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


def profile(*, qnn: bool = False, libraries: bool = False) -> Profile:
    """Return a new `Profile`, as in `with sm.profile() as p:`. The arguments are those of `Profile`."""
    return Profile(qnn=qnn, libraries=libraries)
