"""Reads and writes the outline of a protobuf message, without copying its payloads."""

import itertools
from collections.abc import Callable, Iterator, Mapping

from .._storage.blob import Blob

# A message's bytes, in order.
Pieces = list[bytes | Blob]
# By field number: a function from a large payload to the fields that take its place, or those for the message inside.
Replacements = Mapping[int, "Callable[[Blob], bytes] | Replacements"]

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10
_LARGE = 1 << 16
# A field takes microseconds here and nanoseconds in protobuf's own parser, which gets the rest.
_MOST_SKIMMED = 100_000


def _varint(message: Blob, offset: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message.read(offset, _LONGEST_VARINT)):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError("a number in it has no end")


def _spans(message: Blob) -> Iterator[tuple[int, int, int, Blob | None]]:
    """Yield each field's number, start and end, with its payload if it is a string or a message."""
    offset = 0
    while (start := offset) < message.nbytes:
        tag, offset = _varint(message, offset)
        number, kind = tag >> 3, tag & 7
        if not number or kind not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_BYTES):
            raise ValueError("it is not a protobuf message")
        value, offset = (_FIXED_BYTES[kind], offset) if kind in _FIXED_BYTES else _varint(message, offset)
        payload = message.span(offset, 0 if kind == _VARINT else value)
        offset += payload.nbytes
        yield number, start, offset, payload if kind == _LENGTH_DELIMITED else None


def fields(message: Blob, most: int) -> Iterator[tuple[int, Blob | None]]:
    """Yield the number of each of the first fields, with its payload if it is a string or a message."""
    return ((number, payload) for number, _, _, payload in itertools.islice(_spans(message), most))


def _encoded(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def size(pieces: Pieces) -> int:
    return sum(piece.nbytes if isinstance(piece, Blob) else len(piece) for piece in pieces)


def chunks(pieces: Pieces) -> Iterator[bytes | memoryview]:
    """Yield the pieces' bytes, a little at a time."""
    for piece in pieces:
        yield from piece.chunks() if isinstance(piece, Blob) else [piece]


def field(number: int, pieces: Pieces) -> Pieces:
    """Encode a string or message that consists of these pieces."""
    return [_encoded(number << 3 | _LENGTH_DELIMITED) + _encoded(size(pieces)), *pieces]


def without_large_fields(message: Blob, replacements: Replacements) -> bytes:
    """Return the message, in which some large fields are replaced without being read."""
    pieces, copied = [], 0
    for number, start, end, payload in itertools.islice(_spans(message), _MOST_SKIMMED):
        if message.nbytes - start < _LARGE:
            break
        if payload is None or payload.nbytes < _LARGE or (replace := replacements.get(number)) is None:
            continue
        pieces.append(message.read(copied, start - copied))
        if callable(replace):
            pieces.append(replace(payload))
        else:
            inner = without_large_fields(payload, replace)
            pieces += [_encoded(number << 3 | _LENGTH_DELIMITED), _encoded(len(inner)), inner]
        copied = end
    return b"".join([*pieces, message.span(copied, message.nbytes - copied).contents()])
