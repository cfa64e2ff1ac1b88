"""Locks between processes. One is released when its holder dies, and a forked child does not inherit it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def held_if_possible(path: Path) -> Iterator[None]:
    """Wait for this lock file, and hold it. Where it cannot be made or locked, the block runs without it."""
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(FileLock(path))
        yield


def is_held(path: Path) -> bool:
    """Whether someone holds this lock file. Raises OSError where it cannot be made or locked."""
    from filelock import FileLock, Timeout

    with contextlib.suppress(Timeout), FileLock(path, blocking=False):
        return False
    return True
