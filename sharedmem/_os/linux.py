"""Linux: memory is an fd, which crosses a Unix socket, and cgroups limit it."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

assert sys.platform != "win32"

# Best first.
PROVIDERS = ("rpcmem", "dma_heap", "memfd")
HOST_PROVIDER_CALL = "memfd_create"
NOT_ADOPTABLE = "is neither a dma-buf nor a memfd"

# The files that hold a cgroup's limit and usage, and the entry of memory.stat that it can reclaim.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")

register_at_fork = os.register_at_fork
close_handle = os.close


def require(feature: str) -> None:
    """Raise NotImplementedError for a feature that this system lacks. Linux has them all."""


def fastrpc_libraries() -> list[str]:
    """Return the names by which to load the NPU driver's library, best first."""
    return ["libcdsprpc.so.1", "libcdsprpc.so"]


def load_for_good(file: str) -> Any:
    import ctypes

    return ctypes.CDLL(file, os.RTLD_NOW | os.RTLD_NODELETE)


def _read(*path: str) -> str:
    with open(os.path.join(*path)) as file:
        return file.read()


def available_memory() -> int:
    """Return the bytes that the system can still give.

    psutil reads the same line, but importing it would add 20 to 30 ms to the first allocation or load.
    """
    if stated := re.search(r"MemAvailable: *([1-9]\d*) kB", _read("/proc/meminfo")):
        return int(stated[1]) * 1024
    import psutil  # It has an estimate for kernels that give none.

    return psutil.virtual_memory().available


def _headroom_of(group: str, limit_file: str, usage_file: str, reclaimable: str) -> Iterator[int]:
    try:
        limit = int(_read(group, limit_file))
        usage = int(_read(group, usage_file))
        figures = dict(line.split() for line in _read(group, "memory.stat").splitlines())
        yield max(0, limit - usage + int(figures.get(reclaimable, 0)))
    except (OSError, ValueError):
        return  # No such controller here, or a limit of "max".


def headrooms(root: str = "/") -> Iterator[int]:
    """Yield what is left under each memory limit of this process's cgroup and its ancestors."""
    try:
        memberships = _read(root, "proc/self/cgroup").splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = os.path.join(root, "sys/fs/cgroup", "memory" if controllers else "")
        names = list(filter(None, path.split("/")))
        for depth in range(len(names), -1, -1):
            yield from _headroom_of(os.path.join(mount, *names[:depth]), *(_CGROUP_V1 if controllers else _CGROUP_V2))


def inherit(fd: int) -> Any:
    """Let the process that is being started inherit an fd. There, `detach()` of the result returns it."""
    from multiprocessing import reduction

    return reduction.DupFd(fd)


def watch_pipe(writer: Any) -> Callable[[], bool]:
    """Return a function that says whether some of what was written to this pipe has yet to be read."""
    import fcntl
    import termios

    return lambda: any(fcntl.ioctl(writer, termios.FIONREAD, bytes(4)))
