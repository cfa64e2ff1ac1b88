"""Hands graphs to QNN's compiler. Runs in the worker process, which ends straight after."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._model.builder import Definition, Node
from .._model.specs import PLAIN_TYPES, TensorSpec, make_spec
from .._qnn import abi, socs
from .._qnn.abi import Structs, ffi
from .._qnn.backend import Backend
from .._qnn.errors import check, code_name, complaints, forward_log
from .._qnn.tensors import describe_tensor, type_code
from .options import CompileOptions


class _Composer:
    """One graph as QNN's structs. With a graph handle, each tensor is also created in that graph."""

    def __init__(self, backend: Backend, graph: Definition, io_handles: bool = False, handle: Any = None) -> None:
        self._api, self._graph, self._handle = backend.api, graph, handle
        self._structs = Structs()
        self._tensors, outputs = [], set(graph.outputs)
        for value in graph.values:
            role = abi.INPUT if value._is_input else abi.INTERMEDIATE if value._is_computed else abi.STATIC
            role = abi.OUTPUT if value._index in outputs else role
            # Only `check` meets a named constant without its data.
            data = np.zeros(value.spec.nbytes, np.uint8) if value._key else value._data
            self._tensors.append(self._tensor(value.spec, role, data, io_handles and role in (abi.INPUT, abi.OUTPUT)))

    def _tensor(self, spec: TensorSpec, role: int, data: NDArray[Any] | None = None, is_handle: bool = False) -> Any:
        tensor = self._structs.new("tensor *")
        describe_tensor(tensor, spec, role, abi.UNDEFINED if role == abi.ABSENT else type_code(spec), self._structs)
        tensor.memory_type = abi.HANDLE_MEMORY if is_handle else abi.RAW_MEMORY
        if data is not None:
            tensor.memory = self._structs.keep(ffi.from_buffer(data.reshape(-1).view(np.uint8)))
            tensor.nbytes = spec.nbytes
        if self._handle:
            advice = f"The tensor is {spec.name!r}, {spec.dtype}{list(spec.shape)}, in graph {self._graph.name!r}"
            check(self._api.tensorCreateGraphTensor(self._handle, tensor), "tensorCreateGraphTensor", advice)
        return tensor[0]

    def name_of(self, node: Node) -> str:
        return self._graph.values[node.outputs[0]].name

    def op_config(self, node: Node) -> Any:
        structs, name = self._structs, self.name_of(node)
        parameters = structs.new("parameter[]", len(node.parameters))
        for parameter, (key, array) in zip(parameters, node.parameters.items(), strict=True):
            parameter.name, parameter.is_tensor = structs.string(key), array.ndim > 0
            if array.ndim:
                spec = make_spec(f"{name}::{key}", array.shape, array.dtype, None)
                parameter.tensor = self._tensor(spec, abi.STATIC, array)
            else:
                parameter.scalar.data_type = PLAIN_TYPES[array.dtype.name]
                ffi.memmove(parameter.scalar.value, array.tobytes(), array.nbytes)
        inputs = [
            self._tensor(make_spec(f"{name}::{i}", (), "uint8", None), abi.ABSENT)
            if index is None
            else self._tensors[index]
            for i, index in enumerate(node.inputs)
        ]
        config = structs.new("op_config *", [1, *map(structs.string, (name, node.package, node.op))])
        config.parameter_count, config.parameters = len(parameters), parameters if node.parameters else ffi.NULL
        config.input_count, config.inputs = len(inputs), structs.new("tensor[]", inputs)
        config.output_count = len(node.outputs)
        config.outputs = structs.new("tensor[]", [self._tensors[index] for index in node.outputs])
        return config[0]


def _create_context(backend: Backend, soc: int, weight_sharing: bool) -> Any:
    structs, context = Structs(), ffi.new("handle *")
    sharing = structs.custom_option("htp_context_option", {"option": abi.HTP_WEIGHT_SHARING_OPTION, "enabled": 1})
    options = structs.option_list([sharing] if weight_sharing and backend.is_htp else [])
    status = backend.api.contextCreate(backend.handle, backend.device(soc), options, context)
    check(status, "contextCreate", f"The SoC is {socs.name_of(soc)}, and weight_sharing is {weight_sharing}")
    return context[0]


