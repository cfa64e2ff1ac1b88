"""Compiled binaries on disk. An entry is the binary and a trailer with its hash; see docs/reference/formats.md."""

import contextlib
import json
import logging
import os
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sharedmem._text import parse_size

from .._log import logger
from . import locks
from .atomic import UNFINISHED_SUFFIX
from .blob import Blob
from .digests import sha256

_TRAILER = struct.Struct("<32s8sI")  # SHA-256 of the binary, magic, version
_MAGIC, _VERSION = b"QNNXCACH", 1
_SUFFIX = ".qnncache"
_ABANDONED_SECONDS = 3600


def folder() -> Path:
    """The cache's folder, which may not exist yet."""
    from platformdirs import user_cache_path

    if chosen := os.environ.get("QNN_EXEC_CACHE"):
        return Path(chosen)
    return user_cache_path("qnn-exec", appauthor=False, opinion=False)


def read_entry(path: Path) -> Blob | None:
    """Return an entry's binary, or None if it is missing or damaged."""
    try:
        entry = Blob.open(path)
        if entry.nbytes <= _TRAILER.size:
            raise OSError("it is too short")
        binary = entry.span(0, entry.nbytes - _TRAILER.size)
        digest, magic, version = _TRAILER.unpack(entry.read(binary.nbytes, _TRAILER.size))
        if (magic, version, digest.hex()) != (_MAGIC, _VERSION, binary.signature):
            raise OSError("it does not match its hash")
    except FileNotFoundError:
        return None
    except OSError as error:
        logger.warning("rebuilding the cache entry %s: %s", path, error)
        return None
    # The access time orders eviction. The modification time must stay: open binaries watch it.
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    return binary


def _evict(cache: Path, limit: int) -> None:
    entries = []
    for path in cache.iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            if path.suffix == _SUFFIX:
                entries.append((status.st_atime_ns, status.st_size, path))
            elif path.suffix == UNFINISHED_SUFFIX and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    kept = 0
    for _, nbytes, path in sorted(entries, reverse=True):
        kept += nbytes
        if kept > limit:
            path.unlink(missing_ok=True)


def _entry_for(key: list[Any], level: int = logging.WARNING) -> Path | None:
    try:
        return folder() / (sha256([json.dumps([_VERSION, *key], sort_keys=True).encode()]) + _SUFFIX)
    except RuntimeError as error:  # The user has no home folder.
        logger.log(level, "cannot use the cache, unless QNN_EXEC_CACHE is set: %s", error)
        return None


def look_up(key: list[Any]) -> Blob | None:
    """Return the binary that is stored under `key`, if any."""
    entry = _entry_for(key, logging.DEBUG)
    return read_entry(entry) if entry else None


def cached(key: list[Any], compile_binary: Callable[[], Blob]) -> Blob:
    """Return the binary that is stored under `key`, or else compile and store it."""
    limit = parse_size(os.environ.get("QNN_EXEC_CACHE_LIMIT") or "4GiB", "QNN_EXEC_CACHE_LIMIT")
    if not limit or not (entry := _entry_for(key)):
        return compile_binary()
    # A hit needs no lock, since writes are atomic.
    if binary := read_entry(entry):
        return binary
    with contextlib.suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # One process compiles while the others wait for its entry. Keys share 256 lock files.
    with locks.held_if_possible(entry.with_name(f"{entry.name[:2]}.lock")):
        if binary := read_entry(entry):
            return binary
        binary = compile_binary()
        try:
            if binary.nbytes + _TRAILER.size <= limit:
                binary.save(entry, _TRAILER.pack(bytes.fromhex(binary.signature), _MAGIC, _VERSION))
            _evict(entry.parent, limit)
        except OSError as error:
            logger.warning("cannot write to the cache: %s", error)
        return binary
