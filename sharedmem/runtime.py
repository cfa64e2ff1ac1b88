"""What a runtime, such as `qnn_exec`, needs of `sharedmem`. Applications need none of it."""

from ._core import PROVIDER_HEAP_PATH, CacheRoom, Lease, Pin, address_of, block_around, layout, retired_regions
from ._interop.torch_memory import hold_memory as hold_torch_memory
from ._interop.torch_memory import is_tensor as is_torch_tensor
from ._interop.views import as_numpy, resolve_dtype, view_of
from ._memory.conversion import cast_into, try_dequantize, try_quantize
from ._memory.manager import described_tensors
from ._memory.pins import is_dma_buf, lease_of, on_retirement
from ._memory.providers import NAMES as PROVIDERS
from ._memory.providers import Unavailable as ProviderUnavailable
from ._memory.providers import install as probe_provider
from ._os import system as _system
from ._profiling import events
from ._profiling.comparison import compare_reports, comparison_table, read_report
from ._profiling.reports import format_of as report_format_of
from ._text import columns, format_seconds, format_size, parse_size, printable

fastrpc_libraries = _system.fastrpc_libraries

__all__ = [
    "PROVIDERS",
    "PROVIDER_HEAP_PATH",
    "CacheRoom",
    "Lease",
    "Pin",
    "ProviderUnavailable",
    "address_of",
    "as_numpy",
    "block_around",
    "cast_into",
    "columns",
    "compare_reports",
    "comparison_table",
    "described_tensors",
    "events",
    "fastrpc_libraries",
    "format_seconds",
    "format_size",
    "hold_torch_memory",
    "is_dma_buf",
    "is_torch_tensor",
    "layout",
    "lease_of",
    "on_retirement",
    "parse_size",
    "printable",
    "probe_provider",
    "read_report",
    "report_format_of",
    "resolve_dtype",
    "retired_regions",
    "try_dequantize",
    "try_quantize",
    "view_of",
]
