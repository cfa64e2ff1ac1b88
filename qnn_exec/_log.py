"""The package's logger, its warnings, and lists of names for messages."""

import logging
import warnings
from collections.abc import Sequence

from sharedmem.runtime import events

logger = logging.getLogger("qnn_exec")
logger.addHandler(logging.NullHandler())


def warn_user(message: str) -> None:
    """Issue a `RuntimeWarning` at the user's line, however deep the call."""
    warnings.warn_explicit(message, RuntimeWarning, *events.user_line())


def listed(names: Sequence[str], most: int = 8) -> str:
    """Join the first names, and count the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
