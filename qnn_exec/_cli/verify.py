"""`qnn-exec verify`: checks a model's results against onnxruntime's."""

import argparse
import contextlib
import dataclasses
import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from .._entry import load
from .._frontends.verify import is_loadable
from .._frontends.verify import verify as verify_model
from .._model.specs import make_spec
from .._storage.blob import Blob
from . import common, input_files, run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX model, or with --reference any file that run takes")
    run.add_input_arguments(parser)
    parser.add_argument(
        "--reference", metavar="ONNX", help="the model that it was compiled or quantized from (default: itself)"
    )
    common.add_backend_argument(parser, "htp")
    common.add_target_arguments(parser)
    common.add_cpu_nodes_argument(parser)
    # Every command that compiles takes it. Here the report lists what fell back, so it is always on.
    parser.add_argument("--cpu-fallback", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(
        "--tolerance",
        type=float,
        help="the error allowed, relative to a row's largest value (default: 0.03, or 0.1 if quantized)",
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the random inputs, if no files are given")
    common.add_json_argument(parser)


def _shape_in(path: Path, name: str) -> tuple[int, ...] | None:
    """None for a raw file. A damaged one is reported when it is read."""
    with contextlib.suppress(ValueError, KeyError, EOFError, zipfile.BadZipFile):
        if isinstance(loaded := np.load(path, mmap_mode="r"), np.ndarray):
            return tuple(loaded.shape)
        with loaded:
            return tuple(loaded[loaded.files[0] if len(loaded.files) == 1 else name].shape)
    return None


def _read_inputs(source: Blob, shapes: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Any]:
    """Read the input files, whose own shapes fix the model's dynamic ones."""
    from .._onnx import files, interface

    model = files.read_source(source)
    declared = interface.inputs(model)
    paths = run.files_of(arguments.inputs, declared)
    found = {name: _shape_in(path, name) for name, path in paths.items()}
    fixed = interface.fixed_shapes(model, {name: shape for name, shape in found.items() if shape is not None} | shapes)
    specs = (make_spec(name, tuple(shape), declared[name].dtype, None) for name, shape in fixed.items())
    return {spec.name: input_files.read(paths[spec.name], spec, arguments.raw, len(paths) == 1) for spec in specs}


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_for_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def verify(arguments: argparse.Namespace) -> int:
    """Compare a model's outputs with those of onnxruntime's CPU provider, and name the node that diverges."""
    source, shapes = Blob.open(arguments.model), dict(arguments.shape)
    options = {name: getattr(arguments, name) for name in ("reference", "tolerance", "seed", "cpu_nodes")}
    if arguments.inputs and arguments.reference and is_loadable(source):
        with load(arguments.model, arguments.backend, soc=arguments.soc) as context:
            graph = context.graph()
            inputs = run.read_inputs(run.files_of(arguments.inputs, graph.inputs), graph, arguments.raw)
            report = dataclasses.replace(verify_model(context, inputs, **options), model=source.label)
    else:
        given = _read_inputs(source, shapes, arguments) if arguments.inputs and not is_loadable(source) else None
        report = verify_model(source, given, arguments.soc, shapes, arguments.backend, **options)
    common.show(arguments, {"ok": report.ok, **_for_json(dataclasses.asdict(report))}, [str(report)])
    return 0 if report.ok else 1
