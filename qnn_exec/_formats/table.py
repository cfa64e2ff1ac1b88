"""Every kind of model file, for the API and the command line alike."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

from .._compiler.request import Request
from .._log import warn_user
from .._model.binary_info import BinaryInfo
from .._model.plan import GraphPlan, Model
from .._qnn import socs
from .._storage.blob import Blob
from .._storage.kinds import Kind, describe_foreign, kind_of
from . import binary, dlc, executorch, litert, onnx, program


class Format(Protocol):
    """The module for one kind of file."""

    def describe(self, file: Blob, request: Request) -> dict[str, Any]:
        """Return what `qnn-exec inspect` shows, which may have a more exact "kind". It compiles nothing."""

    def open_model(self, file: Blob, request: Request) -> Model:
        """Return the file's binaries and plans, compiling what it does not hold ready."""


FORMATS: dict[Kind, Format] = {
    Kind.PROGRAM: program,
    Kind.EXECUTORCH: executorch,
    Kind.LITERT: litert,
    Kind.DLC: dlc,
    Kind.ONNX: onnx,
    Kind.BINARY: binary,
}


def _known_kind(file: Blob) -> Kind:
    if (kind := kind_of(file)) is Kind.FOREIGN:
        raise ValueError(f"{file.label} is {describe_foreign(file)}")
    return kind


def describe(file: Blob, request: Request) -> dict[str, Any]:
    kind = _known_kind(file)
    return {"kind": kind.value, **FORMATS[kind].describe(file, request)}


def _warn_of_another_soc(file: Blob, infos: Sequence[BinaryInfo], wanted: str | int) -> None:
    others = {info.soc for info in infos if info.soc}
    with contextlib.suppress(ValueError):
        others.discard(socs.number_of(wanted))
    if others:
        warn_user(
            f"{file.label} is compiled already, for the {socs.name_of(min(others))}: soc={wanted!r} has no effect"
        )


def open_model(file: Blob, request: Request) -> Model:
    model, soc = FORMATS[_known_kind(file)].open_model(file, request), request.soc
    if model.is_compiled_here or soc is None:
        return model

    def plans(infos: Sequence[BinaryInfo]) -> Sequence[GraphPlan]:
        _warn_of_another_soc(file, infos, soc)
        return model.plans(infos)

    return dataclasses.replace(model, plans=plans)
