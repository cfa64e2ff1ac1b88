"""Every kind of model file, for the API and the command line alike."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from .._log import warn_user
from .._model import program_file
from .._model.binary_info import BinaryInfo
from .._model.plan import GraphPlan, Model
from .._qnn import socs
from .._storage.blob import Blob
from . import binary, dlc, executorch, foreign, litert, onnx, program
from .format import Format, Request

# The first that recognises a file has it. A bare context binary has no mark of its own, so it takes the rest.
FORMATS = (program.FORMAT, executorch.FORMAT, litert.FORMAT, dlc.FORMAT, foreign.FORMAT, onnx.FORMAT, binary.FORMAT)


def recognise(file: Blob) -> Format:
    return next(kind for kind in FORMATS if kind.recognises(file))


def describe(file: Blob, request: Request) -> dict[str, Any]:
    kind = recognise(file)
    return {"kind": kind.name, **kind.describe(file, request)}


def _warn_of_another_soc(file: Blob, infos: Sequence[BinaryInfo], wanted: str | int) -> None:
    others = {info.soc for info in infos if info.soc}
    with contextlib.suppress(ValueError):
        others.discard(socs.number_of(wanted))
    if others:
        warn_user(
            f"{file.label} is compiled already, for the {socs.name_of(min(others))}: soc={wanted!r} has no effect"
        )


def open_model(file: Blob, request: Request) -> Model:
    model, soc = recognise(file).open(file, request), request.soc
    if model.is_compiled_here or soc is None:
        return model

    def plans(infos: Sequence[BinaryInfo]) -> Sequence[GraphPlan]:
        _warn_of_another_soc(file, infos, soc)
        return model.plans(infos)

    return dataclasses.replace(model, plans=plans)


def _other_kind_than_program(file: Blob) -> str:
    kind = recognise(file)
    if kind is program.FORMAT or (kind is binary.FORMAT and not binary.has_known_start(file)):
        return ""
    if kind is onnx.FORMAT:
        return (
            "it is an ONNX model. Use qe.compile_onnx, which names the nodes that QNN refuses, or give qe.compile "
            "a qe.OnnxModel. Once it is compiled, use qe.load"
        )
    if kind is foreign.FORMAT:
        return f"it is {foreign.verdict(file)}"
    return f"it is {'an' if kind.name[0] in 'AEIOU' else 'a'} {kind.name}. Use qe.load"


program_file.name_other_kind = _other_kind_than_program
