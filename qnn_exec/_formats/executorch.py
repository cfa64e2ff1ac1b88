"""An ExecuTorch .pte file whose methods were lowered to QNN. Each method is a graph."""

import dataclasses
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

from .._compiler.request import Request
from .._model.binary_info import BinaryInfo, GraphInfo, Port
from .._model.plan import GraphPlan, Model, chosen_graphs
from .._qnn import libraries
from .._qnn.system import read_info
from .._storage.blob import Blob
from .._storage.kinds import is_dlc
from . import dlc
from .containers import Call, graph_called, paired, plan_of_calls, reading, spans_of
from .descriptions import describe_graphs, describe_model
from .executorch_program import KIND, DelegateCall, Method, ProgramReader

# The delegate puts a mark, a signature and the size in front of a context binary. After 1.1 it pads them with zeros.
_HEADER, _MARK, _PADDED_HEADER_SIZE = struct.Struct("<IqQ"), 0x5678ABCD, 256
# Its ports' names are all that ties them to a call's arguments, and the old state to the new.
_INPUT_PORT = re.compile(r"input_(?P<position>\d{1,9})_(?P<name>.*?)([@_]0)?", re.DOTALL)
_STATE_PORT = re.compile(r"mutbuf_(\d+)")


def _unwrapped(data: Blob) -> Blob:
    """Return the context binary in a delegate's data, or with "online prepare" a DLC."""
    mark, _, nbytes = _HEADER.unpack(data.span(0, _HEADER.size).contents())
    if mark != _MARK:
        return data
    is_padded = not any(data.read(_HEADER.size, _PADDED_HEADER_SIZE - _HEADER.size))
    return data.span(_PADDED_HEADER_SIZE if is_padded else _HEADER.size, nbytes)


def _state_ports(ports: Sequence[Port]) -> dict[str, Port]:
    return {match[1]: port for port in ports if (match := _STATE_PORT.search(port.spec.name))}


def _input_name(port: Port) -> re.Match[str]:
    if match := _INPUT_PORT.fullmatch(port.spec.name):
        return match
    raise ValueError(f"its port {port.spec.name!r} is not named as ExecuTorch names inputs")


def _arguments(call: DelegateCall, graph: GraphInfo) -> tuple[dict[Port, int], dict[Port, int]]:
    inputs, outputs = (
        [port for port in ports if not _STATE_PORT.search(port.spec.name)] for ports in (graph.inputs, graph.outputs)
    )
    if not call.is_from_binary:
        inputs.sort(key=lambda port: int(_input_name(port)["position"]))
        outputs = [port for port in outputs if port.spec.name.startswith("output_")]
    return paired(inputs, call.arguments[: len(inputs)]), paired(outputs, call.arguments[len(inputs) :])


def _plan(
    method: Method, others: list[Method], infos: Sequence[BinaryInfo], places: list[tuple[int, int]]
) -> GraphPlan:
    tensors, state, calls = dict(method.tensors), dict(method.state), []
    names = {index: f"output_{position}" for position, index in enumerate(method.outputs)}
    names.update((index, f"input_{position}") for position, index in enumerate(method.inputs))
    for call in method.calls:
        binary = places.index(call.place)
        # Older releases name a graph otherwise. But online prepare may leave out all but the first method's.
        is_own = all(other.place != call.place for rival in others for other in rival.calls)
        graph = graph_called(method.name, infos[binary], takes_any=is_own)
        inputs, outputs = _arguments(call, graph)
        for port, index in [*inputs.items(), *outputs.items()]:
            if call.is_from_binary:
                names[index] = port.spec.name
            elif index in method.inputs:
                names[index] = _input_name(port)["name"]
        updates = _state_ports(graph.outputs)
        for key, port in _state_ports(graph.inputs).items():
            if key not in updates:
                raise ValueError(f"nothing updates its state {port.spec.name!r}")
            old = inputs[port] = max(tensors, default=0) + 1
            state[old] = outputs[updates[key]] = old + 1
            tensors.update({old: port.spec, old + 1: updates[key].spec})
        calls.append(Call(binary, graph, inputs, outputs))
    for index, spec in tensors.items():
        tensors[index] = dataclasses.replace(spec, name=spec.name or names.get(index, f"value_{index}"))
    return plan_of_calls(method.name, tensors, method.inputs, method.outputs, calls, method.data, state)


def _read(
    file: Blob, request: Request
) -> tuple[list[Blob], Callable[[Sequence[BinaryInfo]], list[GraphPlan]], dict[str, Any]]:
    """Return the delegates' data, how to plan the methods over it, and what the constant methods return."""
    with reading(file, KIND):
        program = ProgramReader(file)
    wanted = chosen_graphs([method.name for method in program.methods], request.init.method_name)
    methods = [method for method in program.methods if method.name in wanted]
    places = list(dict.fromkeys(call.place for method in methods for call in method.calls))

    def plans(infos: Sequence[BinaryInfo]) -> list[GraphPlan]:
        with reading(file, KIND):
            return [_plan(method, [m for m in program.methods if m is not method], infos, places) for method in methods]

    with reading(file, KIND):
        return [_unwrapped(data) for data in spans_of(file, places)], plans, program.facts


def open_model(file: Blob, request: Request) -> Model:
    held, plans, _ = _read(file, request)
    compiled = [dlc.compiled(data, request) if is_dlc(data) else (data, {}) for data in held]
    model = Model(tuple(binary for binary, _ in compiled), plans, is_compiled_here=any(map(is_dlc, held)))
    return model.with_costs([costs for _, costs in compiled])


def open_ready(file: Blob, request: Request) -> Model | None:
    held, plans, _ = _read(file, request)
    return None if any(map(is_dlc, held)) else Model(tuple(held), plans)


def describe(file: Blob, request: Request) -> dict[str, Any]:
    held, plans, facts = _read(file, request)
    if any(map(is_dlc, held)):
        infos = [
            dlc.interface(data, request)
            if is_dlc(data)
            else read_info(data, libraries.find_backend(request.backend_name))
            for data in held
        ]
        description = {"graphs": describe_graphs(plans(infos), infos)}
    else:
        description = describe_model(Model(tuple(held), plans), request)
    return {"constant_methods": facts, **description} if facts else description
