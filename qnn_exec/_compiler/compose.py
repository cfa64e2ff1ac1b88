"""Hands graphs to QNN's compiler. Runs in the worker process."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._model.builder import Definition, Node
from .._model.specs import PLAIN_TYPES, TensorSpec, is_float, make_spec
from .._qnn import abi, socs
from .._qnn.abi import Structs, ffi
from .._qnn.backend import Backend
from .._qnn.errors import check, code_name, complaints, forward_log
from .._qnn.tensors import describe_tensor, type_code
from .context_writer import ContextWriter
from .lowering import Lowering

# The fields of `NodeSupport` but `supported`.
Verdict = tuple[str, str, str, str, str, str]


class _Composer:
    """One graph as QNN's structs. With a graph handle, each tensor is also created in that graph."""

    def __init__(self, backend: Backend, graph: Definition, io_handles: bool = False, handle: Any = None) -> None:
        self._api, self._graph, self._handle = backend.api, graph, handle
        self._structs = Structs()
        self._tensors, outputs, lowering = [], set(graph.outputs), Lowering(graph, backend.is_htp)
        self.lowered, self._values = lowering.of, lowering.values
        for value in self._values:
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
        return self._values[node.outputs[0]].name

    def float_advice(self, node: Node, soc: int) -> str:
        """Return advice for a refused node, if its floats explain the refusal."""
        has_floats = any(is_float(self._values[i].dtype) for i in (*node.inputs, *node.outputs) if i is not None)
        return socs.quantized_model_advice(soc, is_onnx=False) if has_floats and socs.lacks_floats(soc) else ""

    def op_configs(self, node: Node) -> list[Any]:
        """Return what QNN is given for one of the graph's nodes."""
        return [self._op_config(lowered) for lowered in self.lowered[node.outputs].nodes]

    def _op_config(self, node: Node) -> Any:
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


def verdicts(context: ContextWriter, graphs: list[Definition]) -> Iterator[Verdict]:
    """Yield each node's graph, name and op, with any reason for refusing, rewriting and distrusting it."""
    backend = context.backend
    for graph in graphs:
        composer = _Composer(backend, graph)
        for node in graph.nodes:
            forward_log()
            statuses = (backend.api.backendValidateOpConfig(backend.handle, op) for op in composer.op_configs(node))
            reason = ""
            if code := next(filter(None, statuses), 0) & 0xFFFF:
                advice = composer.float_advice(node, context.soc) if backend.is_htp else ""
                reason = "; ".join(filter(None, [f"{code} ({code_name(code)})", advice, *complaints(forward_log())]))
            lowered = composer.lowered[node.outputs]
            rewritten, warning = ("; ".join(dict.fromkeys(each)) for each in (lowered.rewritten, lowered.warnings))
            yield graph.name, composer.name_of(node), node.op, reason, rewritten, warning


def add_graphs(context: ContextWriter, graphs: list[Definition], report: Callable[[str], None]) -> None:
    backend, api = context.backend, context.backend.api
    for position, graph in enumerate(graphs, 1):
        report(f"graph {graph.name!r} ({position} of {len(graphs)}, {len(graph.nodes)} nodes)")
        handle = context.create_graph(graph.name)
        composer = context.keep(_Composer(backend, graph, context.options.io_handles, handle))
        for node in graph.nodes:
            floats = composer.float_advice(node, context.soc) if backend.is_htp else ""
            advice = f"The node is {composer.name_of(node)!r} ({node.op}) in graph {graph.name!r}"
            advice += f". {floats}" if floats else ": qe.check lists every refusal"
            for config in composer.op_configs(node):
                check(api.backendValidateOpConfig(backend.handle, config), "backendValidateOpConfig", advice)
                check(api.graphAddNode(handle, config), "graphAddNode", advice)
        context.finalize(handle, graph.name)
