"""The outline of a protobuf message, found without reading its payloads."""

from collections.abc import Iterator

from .._storage.blob import Blob

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


def _varint(message: Blob, offset: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message.read(offset, _LONGEST_VARINT)):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError("a number in it has no end")


def fields(message: Blob, most: int) -> Iterator[tuple[int, Blob | None]]:
    """The number of each of the first fields, with its payload if it is a string or a message."""
    offset = 0
    for _ in range(most):
        if offset == message.nbytes:
            return
        tag, offset = _varint(message, offset)
        number, kind = tag >> 3, tag & 7
        if not number or kind not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_BYTES):
            raise ValueError("it is not a protobuf message")
        value, offset = (_FIXED_BYTES[kind], offset) if kind in _FIXED_BYTES else _varint(message, offset)
        payload = message.span(offset, 0 if kind == _VARINT else value)
        offset += payload.nbytes
        yield number, payload if kind == _LENGTH_DELIMITED else None
