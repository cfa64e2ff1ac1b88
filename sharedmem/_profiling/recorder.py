"""Recording events in bounded memory. `reports.py` presents them."""

import collections
import dataclasses
import os
import threading
from typing import TYPE_CHECKING, Any, Self

from .. import _core, _fork
from . import debug_mode, events, reports
from .events import Event

# Totals stay exact past these bounds; only detail is lost.
MOST_LINES = 10_000
MOST_EVENTS = 10_000
MOST_SAMPLES = 1_000
MOST_MAPPED_BLOCKS = 5_000
OTHER = "(other)"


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


@dataclasses.dataclass(slots=True)
class Sum:
    calls: int = 0
    count: int = 0
    nbytes: int = 0
    nanoseconds: int = 0

    def add(self, event: Event) -> None:
        self.calls += 1
        self.count += event.count
        self.nbytes += event.nbytes
        self.nanoseconds += event.duration_ns


class Profile(_core.ScopeBase, _fork.Guarded):
    """Records every thread of the process inside a `with` block, or one model as its tracer.

    With `qnn=True`, the backend's own profile events join in.
    """

    def __init__(self, *, qnn: bool = False) -> None:
        self._wants_backend_events = qnn
        _fork.Guarded.__init__(self)
        self._start_ns = events.now()
        self._totals: collections.defaultdict[str, Sum] = collections.defaultdict(Sum)  # by kind, or by route
        self._lines: dict[tuple[str, str, str, str, str, int], Sum] = {}
        self._backend_events: collections.defaultdict[str, Sum] = collections.defaultdict(Sum)
        self._backends: dict[str, None] = {}
        self._timeline: collections.deque[tuple[Event, int]] = collections.deque(maxlen=MOST_EVENTS)
        self._samples: list[tuple[int, int, int]] = []  # time, bytes in use, bytes reserved
        self._sample_spacing_ns = 1
        self._regions: list[dict[str, Any]] = []
        self._mapped_bytes = 0

    if TYPE_CHECKING:

        def __enter__(self) -> Self: ...

    def _open(self) -> Self:
        with self._lock:
            self._sample()
            events.set_listening(self, True)
        return self

    _reopen = _open

    def _close(self) -> None:
        with self._lock:
            # Another thread may have entered again meanwhile.
            events.set_listening(self, self._is_open)
            self._sample(remap_from=self._mapped_bytes)

    def __call__(self, event: Event) -> None:
        with self._lock:
            self._totals[event.route or event.kind].add(event)
            self._timeline.append((event, threading.get_native_id()))
            if event.backend:
                self._backends[event.backend] = None
            if event.kind == "tensor":
                key = (event.tensor, event.name, event.route, event.reason, event.filename, event.lineno)
                if key not in self._lines and len(self._lines) >= MOST_LINES:
                    key = (OTHER, "", event.route, event.reason, OTHER, 0)
                (self._lines.get(key) or self._lines.setdefault(key, Sum())).add(event)
            elif event.kind == "qnn":
                is_known = event.name in self._backend_events or len(self._backend_events) < MOST_LINES
                self._backend_events[event.name if is_known else OTHER].add(event)
            else:
                self._sample()

    def _sample(self, remap_from: int | None = None) -> None:
        now, (_, in_use, _, reserved, *_) = events.now(), _core.counters()
        # The map shows the pool near its fullest. Waiting for an eighth more keeps the walks few.
        if in_use >= (self._mapped_bytes * 9 // 8 + 1 if remap_from is None else remap_from):
            self._mapped_bytes, self._regions = in_use, _region_map()
        samples = self._samples
        # Each stretch of time keeps its highest sample, and the newest sample is always there.
        if len(samples) > 2 and samples[-1][0] - samples[-3][0] < self._sample_spacing_ns:
            samples[-2:] = [max(samples[-2:], key=lambda sample: sample[1])]
        samples.append((now, in_use, reserved))
        if len(samples) > MOST_SAMPLES:
            pairs = (samples[i : i + 2] for i in range(0, len(samples), 2))
            self._samples = [max(pair, key=lambda sample: sample[1]) for pair in pairs]
            self._sample_spacing_ns = 2 * (now - self._start_ns) // MOST_SAMPLES

    def _total(self, key: str) -> Sum:
        return self._totals.get(key) or Sum()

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
        with self._lock:
            rows = [
                Copy(*key, total.calls, total.nbytes, total.nanoseconds / 1e9)
                for key, total in list(self._lines.items())
            ]
        return sorted(rows, key=lambda row: -row.nbytes)

    @property
    def copies(self) -> list[Copy]:
        """Those of `tensors` that were copied or went by address."""
        return [row for row in self.tensors if row.route != events.REGISTERED]

    @property
    def events(self) -> list[Event]:
        """The latest 10,000 events."""
        return [event for event, _ in self._timeline.copy()]

    def _summary(self) -> dict[str, Any]:
        with self._lock:
            total = self._total
            return {
                "format": reports.FORMAT,
                "version": reports.VERSION,
                "backends": list(self._backends),
                "totals": {
                    "copied_bytes": self.copied_bytes,
                    "by_address_bytes": self.by_address_bytes,
                    "registered_bytes": self.registered_bytes,
                    "copy_seconds": total(events.COPIED).nanoseconds / 1e9,
                    "runs": self.runs,
                    "run_seconds": total("run").nanoseconds / 1e9,
                    "registrations": self.registrations,
                    "register_calls": total("register").calls,
                    "deregistrations": total("deregister").count,
                    "registration_seconds": (total("register").nanoseconds + total("deregister").nanoseconds) / 1e9,
                    "allocations": total("allocate").calls,
                    "allocated_bytes": total("allocate").nbytes,
                },
                "tensors": [{**vars(row), "fix": row.fix} for row in self.tensors],
                "qnn_events": [
                    {"name": name, "runs": sums.calls, "value": sums.count, "seconds": sums.nanoseconds / 1e9}
                    for name, sums in list(self._backend_events.items())
                ],
                "memory": [
                    {"seconds": (time - self._start_ns) / 1e9, "in_use_bytes": in_use, "reserved_bytes": reserved}
                    for time, in_use, reserved in list(self._samples)
                ],
                "regions": self._regions,
            }

    def _snapshot(self) -> reports.Snapshot:
        with self._lock:
            return reports.Snapshot(self._summary(), list(self._timeline), self._start_ns)

    def table(self, top: int = 10) -> str:
        """For a terminal: the totals, then the `top` worst lines."""
        return reports.table(self._summary(), top)

    def to_json(self) -> str:
        """The totals, tensors, memory samples and region map."""
        return reports.render(self._snapshot(), "json")

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write a "table", "json", "trace" or "html" report. By default .txt, .json, .trace.json or .html decides."""
        text = reports.render(self._snapshot(), format or reports.format_of(path))
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)

    def __str__(self) -> str:
        return self.table()


def profile(*, qnn: bool = False) -> Profile:
    """`with sm.profile() as p:` records allocations, registrations, runs and copies."""
    return Profile(qnn=qnn)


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
