"""`Profile`: what is recorded, and the snapshot that reports are drawn from."""

import dataclasses
import os
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from .. import _core
from . import events, journal, libraries, lines, reports, table
from .events import Event
from .tally import MOST_EVENTS, NO_LINE, Sum, Tally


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
        return events.FIXES.get(self.reason, "")


class Temporary(NamedTuple):
    """The arrays that one library ("numpy", "torch" or "opencv") made at one line: `nbytes` is their sum."""

    library: str
    filename: str
    lineno: int
    count: int  # type: ignore[assignment]
    nbytes: int


class Profile(_core.ScopeBase, journal.Reader):
    """Records every thread of the process inside a `with` block, or one model as its tracer.

    With `qnn=True`, the backend's own profile events join in. With `libraries=True`, so do the arrays that numpy,
    torch and OpenCV make inside the block, and their copies into existing arrays.
    """

    def __init__(self, *, qnn: bool = False, libraries: bool = False) -> None:
        self._wants_backend_events = qnn
        self._start_ns = events.now()
        self._tally = Tally(libraries)
        self._has_watched_libraries = False

    if TYPE_CHECKING:

        def __enter__(self) -> Self: ...

    def _open(self) -> Self:
        if self._tally.counts_libraries:
            libraries.set_watching(self, True)
            self._has_watched_libraries = True
        with journal.state._lock:
            _share_out_lineless_arrays()
            self._tally.look_at_pool(self._tally.remap_from)
            journal.set_reading(self, True)
        return self

    _reopen = _open

    def _close(self) -> None:
        # Another thread may have entered again meanwhile.
        with journal.state._lock:
            _share_out_lineless_arrays()
            journal.set_reading(self, self._is_open)
            self._tally.pause()
        if self._tally.counts_libraries:
            libraries.set_watching(self, self._is_open)

    def __call__(self, event: Event) -> None:
        with journal.state._lock:
            self._current().add([journal.record_of(event)])

    def _take(self, records: list[journal.Record]) -> None:
        if type(self).__call__ is Profile.__call__:
            self._tally.add(records)
            return
        # A subclass that overrides `__call__` hears of every event there.
        self._tally.add([record for record in records if record[0] in (journal.ARRAY, journal.ASSIGNMENT)])
        for record in records:
            for event in events.events_in(record):
                self(event)

    def _urgent_from(self) -> int:
        return self._tally.remap_from if type(self).__call__ is Profile.__call__ else 0

    def _current(self) -> Tally:
        if journal.backlog:
            journal.catch_up()
        return self._tally

    def _total(self, key: str) -> Sum:
        with journal.state._lock:
            return self._current().totals.get(key) or Sum()

    @property
    def copied_bytes(self) -> int:
        """Bytes that this library copied or converted. Measured."""
        return self._total(events.COPIED).nbytes

    @property
    def by_address_bytes(self) -> int:
        """Bytes handed to the backend by address, which a device would copy."""
        return self._total(events.BY_ADDRESS).nbytes

    @property
    def registered_bytes(self) -> int:
        """Bytes that the backend read or wrote in place."""
        return self._total(events.REGISTERED).nbytes

    @property
    def runs(self) -> int:
        return self._total("run").calls

    @property
    def registrations(self) -> int:
        return self._total("register").count

    @property
    def tensors(self) -> list[Copy]:
        """Every tensor at every line, on any route, most bytes first."""
        with journal.state._lock:
            sums = list(self._current().tensors.items())
            rows = [Copy(*key, total.calls, total.nbytes, total.nanoseconds / 1e9) for key, total in sums]  # type: ignore[call-arg]
        return sorted(rows, key=lambda row: -row.nbytes)

    @property
    def copies(self) -> list[Copy]:
        """Those of `tensors` that were copied or went by address."""
        return [row for row in self.tensors if row.route != events.REGISTERED]

    @property
    def temporaries(self) -> list[Temporary]:
        """With `libraries=True`, the arrays made at each line, most bytes first."""
        return self._arrays(journal.ARRAY)

    def _arrays(self, kind: int) -> list[Temporary]:
        with journal.state._lock:
            _share_out_lineless_arrays()
            sums = list(self._current().arrays[kind].items())
            rows = [Temporary._make((*key, total.count, total.nbytes)) for key, total in sums]
        return sorted(rows, key=lambda row: -row.nbytes)

    @property
    def events(self) -> list[Event]:
        """The latest 10,000 events."""
        return [event for event, _ in self._timeline()]

    def _timeline(self) -> list[tuple[Event, int]]:
        with journal.state._lock:
            records = list(self._current().timeline)
        newest_first: list[tuple[Event, int]] = []
        while records and len(newest_first) < MOST_EVENTS:
            record = records.pop()
            newest_first += [(event, record[4]) for event in reversed(events.events_in(record))]
        return newest_first[MOST_EVENTS - 1 :: -1]

    def _totals(self, temporaries: list[Temporary], assignments: list[Temporary]) -> dict[str, Any]:
        total = self._total
        return {
            "copied_bytes": self.copied_bytes,
            "by_address_bytes": self.by_address_bytes,
            "registered_bytes": self.registered_bytes,
            "copy_seconds": total(events.COPIED).nanoseconds / 1e9,
            "runs": self.runs,
            "run_seconds": total("run").nanoseconds / 1e9,
            "between_runs_seconds": self._tally.between_runs_ns / 1e9,
            "registrations": self.registrations,
            "register_calls": total("register").calls,
            "deregistrations": total("deregister").count,
            "registration_seconds": (total("register").nanoseconds + total("deregister").nanoseconds) / 1e9,
            "allocations": total("allocate").calls,
            "allocated_bytes": total("allocate").nbytes,
            "temporary_bytes": sum(row.nbytes for row in temporaries),
            "assigned_bytes": sum(row.nbytes for row in assignments),
        }

    def _summary(self) -> dict[str, Any]:
        with journal.state._lock:
            tally, temporaries, assignments = self._current(), self.temporaries, self._arrays(journal.ASSIGNMENT)
            report = {
                "format": reports.FORMAT,
                "version": reports.VERSION,
                "backends": list(tally.backends),
                "libraries": self._has_watched_libraries,
                "unseen": libraries.unseen(self._has_watched_libraries),
                "totals": self._totals(temporaries, assignments),
                "tensors": [{**vars(row), "fix": row.fix} for row in self.tensors],
                "temporaries": [row._asdict() for row in temporaries],
                "assignments": [row._asdict() for row in assignments],
                "advice": [
                    {"graph": graph, "tensor": tensor, "reason": reason, "fix": events.FIXES.get(reason, "")}
                    for graph, tensor, reason in list(tally.advice)
                ],
                "parts": [
                    {"graph": graph, "part": part, "runs": sums.calls, "seconds": sums.nanoseconds / 1e9}
                    for (graph, part), sums in list(tally.parts.items())
                ],
                "qnn_events": [
                    {"name": name, "runs": sums.calls, "value": sums.count, "seconds": sums.nanoseconds / 1e9}
                    for name, sums in list(tally.backend_events.items())
                ],
                "memory": [
                    {"seconds": (time - self._start_ns) / 1e9, "in_use_bytes": in_use, "reserved_bytes": reserved}
                    for time, in_use, reserved in tally.memory.in_order()
                ],
                "regions": tally.regions,
            }
        return report | {"lines": lines.rank(report)}

    def _snapshot(self) -> reports.Snapshot:
        with journal.state._lock:
            arrays = list(self._current().array_timeline)
        timeline = self._timeline() + [
            (Event("temporary" if kind == journal.ARRAY else "assignment", start, 0, nbytes, *line, library), thread)
            for kind, start, _, line, thread, (library, nbytes), _, _ in arrays
        ]
        return reports.Snapshot(self._summary(), timeline, self._start_ns)

    def table(self, top: int = 10) -> str:
        """For a terminal: the totals, then the `top` worst lines."""
        return table.table(self._summary(), top)

    def to_json(self) -> str:
        """The totals, lines, tensors, temporaries, memory samples and region map."""
        return reports.render(reports.Snapshot(self._summary(), [], self._start_ns), "json")

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write a "table", "json", "trace" or "html" report. By default .txt, .json, .trace.json or .html decides."""
        text = reports.render(self._snapshot(), format or reports.format_of(path))
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)

    def __str__(self) -> str:
        return self.table()


def _share_out_lineless_arrays() -> None:
    count, nbytes = _core.take_lineless_arrays()
    for reader in journal.readers if count else ():
        if isinstance(reader, Profile) and reader._tally.counts_libraries:
            reader._tally.add_arrays(journal.ARRAY, "torch", NO_LINE, count, nbytes)


def profile(*, qnn: bool = False, libraries: bool = False) -> Profile:
    """`with sm.profile() as p:` records allocations, registrations, runs and copies."""
    return Profile(qnn=qnn, libraries=libraries)
