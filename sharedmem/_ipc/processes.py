"""Passing a shareable buffer through `multiprocessing`, as its fd.

A queue or pipe carries only an id. The receiver sends that to a thread of the sender, which answers with the fd.
"""

import functools
import os
import time
from typing import Any

from .. import _fork, _pickling
from .._memory.buffer import Buffer, SharedRegion
from .._os import system

# How long a pool's worker outlives the reading of its last result, for fds that nobody may ever fetch.
_GRACE_SECONDS = 5.0
_POOL_WORKERS = ("multiprocessing.pool", "concurrent.futures.process")

# One entry for each fd that has yet to be fetched. Holding the lease keeps the region in `stats()` and in the budget.
_unfetched: dict[object, SharedRegion] = {}
_fork.in_child(_unfetched.clear)


def _reduce_buffer(buffer: Buffer) -> tuple[Any, ...]:
    if buffer._shared is None:
        return _pickling.reduce_buffer(buffer)
    return _slice_of_region, (buffer._shared, buffer.offset, buffer.nbytes)


def _reduce_region(region: SharedRegion) -> tuple[Any, ...]:
    from multiprocessing import context

    if region.lease.fd_is_opaque:
        raise NotImplementedError(
            "on Windows, the NPU driver's memory cannot be passed to another process. Leave out shareable=True to "
            'send a copy, or use sm.configure(provider="section"), whose memory the NPU cannot map'
        )
    try:
        # A process that is being started inherits the fd, and need not fetch it.
        is_argument = context.get_spawning_popen() is not None
        source = system.inherit(region.lease.fd) if is_argument else _offer_fd(region)
    except AttributeError as error:
        raise RuntimeError(
            f"cannot pass shareable memory through this Python's multiprocessing, whose internals differ: {error}. "
            "Use sm.send, or leave out shareable=True to send a copy"
        ) from error
    return _receive_region, (source, region.lease.readonly)


class _RemoteFd:
    """An fd that the receiver fetches. `resource_sharer.DupFd` would keep the memory without the pool's knowledge."""

    def __init__(self, identity: object) -> None:
        self._identity = identity

    def detach(self) -> int:
        from multiprocessing import reduction, resource_sharer

        sharer = resource_sharer._resource_sharer  # type: ignore[attr-defined]
        with sharer.get_connection(self._identity) as connection:
            return int(reduction.recv_handle(connection))


def _offer_fd(region: SharedRegion) -> _RemoteFd:
    from multiprocessing import reduction, resource_sharer

    # Looked up now, since the thread that calls `send` could only log an error.
    send_handle, register = reduction.send_handle, resource_sharer._resource_sharer.register  # type: ignore[attr-defined]

    def send(connection: Any, pid: int) -> None:
        send_handle(connection, _unfetched[send].lease.fd, pid)

    _delay_exit_of(os.getpid())
    _unfetched[send] = region
    return _RemoteFd(register(send, functools.partial(_unfetched.pop, send, None)))


@functools.cache
def _delay_exit_of(pid: int) -> None:
    """Keep a pool's worker alive until its fds are fetched: a `Pool` hangs on a result that it cannot unpickle."""
    from multiprocessing import current_process, parent_process, util

    worker: Any = current_process()
    if parent_process() is not None and getattr(worker._target, "__module__", None) in _POOL_WORKERS:
        # It must run before the finalizer that removes the socket, whose priority is 0.
        util.Finalize(None, _wait_for_receivers, (worker._args[1]._writer,), exitpriority=1)


def _wait_for_receivers(results: Any) -> None:
    from multiprocessing import parent_process

    is_unread = system.watch_pipe(results)
    parent, deadline = parent_process(), time.monotonic() + _GRACE_SECONDS
    while _unfetched and parent is not None and parent.is_alive() and time.monotonic() < deadline:
        if is_unread():
            deadline = time.monotonic() + _GRACE_SECONDS
        time.sleep(0.002)


def _receive_region(source: Any, readonly: bool) -> Buffer:
    try:
        fd = source.detach()
    except (OSError, EOFError) as error:
        raise ConnectionError(
            "cannot fetch a shareable buffer's fd from the process that sent it: "
            "that process must stay alive until the buffer has been received"
        ) from error
    try:
        return Buffer.from_fd(fd, readonly=readonly, shareable=True)
    finally:
        system.close_handle(fd)


def _slice_of_region(whole: Buffer, offset: int, nbytes: int) -> Buffer:
    return whole[offset : offset + nbytes]


@functools.cache
def register_reducers() -> None:
    """Have multiprocessing send fds. This waits for the first shareable buffer, to keep the import short."""
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(Buffer, _reduce_buffer)
    ForkingPickler.register(SharedRegion, _reduce_region)
