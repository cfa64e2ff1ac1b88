"""Runs one of `doctor`'s checks, and turns its result into a line of the report."""

from collections.abc import Callable
from typing import NamedTuple

from sharedmem._diagnostics import ProviderUnavailable


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str
    advice: str
    required: bool


class CheckFailed(Exception):
    """Raised by a check that fails. Its advice, if it has any, replaces the general advice for that check.

    A failure that is not certain is reported, but does not fail `doctor`.
    """

    def __init__(self, detail: object, advice: str = "", is_certain: bool = True) -> None:
        super().__init__(detail)
        self.advice, self.is_certain = advice, is_certain


def run_check(check: str, probe: Callable[[], str], advice: str, required: bool = False) -> Finding:
    """Call `probe`, which returns what it found or raises. `doctor` fails if a `required` check does."""
    try:
        return Finding(check, True, probe(), "", required)
    except (CheckFailed, ProviderUnavailable, OSError, ValueError, RuntimeError, MemoryError, ImportError) as failure:
        required = required and getattr(failure, "is_certain", True)
        return Finding(check, False, " ".join(str(failure).split()), getattr(failure, "advice", "") or advice, required)
