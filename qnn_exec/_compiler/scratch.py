"""Folders for the compiler's files. They hold weights, so even those of a killed process must go."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .._os import system
from .._storage.blob import Blob

_PREFIX = "qnn-exec-job-"


def _remove_abandoned() -> None:
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), system.locked(path, wait=False):
            # An empty one may be so new that its maker has yet to lock it.
            if system.is_mine(path) and os.listdir(path):
                shutil.rmtree(path)


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    """A new private folder, which its lock shows to be in use."""
    _remove_abandoned()
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name,
        contextlib.ExitStack() as lock,
    ):
        with contextlib.suppress(OSError):  # Where nothing can be locked, nothing is swept either.
            lock.enter_context(system.locked(Path(name)))
        yield Path(name)


def take(path: Path, label: str) -> Blob:
    """A file of such a folder, which stays readable when the folder has gone."""
    blob = Blob.open(path, label)
    system.remove_open_file(path, aside=path.parents[1])
    return blob
