"""A program file, which is compiled when it is opened."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from .._compiler.programs import program_binary
from .._model.binary_info import BinaryInfo
from .._model.plan import GraphPlan, Model, chosen_graphs, plans_of
from .._model.program import Program
from .._model.specs import TensorSpec, describe_tensors
from .._storage.blob import Blob
from .format import Format, Request


def _recognises(file: Blob) -> bool:
    return file.read(8, 2) == b'{"'  # safetensors: a length, then JSON


def _describe(file: Blob, request: Request) -> dict[str, Any]:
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


def model_of(program: Program, binary: Blob) -> Model:
    """A program's binary holds each scalar as one element. Its graphs give them their shape back."""
    scalars = {(graph.name, v.name) for graph in program._graphs.values() for v in graph.values if not v.shape}

    def as_built(graph: str, specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        return tuple(dataclasses.replace(spec, shape=()) if (graph, spec.name) in scalars else spec for spec in specs)

    def plans(infos: Sequence[BinaryInfo]) -> list[GraphPlan]:
        return [
            dataclasses.replace(p, inputs=as_built(p.name, p.inputs), outputs=as_built(p.name, p.outputs))
            for p in plans_of(infos)
        ]

    return Model((binary,), plans, is_compiled_here=True)


def open_program(program: Program, request: Request) -> Model:
    wanted = program._only(chosen_graphs(program.graph_names, request.init.method_name))
    binary = program_binary(wanted, request.backend, request.init, request.soc, **request.options)
    return model_of(wanted, binary)


FORMAT = Format("program", _recognises, _describe, lambda file, request: open_program(Program([file]), request))
