"""Choosing where memory comes from."""

import errno
import os
from collections.abc import Sequence

from .. import _core
from .._os import system

PROVIDERS = system.PROVIDERS

# rpcmem_init and rpcmem_deinit are left out on purpose: init forgets every live buffer in the process.
_RPCMEM_FUNCTIONS = ("rpcmem_alloc", "rpcmem_alloc2", "rpcmem_free", "rpcmem_to_fd")


class ProviderUnavailable(Exception):
    """A provider cannot allocate on this machine. The message says why."""


def _open_rpcmem(file: str) -> list[int]:
    import ctypes

    # Never unloaded: a DLPack deleter may free a buffer after the interpreter has gone.
    library, addresses = system.load_for_good(file), []
    for name in _RPCMEM_FUNCTIONS:
        function = getattr(library, name, None)
        if function is None and name != "rpcmem_alloc2":
            raise ProviderUnavailable(f"{file} has no {name}")
        addresses.append(0 if function is None else ctypes.c_size_t.from_buffer(function).value)
    return addresses


def _rpcmem_functions() -> list[int]:
    try:
        files = [chosen] if (chosen := os.environ.get("SHAREDMEM_LIBCDSPRPC")) else system.fastrpc_libraries()
    except OSError as error:
        raise ProviderUnavailable(error) from None
    failures = []
    for file in files:
        try:
            return _open_rpcmem(file)
        except (OSError, ProviderUnavailable) as error:
            failures.append(str(error))
    raise ProviderUnavailable("; ".join(failures))


def probe_provider(name: str) -> None:
    """Make this provider the current one if it really allocates, or raise `ProviderUnavailable`."""
    if name == "rpcmem":
        error = _core.set_provider(name, *_rpcmem_functions())
        subject = "libcdsprpc loads, but " + ("gives no fd" if error == errno.EBADF else "cannot allocate")
    else:
        error = _core.set_provider(name)
        subject = _core.PROVIDER_HEAP_PATH if name == "dma_heap" else system.HOST_PROVIDER_CALL
    if error:
        raise ProviderUnavailable(f"{subject}: {os.strerror(error)}")


def install_first(names: Sequence[str]) -> None:
    """Install the first of these providers that really allocates."""
    tried = []
    for name in names:
        if name not in PROVIDERS:
            system.require(name)
            raise ValueError(f"unknown provider {name!r}: choose one of {', '.join(PROVIDERS)}")
        try:
            return probe_provider(name)
        except ProviderUnavailable as reason:
            tried.append(f"{name} ({reason})")
    raise MemoryError(f"no provider can allocate shared memory. Tried {', '.join(tried)}. See `qnn-exec doctor`")
