"""`Profile`, as its user sees it. The recorder and the reports are imported with the first one."""

import functools
import os
from typing import TYPE_CHECKING, Self

from .. import _core, _fork
from . import events, journal
from .events import Copy, Event

if TYPE_CHECKING:
    from .recorder import Recorder, Temporary


@functools.cache
def _recorder_type() -> "type[Recorder]":
    with _fork.start_up_lock:
        from .recorder import Recorder

    return Recorder


class Profile(_core.ScopeBase, journal.Reader):
    """Records every thread of the process inside a `with` block, or one model as its tracer.

    With `qnn=True`, the backend's own profile events join in. With `libraries=True`, so do the arrays that numpy,
    torch and OpenCV make inside the block, and their copies into existing arrays.
    """

    def __init__(self, *, qnn: bool = False, libraries: bool = False) -> None:
        self._wants_backend_events = qnn
        self._recorder = _recorder_type()(libraries)

    if TYPE_CHECKING:

        def __enter__(self) -> Self: ...

    def _open(self) -> Self:
        self._recorder.start(self)
        return self

    _reopen = _open

    def _close(self) -> None:
        # Another thread may have entered again meanwhile.
        self._recorder.stop(self, lambda: self._is_open)

    def __call__(self, event: Event) -> None:
        with journal.state._lock:
            self._recorder.current().add([journal.record_of(event)])

    def _take(self, records: list[journal.Record]) -> None:
        if type(self).__call__ is Profile.__call__:
            self._recorder.tally.add(records)
            return
        # A subclass that overrides `__call__` hears of every event there.
        self._recorder.tally.add([record for record in records if record[0] in (journal.ARRAY, journal.ASSIGNMENT)])
        for record in records:
            for event in events.events_in(record):
                self(event)

    def _take_lineless(self, count: int, nbytes: int) -> None:
        self._recorder.tally.add_lineless(count, nbytes)

    def _urgent_from(self) -> int:
        return self._recorder.tally.remap_from if type(self).__call__ is Profile.__call__ else 0

    @property
    def copied_bytes(self) -> int:
        """Bytes that this library copied or converted. Measured."""
        return self._recorder.total(events.COPIED).nbytes

    @property
    def by_address_bytes(self) -> int:
        """Bytes handed to the backend by address, which a device would copy."""
        return self._recorder.total(events.BY_ADDRESS).nbytes

    @property
    def registered_bytes(self) -> int:
        """Bytes that the backend read or wrote in place."""
        return self._recorder.total(events.REGISTERED).nbytes

    @property
    def runs(self) -> int:
        return self._recorder.total("run").calls

    @property
    def registrations(self) -> int:
        return self._recorder.total("register").count

    @property
    def tensors(self) -> list[Copy]:
        """Every tensor at every line, on any route, most bytes first."""
        return self._recorder.tensors()

    @property
    def copies(self) -> list[Copy]:
        """Those of `tensors` that were copied or went by address."""
        return [row for row in self.tensors if row.route != events.REGISTERED]

    @property
    def temporaries(self) -> "list[Temporary]":
        """With `libraries=True`, the arrays made at each line, most bytes first."""
        return self._recorder.arrays(journal.ARRAY)

    @property
    def events(self) -> list[Event]:
        """The latest 10,000 events."""
        return [event for event, _ in self._recorder.timeline()]

    def table(self, top: int = 10) -> str:
        """For a terminal: the totals, then the `top` worst lines."""
        return self._recorder.table(top)

    def to_json(self) -> str:
        """The totals, lines, tensors, temporaries, memory samples and region map."""
        return self._recorder.to_json()

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write a "table", "json", "trace" or "html" report. By default .txt, .json, .trace.json or .html decides."""
        self._recorder.save(path, format)

    def __str__(self) -> str:
        return self.table()


def profile(*, qnn: bool = False, libraries: bool = False) -> Profile:
    """`with sm.profile() as p:` records allocations, registrations, runs and copies."""
    return Profile(qnn=qnn, libraries=libraries)
