"""Arrays in memory that a Qualcomm NPU reads and writes in place."""

import sys

from . import _core, _pickling
from ._core import empty, zeros
from ._ipc.processes import teach_multiprocessing as _teach_multiprocessing
from ._ipc.sockets import recv, send
from ._memory import hooks
from ._memory.arena import Arena
from ._memory.arrays import Location, asarray, empty_like, is_shared, locate, numpy_allocator, torch_allocator
from ._memory.buffer import Buffer, Tensor
from ._memory.buffer import SharedRegion as _SharedRegion
from ._memory.conversion import convert
from ._memory.manager import CustomMemTensorInfo, SharedBuffer
from ._memory.settings import Stats, configure, stats, trim
from ._profiling.debug_mode import debug_report
from ._profiling.events import Copy, CopyError, Event, no_copies
from ._profiling.profiles import Profile, profile

__version__ = "0.3.0"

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
    "convert",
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
    "torch_allocator",
    "trim",
    "zeros",
]

# The lower layers cannot import the higher ones that complete them.
_core.set_hooks(hooks)
_pickling.install(sys.modules[__name__])
_SharedRegion.on_creation.append(_teach_multiprocessing)