def _create_graph(backend: Backend, context: Any, name: str, options: CompileOptions) -> Any:
    structs, graph = Structs(), ffi.new("handle *")
    choices: list[dict[str, Any]] = []
    if backend.is_htp and options.vtcm_mb is not None:
        choices.append({"option": abi.HTP_VTCM_OPTION, "number": options.vtcm_mb})
    if backend.is_htp and options.optimization is not None:
        choices.append(
            {"option": abi.HTP_OPTIMIZATION_OPTION, "optimization": (abi.HTP_FINALIZE_LEVEL, options.optimization)}
        )
    listed = structs.option_list([structs.custom_option("htp_graph_option", choice) for choice in choices])
    advice = f"Check that SoC {socs.name_of(options.soc)} has an HTP, and room for vtcm_mb={options.vtcm_mb}"
    check(backend.api.graphCreate(context, name.encode(), listed, graph), "graphCreate", advice)
    return graph[0]


def verdicts(
    backend: Backend, graphs: list[Definition], options: CompileOptions
) -> Iterator[tuple[str, str, str, str]]:
    """Each node's graph, name, op, and the reason for refusing it or ''."""
    _create_context(backend, options.soc, weight_sharing=False)
    for graph in graphs:
        composer = _Composer(backend, graph)
        for node in graph.nodes:
            forward_log()
            code = backend.api.backendValidateOpConfig(backend.handle, composer.op_config(node)) & 0xFFFF
            reason = "; ".join([f"{code} ({code_name(code)})", *complaints(forward_log())]) if code else ""
            yield graph.name, composer.name_of(node), node.op, reason


def compile_graphs(
    backend: Backend, graphs: list[Definition], options: CompileOptions, output: Path, report: Callable[[str], None]
) -> None:
    api, composers = backend.api, []
    context = _create_context(backend, options.soc, options.weight_sharing)
    for position, graph in enumerate(graphs, 1):
        report(f"graph {graph.name!r} ({position} of {len(graphs)}, {len(graph.nodes)} nodes)")
        handle = _create_graph(backend, context, graph.name, options)
        composers.append(composer := _Composer(backend, graph, options.io_handles, handle))
        for node in graph.nodes:
            config = composer.op_config(node)
            advice = f"The node is {composer.name_of(node)!r} ({node.op}) in graph {graph.name!r}"
            advice += ": qe.check lists every refusal"
            check(api.backendValidateOpConfig(backend.handle, config), "backendValidateOpConfig", advice)
            check(api.graphAddNode(handle, config), "graphAddNode", advice)
        status = api.graphFinalize(handle, ffi.NULL, ffi.NULL)
        advice = f"The graph is {graph.name!r}, for SoC {socs.name_of(options.soc)}"
        if status & 0xFFFF == abi.OUT_OF_MEMORY:
            advice += (
                ". This seldom means the host's memory: an op has no implementation on that SoC, or does not fit "
                "its VTCM. Float models need a newer soc, such as SM8650; or raise vtcm_mb, or quantize"
            )
        # QNN only logs this, and writes a binary that the device would refuse.
        if not status and any("too big for hardware" in line for line in complaints(forward_log())):
            raise ValueError(f"SoC {socs.name_of(options.soc)} has less VTCM than vtcm_mb={options.vtcm_mb}")
        check(status, "graphFinalize", advice)

    report("writing the binary")
    size = ffi.new("uint64_t *")
    check(api.contextGetBinarySize(context, size), "contextGetBinarySize")
    binary = ffi.new("char[]", size[0])
    check(api.contextGetBinary(context, binary, size[0], size), "contextGetBinary")
    output.write_bytes(ffi.buffer(binary, size[0]))
