"""A program file, which is compiled when it is opened."""

from typing import Any

from .._compiler.programs import program_binary
from .._model.plan import Model, chosen_graphs
from .._model.program import Program
from .._storage.blob import Blob
from .descriptions import describe_tensors
from .format import Format, Request


def _recognises(file: Blob) -> bool:
    return file.read(8, 2) == b'{"'  # safetensors: a length, then JSON


def _describe(file: Blob, request: Request) -> dict[str, Any]:
    program = Program(file)
    graphs = program._graphs.values()
    return {
        "signature": program.signature,
        "named_data": sorted({value._key for graph in graphs for value in graph.values if value._key}),
        "graphs": [
            {
                "name": graph.name,
                "nodes": len(graph.nodes),
                "inputs": describe_tensors(value.spec for value in graph.values if value._is_input),
                "outputs": describe_tensors(graph.values[index].spec for index in graph.outputs),
            }
            for graph in graphs
        ],
    }


def open_program(program: Program, request: Request) -> Model:
    wanted = program._only(chosen_graphs(program.graph_names, request.init.method_name))
    binary = program_binary(wanted, request.backend, request.init, request.soc, **request.options)
    return Model((binary,), is_compiled_here=True)


FORMAT = Format("program", _recognises, _describe, lambda file, request: open_program(Program(file), request))
