"""What a runtime needs in order to register memory: the block behind an array, and notice of retired regions."""

from collections.abc import Callable

import numpy as np

from .. import _core
from .._interop.views import peek

_listeners: list[Callable[[bool], object]] = []


def on_retirement(listener: Callable[[bool], object]) -> None:
    """Have `listener(wait)` called when it should drop its pins of `retired_regions()`.

    With `wait=False` it runs inside a deallocator and must not block. With `wait=True` memory is needed now,
    and this library holds no lock.
    """
    _listeners.append(listener)


def release_retired(wait: bool) -> None:
    for listener in _listeners if _core.retired_regions() else ():
        listener(wait)


def lease_of(array: np.ndarray, what: object) -> _core.Lease | None:
    """Return a lease on exactly a contiguous array's bytes, or None if it is ordinary memory."""
    block = _core.block_around(array, what)
    return None if block is None else block.slice(_core.address_of(array) - block.address, array.nbytes)


def is_dma_buf(obj: object) -> bool:
    """Return whether an array or buffer lies in a dma-buf, the only kind of memory that a device maps."""
    view = peek(obj)
    block = None if view is None else _core.lease_at(_core.address_of(view))
    return block is not None and block.is_dma_buf
