"""The pool's settings and counters."""

import dataclasses
import os

from .. import _core, _fork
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
    """No lock guards these: the pool holds what must be exact, and a stale value here costs only a reading."""

    is_started: bool = False
    limit_is_fixed: bool = False
    reserved_at_reading: int = 0


_settings = _Settings()


def configure(*, provider: str | None = None, limit: int | str | None = None, debug: bool | None = None) -> None:
    """Set the provider, the budget in bytes, or debug mode, for allocations from now on.

    What is not given stays as it is, or at first use comes from SHAREDMEM_PROVIDER, SHAREDMEM_LIMIT and
    SHAREDMEM_DEBUG. "auto" restores the default provider or limit. If the call fails, nothing changes.
    """
    if _settings.is_started or not _start_with(provider, limit, debug):
        _apply(provider, limit, debug)
    _core.pass_on_news()


def start() -> None:
    if not _settings.is_started:
        _start_with(None, None, None)


def _start_with(provider: str | None, limit: int | str | None, debug: bool | None) -> bool:
    """False if another thread was first."""
    with _fork.start_up_lock:
        if _settings.is_started:
            return False
        if provider is None:
            provider = os.environ.get("SHAREDMEM_PROVIDER", "").strip().lower() or "auto"
        if limit is None:
            limit = os.environ.get("SHAREDMEM_LIMIT", "").strip() or "auto"
        if debug is None:
            debug = os.environ.get("SHAREDMEM_DEBUG", "").strip().lower() not in ("", "0", "false", "no", "off")
        _apply(provider, limit, debug)
        _settings.is_started = True
        return True


def _apply(provider: str | None, limit: int | str | None, debug: bool | None) -> None:
    fixed = None if limit is None or limit == "auto" else parse_size(limit, "the limit (SHAREDMEM_LIMIT)")
    if provider is not None and (provider != _core.provider_name() or not provider):
        providers.install_first(providers.PROVIDERS if provider == "auto" else [provider])
    if debug is not None:
        debug_mode.enable(bool(debug))
    if fixed is not None:
        _core.set_limit(fixed, _core.LIMIT_FIXED)
        _settings.limit_is_fixed = True
    elif limit is not None:
        _settings.limit_is_fixed = False
        _follow_free_memory(_core.LIMIT_AUTOMATIC)


def snapshot() -> Stats:
    """The counters as they stand, without starting the pool."""
    return Stats(_core.provider_name(), *_core.counters())


def _follow_free_memory(kind: int) -> None:
    before = snapshot()
    _settings.reserved_at_reading = before.reserved_bytes
    try:
        limit = budget.default_limit(before.reserved_bytes)
    except OSError as error:
        # Out of fds, most likely. The last reading stands, and the allocation reports the cause.
        if not before.limit or error.errno is None:
            raise
        limit = before.limit
    _core.set_limit(limit, kind)


def prepare_growth(nbytes: int, after_failure: bool) -> None:
    start()
    if _settings.limit_is_fixed:
        return
    reserved = snapshot().reserved_bytes
    _settings.reserved_at_reading = min(_settings.reserved_at_reading, reserved)
    if after_failure or reserved + nbytes - _settings.reserved_at_reading >= _GROWTH_BETWEEN_READINGS:
        _follow_free_memory(_core.LIMIT_READING)


def stats() -> Stats:
    """The pool's provider, counters and limit."""
    start()
    _core.pass_on_news()
    return snapshot()


def trim() -> int:
    """Give every empty region back to the system. Returns the bytes released."""
    before = snapshot().reserved_bytes
    _core.trim()
    pins.release_retired(wait=True)
    return max(0, before - snapshot().reserved_bytes)
