"""Choosing where memory comes from."""

import errno
import functools
import os
from collections.abc import Sequence

from .. import _core

NAMES = ("rpcmem", "dma_heap", "memfd")

# rpcmem_init and rpcmem_deinit are left out on purpose: init forgets every live buffer in the process.
_RPCMEM_DECLARATIONS = """
void *rpcmem_alloc(int, unsigned, int);
void *rpcmem_alloc2(int, unsigned, size_t);
void rpcmem_free(void *);
int rpcmem_to_fd(void *);
"""
_RPCMEM_FUNCTIONS = ("rpcmem_alloc", "rpcmem_alloc2", "rpcmem_free", "rpcmem_to_fd")


class Unavailable(Exception):
    pass


@functools.cache
def _open_rpcmem(file: str) -> list[int]:
    import cffi

    ffi = cffi.FFI()
    ffi.cdef(_RPCMEM_DECLARATIONS)
    # Never unloaded: a DLPack deleter may free a buffer after the interpreter has gone.
    library = ffi.dlopen(file, os.RTLD_NOW | os.RTLD_NODELETE)
    addresses = []
    for name in _RPCMEM_FUNCTIONS:
        function = getattr(library, name, None)
        if function is None and name != "rpcmem_alloc2":
            raise Unavailable(f"{file} has no {name}")
        addresses.append(0 if function is None else int(ffi.cast("uintptr_t", function)))
    return addresses


def _rpcmem_functions() -> list[int]:
    import ctypes

    chosen = os.environ.get("SHAREDMEM_LIBCDSPRPC")
    failures = []
    for file in [chosen] if chosen else ["libcdsprpc.so.1", "libcdsprpc.so"]:
        try:
            # cffi answers a missing library by starting ldconfig and gcc to look for it.
            ctypes.CDLL(file)
            return _open_rpcmem(file)
        except (OSError, Unavailable) as error:
            failures.append(str(error))
    raise Unavailable("; ".join(failures))


def install(name: str) -> None:
    if name == "rpcmem":
        error = _core.set_provider(name, *_rpcmem_functions())
        subject = "libcdsprpc loads, but " + ("gives no fd" if error == errno.EBADF else "cannot allocate")
    elif name == "dma_heap":
        error, subject = _core.set_provider(name), _core.PROVIDER_HEAP_PATH
    else:
        error, subject = _core.set_provider(name), "memfd_create"
    if error:
        raise Unavailable(f"{subject}: {os.strerror(error)}")


def install_first(names: Sequence[str]) -> None:
    """Install the first of these providers that really allocates."""
    tried = []
    for name in names:
        if name not in NAMES:
            raise ValueError(f"unknown provider {name!r}: choose one of {', '.join(NAMES)}")
        try:
            install(name)
        except Unavailable as reason:
            tried.append(f"{name} ({reason})")
        else:
            return
    raise MemoryError(f"no provider can allocate shared memory. Tried {', '.join(tried)}. See `qnn-exec doctor`")
