"""Plain numpy arrays in shared memory, and finding out where an array lies."""

import math
import time
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._context_manager import ContextManager
from .._interop.torch_allocator import install as hook_torch
from .._interop.views import as_numpy, peek, resolve_dtype, view_of
from .._profiling import events
from . import settings
from .arena import Arena
from .conversion import cast_into


class Location(NamedTuple):
    """Where a view of shared memory lies.

    Attributes:
        fd: The file descriptor of the region around it. Do not close it. Other arrays may share the region, and a
            device that ignores `offset`, as V4L2 does, overwrites them.
        offset: Where its lowest byte lies in that file descriptor.
        nbytes: The span from its lowest byte to its highest, with any gaps between strided items.
        region_nbytes: The size of the whole region.
    """

    fd: int
    offset: int
    nbytes: int
    region_nbytes: int


def locate(obj: Any) -> Location | None:
    """Return where an array, buffer or arena lies in shared memory, or None if it does not."""
    if not isinstance(obj, np.ndarray):
        try:
            obj = peek(obj.buffer if isinstance(obj, Arena) else obj)
        except (TypeError, ValueError, BufferError, RuntimeError):
            return None  # On another device, closed, or not exportable.
    found = None if obj is None else _core.locate(obj)
    return None if found is None else Location(*found)


def is_shared(obj: Any) -> bool:
    """Return whether an array, buffer or arena lies in shared memory, whichever library made the view."""
    return locate(obj) is not None


def empty_like(obj: Any, dtype: Any = None) -> np.ndarray:
    """Return a new C-contiguous shared array with the shape of `obj`, and its dtype unless one is given."""
    model = obj if isinstance(obj, np.ndarray) else as_numpy(obj)
    return _core.empty(model.shape, model.dtype if dtype is None else dtype)


def asarray(obj: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    """Return `obj` as a shared numpy array: a view if it is shared and has the dtype, or else a C-contiguous copy.

    Args:
        obj: An array, or anything that `np.asarray` takes.
        dtype: The dtype of the result. By default it is that of `obj`.
        copy: True always copies. False raises `CopyError` instead of copying.
    """
    wanted = None if dtype is None else resolve_dtype(dtype)
    source = peek(obj)
    if source is None:
        source, reason = np.asarray(obj, wanted), events.ORDINARY
    elif wanted is not None and wanted != source.dtype:
        reason = events.DTYPE
    elif _core.locate(source) is None:
        reason = events.ORDINARY
    elif copy:
        reason = events.REQUESTED
    else:
        return source if (held := view_of(obj)) is None else held

    shape, wanted, nbytes = _core.layout(source.shape, source.dtype if wanted is None else wanted)
    if copy is not None and not copy:
        raise events.copy_error("the argument of asarray", nbytes, reason)
    with events.copying("asarray", nbytes, reason):
        result = _core.empty(shape, wanted)
        cast_into(result, source)
    return result


class _NumpyAllocator(ContextManager[None]):
    _previous: object = None

    def _open(self) -> None:
        settings.start()
        self._previous = _core.get_numpy_handler()
        _core.set_numpy_handler(_core.numpy_handler)

    def _close(self) -> None:
        if self._previous is not None:
            _core.set_numpy_handler(self._previous)
        self._previous = None


def numpy_allocator() -> ContextManager[None]:
    """Return a context manager inside which numpy makes its own arrays in shared memory.

    The setting belongs to the thread or asyncio task. The arrays stay valid after the block.
    """
    return _NumpyAllocator()


class _TorchAllocator(ContextManager[None]):
    _budget_read_at = -math.inf

    def __init__(self) -> None:
        self._block = _core.TorchBlock()

    def _open(self) -> None:
        hook_torch()
        # Among other threads the hook cannot stop to read the free memory, so it starts from a recent reading.
        if (now := time.monotonic()) - _TorchAllocator._budget_read_at > 1:
            settings.prepare_growth(0, after_failure=True)
            _TorchAllocator._budget_read_at = now
        self._block.open()

    def _close(self) -> None:
        self._block.close()


def torch_allocator() -> ContextManager[None]:
    """Return a context manager inside which torch makes its CPU tensors in shared memory.

    The setting belongs to the thread. The tensors stay valid after the block. If the pool refuses memory, the torch
    operation raises a `RuntimeError` with the reason.

    torch has no public hook for this, so entering the block raises a `RuntimeError`, and changes nothing, if its
    allocator is not laid out as expected. On Windows it raises `NotImplementedError`.
    """
    return _TorchAllocator()
