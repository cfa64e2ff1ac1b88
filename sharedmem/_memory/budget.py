"""How much memory the pool may take."""

from .._os import system


def default_limit(reserved: int) -> int:
    """What the pool holds, plus four fifths of what the system, and its limits on this process, can still give."""
    return reserved + min([system.available_memory(), *system.headrooms()]) * 4 // 5
