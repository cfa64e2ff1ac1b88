"""Every kind of model file, for the API and the command line alike."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._compiler.request import Request
from .._log import warn_user
from .._model.binary_info import BinaryInfo
from .._model.plan import GraphPlan, Model, plans_of, with_costs
from .._qnn import socs
from .._storage.blob import Blob
from .._storage.kinds import Kind, describe_foreign, kind_of, starts_like_a_binary
from . import dlc, executorch, litert, onnx, program
from .bare_costs import Recalled
from .descriptions import describe_model

# Only libQnnSystem can tell a context binary for sure, but it must be given the whole file.
_MOST_READ_ON_TRUST = 64 << 20


def _open_binary(file: Blob, request: Request) -> Model:
    if file.nbytes > _MOST_READ_ON_TRUST and not starts_like_a_binary(file):
        raise ValueError(f"{file.label} ({file.nbytes} bytes) is not a QNN context binary, nor any other known model")
    return Model((file,), lambda infos: [with_costs(p, [Recalled(file, infos[0])]) for p in plans_of(infos)])


class Format(NamedTuple):
    """How to read one kind of file."""

    # Returns the file's binaries and plans, compiling what it does not hold ready.
    open_model: Callable[[Blob, Request], Model]
    # Returns what `qnn-exec inspect` shows, which may have a more exact "kind". It compiles nothing.
    describe: Callable[[Blob, Request], dict[str, Any]]
    # Returns what `open_model` would, or None if that would have to compile.
    open_ready: Callable[[Blob, Request], Model | None] = lambda file, request: None


def _precompiled(open_model: Callable[[Blob, Request], Model]) -> Format:
    return Format(open_model, lambda file, request: describe_model(open_model(file, request), request), open_model)


FORMATS = {
    Kind.PROGRAM: Format(program.open_model, program.describe),
    Kind.EXECUTORCH: Format(executorch.open_model, executorch.describe, executorch.open_ready),
    Kind.LITERT: _precompiled(litert.open_model),
    Kind.DLC: Format(dlc.open_model, dlc.describe, dlc.open_ready),
    Kind.ONNX: Format(onnx.open_model, onnx.describe, onnx.open_ready),
    Kind.BINARY: _precompiled(_open_binary),
}


def _known_kind(file: Blob) -> Kind:
    if (kind := kind_of(file)) is Kind.FOREIGN:
        raise ValueError(f"{file.label} is {describe_foreign(file)}")
    return kind


def describe(file: Blob, request: Request) -> dict[str, Any]:
    kind = _known_kind(file)
    return {"kind": kind.value, **FORMATS[kind].describe(file, request)}


def open_ready(file: Blob, request: Request) -> Model | None:
    return FORMATS[_known_kind(file)].open_ready(file, request)


def _warn_of_another_soc(file: Blob, infos: Sequence[BinaryInfo], wanted: str | int) -> None:
    others = {info.soc for info in infos if info.soc}
    with contextlib.suppress(ValueError):
        others.discard(socs.number_of(wanted))
    if others:
        warn_user(
            f"{file.label} is compiled already, for the {socs.name_of(min(others))}: soc={wanted!r} has no effect"
        )


def open_model(file: Blob, request: Request, warns_of_soc: bool = True) -> Model:
    model, soc = FORMATS[_known_kind(file)].open_model(file, request), request.soc
    if model.is_compiled_here or soc is None or not warns_of_soc:
        return model

    def plans(infos: Sequence[BinaryInfo]) -> Sequence[GraphPlan]:
        _warn_of_another_soc(file, infos, soc)
        return model.plans(infos)

    return dataclasses.replace(model, plans=plans)
