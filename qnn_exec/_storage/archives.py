"""Reads zip archives, such as DLCs and several frameworks' checkpoints, without unpacking them."""

import dataclasses
import io
import struct
from typing import TYPE_CHECKING

from .blob import Blob

if TYPE_CHECKING:
    from zipfile import ZipInfo

_MAGIC = b"PK\x03\x04"
_MEMBER_HEADER = struct.Struct("<4s22xHH")  # the magic, and the lengths of the name and of the extra fields
_STORED = 0  # the method of a member that is not compressed
_LARGEST_DIRECTORY = 4 << 20


class _DirectoryReader(io.RawIOBase):
    """Presents a blob to zipfile as a file, and refuses to read an oversized central directory."""

    def __init__(self, file: Blob) -> None:
        self._file, self._position = file, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._file.nbytes)[whence], 0)
        return self._position

    def read(self, nbytes: int = -1) -> bytes:
        nbytes = self._file.nbytes - self._position if nbytes < 0 else nbytes
        if nbytes > _LARGEST_DIRECTORY:
            raise ValueError(f"its directory takes {nbytes} bytes")
        data = self._file.read(self._position, nbytes)
        self._position += len(data)
        return data


@dataclasses.dataclass(frozen=True)
class Archive:
    file: Blob
    members: dict[str, "ZipInfo"]

    @staticmethod
    def open(file: Blob) -> "Archive":
        import zipfile

        try:
            with zipfile.ZipFile(_DirectoryReader(file)) as archive:
                return Archive(file, {member.filename: member for member in archive.infolist()})
        except (zipfile.BadZipFile, NotImplementedError, struct.error) as error:
            raise ValueError(f"its directory cannot be read ({error})") from None

    def stored(self, name: str) -> Blob | None:
        """Return a member's bytes without a copy, or None if it is compressed. DLCs carry no checksums to verify."""
        member = self.members[name]
        header = self.file.span(member.header_offset, _MEMBER_HEADER.size)
        magic, name_nbytes, extra_nbytes = _MEMBER_HEADER.unpack(header.contents())
        if magic != _MAGIC:
            raise ValueError(f"{name!r} is not where its directory says")
        start = member.header_offset + header.nbytes + name_nbytes + extra_nbytes
        data = self.file.span(start, member.compress_size, f"{name} in {self.file.label}")
        return data if member.compress_type == _STORED else None


def first_member(file: Blob) -> str | None:
    """Return the first member's name, which even a truncated zip archive has, or None for any other file."""
    header = file.read(0, _MEMBER_HEADER.size)
    if len(header) < _MEMBER_HEADER.size or not header.startswith(_MAGIC):
        return None
    return file.read(len(header), _MEMBER_HEADER.unpack(header)[1]).decode(errors="replace")


def member_names(file: Blob) -> list[str]:
    """List the members: none if the file is not a zip archive, and only the first if it is damaged."""
    if (first := first_member(file)) is None:
        return []
    try:
        return [first, *Archive.open(file).members]
    except ValueError:
        return [first]
