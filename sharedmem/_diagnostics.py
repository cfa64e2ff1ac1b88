"""What the `qnn-exec` command needs to examine a machine's providers, and to compare stored profiles."""

from ._core import PROVIDER_HEAP_PATH as PROVIDER_HEAP_PATH
from ._memory.pins import is_dma_buf as is_dma_buf
from ._memory.providers import PROVIDERS as PROVIDERS
from ._memory.providers import ProviderUnavailable as ProviderUnavailable
from ._memory.providers import probe_provider as probe_provider
from ._profiling.comparison import compare_reports as compare_reports
from ._profiling.comparison import comparison_table as comparison_table
from ._profiling.comparison import read_report as read_report
from ._profiling.reports import report_format_of as report_format_of
