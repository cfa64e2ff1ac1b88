"""What one `Profile` has recorded, and the snapshot that reports are drawn from."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _core
from . import events, journal, libraries, lines, reports, table
from .events import Copy, Event
from .tally import MOST_EVENTS, Sum, Tally


class Temporary(NamedTuple):
    """The arrays that one library ("numpy", "torch" or "opencv") made at one line: `nbytes` is their sum."""

    library: str
    filename: str
    lineno: int
    count: int  # type: ignore[assignment]
    nbytes: int


class Recorder:
    def __init__(self, counts_libraries: bool) -> None:
        self.start_ns = events.now()
        self.tally = Tally(counts_libraries)
        self._has_watched_libraries = False

    def start(self, profile: journal.Reader) -> None:
        if self.tally.counts_libraries:
            libraries.set_watching(profile, True)
            self._has_watched_libraries = True
        with journal.state._lock:
            _share_out_lineless_arrays()
            self.tally.look_at_pool(self.tally.remap_from)
            journal.set_reading(profile, True)

    def stop(self, profile: journal.Reader, is_open_again: Callable[[], bool]) -> None:
        with journal.state._lock:
            _share_out_lineless_arrays()
            journal.set_reading(profile, is_open_again())
            self.tally.pause()
        if self.tally.counts_libraries:
            libraries.set_watching(profile, is_open_again())

    def current(self) -> Tally:
        if journal.backlog:
            journal.catch_up()
        return self.tally

    def total(self, key: str) -> Sum:
        with journal.state._lock:
            return self.current().totals.get(key) or Sum()

    def tensors(self) -> list[Copy]:
        with journal.state._lock:
            sums = list(self.current().tensors.items())
            rows = [Copy(*key, total.calls, total.nbytes, total.nanoseconds / 1e9) for key, total in sums]  # type: ignore[call-arg]
        return sorted(rows, key=lambda row: -row.nbytes)

    def arrays(self, kind: int) -> list[Temporary]:
        with journal.state._lock:
            _share_out_lineless_arrays()
            sums = list(self.current().arrays[kind].items())
            rows = [Temporary._make((*key, total.count, total.nbytes)) for key, total in sums]
        return sorted(rows, key=lambda row: -row.nbytes)

    def timeline(self) -> list[tuple[Event, int]]:
        """The latest events, each with its thread."""
        with journal.state._lock:
            records = list(self.current().timeline)
        newest_first: list[tuple[Event, int]] = []
        while records and len(newest_first) < MOST_EVENTS:
            record = records.pop()
            newest_first += [(event, record[4]) for event in reversed(events.events_in(record))]
        return newest_first[MOST_EVENTS - 1 :: -1]

    def _totals(self, temporaries: list[Temporary], assignments: list[Temporary]) -> dict[str, Any]:
        total = self.total
        return {
            "copied_bytes": total(events.COPIED).nbytes,
            "by_address_bytes": total(events.BY_ADDRESS).nbytes,
            "registered_bytes": total(events.REGISTERED).nbytes,
            "copy_seconds": total(events.COPIED).nanoseconds / 1e9,
            "runs": total("run").calls,
            "run_seconds": total("run").nanoseconds / 1e9,
            "between_runs_seconds": self.tally.between_runs_ns / 1e9,
            "registrations": total("register").count,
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
            tally, temporaries, assignments = (
                self.current(),
                self.arrays(journal.ARRAY),
                self.arrays(journal.ASSIGNMENT),
            )
            report = {
                "format": reports.FORMAT,
                "version": reports.VERSION,
                "backends": list(tally.backends),
                "libraries": self._has_watched_libraries,
                "unseen": libraries.unseen(self._has_watched_libraries),
                "totals": self._totals(temporaries, assignments),
                "tensors": [{**vars(row), "fix": row.fix} for row in self.tensors()],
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
                    {"seconds": (time - self.start_ns) / 1e9, "in_use_bytes": in_use, "reserved_bytes": reserved}
                    for time, in_use, reserved in tally.memory.in_order()
                ],
                "regions": tally.regions,
            }
        return report | {"lines": lines.rank(report)}

    def _snapshot(self) -> reports.Snapshot:
        with journal.state._lock:
            arrays = list(self.current().array_timeline)
        timeline = self.timeline() + [
            (Event("temporary" if kind == journal.ARRAY else "assignment", start, 0, nbytes, *line, library), thread)
            for kind, start, _, line, thread, (library, nbytes), _, _ in arrays
        ]
        return reports.Snapshot(self._summary(), timeline, self.start_ns)

    def table(self, top: int) -> str:
        return table.table(self._summary(), top)

    def to_json(self) -> str:
        return reports.render(reports.Snapshot(self._summary(), [], self.start_ns), "json")

    def save(self, path: str | os.PathLike[str], format: str | None) -> None:
        text = reports.render(self._snapshot(), format or reports.report_format_of(path))
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)


def _share_out_lineless_arrays() -> None:
    count, nbytes = _core.take_lineless_arrays()
    for reader in journal.readers if count else ():
        reader._take_lineless(count, nbytes)
