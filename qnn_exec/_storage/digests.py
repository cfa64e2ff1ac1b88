"""SHA-256. hashlib brings in OpenSSL, megabytes that a process which only loads and runs does not need."""

from collections.abc import Iterable


def sha256(pieces: Iterable[bytes | memoryview]) -> str:
    import hashlib

    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
