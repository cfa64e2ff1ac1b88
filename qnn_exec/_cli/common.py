"""What several commands share."""

import argparse
import json
from collections.abc import Iterable
from typing import Any

from .. import _backend, _entry, _onnx_files
from .._backend import Backend
from .._binary import Binary, read_info
from .._compiler import binaries
from .._context import Context
from .._init_context import InitContext
from .._specs import TensorSpec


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


def add_model_arguments(parser: argparse.ArgumentParser, backend: str | None = "htp") -> None:
    parser.add_argument("model", metavar="MODEL", help="a context binary, a program or an ONNX file")
    add_backend_argument(parser, backend)
    parser.add_argument("--soc", help="to compile for: a name or number (default: this device's, or SM8650)")
    parser.add_argument(
        "--shape", action="append", type=_named_shape, default=[], metavar="NAME=1,16", help="fix an ONNX input's shape"
    )
    parser.add_argument("--named-data", metavar="FILE", help="a safetensors file with a program's named constants")
    parser.add_argument("--graph", help="use only the graph of this name")
    add_json_argument(parser)


def backend_of(arguments: argparse.Namespace) -> Backend:
    if arguments.backend:
        return _backend.get(arguments.backend)
    htp = _backend.get("htp")
    return htp if htp.takes_handles else _backend.get("sim")


def needs_converting(file: Binary) -> bool:
    return _entry.kind_of(file) == _entry.ONNX and not _onnx_files.is_compiled(_onnx_files.parse(file))


def binary_of(arguments: argparse.Namespace, converts: bool, **options: Any) -> Binary:
    backend, init = backend_of(arguments), InitContext(method_name=arguments.graph, named_data=arguments.named_data)
    if converts:
        if options.pop("io_handles", False):
            raise ValueError("--io-handles is for programs: the ONNX converter has no such option")
        return binaries.onnx_binary(arguments.model, backend, init, arguments.soc, dict(arguments.shape), **options)
    return _entry.binary_of(arguments.model, backend, init, soc=arguments.soc, **options)


def context_of(arguments: argparse.Namespace) -> Context:
    backend = backend_of(arguments)
    binary = binary_of(arguments, needs_converting(Binary.open(arguments.model)))
    info = read_info(binary, backend.path)
    if arguments.graph is None and len(info.graphs) > 1:
        raise ValueError(f"the model has several graphs: choose one of {list(info.graphs)} with --graph")
    return Context(backend, binary, info, InitContext(method_name=arguments.graph))


def layout_of(spec: TensorSpec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"


def show(arguments: argparse.Namespace, data: Any, lines: Iterable[str]) -> None:
    print(json.dumps(data, indent=1) if arguments.json else "\n".join(lines))
