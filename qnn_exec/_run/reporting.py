"""A model's events. Listeners are the user's code, so they hear of them only once the gate is open again."""

import collections

from sharedmem import Event
from sharedmem.runtime import events


class Reporter:
    def __init__(self, backend: str, tracer: events.Listener | None) -> None:
        self.backend, self.tracer = backend, tracer
        self._unsent: collections.deque[Event] = collections.deque()

    @property
    def has_listeners(self) -> bool:
        return bool(self.tracer is not None or events.listeners)

    def record(self, kind: str, start_ns: int, nbytes: int, count: int, name: str = "") -> None:
        if self.has_listeners:
            duration, line = events.now() - start_ns, events.user_line()
            self._unsent.append(Event(kind, start_ns, duration, nbytes, *line, name, count=count, backend=self.backend))

    def send(self) -> None:
        """Call without the gate."""
        while self._unsent:
            try:
                event = self._unsent.popleft()
            except IndexError:
                return  # Another thread took the last one.
            events.emit(event, self.tracer)
