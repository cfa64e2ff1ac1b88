"""The pool's settings and counters."""

import dataclasses
import os
import threading

from .. import _core
from .._profiling import debug_mode
from .._text import parse_size
from . import budget, pins, providers

# Reading the free memory costs about as much as mapping a small chunk, so small growth shares one reading.
_GROWTH_BETWEEN_READINGS = 16 << 20


@dataclasses.dataclass(frozen=True)
class Stats:
    """The pool at one moment. Adopted, host and inherited memory is not counted."""

    provider: str
    live_buffers: int
    in_use_bytes: int
    peak_bytes: int
    reserved_bytes: int
    cached_bytes: int
    regions: int
    limit: int


class _Settings:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.provider = ""
        self.limit_is_fixed = False
        self.reserved_at_reading = 0


_settings = _Settings()
# A fork waits for start-up to finish: a child would wait for ever for the imports that it makes.
os.register_at_fork(
    before=_settings.lock.acquire, after_in_parent=_settings.lock.release, after_in_child=_settings.lock.release
)


def configure(*, provider: str | None = None, limit: int | str | None = None, debug: bool | None = None) -> None:
    """Set the provider, the budget in bytes, or debug mode, for allocations from now on.

    What is not given stays as it is, or at first use comes from SHAREDMEM_PROVIDER, SHAREDMEM_LIMIT and
    SHAREDMEM_DEBUG. "auto" restores the default provider or limit. If the call fails, nothing changes.
    """
    with _settings.lock:
        if not _settings.provider:
            if provider is None:
                provider = os.environ.get("SHAREDMEM_PROVIDER", "").strip().lower() or "auto"
            if limit is None:
                limit = os.environ.get("SHAREDMEM_LIMIT", "").strip() or "auto"
            if debug is None:
                debug = os.environ.get("SHAREDMEM_DEBUG", "").strip().lower() not in ("", "0", "false", "no", "off")
        fixed = None if limit is None or limit == "auto" else parse_size(limit, "the limit (SHAREDMEM_LIMIT)")
        if provider is not None and (provider != _settings.provider or not provider):
            _settings.provider = providers.install_first(providers.NAMES if provider == "auto" else [provider])
        if debug is not None:
            debug_mode.enable(bool(debug))
        if fixed is not None:
            _core.set_limit(fixed)
        if limit is not None:
            _settings.limit_is_fixed = fixed is not None
            _follow_free_memory()
    _core.attend()


def start() -> None:
    with _settings.lock:
        if not _settings.provider:
            configure()


def snapshot() -> Stats:
    """The counters as they stand, without starting the pool."""
    return Stats(_settings.provider, *_core.counters())


def _follow_free_memory() -> None:
    if _settings.limit_is_fixed:
        return
    _settings.reserved_at_reading = snapshot().reserved_bytes
    try:
        _core.set_limit(budget.default_limit(_settings.reserved_at_reading))
    except OSError:
        # Out of fds, most likely. The last reading stands, and the allocation reports the cause.
        if not snapshot().limit:
            raise


def prepare_growth(nbytes: int, after_failure: bool) -> None:
    start()
    with _settings.lock:
        reserved = snapshot().reserved_bytes
        _settings.reserved_at_reading = min(_settings.reserved_at_reading, reserved)
        if after_failure or reserved + nbytes - _settings.reserved_at_reading >= _GROWTH_BETWEEN_READINGS:
            _follow_free_memory()


def stats() -> Stats:
    """The pool's provider, counters and limit."""
    start()
    _core.attend()
    return snapshot()


def trim() -> int:
    """Give every empty region back to the system. Returns the bytes released."""
    before = snapshot().reserved_bytes
    _core.trim()
    pins.release_retired(wait=True)
    return max(0, before - snapshot().reserved_bytes)
