"""The pool's settings and counters."""

import dataclasses
import os

from .. import _core, _fork
from .._os import system
from .._profiling import debug_mode
from .._text import parse_size
from . import pins, providers

# Reading the free memory costs about as much as mapping a small chunk, so small growth shares one reading.
_GROWTH_BETWEEN_READINGS = 16 << 20


@dataclasses.dataclass(frozen=True)
class Stats:
    """The pool's counters at one moment. Adopted, host and inherited memory is not counted.

    Attributes:
        provider: The name of the provider that new memory comes from.
        live_buffers: The number of blocks in use.
        in_use_bytes: The bytes set aside for them.
        peak_bytes: The highest that `in_use_bytes` has been.
        reserved_bytes: The bytes that the pool holds from providers, in use or not.
        cached_bytes: The bytes of the empty regions among them, which `trim` releases.
        regions: The number of regions, each of which has a file descriptor.
        limit: The most that `reserved_bytes` may become.
    """

    provider: str
    live_buffers: int
    in_use_bytes: int
    peak_bytes: int
    reserved_bytes: int
    cached_bytes: int
    regions: int
    limit: int


class _Settings:
    """The settings that only Python knows. They need no lock, since a stale value costs only one more reading."""

    is_started: bool = False
    limit_is_fixed: bool = False
    reserved_at_reading: int = 0


_settings = _Settings()


def configure(*, provider: str | None = None, limit: int | str | None = None, debug: bool | None = None) -> None:
    """Change the pool's settings for allocations from now on. If the call fails, nothing changes.

    What is not given stays as it is, or at first use comes from SHAREDMEM_PROVIDER, SHAREDMEM_LIMIT and
    SHAREDMEM_DEBUG.

    Args:
        provider: "rpcmem", "dma_heap" or "memfd", or on Windows "rpcmem" or "section". "auto" takes the first of
            these that really allocates.
        limit: The most memory that the pool may hold, in bytes or as a size such as "512M". "auto" is what it holds
            plus four fifths of what the system can still give, read again as it grows.
        debug: Put guard bytes around each block, fill freed blocks with 0xDD, and note the line of each allocation
            for `debug_report`.
    """
    if not start(provider, limit, debug):
        _apply(provider, limit, debug)
    _core.notify()


def start(provider: str | None = None, limit: int | str | None = None, debug: bool | None = None) -> bool:
    """Apply the first settings. Return False, having done nothing, if the pool has started already."""
    if _settings.is_started:
        return False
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
    """Return the counters as they stand, without starting the pool."""
    return Stats(_core.provider_name(), *_core.counters())


def _follow_free_memory(kind: int) -> None:
    """Set the limit to what the pool holds, plus four fifths of what the system can still give this process."""
    before = snapshot()
    _settings.reserved_at_reading = before.reserved_bytes
    try:
        limit = before.reserved_bytes + min([system.available_memory(), *system.headrooms()]) * 4 // 5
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
    """Return the pool's provider, counters and limit."""
    start()
    _core.notify()
    return snapshot()


def trim() -> int:
    """Give every empty region back to the system, and return the bytes released."""
    before = snapshot().reserved_bytes
    _core.trim()
    pins.release_retired(wait=True)
    return max(0, before - snapshot().reserved_bytes)
