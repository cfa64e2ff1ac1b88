"""Folders for the compiler's files. They hold weights, so even those of a killed process must go."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .._storage.locks import locked

_PREFIX = "qnn-exec-job-"


def _remove_abandoned() -> None:
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), locked(path, wait=False):
            # An empty one may be so new that its maker has yet to lock it.
            if path.lstat().st_uid == os.geteuid() and os.listdir(path):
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
            lock.enter_context(locked(Path(name)))
        yield Path(name)
