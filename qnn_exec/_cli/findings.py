"""One line of `doctor`'s report."""

from collections.abc import Callable
from typing import NamedTuple


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str
    advice: str
    required: bool


class Lack(Exception):
    """What a probe found missing, with advice of its own if it knows better than its caller."""

    def __init__(self, detail: object, advice: str = "") -> None:
        super().__init__(detail)
        self.advice = advice


def examine(check: str, probe: Callable[[], str], advice: str, required: bool = False) -> Finding:
    try:
        return Finding(check, True, probe(), "", required)
    except (Lack, OSError, ValueError, RuntimeError, MemoryError, ImportError) as lack:
        return Finding(check, False, " ".join(str(lack).split()), getattr(lack, "advice", "") or advice, required)
