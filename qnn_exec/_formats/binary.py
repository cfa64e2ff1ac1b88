"""A bare QNN context binary."""

from typing import Any

from .._model.plan import Model
from .._storage.blob import Blob
from .descriptions import describe_model
from .format import Format, Request

# Only libQnnSystem can tell for sure, but it must be given the whole file.
_MOST_READ_ON_TRUST = 64 << 20


def has_known_start(file: Blob) -> bool:
    """The binaries of every release seen so far open with a small big-endian version."""
    return 0 < int.from_bytes(file.read(0, 4), "big") < 256


def _open(file: Blob, request: Request) -> Model:
    if file.nbytes > _MOST_READ_ON_TRUST and not has_known_start(file):
        raise ValueError(f"{file.label} ({file.nbytes} bytes) is not a QNN context binary, nor any other known model")
    return Model((file,))


def _describe(file: Blob, request: Request) -> dict[str, Any]:
    return describe_model(_open(file, request), request)


FORMAT = Format("context binary", lambda file: True, _describe, _open)
