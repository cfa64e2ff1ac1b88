"""Compiling at most once, and telling the profiler when it happens."""

import functools
from collections.abc import Callable
from typing import Any

from sharedmem import Event
from sharedmem import __version__ as VERSION
from sharedmem.runtime import events

from .._model.init_context import InitContext
from .._qnn.backend import Backend
from .._storage.blob import Blob
from .._storage.cache import cached


def reporting(make: Callable[[], Blob], backend: Backend, init: InitContext) -> Blob:
    start, binary = events.now(), make()
    duration, line = events.now() - start, events.user_line()
    events.emit(Event("compile", start, duration, binary.nbytes, *line, backend=backend.description), init.tracer)
    return binary


def compiled(make: Callable[[], Blob], key: list[Any] | None, backend: Backend, init: InitContext) -> Blob:
    """`key` covers what is compiled and how; the releases of QNN and of this library are added here."""
    compile_now = functools.partial(reporting, make, backend, init)
    return compile_now() if key is None else cached([*key, *backend.release, VERSION], compile_now)
