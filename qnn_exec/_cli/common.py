"""What several commands share."""

import argparse
import json
from collections.abc import Iterable
from typing import Any

from .._formats import table
from .._formats.format import Request
from .._model.init_context import InitContext
from .._model.plan import Model
from .._model.specs import TensorSpec
from .._qnn import backends
from .._qnn.backend import Backend
from .._run.context import Context
from .._storage.blob import Blob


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
        return backends.get(arguments.backend)
    htp = backends.get("htp")
    return htp if htp.takes_handles else backends.get("sim")


def model_of(arguments: argparse.Namespace, **options: Any) -> Model:
    init = InitContext(method_name=arguments.graph, named_data=arguments.named_data)
    request = Request(backend_of(arguments).path, init, arguments.soc, dict(arguments.shape), options)
    return table.open_model(Blob.open(arguments.model), request)


def context_of(arguments: argparse.Namespace) -> Context:
    context = Context(backend_of(arguments), model_of(arguments), InitContext(method_name=arguments.graph))
    if len(context.graph_names) > 1:
        raise ValueError(f"the model has several graphs: choose one of {context.graph_names} with --graph")
    return context


def layout_of(spec: TensorSpec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"


def show(arguments: argparse.Namespace, data: Any, lines: Iterable[str]) -> None:
    print(json.dumps(data, indent=1) if arguments.json else "\n".join(lines))
