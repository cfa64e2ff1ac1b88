"""The interface for an inference runtime, such as `qnn_exec`. Applications need none of it.

To register memory with a device:
    `block_around` and `lease_of` give a `Lease` on an array's memory, and `address_of` its address. A `Pin` keeps
    that region mapped while it is registered. `on_retirement` and `retired_regions` say when to deregister it.
    `described_tensors` lists what to register ahead of a run, and an `ExtraCache` keeps freed outputs registered.
    `fastrpc_libraries` names the driver's library, which the runtime must share with the pool.

To read arguments:
    `view_of`, `as_numpy`, `resolve_dtype`, `layout`, `overlaps_itself`, `is_torch_tensor` and `hold_torch_memory`.

To copy what cannot be used in place:
    `cast_into`, `try_quantize` and `try_dequantize`.

To tell profiles and `no_copies` what happened:
    `events`.
"""

from typing import TYPE_CHECKING

from ._core import ExtraCache, Lease, Pin, address_of, block_around, layout, retired_regions
from ._interop.torch_memory import hold_torch_memory, is_torch_tensor
from ._interop.views import as_numpy, overlaps_itself, resolve_dtype, view_of
from ._memory.conversion import cast_into, try_dequantize, try_quantize
from ._memory.manager import described_tensors
from ._memory.pins import lease_of, on_retirement
from ._os import system as _system
from ._profiling import events
from ._text import columns, format_seconds, format_size, parse_size, printable  # noqa: F401  Released here.

fastrpc_libraries = _system.fastrpc_libraries

__all__ = [
    "ExtraCache",
    "Lease",
    "Pin",
    "address_of",
    "as_numpy",
    "block_around",
    "cast_into",
    "described_tensors",
    "events",
    "fastrpc_libraries",
    "hold_torch_memory",
    "is_torch_tensor",
    "layout",
    "lease_of",
    "on_retirement",
    "overlaps_itself",
    "resolve_dtype",
    "retired_regions",
    "try_dequantize",
    "try_quantize",
    "view_of",
]

# Release 0.2.0 had these names here too. They are imported on demand, since a run needs none of them.
_DIAGNOSTICS = (
    *("PROVIDERS", "PROVIDER_HEAP_PATH", "ProviderUnavailable", "is_dma_buf", "probe_provider"),
    *("compare_reports", "comparison_table", "read_report", "report_format_of"),
)

if not TYPE_CHECKING:
    CacheRoom = ExtraCache

    def __getattr__(name: str) -> object:
        if name in _DIAGNOSTICS:
            from . import _diagnostics

            return getattr(_diagnostics, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
