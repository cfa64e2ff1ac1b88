"""What open profiles have yet to add up.

A run must not pay for a profile's sums. So the C core only appends a record to one list, and the open profiles
take that list in batches, and whenever one of them is read.
"""

import contextvars
import sys
from _thread import get_native_id
from typing import Any

from .. import _core, _fork

Line = tuple[str, int]
# kind, start, duration, line, thread, detail, bytes in use, bytes reserved. The detail of each kind is:
#   RUN: (graph, backend, tensors)     ALLOCATION: bytes     ARRAY, ASSIGNMENT: (library, bytes)     EVENT: an Event
Record = tuple[int, int, int, Line, int, Any, int, int]
RUN, ALLOCATION, EVENT = _core.RECORD_RUN, _core.RECORD_ALLOCATION, _core.RECORD_EVENT
ARRAY, ASSIGNMENT = _core.RECORD_ARRAY, _core.RECORD_ASSIGNMENT


class Reader:
    """The journal's side of a profile."""

    _wants_backend_events = False

    def _take(self, records: list[Record]) -> None:
        raise NotImplementedError

    def _take_lineless(self, count: int, nbytes: int) -> None:
        """Tensors that torch made where no line could be asked for."""
        raise NotImplementedError

    def _urgent_from(self) -> int:
        """The bytes in use from which it wants its records at once."""
        raise NotImplementedError


class _State(_fork.Guarded):
    numbers_sites = False


# Its lock also guards every profile's sums.
state = _State()
backlog: list[Record] = []
readers: list[Reader] = []
# Not empty while anything listens or forbids copies. Hot paths test this one list and nothing else.
watchers: list[object] = []
# Work handed to another thread keeps the line that asked for it.
handed_over_from: contextvars.ContextVar[Line | None] = contextvars.ContextVar("sharedmem_line", default=None)


def record_of(event: Any) -> Record:
    _, in_use, _, reserved, *_ = _core.counters()
    line, thread = (event.filename, event.lineno), get_native_id()
    return EVENT, event.start_ns, event.duration_ns, line, thread, event, in_use, reserved


def catch_up() -> None:
    with state._lock:
        # Other threads append without the lock.
        count = len(backlog)
        batch, backlog[:count] = backlog[:count], []
        for reader in tuple(readers) if batch else ():
            reader._take(batch)
        _tell_the_core()


def _tell_the_core() -> None:
    urgent_from = min((reader._urgent_from() for reader in readers), default=sys.maxsize)
    _core.set_recording(bool(readers), state.numbers_sites, urgent_from)


def set_member(members: list[Any], member: object, is_in: bool) -> None:
    if is_in and member not in members:
        members.append(member)
    elif not is_in and member in members:
        members.remove(member)


def set_reading(reader: Reader, is_reading: bool) -> None:
    """Safe to repeat after an interrupt."""
    with state._lock:
        catch_up()
        set_member(readers, reader, is_reading)
        set_member(watchers, reader, is_reading)
        _tell_the_core()


def number_allocation_sites(wanted: bool) -> None:
    with state._lock:
        state.numbers_sites = wanted
        _tell_the_core()
