"""Pickling. Ordinary pickles copy the bytes; multiprocessing passes a shareable buffer's fd.

A tensor or an arena pickles as its buffer plus a description, so only buffers are treated here.
Stored pickles name the `unpickle_` functions of this module: they must keep their names and arguments.
"""

import functools
import os
from typing import TYPE_CHECKING, Any

from . import _core
from ._profiling import events

if TYPE_CHECKING:
    from ._memory.arena import Arena, Placement
    from ._memory.buffer import Buffer, Tensor

VERSION = 1


class SharedRegion:
    """A region that may be given to other processes.

    Its buffers all refer to this one object, so a message carries the fd once however many it holds.
    """

    def __init__(self, lease: _core.Lease) -> None:
        self.lease = lease
        _teach_multiprocessing()


def _check(version: int) -> None:
    if version != VERSION:
        raise ValueError(f"this pickle has sharedmem format {version}, and this release reads {VERSION}: upgrade")


def reduce_by_copy(buffer: "Buffer") -> tuple[Any, ...]:
    with events.copying("pickle", buffer.nbytes, events.PICKLED):
        return unpickle_buffer, (VERSION, bytes(buffer), buffer.fd is None, buffer.shareable)


def unpickle_buffer(version: int, data: bytes, host: bool, shareable: bool) -> "Buffer":
    from ._memory.buffer import Buffer

    _check(version)
    with events.copying("unpickle", len(data), events.PICKLED):
        buffer = Buffer.host(len(data)) if host else Buffer(len(data), shareable=shareable)
        memoryview(buffer)[:] = data
    return buffer


def unpickle_tensor(version: int, buffer: "Buffer", shape: tuple[int, ...], dtype: Any) -> "Tensor":
    _check(version)
    return buffer.tensor(shape, dtype)


def unpickle_arena(version: int, buffer: "Buffer", placements: "dict[str, Placement]") -> "Arena":
    from ._memory.arena import Arena

    _check(version)
    return Arena._over(buffer, placements)


def _reduce_for_a_process(buffer: "Buffer") -> tuple[Any, ...]:
    if buffer._shared is None:
        return reduce_by_copy(buffer)
    return _slice_of_region, (buffer._shared, buffer.offset, buffer.nbytes)


def _reduce_region(region: SharedRegion) -> tuple[Any, ...]:
    from multiprocessing.reduction import DupFd

    return _receive_region, (DupFd(region.lease.fd), region.lease.readonly)


def _receive_region(ticket: Any, readonly: bool) -> "Buffer":
    from ._memory.buffer import Buffer

    try:
        fd = ticket.detach()
    except (OSError, EOFError) as error:
        raise ConnectionError(
            "cannot fetch a shareable buffer's fd from the process that sent it: "
            "that process must stay alive until the buffer has been received"
        ) from error
    try:
        return Buffer.from_fd(fd, readonly=readonly, shareable=True)
    finally:
        os.close(fd)


def _slice_of_region(whole: "Buffer", offset: int, nbytes: int) -> "Buffer":
    return whole[offset : offset + nbytes]


@functools.cache
def _teach_multiprocessing() -> None:
    # Done at the first shareable buffer, to keep multiprocessing out of `import sharedmem`.
    from multiprocessing.reduction import ForkingPickler

    from ._memory.buffer import Buffer

    ForkingPickler.register(Buffer, _reduce_for_a_process)
    ForkingPickler.register(SharedRegion, _reduce_region)
