"""Every kind of model file, for the API and the command line alike."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from .._compiler.request import Request
from .._log import warn_user
from .._model.binary_info import BinaryInfo
from .._model.plan import GraphPlan, Model
from .._qnn import socs
from .._storage.blob import Blob
from .._storage.kinds import Kind, describe_foreign, kind_of, starts_like_a_binary
from . import dlc, executorch, litert, onnx, program
from .descriptions import describe_model

# Only libQnnSystem can tell a context binary for sure, but it must be given the whole file.
_MOST_READ_ON_TRUST = 64 << 20


def _open_binary(file: Blob, request: Request) -> Model:
    if file.nbytes > _MOST_READ_ON_TRUST and not starts_like_a_binary(file):
        raise ValueError(f"{file.label} ({file.nbytes} bytes) is not a QNN context binary, nor any other known model")
    return Model((file,))


# Each returns the file's binaries and plans, compiling what it does not hold ready.
_OPENERS = {
    Kind.PROGRAM: program.open_model,
    Kind.EXECUTORCH: executorch.open_model,
    Kind.LITERT: litert.open_model,
    Kind.DLC: dlc.open_model,
    Kind.ONNX: onnx.open_model,
    Kind.BINARY: _open_binary,
}
# For the kinds that opening may compile. A description may have a more exact "kind".
_DESCRIBERS = {
    Kind.PROGRAM: program.describe,
    Kind.EXECUTORCH: executorch.describe,
    Kind.DLC: dlc.describe,
    Kind.ONNX: onnx.describe,
}


def _known_kind(file: Blob) -> Kind:
    if (kind := kind_of(file)) is Kind.FOREIGN:
        raise ValueError(f"{file.label} is {describe_foreign(file)}")
    return kind


def describe(file: Blob, request: Request) -> dict[str, Any]:
    """Return what `qnn-exec inspect` shows. It compiles nothing."""
    if (kind := _known_kind(file)) in _DESCRIBERS:
        return {"kind": kind.value, **_DESCRIBERS[kind](file, request)}
    return {"kind": kind.value, **describe_model(_OPENERS[kind](file, request), request)}


def _warn_of_another_soc(file: Blob, infos: Sequence[BinaryInfo], wanted: str | int) -> None:
    others = {info.soc for info in infos if info.soc}
    with contextlib.suppress(ValueError):
        others.discard(socs.number_of(wanted))
    if others:
        warn_user(
            f"{file.label} is compiled already, for the {socs.name_of(min(others))}: soc={wanted!r} has no effect"
        )


def open_model(file: Blob, request: Request) -> Model:
    model, soc = _OPENERS[_known_kind(file)](file, request), request.soc
    if model.is_compiled_here or soc is None:
        return model

    def plans(infos: Sequence[BinaryInfo]) -> Sequence[GraphPlan]:
        _warn_of_another_soc(file, infos, soc)
        return model.plans(infos)

    return dataclasses.replace(model, plans=plans)
