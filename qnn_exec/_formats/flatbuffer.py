"""Reads the few tables that we need of a flatbuffer, trusting nothing in it.

The `flatbuffers` package wants the whole file in memory, weights and all, and checks no offset.
"""

import struct
from typing import Any

from .._storage.blob import Blob

# Tables may point at each other over and over, so that a small file describes endless work.
_MOST_READS, _MOST_BYTES, _MOST_ITEMS = 200_000, 16 << 20, 1 << 16
_PAGE = 4096


class _Reader:
    def __init__(self, file: Blob) -> None:
        self._file = file
        self._pages: dict[int, bytes] = {}
        self._reads = self._nbytes = 0

    def _from_file(self, offset: int, nbytes: int) -> bytes:
        self._nbytes += nbytes
        if self._nbytes > _MOST_BYTES:
            raise ValueError("its tables are far larger than a compiled model's")
        return self._file.read(offset, nbytes)

    def read(self, offset: int, nbytes: int) -> bytes:
        self._reads += 1 + nbytes // 256
        if self._reads > _MOST_READS:
            raise ValueError("it has far more tables than a compiled model")
        if offset < 0 or offset + nbytes > self._file.nbytes:
            raise ValueError(f"it refers to {nbytes} bytes at offset {offset}, outside its {self._file.nbytes}")
        page, start = divmod(offset, _PAGE)
        if start + nbytes > _PAGE:
            return self._from_file(offset, nbytes)
        if page not in self._pages:
            self._pages[page] = self._from_file(offset - start, _PAGE)
        return self._pages[page][start : start + nbytes]

    def scalar(self, offset: int, code: str) -> Any:
        return struct.unpack("<" + code, self.read(offset, struct.calcsize("<" + code)))[0]


class Table:
    """A flatbuffer table. A field is given by its position in the schema, and a number's type by its `struct` code.

    A field that the file leaves out reads as zero or as empty. Any damage is a ValueError.
    """

    def __init__(self, reader: _Reader, offset: int | None) -> None:
        self._reader, self._offset = reader, offset or 0
        self._places: tuple[int, ...] = ()
        if offset is not None:
            listing = offset - reader.scalar(offset, "i")
            count = max(reader.scalar(listing, "H") // 2 - 2, 0)
            self._places = struct.unpack(f"<{count}H", reader.read(listing + 4, 2 * count))

    @staticmethod
    def root(file: Blob) -> "Table":
        reader = _Reader(file)
        return Table(reader, reader.scalar(0, "I"))

    def has(self, field: int) -> bool:
        return field < len(self._places) and self._places[field] > 0

    def scalar(self, field: int, code: str) -> Any:
        if not self.has(field):
            return struct.unpack_from("<" + code, bytes(8))[0]
        return self._reader.scalar(self._offset + self._places[field], code)

    def number(self, field: int, code: str) -> int:
        return int(self.scalar(field, code))

    def _target(self, field: int) -> int | None:
        return self._offset + self._places[field] + self.number(field, "I") if self.has(field) else None

    def vector(self, field: int) -> tuple[int, int]:
        """Return where a vector's items start, and how many there are."""
        start = self._target(field)
        return (0, 0) if start is None else (start + 4, self._reader.scalar(start, "I"))

    def table(self, field: int) -> "Table":
        return Table(self._reader, self._target(field))

    def nested(self, field: int) -> "Table":
        """Return the root of a flatbuffer that is held as a vector of bytes."""
        start = self.vector(field)[0]
        return Table(self._reader, start + self._reader.scalar(start, "I"))

    def data(self, field: int) -> bytes:
        return self._reader.read(*self.vector(field))

    def text(self, field: int) -> str:
        return self.data(field).decode()

    def numbers(self, field: int, code: str) -> tuple[Any, ...]:
        start, count = self.vector(field)
        if count > _MOST_ITEMS:
            raise ValueError(f"it has a list of {count} numbers")
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._reader.read(start, struct.calcsize(layout)))

    def count(self, field: int) -> int:
        return self.vector(field)[1]

    def item(self, field: int, index: int) -> "Table":
        """Return one of a vector of tables."""
        start, count = self.vector(field)
        if not 0 <= index < count:
            raise ValueError(f"it refers to entry {index} of a list of {count}")
        return Table(self._reader, start + 4 * index + self._reader.scalar(start + 4 * index, "I"))

    def tables(self, field: int) -> list["Table"]:
        start = self.vector(field)[0]
        return [Table(self._reader, start + 4 * i + offset) for i, offset in enumerate(self.numbers(field, "I"))]
