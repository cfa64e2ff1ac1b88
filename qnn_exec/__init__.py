"""Compile, load and run QNN graphs on `sharedmem` buffers."""

from ._builder import GraphBuilder, Value
from ._context import Context
from ._entry import NodeSupport, check, compile, compile_onnx, load, load_group
from ._errors import QnnError
from ._graph import Binding, Graph
from ._init_context import InitContext
from ._program import Program
from ._specs import Quantization, TensorSpec

__all__ = [
    "Binding",
    "Context",
    "Graph",
    "GraphBuilder",
    "InitContext",
    "NodeSupport",
    "Program",
    "QnnError",
    "Quantization",
    "TensorSpec",
    "Value",
    "check",
    "compile",
    "compile_onnx",
    "load",
    "load_group",
]
