"""Atomic writes: a reader sees all of a file or none of it."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from .._os import system

PathLike = str | os.PathLike[str]
UNFINISHED_SUFFIX = ".unfinished"


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield an empty temporary file, which takes the place of `path` if the block succeeds."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {os.fspath(path)}: it exists and is not a regular file")
    scratch = target.with_name(f".{uuid.uuid4().hex}{UNFINISHED_SUFFIX}")
    try:
        scratch.touch()
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    try:
        mode = (target if target.exists() else scratch).stat().st_mode
        yield scratch
        system.put_in_place(scratch, target, mode)
    finally:
        scratch.unlink(missing_ok=True)
