"""Arguments and helpers that several commands share."""

import argparse
import json
from collections.abc import Iterable, Mapping
from typing import Any

from .._compiler.request import Request
from .._entry import model_of_graphs
from .._formats import table
from .._model.init_context import InitContext
from .._model.onnx_model import OnnxModel
from .._model.options import CompileOptions
from .._model.plan import Model
from .._model.specs import TensorSpec
from .._qnn import backends
from .._qnn.backend import Backend
from .._run.context import Context, open_context
from .._storage.blob import Blob
from .._storage.kinds import Kind, kind_of

MODEL_HELP = "a context binary, a program, or an ONNX, DLC, .pte or .tflite file"
SOC_HELP = "the SoC to compile for, by name or number (default: this device's, or SM8650)"
_ONNX_FLAGS = {
    "cpu_fallback": "--cpu-fallback",
    "cpu_nodes": "--cpu-node",
    "quantized_io": "--quantized-io",
    "channels_last": "--channels-last",
    "half_io": "--half-io",
    "quantize": "--quantize",
}


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, extents = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} should look like input_ids=1,16")
    return name, tuple(positive(extent.strip()) for extent in extents.strip("()[], ").replace("x", ",").split(","))


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_backend_argument(parser: argparse.ArgumentParser, default: str | None) -> None:
    fallback = default or "htp where it registers memory, else sim"
    parser.add_argument(
        "--backend", default=default, help=f"htp, sim, cpu, gpu or a library's path (default: {fallback})"
    )


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--soc", help=SOC_HELP)
    parser.add_argument(
        "--shape",
        action="append",
        type=_named_shape,
        default=[],
        metavar="NAME=1,16",
        help="fix the shape of an ONNX input, or the size of a named dimension",
    )


def add_cpu_nodes_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cpu-node",
        dest="cpu_nodes",
        action="append",
        default=[],
        metavar="NAME",
        help="run this ONNX node on the CPU",
    )


def add_model_arguments(parser: argparse.ArgumentParser, backend: str | None = "htp") -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_backend_argument(parser, backend)
    add_target_arguments(parser)
    parser.add_argument("--cpu-fallback", action="store_true", help="use the CPU for ONNX nodes that QNN refuses")
    add_cpu_nodes_argument(parser)
    parser.add_argument(
        "--quantized-io",
        action="store_true",
        help="give a quantized ONNX model's inputs and outputs their integer type",
    )
    parser.add_argument(
        "--channels-last",
        action="append",
        default=[],
        metavar="NAME",
        help="make this input or output of an ONNX model NHWC",
    )
    parser.add_argument(
        "--half-io", action="store_true", help="make an ONNX model's float32 inputs and outputs float16"
    )
    parser.add_argument("--named-data", metavar="FILE", help="a safetensors file with a program's named constants")
    parser.add_argument("--graph", help="use only the graph of this name")
    add_json_argument(parser)


def backend_of(arguments: argparse.Namespace) -> Backend:
    if arguments.backend:
        return backends.get(arguments.backend)
    htp = backends.get("htp")
    return htp if htp.takes_handles else backends.get("sim")


def model_of(arguments: argparse.Namespace, samples: Iterable[Mapping[str, Any]] | None = None) -> Model:
    init = InitContext(method_name=arguments.graph, named_data=arguments.named_data)
    file = Blob.open(arguments.model)
    options = CompileOptions(shapes=dict(arguments.shape)).updated(vars(arguments))
    flags = [flag for name, flag in _ONNX_FLAGS.items() if getattr(options, name)]
    flags += ["--samples"] * (samples is not None)
    if flags and kind_of(file) is not Kind.ONNX:
        raise ValueError(f"options such as {flags[0]} are for ONNX models, which {file.label} is not")
    request = Request(backend_of(arguments).path, init, arguments.soc, options, compiles_onnx=True)
    if samples is not None or options.quantize:
        return model_of_graphs(OnnxModel._with_options(file, options, samples), request)
    model = table.open_model(file, request)
    if (changes := [flag for flag in flags if flag != "--cpu-fallback"]) and not model.is_compiled_here:
        raise ValueError(f"{file.label} is compiled already, so {changes[0]} cannot change it")
    return model


def context_of(arguments: argparse.Namespace) -> Context:
    context = open_context(backend_of(arguments), model_of(arguments), InitContext(method_name=arguments.graph))
    if len(context.graph_names) > 1:
        raise ValueError(f"the model has several graphs: choose one of {context.graph_names} with --graph")
    return context


def layout_of(spec: TensorSpec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"


def show(arguments: argparse.Namespace, data: Any, lines: Iterable[str]) -> None:
    print(json.dumps(data, indent=1) if arguments.json else "\n".join(lines))
