"""What the `qnn-exec` command needs to examine a machine's providers, and to compare stored profiles."""

from ._core import PROVIDER_HEAP_PATH
from ._memory.pins import is_dma_buf
from ._memory.providers import PROVIDERS, ProviderUnavailable, probe_provider
from ._profiling.comparison import compare_reports, comparison_table, read_report
from ._profiling.reports import report_format_of

__all__ = [
    "PROVIDERS",
    "PROVIDER_HEAP_PATH",
    "ProviderUnavailable",
    "compare_reports",
    "comparison_table",
    "is_dma_buf",
    "probe_provider",
    "read_report",
    "report_format_of",
]
