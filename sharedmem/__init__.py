"""Arrays in memory that a Qualcomm NPU reads and writes in place."""

from . import _core, _hooks
from ._arena import Arena
from ._arrays import Location, asarray, empty_like, is_shared, locate, numpy_allocator
from ._buffer import Buffer, Tensor
from ._core import empty, zeros
from ._debug import debug_report
from ._events import CopyError, Event, no_copies
from ._manager import CustomMemTensorInfo, SharedBuffer
from ._pool import Stats, configure, stats, trim
from ._profile import Copy, Profile, profile
from ._sockets import recv, send

_core.set_hooks(_hooks)

__all__ = [
    "Arena",
    "Buffer",
    "Copy",
    "CopyError",
    "CustomMemTensorInfo",
    "Event",
    "Location",
    "Profile",
    "SharedBuffer",
    "Stats",
    "Tensor",
    "asarray",
    "configure",
    "debug_report",
    "empty",
    "empty_like",
    "is_shared",
    "locate",
    "no_copies",
    "numpy_allocator",
    "profile",
    "recv",
    "send",
    "stats",
    "trim",
    "zeros",
]
