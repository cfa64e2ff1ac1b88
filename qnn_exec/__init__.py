"""Compile, load and run QNN graphs on `sharedmem` buffers.

A bad argument, a truncated or foreign file, or a closed context is a `ValueError` or a `TypeError`. A failure in QNN
is a `QnnError`. Using a context in a forked child, or from a signal handler during its own call, is a `RuntimeError`.
"""

import sys as _sys

from sharedmem import __version__ as __version__
from sharedmem._exports import publish as _publish

from ._entry import NodeSupport, check, compile, compile_onnx, load, load_group
from ._frontends.causal_models import compile_decoder
from ._frontends.decoder import Decoder
from ._frontends.estimate import estimate
from ._frontends.ort_binding import IOBinding
from ._frontends.ort_interface import ModelMetadata, NodeArg
from ._frontends.ort_session import InferenceSession
from ._frontends.torch_modules import compile_torch
from ._frontends.verify import verify
from ._model.builder import GraphBuilder, Value
from ._model.cost import Cost
from ._model.init_context import InitContext
from ._model.onnx_model import OnnxModel
from ._model.program import Program
from ._model.quantization import Quantization
from ._model.specs import TensorSpec
from ._qnn.errors import QnnError
from ._run.binding import Binding
from ._run.context import Context
from ._run.graph import Graph, Part
from ._verify.report import OutputReport, VerifyReport

__all__ = [
    "Binding",
    "Context",
    "Cost",
    "Decoder",
    "Graph",
    "GraphBuilder",
    "IOBinding",
    "InferenceSession",
    "InitContext",
    "ModelMetadata",
    "NodeArg",
    "NodeSupport",
    "OnnxModel",
    "OutputReport",
    "Part",
    "Program",
    "QnnError",
    "Quantization",
    "TensorSpec",
    "Value",
    "VerifyReport",
    "check",
    "compile",
    "compile_decoder",
    "compile_onnx",
    "compile_torch",
    "estimate",
    "load",
    "load_group",
    "verify",
]

_publish(__name__, former_modules=("_errors", "_init_context", "_specs"))
# The first release's pickles also name private classes of these two.
_sys.modules[f"{__name__}._builder"] = _sys.modules[f"{__name__}._model.builder"]
_sys.modules[f"{__name__}._program"] = _sys.modules[f"{__name__}._model.program"]
