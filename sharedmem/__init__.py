"""Arrays in memory that a Qualcomm NPU reads and writes in place.

A dtype is anything that numpy takes, a torch dtype, or "bfloat16". An array is a numpy array, a torch tensor, or any
CPU object with DLPack or the buffer protocol. A view of shared memory keeps it alive, whichever library made the view.

A bad argument or a closed buffer is a `ValueError` or a `TypeError`. Memory that the limit or the provider refuses, or
for which no file descriptor is left, is a `MemoryError`.
"""

from . import _core, _exports, _pickling
from ._context_manager import ContextManager
from ._core import empty, zeros
from ._frames.camera import Camera
from ._frames.conversion import convert_frame
from ._frames.frame import Frame, offer_gst_pool
from ._frames.placement import Placement
from ._ipc.processes import register_reducers as _register_reducers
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
from ._profiling.events import CopyError, Event, no_copies
from ._profiling.profiles import Profile, profile
from ._profiling.totals import Copy, ProfiledLine, Temporary

__version__ = "0.3.0"

__all__ = [
    "Arena",
    "Buffer",
    "Camera",
    "ContextManager",
    "Copy",
    "CopyError",
    "CustomMemTensorInfo",
    "Event",
    "Frame",
    "Location",
    "Placement",
    "Profile",
    "ProfiledLine",
    "SharedBuffer",
    "Stats",
    "Temporary",
    "Tensor",
    "asarray",
    "configure",
    "convert",
    "convert_frame",
    "debug_report",
    "empty",
    "empty_like",
    "is_shared",
    "locate",
    "no_copies",
    "numpy_allocator",
    "offer_gst_pool",
    "profile",
    "recv",
    "send",
    "stats",
    "torch_allocator",
    "trim",
    "zeros",
]

_FORMER_MODULES = ("_arena", "_arrays", "_buffer", "_events", "_manager", "_pool", "_profile", "_profiling.recorder")
_exports.publish(__name__, _FORMER_MODULES)

# The lower layers cannot import the higher ones that complete them.
_core.set_hooks(hooks)
_pickling.install()
_SharedRegion.on_creation.append(_register_reducers)
