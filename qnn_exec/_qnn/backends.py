"""The backends of this process, each started once and kept until exit."""

import atexit

from .. import _core
from .._storage.atomic import PathLike
from . import abi, libraries
from .backend import Backend

_started: dict[str, Backend] = {}


def _started_backend(path: str) -> Backend:
    if path not in _started:
        api = libraries.interface(path, "backend_interface", "QnnInterface_getProviders")
        kind = Backend
        if api.backend_id == abi.HTP_BACKEND_ID and libraries.is_emulator(path):
            from .emulator import Emulator as kind
        # Listed before it makes any handle, so that an interrupted start is finished by the next.
        _started[path] = kind(path, api)
    _started[path].start()
    return _started[path]


def get(backend: PathLike) -> Backend:
    path = libraries.find_backend(backend)
    # Before the lock, which a forked child may have inherited held.
    libraries.refuse_if_forked()
    return _core.library_lock.call(_started_backend, path)


def _close_contexts() -> None:
    for binary in [binary for backend in _started.values() for binary in backend.binaries]:
        binary.lock.call(binary.close)


@atexit.register
def _shut_down() -> None:
    if _core.claim_qnn():
        _core.shut_down(_close_contexts)
        while _started:
            _started.popitem()[1].stop()
