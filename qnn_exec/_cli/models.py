"""`qnn-exec inspect` and `qnn-exec compile`."""

import argparse
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sharedmem._text import columns, format_size, printable

from .._compiler.request import Request
from .._formats import saving, table
from .._formats.descriptions import describe_infos
from .._frontends.estimate import estimate as estimate_model
from .._log import listed
from .._model.init_context import InitContext
from .._model.options import SCHEMES, CompileOptions
from .._qnn.system import read_info
from .._storage.blob import Blob
from . import common, input_files


def _quantization(given: dict[str, Any] | None) -> str:
    if not given:
        return ""
    if given["axis"] is not None:
        return f"{len(given['scale'])} scales on axis {given['axis']}"
    return f"scale {given['scale']:g}, zero point {given['zero_point']}"


def _cpu_work(work: dict[str, Any]) -> str:
    if work["share"] is None:
        return f"unknown: {work['reason']}"
    if not work["nodes"]:
        return "nothing"
    count = len(work["nodes"])
    return f"about {work['share']:.0%} of the work, in {count} node{'s' * (count != 1)}, above all {work['reason']}"


def _lines(model: dict[str, Any]) -> Iterator[str]:
    facts = {key: value for key, value in model.items() if key != "graphs" and value is not None}
    yield from columns([[key, _cpu_work(value) if key == "cpu" else str(value)] for key, value in facts.items()])
    for graph in model["graphs"]:
        yield f"\ngraph {printable(graph['name'])}"
        yield from columns(
            [
                [f"  {kind[:-1]}", t["name"], f"{t['dtype']}{list(t['shape'])}", _quantization(t.get("quantization"))]
                for kind in ("inputs", "outputs")
                for t in graph[kind]
            ]
        )
        if len(parts := graph.get("parts", ())) > 1 or any(part["nodes"] for part in parts):
            yield from columns([[f"  part {i}", part["device"], listed(part["nodes"])] for i, part in enumerate(parts)])


def add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=common.MODEL_HELP)
    common.add_backend_argument(parser, "htp")
    common.add_target_arguments(parser)
    common.add_json_argument(parser)


def inspect(arguments: argparse.Namespace) -> int:
    """List a model's graphs, inputs and outputs, and what an ONNX model leaves to the CPU, without compiling it."""
    request = Request(arguments.backend, soc=arguments.soc, options=CompileOptions(shapes=dict(arguments.shape)))
    details = table.describe(Blob.open(arguments.model), request)
    common.show(arguments, details, _lines(details))
    return 0


def _add_tuning_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vtcm-mb", type=common.positive, help="the on-chip memory (VTCM) to use, in MB")
    parser.add_argument("--optimization", type=int, choices=(1, 2, 3), help="the compiler's optimization level")


def add_estimate_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    _add_tuning_arguments(parser)


def estimate(arguments: argparse.Namespace) -> int:
    """Show what QNN's compiler expects one run to cost on the NPU: its time, DDR traffic and memory."""
    given = CompileOptions().updated(vars(arguments))
    options = {name: value for name, value in vars(given).items() if value != getattr(CompileOptions, name)}
    init = InitContext(method_name=arguments.graph, named_data=arguments.named_data)
    cost = estimate_model(
        arguments.model, arguments.soc, dict(arguments.shape), backend=arguments.backend, init=init, **options
    )
    common.show(arguments, dataclasses.asdict(cost), [str(cost)])
    return 0


def add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help="the context binary to write, or OUT.onnx for an EPContext model",
    )
    _add_tuning_arguments(parser)
    parser.add_argument("--quantize", choices=SCHEMES, help="quantize a float ONNX model, calibrating it on --samples")
    parser.add_argument(
        "--samples",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="real inputs to check or calibrate on: an .npz for each run, an .npy for a lone input, or their folder",
    )
    parser.add_argument("--io-handles", action="store_true", help="mark inputs and outputs as registered memory")
    parser.add_argument(
        "--no-cache", dest="cache", action="store_false", help="neither read nor write the compile cache"
    )


def compile(arguments: argparse.Namespace) -> int:
    """Compile a program, an ONNX model or a DLC into a context binary or an EPContext model."""
    if os.path.exists(arguments.output) and os.path.samefile(arguments.model, arguments.output):
        raise ValueError("the output would replace the model: choose another name")
    samples = arguments.samples and input_files.read_samples(arguments.samples, arguments.model)
    model = common.model_of(arguments, samples)
    if not model.is_compiled_here:
        raise ValueError(f"{arguments.model} is compiled already, or is neither a program nor an ONNX model")
    infos = [read_info(binary, common.backend_of(arguments).path) for binary in model.binaries]
    saving.save(model, plans := model.plans(infos), infos, arguments.output)
    details = {"output": arguments.output, **describe_infos(model, infos)}
    target = f"{format_size(details['bytes'])} for {details['soc']}" if infos else "no part for the NPU"
    lines = [f"wrote {arguments.output}: {target}"]
    if agreement := next((plan.agreement for plan in plans), None):
        details["agreement"] = agreement
        lines += [printable(f"{name}: cosine {cosine:.4f} with the float model") for name, cosine in agreement.items()]
    common.show(arguments, details, lines)
    return 0
