"""Running a graph: `Graph.run` for arrays that change, a `Binding` for arrays that stay."""

import contextvars
import functools
import types
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import NDArray

import sharedmem as sm
from sharedmem import Event
from sharedmem.runtime import events, view_of

from . import _abi, _core
from ._abi import Structs
from ._anchor import Anchor
from ._binary import GraphInfo
from ._errors import failure
from ._operands import Operand, Slot, check_names, check_outputs_apart, choose_routes
from ._registry import Form
from ._session import Session
from ._specs import TensorSpec, describe_tensor

if TYPE_CHECKING:
    from ._context import Context

Arrays = dict[str, NDArray[Any]]
Result = TypeVar("Result")


def slots_of(info: GraphInfo) -> list[Slot]:
    return [
        Slot(port.spec, Form(port.spec.shape, port.data_type, port.spec.nbytes), is_output)
        for ports, is_output in ((info.inputs, False), (info.outputs, True))
        for port in ports
    ]


class _TensorArray:
    """QNN's tensor structs for one graph, and the execute call over them."""

    def __init__(self, session: Session, info: GraphInfo, slots: list[Slot]) -> None:
        ports, structs = (*info.inputs, *info.outputs), Structs()
        self._registry = session.registry
        self._tensors = structs.new("tensor[]", len(ports))
        for tensor, port in zip(self._tensors, ports, strict=True):
            describe_tensor(tensor, port.spec, port.role, port.data_type, structs)
            tensor.id, tensor.nbytes = port.id, port.spec.nbytes
        self._takes_handles = session.takes_handles
        described = tuple(
            (
                slot.spec.name,
                slot.spec.shape,
                slot.spec.dtype,
                self._registry.handles[slot.form] if self._takes_handles else None,
            )
            for slot in slots
        )
        handle = structs.keep(session.graph_handles[info.name])
        execute, cell, tensors = map(_abi.address, (session.backend.api.graphExecute, handle, self._tensors))
        self.call = _core.Call(execute, cell, tensors, structs, len(info.inputs), described, sm.empty, view_of)

    def point_at(self, operands: Sequence[Operand]) -> None:
        self._registry.acquire(choose_routes(operands, self._takes_handles))
        for tensor, operand in zip(self._tensors, operands, strict=True):
            memory = (
                self._registry.handles[operand.slot.form][operand.address] if operand.is_registered else operand.address
            )
            tensor.memory_type = _abi.HANDLE_MEMORY if operand.is_registered else _abi.RAW_MEMORY
            tensor.memory = _abi.ffi.cast("void *", memory)


class GraphState:
    """What the runs of one graph reuse. The context keeps it, so it must not refer to the context."""

    def __init__(self, session: Session, info: GraphInfo) -> None:
        self.info, self.slots = info, slots_of(info)
        self.input_slots = {slot.spec.name: slot for slot in self.slots if not slot.is_output}
        self.output_slots = {slot.spec.name: slot for slot in self.slots if slot.is_output}
        self.inputs = types.MappingProxyType({port.spec.name: port.spec for port in info.inputs})
        self.outputs = types.MappingProxyType({port.spec.name: port.spec for port in info.outputs})
        self.tensors = _TensorArray(session, info, self.slots)
        self.stand_ins: dict[int, NDArray[Any]] = {}


