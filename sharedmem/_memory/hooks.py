"""What the C core calls, by name, when it leaves its hot path."""

import errno
import os
from typing import NoReturn

from .. import _core
from .._interop.views import resolve_dtype as resolve_dtype
from .._profiling import debug_mode, events
from .._profiling.debug_mode import number_of_this_site as number_of_this_site
from .._text import format_size
from . import pins, settings
from .buffer import Tensor


def before_growth(nbytes: int, earlier_error: int) -> None:
    if earlier_error:
        settings.trim()
    settings.prepare_growth(nbytes, after_failure=bool(earlier_error))


def refuse(nbytes: int, error: int) -> NoReturn:
    now = settings.snapshot()
    if error == _core.POOL_OVER_BUDGET:
        cause = (
            f"that is over the limit of {now.limit} bytes ({format_size(now.limit)}). "
            "Free some arrays, or raise it with sm.configure(limit=...) or SHAREDMEM_LIMIT"
        )
    elif error in (errno.EMFILE, errno.ENFILE):
        cause = (
            "the process is out of file descriptors, and each large or shareable buffer takes one. "
            "Raise `ulimit -n`, or put tensors together in an sm.Arena"
        )
    elif error == errno.EOVERFLOW:
        cause = "rpcmem cannot make a region of 2 GiB or more. Split the array"
    else:
        cause = f"{now.provider} refused ({os.strerror(error)})"
    raise MemoryError(
        f"cannot allocate {nbytes} bytes ({format_size(nbytes)}) of shared memory: {cause}. "
        f"In use: {format_size(now.in_use_bytes)} in {now.live_buffers} buffers; "
        f"reserved: {format_size(now.reserved_bytes)} in {now.regions} regions"
    )


def notify() -> None:
    pins.release_retired(wait=False)
    debug_mode.report_damage()


def copy_tensor(tensor: Tensor) -> Tensor:
    with events.copying("__dlpack__", tensor.nbytes, events.REQUESTED):
        duplicate = Tensor(tensor.shape, tensor.dtype)
        duplicate.numpy()[...] = tensor.numpy()
    return duplicate
