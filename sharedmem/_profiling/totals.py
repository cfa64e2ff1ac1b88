"""One profile's sums, in bounded memory. Whatever changes them needs the lock of `events.capture`."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import _core
from . import debug_mode, events
from .events import Event, Line, Record
from .turns import RunSite

# Totals stay exact past these bounds; only detail is lost.
MOST_LINES = 10_000
MOST_EVENTS = 10_000
MOST_SAMPLES = 1_000
MOST_MAPPED_BLOCKS = 5_000
OTHER = "(other)"
NO_LINE = ("(inside torch, at no known line)", 0)
NO_NATIVE_LINE = ("(in a C library's own threads)", 0)
# Less than this is bookkeeping, and not data.
SMALLEST_NATIVE_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Copy:
    """What happened to one tensor at one line, summed over every time that it did.

    Attributes:
        tensor: The tensor's name, or the function that copied it outside a run.
        graph: The graph's name, or "" outside a run.
        route: "registered" (used in place), "by address" (a device would copy it) or "copied".
        reason: Why it was not used in place.
        filename: The file of the caller's line.
        lineno: The number of that line.
        count: How many times it happened.
        nbytes: The bytes in all.
        seconds: The time that the copies took in all.
    """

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
        """How to avoid the copy, or "" if there was none. Its line in `Profile.lines` has the code for that."""
        return events.FIXES.get(self.reason, "")


class Temporary(NamedTuple):
    """The arrays that one library made at one line, or the copies or allocations that it made there.

    Attributes:
        library: "numpy", "torch" or "opencv". For a native allocation it is "backend" inside a run, and else "native".
        filename: The file of the caller's line.
        lineno: The number of that line.
        count: How many were made.
        nbytes: Their bytes in all.
    """

    library: str
    filename: str
    lineno: int
    count: int  # type: ignore[assignment]
    nbytes: int


class ProfiledLine(NamedTuple):
    """What one line of the program cost, in all.

    Attributes:
        filename: The line's file.
        lineno: Its number.
        seconds: The time that threads spent on it, waiting included. It is sampled.
        nbytes: The bytes of its temporaries, copies and native allocations, and of tensors that went by address.
        source: Its text.
        fixes: How to make it cheaper. Each is a sentence, and any code follows on lines of its own.
    """

    filename: str
    lineno: int
    seconds: float
    nbytes: int
    source: str
    fixes: tuple[str, ...]


@dataclasses.dataclass(slots=True)
class Recurrence:
    """When something happened at a line, counted in the runs that came before it."""

    last_run: int
    gaps: int = 1  # between runs, in which it happened


class Sum:
    __slots__ = ("calls", "count", "nanoseconds", "nbytes")

    def __init__(self) -> None:
        self.calls = self.count = self.nbytes = self.nanoseconds = 0

    def add(self, calls: int, count: int, nbytes: int, nanoseconds: int) -> None:
        self.calls += calls
        self.count += count
        self.nbytes += nbytes
        self.nanoseconds += nanoseconds


class Sums(dict[Any, Sum]):
    def of(self, key: Any, overflow_key: Any) -> Sum:
        if key not in self and len(self) >= MOST_LINES:
            key = overflow_key
        return self.get(key) or self.setdefault(key, Sum())


class MemorySamples:
    """The highest sample of each interval of time. The intervals double in length as they become too many."""

    def __init__(self) -> None:
        self.interval_ns = 1
        self._highest: dict[int, tuple[int, int, int]] = {}  # bytes in use, time, bytes reserved
        self._latest: list[tuple[int, int, int]] = []

    def add(self, samples: list[tuple[int, int, int]]) -> None:
        self._latest = samples[-1:] or self._latest
        if samples and samples[0][1] // self.interval_ns == samples[-1][1] // self.interval_ns:
            samples = [max(samples)]
        self._merge(samples)
        while len(self._highest) >= MOST_SAMPLES:
            kept, self._highest = list(self._highest.values()), {}
            times = [time for _, time, _ in kept]
            self.interval_ns = max(2 * self.interval_ns, 4 * (max(times) - min(times)) // MOST_SAMPLES)
            self._merge(kept)

    def _merge(self, samples: list[tuple[int, int, int]]) -> None:
        highest, interval_ns = self._highest, self.interval_ns
        for sample in samples:
            interval = sample[1] // interval_ns
            if interval not in highest or sample[0] > highest[interval][0]:
                highest[interval] = sample

    def in_order(self) -> list[tuple[int, int, int]]:
        """Return the samples by time, each as time, bytes in use and bytes reserved."""
        return sorted({(time, in_use, reserved) for in_use, time, reserved in (*self._highest.values(), *self._latest)})


class Totals:
    def __init__(self, counts_libraries: bool, counts_native: bool) -> None:
        self.counts_libraries, self.counts_native = counts_libraries, counts_native
        self.has_watched_libraries = False
        self.start_ns = events.now()
        self._sums: collections.defaultdict[str, Sum] = collections.defaultdict(Sum)  # by kind, or by route
        self.tensors = Sums()  # by tensor, graph, route, reason, filename and line number
        self.arrays = {events.ARRAY: Sums(), events.ASSIGNMENT: Sums()}  # by library, filename and line number
        self.native = Sums()  # likewise
        # By line and size: arrays that memray will report too.
        self._known_arrays: collections.Counter[tuple[Line, int]] = collections.Counter()
        self.registrations = Sums()  # by line
        self.recurrences: dict[tuple[object, Line], Recurrence] = {}  # by kind and line
        self.run_sites: dict[object, RunSite] = {}
        self._runs_so_far = self._temporary_bytes = 0
        self.temporary_memory = MemorySamples()  # of the bytes made so far
        self.parts = Sums()  # by graph and label
        self.advice = Sums()  # by graph, tensor and reason
        self.inside = Sums()  # by graph, what is done with the bytes, and reason
        self.backend_events = Sums()  # by name
        self.backends: dict[str, None] = {}
        self.between_runs_ns = 0
        self._last_run_end: int | None = None
        self.timeline: collections.deque[Record] = collections.deque(maxlen=MOST_EVENTS)
        self.array_timeline: collections.deque[Record] = collections.deque(maxlen=MOST_EVENTS)
        self.memory = MemorySamples()
        self.regions: list[dict[str, Any]] = []
        self._mapped_bytes = 0

    def of(self, kind_or_route: str) -> Sum:
        return self._sums.get(kind_or_route) or Sum()

    def tensor_rows(self) -> list[Copy]:
        with events.capture._lock:
            sums = list(self.tensors.items())
            rows = [Copy(*key, total.calls, total.nbytes, total.nanoseconds / 1e9) for key, total in sums]  # type: ignore[call-arg]
        return sorted(rows, key=lambda row: -row.nbytes)

    def array_rows(self, sums: Sums) -> list[Temporary]:
        with events.capture._lock:
            rows = [Temporary._make((*key, total.count, total.nbytes)) for key, total in list(sums.items())]
        return sorted(rows, key=lambda row: -row.nbytes)

    def latest_events(self) -> list[tuple[Event, int]]:
        """Return the latest events, each with its thread."""
        with events.capture._lock:
            records = list(self.timeline)
        newest_first: list[tuple[Event, int]] = []
        while records and len(newest_first) < MOST_EVENTS:
            record = records.pop()
            newest_first += [(event, record[4]) for event in reversed(events.events_in(record))]
        return newest_first[MOST_EVENTS - 1 :: -1]

    def add(self, records: list[Record]) -> None:
        """Add a batch. Runs and allocations come by the thousand, so those that are alike are added at once."""
        runs: dict[tuple[Line, str, int], list[Record]] = {}
        timeline, allocated, made = [], [], []
        for record in records:
            kind, start, duration, line, _, detail, _, _ = record
            if kind == events.RUN:
                runs.setdefault((line, detail[0], id(detail[2])), []).append(record)
                self._note_run(start, duration)
            elif kind == events.ALLOCATION:
                allocated.append(detail)
            elif kind == events.EVENT:
                self._add_event(detail)
            else:
                if self.counts_libraries:
                    self.add_arrays(kind, detail[0], line, 1, detail[1])
                    self.array_timeline.append(record)
                    if kind == events.ARRAY:
                        made.append((self._temporary_bytes, start, 0))
                continue
            timeline.append(record)
        for alike in runs.values():
            self._add_runs(alike)
        self._sums["allocate"].add(len(allocated), len(allocated), sum(allocated), 0)
        self.timeline.extend(timeline)
        self.memory.add([(record[6], record[1] + record[2], record[7]) for record in timeline])
        self.temporary_memory.add(made)
        if records and records[-1][6] >= self.remap_from:
            self.sample_pool(self.remap_from)

    def _note_recurrence(self, kind: object, line: Line) -> None:
        known = self.recurrences.get((kind, line))
        if known is None and len(self.recurrences) < MOST_LINES:
            self.recurrences[kind, line] = Recurrence(self._runs_so_far)
        elif known is not None and known.last_run != self._runs_so_far:
            known.last_run, known.gaps = self._runs_so_far, known.gaps + 1

    def _note_site(self, key: object, model: tuple[str, ...], first_ns: int, last_ns: int, runs: int) -> None:
        key = key if key in self.run_sites or len(self.run_sites) < MOST_LINES else OTHER
        site = self.run_sites.setdefault(key, RunSite(model, first_ns, last_ns))
        site.last_ns, site.runs = max(site.last_ns, last_ns), site.runs + runs

    def _note_run(self, start: int, duration: int) -> None:
        self._runs_so_far += 1
        last_end, end = self._last_run_end, start + duration
        if last_end is not None and start > last_end:
            self.between_runs_ns += start - last_end
        if last_end is None or end > last_end:
            self._last_run_end = end

    def _add_runs(self, alike: list[Record]) -> None:
        count, line, (graph, backend, tensors) = len(alike), alike[0][3], alike[0][5]
        self._sums["run"].add(count, count, 0, sum(record[2] for record in alike))
        if backend:
            self.backends[backend] = None
        self.add_notes(alike[0], count)
        # A tensor that is copied is not among these, so a change of route can look like another model.
        sizes = {name: nbytes for name, nbytes, route, _ in tensors if route not in (events.ADVICE, events.INSIDE)}
        self._note_site((line, graph, *sizes.items()), (graph, *sizes), alike[0][1], alike[-1][1], count)
        for name, nbytes, route, reason in tensors:
            if route not in (events.ADVICE, events.INSIDE):
                for total in (self._sums[route], self._tensor_sum(name, graph, route, reason, line)):
                    total.add(count, count, count * nbytes, 0)

    def add_notes(self, run: Record, count: int) -> None:
        """Add what so many runs say besides their events."""
        graph, _, rows = run[5]
        for name, nbytes, route, reason in rows:
            if (sums := {events.ADVICE: self.advice, events.INSIDE: self.inside}.get(route)) is not None:
                sums.of((graph, name, reason), (OTHER, OTHER, reason)).add(count, count, count * nbytes, 0)

    def _tensor_sum(self, name: str, graph: str, route: str, reason: str, line: Line) -> Sum:
        return self.tensors.of((name, graph, route, reason, *line), (OTHER, "", route, reason, OTHER, 0))

    def _add_event(self, event: Event) -> None:
        sums = [self._sums[event.route or event.kind]]
        if event.backend:
            self.backends[event.backend] = None
        line = (event.filename, event.lineno)
        if event.kind == "tensor":
            sums.append(self._tensor_sum(event.tensor, event.name, event.route, event.reason, line))
        elif event.kind == "qnn":
            sums.append(self.backend_events.of(event.name, OTHER))
        elif event.kind == "part":
            sums.append(self.parts.of((event.name, event.tensor), (OTHER, OTHER)))
        elif event.kind == "register":
            sums.append(self.registrations.of(line, (OTHER, 0)))
            self._note_recurrence("register", line)
        elif event.kind == "run":
            self._note_run(event.start_ns, event.duration_ns)
            self._note_site((line, event.name), (event.name,), event.start_ns, event.start_ns, 1)
        for total in sums:
            total.add(1, event.count, event.nbytes, event.duration_ns)

    def add_arrays(self, kind: int, library: str, line: Line, count: int, nbytes: int) -> None:
        self.arrays[kind].of((library, *line), (library, OTHER, 0)).add(count, count, nbytes, 0)
        self._note_recurrence(kind, line)
        if kind == events.ARRAY:
            self._temporary_bytes += nbytes
            if self.counts_native and nbytes >= SMALLEST_NATIVE_BYTES:
                self._known_arrays[line, nbytes] += 1

    def add_native(self, allocations: Mapping[tuple[str, Line, int], int]) -> None:
        """Add counts by library, line and size, less the arrays that are counted already."""
        for (library, line, nbytes), count in allocations.items():
            known = min(count, self._known_arrays[line, nbytes])
            self._known_arrays[line, nbytes] -= known
            if count := count - known:
                self.native.of((library, *line), (library, OTHER, 0)).add(count, count, count * nbytes, 0)
        self._known_arrays.clear()

    def pause(self) -> None:
        """Stop the clock between runs until the profile is entered again, and take a last sample."""
        self._last_run_end = None
        self.sample_pool(self._mapped_bytes)

    @property
    def remap_from(self) -> int:
        """The bytes in use from which the region map is drawn anew. Waiting for an eighth more keeps that rare."""
        return self._mapped_bytes * 9 // 8 + 1

    def sample_pool(self, remap_from: int) -> None:
        _, in_use, _, reserved, *_ = _core.counters()
        self.memory.add([(in_use, events.now(), reserved)])
        if in_use >= remap_from:
            self._mapped_bytes, self.regions = in_use, _region_map()


def _region_map() -> list[dict[str, Any]]:
    regions, room = [], MOST_MAPPED_BLOCKS
    for region in debug_mode.regions():
        blocks = [[offset, nbytes] for offset, nbytes, _ in region.blocks[:room]]
        room -= len(blocks)
        in_use = sum(nbytes for _, nbytes, _ in region.blocks)
        regions.append(
            {
                "fd": region.fd,
                "nbytes": region.nbytes,
                "buffers": len(region.blocks),
                "in_use_bytes": in_use,
                "blocks": blocks,
            }
        )
    return regions
