"""A model's bytes, in memory or in a file that someone may overwrite at any moment.

Files are read and never mapped: a mapped file that shrinks kills the process.
"""

import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._os import system
from .atomic import PathLike, replacing
from .digests import sha256

_CHUNK_BYTES = 1 << 20


class _File(io.FileIO):
    """An open file that stays readable when its path is replaced or removed, and notices when it is written to."""

    # Closes without a warning, and without running Python code, in which a Ctrl-C would be lost.
    __del__ = io.FileIO.close

    def __init__(self, path: PathLike) -> None:
        super().__init__(path, opener=system.open_shared)
        self.stamp = self._stamp()

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self.fileno())
        return status.st_size, status.st_mtime_ns

    def fill(self, target: memoryview, offset: int) -> bool:
        """Fill `target` from `offset`. Returns False if the file has changed since it was opened."""
        while target and (count := system.read_at(self.fileno(), target, offset)):
            target, offset = target[count:], offset + count
        return not target and self._stamp() == self.stamp


class Blob:
    """A range of bytes, in memory or in an open file.

    `label` names it in messages, and `folder` holds the files that it refers to.
    """

    def __init__(self, label: str, source: memoryview | _File, offset: int, nbytes: int, folder: Path | None) -> None:
        self.label, self.nbytes, self.folder = label, nbytes, folder
        self._source, self.offset = source, offset
        self._signature = ""

    @staticmethod
    def open(path: PathLike, label: str = "") -> "Blob":
        file, label, folder = _File(path), label or os.fsdecode(path), Path(path).absolute().parent
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return Blob(label, file, 0, file.stamp[0], folder)
        with file:
            data = memoryview(file.readall())  # A pipe can be read only once.
        return Blob(label, data, 0, len(data), folder)

    @staticmethod
    def of(source: Any, label: str = "the given data") -> "Blob":
        """Make a blob from a path or bytes. A blob is returned as it is."""
        if isinstance(source, Blob):
            return source
        if isinstance(source, str | os.PathLike):
            return Blob.open(source)
        if not isinstance(source, bytes | bytearray | memoryview):
            raise TypeError(f"expected a model's path or bytes, not a {type(source).__name__}")
        data = memoryview(bytes(source))
        return Blob(label, data, 0, len(data), None)

    def span(self, offset: int, nbytes: int, label: str = "") -> "Blob":
        """Return a part of this blob, without a copy."""
        if offset < 0 or nbytes < 0 or offset + nbytes > self.nbytes:
            raise ValueError(f"{nbytes} bytes at offset {offset} lie outside its {self.nbytes} bytes")
        return Blob(label or self.label, self._source, self.offset + offset, nbytes, self.folder)

    def read(self, offset: int, nbytes: int) -> bytes:
        """Read `nbytes`, or fewer at the end."""
        offset = min(offset, self.nbytes)
        return bytes(self.span(offset, min(nbytes, self.nbytes - offset)).contents())

    def contents(self) -> memoryview:
        """Return all the bytes. A file is read anew at each call."""
        if isinstance(self._source, memoryview):
            return self._source[self.offset : self.offset + self.nbytes]
        data = _new_memory(self.nbytes)
        if not self._source.fill(data, self.offset):
            raise OSError(f"{self.label} has been written to since it was opened: load it again")
        return data

    def in_memory(self) -> "Blob":
        """Read the bytes into memory, so that later changes to the file do not matter."""
        return Blob(self.label, self.contents(), 0, self.nbytes, self.folder)

    def chunks(self) -> Iterator[memoryview]:
        for offset in range(0, self.nbytes, _CHUNK_BYTES):
            yield self.span(offset, min(_CHUNK_BYTES, self.nbytes - offset)).contents()

    @property
    def signature(self) -> str:
        """The SHA-256 of the bytes, computed once."""
        # Not a cached_property: on Python 3.11 all instances share its lock, which a fork can inherit held.
        self._signature = self._signature or sha256(self.chunks())
        return self._signature

    def save(self, path: PathLike, trailer: bytes = b"") -> None:
        with replacing(path) as scratch, scratch.open("wb") as file:
            file.writelines(self.chunks())
            file.write(trailer)


def _new_memory(nbytes: int) -> memoryview:
    if nbytes <= _CHUNK_BYTES:
        return memoryview(bytearray(nbytes))
    try:
        return memoryview(system.private_memory(nbytes))
    except OSError:
        raise MemoryError(f"cannot find {nbytes} bytes of memory to read a model into") from None
