"""Temporary folders for the compiler's files. They hold weights, so even those of a killed process are removed."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .._os import system
from .._storage import locks
from .._storage.blob import Blob

# Not "qnn-exec-job-": release 0.2 locks those in another way, and each would remove the other's while in use.
_PREFIX = "qnn-exec-scratch-"
_LOCK = ".lock"


def _remove_abandoned() -> None:
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            # One with no other file may be so new that its owner has yet to lock it.
            if system.is_mine(path) and set(os.listdir(path)) - {_LOCK} and not locks.is_held(path / _LOCK):
                shutil.rmtree(path)


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    """Make a private folder, and remove it when the block ends. Its lock shows that it is in use."""
    _remove_abandoned()
    # Not a TemporaryDirectory, which a forked child would remove at its exit.
    path = Path(tempfile.mkdtemp(prefix=_PREFIX))
    try:
        with locks.held_if_possible(path / _LOCK):
            yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def take(path: Path, label: str) -> Blob:
    """Open a file in such a folder, so that it stays readable when the folder has gone."""
    blob = Blob.open(path, label)
    system.remove_open_file(path, aside=path.parents[1])
    return blob
