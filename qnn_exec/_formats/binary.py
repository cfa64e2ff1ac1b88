"""A bare QNN context binary."""

from typing import Any

from .._compiler.request import Request
from .._model.plan import Model
from .._storage.blob import Blob
from .._storage.kinds import starts_like_a_binary
from .descriptions import describe_model

# Only libQnnSystem can tell for sure, but it must be given the whole file.
_MOST_READ_ON_TRUST = 64 << 20


def open_model(file: Blob, request: Request) -> Model:
    if file.nbytes > _MOST_READ_ON_TRUST and not starts_like_a_binary(file):
        raise ValueError(f"{file.label} ({file.nbytes} bytes) is not a QNN context binary, nor any other known model")
    return Model((file,))


def describe(file: Blob, request: Request) -> dict[str, Any]:
    return describe_model(open_model(file, request), request)
