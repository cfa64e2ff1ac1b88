"""How much memory the pool may take."""

from .._os import system


def default_limit(reserved: int) -> int:
    """What the pool holds, plus four fifths of what the system, and its limits on this process, can still give."""
    import psutil

    return reserved + min([psutil.virtual_memory().available, *system.headrooms()]) * 4 // 5
