"""Every kind of model file, for the API and the command line alike."""

from typing import Any

from .._model.plan import Model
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


def open_model(file: Blob, request: Request) -> Model:
    return recognise(file).open(file, request)
