"""SHA-256, imported on first use: hashlib loads megabytes of OpenSSL, which loading and running do not need."""

from collections.abc import Iterable


def sha256(pieces: Iterable[bytes | memoryview]) -> str:
    import hashlib

    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