class Graph:
    """One graph of a context, from `Context.graph`. Runs on one context take turns, from any thread."""

    name: str
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    _session: Session

    def __init__(self, context: "Context", state: GraphState) -> None:
        self._context, self._session, self._state = context, context._session, state
        self.name, self.inputs, self.outputs = state.info.name, state.inputs, state.outputs

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None, copy: bool | None = None) -> Arrays:
        """Run once. Outputs that `out` does not give are new shared arrays, the caller's to keep.

        `copy=False` raises `CopyError` for any tensor that is not shared, contiguous and of the graph's
        dtype; `copy=True` copies every input.
        """
        session = self._session
        if not events.watchers and session.tracer is None and (copy is None or (not copy and session.takes_handles)):
            with session.gate:
                is_ready = session.is_loaded and not session.closed
                result = self._state.tensors.call.try_run(inputs, out) if is_ready else None
                if type(result) is dict:
                    return result
                if isinstance(result, int):
                    raise failure(result, "graphExecute")
        return self._run_carefully(inputs, out, copy)

    def run_async(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None, copy: bool | None = None
    ) -> Coroutine[Any, Any, Arrays]:
        """`run` on another thread, to be awaited. Leave its arrays alone until it has finished."""
        return _in_thread(functools.partial(self.run, inputs, out, copy), events.user_line())

    def bind(self, inputs: Mapping[str, Any] | None = None, outputs: Mapping[str, Any] | None = None) -> "Binding":
        """Fix the arrays of every later run, and register them now. What is not given is allocated, zeroed."""
        self._session.check_open()
        operands = self._operands(inputs, outputs, self._context._allocate, all_inputs_needed=False)
        for operand in operands:
            operand.refuse_copy(also_ordinary=events.copies_are_banned())
        return Binding(self, operands)

    def _operands(
        self,
        inputs: Any,
        outputs: Any,
        allocate: Callable[[TensorSpec], NDArray[Any]],
        all_inputs_needed: bool,
        copy_inputs: bool = False,
    ) -> list[Operand]:
        inputs = check_names(inputs, self._state.input_slots, "input", all_inputs_needed)
        outputs = check_names(outputs, self._state.output_slots, "output", False)
        operands = []
        for slot in self._state.slots:
            given = outputs if slot.is_output else inputs
            value = given[slot.spec.name] if slot.spec.name in given else allocate(slot.spec)
            operands.append(Operand(slot, value, copy_inputs and not slot.is_output))
        if len(outputs) > 1:
            check_outputs_apart(operands)
        return operands

    def _run_carefully(self, inputs: Any, out: Any, copy: bool | None) -> Arrays:
        session, state = self._session, self._state
        session.check_open()
        operands = self._operands(inputs, out, lambda spec: sm.empty(spec.shape, spec.dtype), True, bool(copy))
        if (copy is not None and not copy) or events.copies_are_banned():
            for operand in operands:
                operand.refuse_copy(also_ordinary=True)
        copied = [(position, operand) for position, operand in enumerate(operands) if operand.is_copied]
        for position, operand in copied:
            if (stand_in := state.stand_ins.get(position)) is None:
                stand_in = state.stand_ins.setdefault(position, self._context._allocate(operand.slot.spec))
            operand.use(stand_in)
        try:
            with session.gate:
                session.make_ready()
                for _, operand in copied:
                    if not operand.slot.is_output:
                        operand.transfer()
                self._context._register_described_tensors()
                state.tensors.point_at(operands)
                self._execute(state.tensors, operands)
        finally:
            session.send_events()
        return {operand.slot.spec.name: operand.given for operand in operands if operand.slot.is_output}

    def _execute(self, tensors: _TensorArray, operands: Sequence[Operand]) -> None:
        session = self._session
        profile = session.profile_handle()
        start = events.now()
        if status := tensors.call.execute(profile):
            raise failure(status, "graphExecute")
        session.record("run", start, 0, 1, self.name)
        for operand in operands:
            if operand.is_copied and operand.slot.is_output:
                operand.transfer()
        if not session.is_heard:
            return
        line, end = events.user_line(), events.now()
        for o in operands:
            when = (end if o.slot.is_output else start) - o.copy_ns
            spec = o.slot.spec
            session.queue(Event("tensor", when, o.copy_ns, spec.nbytes, *line, self.name, spec.name, o.route, o.reason))
        for event in session.profile_events() if profile else ():
            duration = event.value * 1000 if event.unit == _abi.MICROSECONDS else 0
            session.queue(Event("qnn", start, duration, 0, *line, _abi.text(event.name), count=event.value))

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"


class Binding:
    """A graph with its arrays fixed and registered, from `Graph.bind`. Write `inputs`, `run()`, read `outputs`."""

    def __init__(self, graph: Graph, operands: list[Operand]) -> None:
        self._graph, self._session, self._operands = graph, graph._session, operands
        self._inputs = types.MappingProxyType({o.slot.spec.name: o.given for o in operands if not o.slot.is_output})
        self._outputs = types.MappingProxyType({o.slot.spec.name: o.given for o in operands if o.slot.is_output})
        self._registry, self._anchor = self._session.registry, Anchor(operands)
        try:
            with self._session.gate:
                self._session.make_ready()
                self._tensors = _TensorArray(self._session, graph._state.info, graph._state.slots)
                graph._context._register_described_tensors()
                self._fetch_handles()
        finally:
            self._session.send_events()
        self._execute = self._tensors.call.execute

    @property
    def inputs(self) -> Mapping[str, NDArray[Any]]:
        return self._inputs

    @property
    def outputs(self) -> Mapping[str, NDArray[Any]]:
        return self._outputs

    def run(self) -> Mapping[str, NDArray[Any]]:
        """Run once on the bound arrays, and return `outputs`."""
        session = self._session
        if self._anchor.movable:
            self._anchor.check_unmoved()
        with session.gate:
            # Closing or unloading the context also changes the epoch.
            if self._epoch == self._registry.epoch and not events.watchers and session.tracer is None:
                if status := self._execute():
                    raise failure(status, "graphExecute")
                return self._outputs
        return self._run_carefully()

    def run_async(self) -> Coroutine[Any, Any, Mapping[str, NDArray[Any]]]:
        """`run` on another thread, to be awaited. Meanwhile another binding's inputs can be filled."""
        return _in_thread(self.run, events.user_line())

    def _fetch_handles(self) -> None:
        self._tensors.point_at(self._operands)
        self._epoch = self._registry.epoch

    def _run_carefully(self) -> Mapping[str, NDArray[Any]]:
        if events.copies_are_banned():
            for operand in self._operands:
                operand.refuse_copy(also_ordinary=True)
        try:
            with self._session.gate:
                self._session.make_ready()
                if self._epoch != self._registry.epoch:
                    self._fetch_handles()
                self._graph._execute(self._tensors, self._operands)
        finally:
            self._session.send_events()
        return self._outputs


async def _in_thread(work: Callable[[], Result], line: tuple[str, int]) -> Result:
    import asyncio

    variables = contextvars.copy_context()
    variables.run(events.handed_over_from.set, line)
    running = asyncio.get_running_loop().run_in_executor(None, variables.run, work)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        # A run cannot be stopped, and its arrays are not the caller's again until it ends.
        await asyncio.wait([running])
        raise
