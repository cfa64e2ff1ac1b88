"""`qnn-exec inspect` and `qnn-exec compile`."""

import argparse
import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sharedmem.runtime import columns, format_size, printable

from .. import _entry, _libraries, _onnx_files, _soc
from .._binary import Binary, read_info
from .._program import Program
from .._specs import TensorSpec
from . import common


def _tensors(specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    return [{**dataclasses.asdict(spec), "dtype": spec.dtype.name} for spec in specs]


def _describe_binary(binary: Binary, backend: str) -> dict[str, Any]:
    info = read_info(binary, _libraries.find_backend(backend))
    return {
        "bytes": binary.nbytes,
        "signature": binary.signature,
        "qnn": info.build_id,
        "soc": _soc.name_of(info.soc) if info.soc else None,
        "spill_fill_bytes": info.spill_fill_size,
        "shares_weights": info.shares_weights,
        "graphs": [
            {
                "name": graph.name,
                "vtcm_mb": graph.vtcm_mb,
                "optimization": graph.optimization,
                "inputs": _tensors(port.spec for port in graph.inputs),
                "outputs": _tensors(port.spec for port in graph.outputs),
            }
            for graph in info.graphs.values()
        ],
    }


def _describe_program(program: Program) -> dict[str, Any]:
    graphs = program._graphs.values()
    return {
        "signature": program.signature,
        "named_data": sorted({value._key for graph in graphs for value in graph.values if value._key}),
        "graphs": [
            {
                "name": graph.name,
                "nodes": len(graph.nodes),
                "inputs": _tensors(value.spec for value in graph.values if value._is_input),
                "outputs": _tensors(graph.values[index].spec for index in graph.outputs),
            }
            for graph in graphs
        ],
    }


def _describe_onnx(graph: Any) -> dict[str, Any]:
    import onnx

    def tensor(value: Any) -> dict[str, Any]:
        declared = value.type.tensor_type
        dtype = str(onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)) if declared.elem_type else "?"
        return {"name": value.name, "shape": _onnx_files.declared_shape(declared), "dtype": dtype}

    inputs, outputs = map(tensor, _onnx_files.inputs_of(graph)), map(tensor, graph.output)
    return {
        "graphs": [{"name": graph.name, "nodes": len(graph.node), "inputs": list(inputs), "outputs": list(outputs)}]
    }


def _quantization(given: dict[str, Any] | None) -> str:
    if not given:
        return ""
    if given["axis"] is not None:
        return f"{len(given['scale'])} scales on axis {given['axis']}"
    return f"scale {given['scale']:g}, zero point {given['zero_point']}"


def _lines(model: dict[str, Any]) -> Iterator[str]:
    yield from columns([[key, str(value)] for key, value in model.items() if key != "graphs" and value is not None])
    for graph in model["graphs"]:
        yield f"\ngraph {printable(graph['name'])}"
        yield from columns(
            [
                [f"  {kind[:-1]}", t["name"], f"{t['dtype']}{list(t['shape'])}", _quantization(t.get("quantization"))]
                for kind in ("inputs", "outputs")
                for t in graph[kind]
            ]
        )


def add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a context binary, a program or an ONNX file")
    common.add_backend_argument(parser, "htp")
    common.add_json_argument(parser)


def inspect(arguments: argparse.Namespace) -> int:
    """List a model's graphs, inputs and outputs, without compiling or running it."""
    file = Binary.open(arguments.model)
    kind = _entry.kind_of(file)
    if kind == _entry.PROGRAM:
        details = _describe_program(Program(arguments.model))
    elif kind == _entry.CONTEXT_BINARY:
        details = _describe_binary(file, arguments.backend)
    elif _onnx_files.is_compiled(model := _onnx_files.parse(file)):
        binary = _onnx_files.context_binary(model, file.label, Path(arguments.model).parent)
        kind, details = "EPContext ONNX model", _describe_binary(binary, arguments.backend)
    else:
        details = _describe_onnx(model.graph)
    details = {"kind": kind, **details}
    common.show(arguments, details, _lines(details))
    return 0


def add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the context binary to write")
    parser.add_argument("--vtcm-mb", type=common.positive, help="on-chip memory to use")
    parser.add_argument("--optimization", type=int, choices=(1, 2, 3))
    parser.add_argument("--io-handles", action="store_true", help="mark inputs and outputs as registered memory")
    parser.add_argument("--no-cache", action="store_true", help="neither read nor write the compile cache")


def compile(arguments: argparse.Namespace) -> int:
    """Compile a program or an ONNX file into a context binary."""
    file = Binary.open(arguments.model)
    converts = common.needs_converting(file)
    if not converts and _entry.kind_of(file) != _entry.PROGRAM:
        raise ValueError(f"{arguments.model} is compiled already, or is neither a program nor an ONNX model")
    if os.path.exists(arguments.output) and os.path.samefile(arguments.model, arguments.output):
        raise ValueError("the output would replace the model: choose another name")
    options = {name: getattr(arguments, name) for name in ("vtcm_mb", "optimization", "io_handles")}
    binary = common.binary_of(arguments, converts, cache=not arguments.no_cache, **options)
    binary.save(arguments.output)
    details = {"output": arguments.output, **_describe_binary(binary, arguments.backend)}
    common.show(arguments, details, [f"wrote {arguments.output}: {format_size(binary.nbytes)} for {details['soc']}"])
    return 0
