"""A program file, which is compiled when it is opened."""

from typing import Any

from .._compiler.programs import compile_program
from .._compiler.request import Request
from .._model.plan import Model, chosen_graphs
from .._model.program import Program
from .._model.specs import describe_tensors
from .._storage.blob import Blob


def describe(file: Blob, request: Request) -> dict[str, Any]:
    program = Program([file])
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
    return compile_program(program._only(chosen_graphs(program.graph_names, request.init.method_name)), request)


def open_model(file: Blob, request: Request) -> Model:
    return open_program(Program([file]), request)
