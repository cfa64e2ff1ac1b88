"""The package's logger, and its warnings."""

import logging
import warnings

from sharedmem.runtime import events

logger = logging.getLogger("qnn_exec")
logger.addHandler(logging.NullHandler())


def warn_user(message: str) -> None:
    """Issue a `RuntimeWarning` at the user's line, however deep the call."""
    warnings.warn_explicit(message, RuntimeWarning, *events.user_line())
