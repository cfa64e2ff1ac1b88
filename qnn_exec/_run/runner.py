"""Running a plan's parts in order, on one set of arguments."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sharedmem as sm
from sharedmem import Event, runtime
from sharedmem.runtime import events

from .. import _core
from .._model.plan import GraphPlan, NpuPart, summary_of
from .._model.specs import has_fixed_shape
from .._qnn import abi
from .._qnn.binary import LoadedBinary
from .._qnn.registrations import ByAddress, SharedTensor, TensorType, keep_largest, type_of
from . import reasons
from .arguments import Arguments
from .cpu_part import CpuCall, CpuSession
from .loaded import LoadedModel
from .traffic import traffic_rows

Report = Callable[[], None]  # Tells the listeners about a run. Call it without the lock.


class Runner:
    """Holds a call for each part of a plan. A graph has one runner, and each binding has its own copy.

    The calls keep addresses and no arrays, so whoever sets the addresses must keep those arrays alive.
    """

    def __init__(
        self,
        model: LoadedModel,
        plan: GraphPlan,
        sessions: Mapping[int, CpuSession],
        workspace: Mapping[str, NDArray[Any]],
        state_bytes: int = 0,
    ) -> None:
        self.model, self.plan, self._sessions, self.workspace = model, plan, sessions, workspace
        self.inputs = types.MappingProxyType({spec.name: spec for spec in plan.inputs})
        self.outputs = types.MappingProxyType({spec.name: spec for spec in plan.outputs})
        self._unfixed_outputs = [spec.name for spec in plan.outputs if not has_fixed_shape(spec)]
        self._unmade_outputs = plan.unmade_outputs
        self._staging: dict[tuple[str, bool], NDArray[Any]] = {}
        # For each tensor that the NPU reads or writes: why it goes by address, or "" if it is registered.
        self.reasons: dict[str, str] = {}
        self._has_addresses = False
        self._traffic = functools.cache(functools.partial(traffic_rows, plan, model.infos, state_bytes))
        self.calls: list[_core.NpuCall | CpuCall] = []
        # Each NPU call with its binary, and the tensor's name and type at each port.
        self.on_npu: dict[_core.NpuCall, tuple[LoadedBinary, list[tuple[str, TensorType]]]] = {}
        specs = {spec.name: spec for spec in (*plan.inputs, *plan.outputs, *plan.intermediates)}
        for position, part in enumerate(plan.parts):
            if isinstance(part, NpuPart):
                binary = model.binaries[part.binary]
                ports = [(name, type_of(port)) for name, port in part.ports(binary.info)]
                self.calls.append(call := binary.new_call(part.graph, [name for name, _ in ports]))
                self.on_npu[call] = binary, ports
            else:
                self.calls.append(CpuCall(part, sessions[position], specs))

    def copy(self, state_bytes: int) -> "Runner":
        """Return a runner with calls of its own for a binding, over the same CPU sessions and workspace."""
        return Runner(self.model, self.plan, self._sessions, self.workspace, state_bytes)

    def calls_for_c(self) -> tuple[_core.NpuCall | Callable[[], None], ...]:
        """Return the calls if they are all there is to a run, and otherwise none."""
        # Only an NPU call notices that the model has closed.
        if not self.on_npu or self._unmade_outputs or self._unfixed_outputs:
            return ()
        calls = [call.run_bound if isinstance(call, CpuCall) else call for call in self.calls]
        return () if None in calls else tuple(filter(None, calls))

    def only_call(self) -> _core.NpuCall | None:
        """Return QNN's execute call, if it is all there is to a run."""
        plan = self.plan
        is_plain = not (plan.intermediates or plan.constants or self._unmade_outputs)
        is_one = len(self.calls) == len(self.on_npu) == 1
        return next(iter(self.on_npu)) if is_one and is_plain and all(map(has_fixed_shape, plan.inputs)) else None

    def gather(self, arguments: Arguments) -> dict[str, Any]:
        """Return the tensors that the parts work on, by name. It allocates staging buffers, so hold no lock."""
        tensors = {**self.workspace, **arguments.unfixed}
        for argument in arguments.fixed:
            name = argument.spec.name
            if argument.reason:
                if (key := (name, argument.is_output)) not in self._staging:
                    self._staging.setdefault(key, self.model.new_array(argument.spec))
                argument.array = self._staging[key]
                arguments.staged.append(argument)
            if not (argument.is_output and name in self._unmade_outputs):
                tensors[name] = argument.array
        return tensors

    # ---- With the lock ----

    @property
    def is_current(self) -> bool:
        """Whether the addresses are set, and no handle has been freed since."""
        return self._has_addresses and all(call.is_current for call in self.on_npu)

    def register_workspace(self) -> None:
        """Register the tensors between the parts. If the backend refuses, the first run tries again and reports it."""
        self.model.ensure_loaded()
        for binary, shared in self._shared(self.workspace).items() if self.model.takes_handles else ():
            binary.registrations.acquire(shared, persistent=True, allows_partial=True)

    def set_addresses(self, tensors: Mapping[str, Any], allows_partial: bool = False) -> str:
        """Register the tensors that are shared, and give each call its handles and addresses.

        With `allows_partial`, a tensor that the backend refuses goes by address, and the error's text is returned.
        """
        self._has_addresses, self.reasons, refusal = False, {}, ""
        by_binary = self._shared(tensors)
        for binary, shared in by_binary.items() if self.model.takes_handles else ():
            refusal = str(binary.registrations.acquire(shared, allows_partial=allows_partial) or refusal)
        for call in self.calls:
            if isinstance(call, CpuCall):
                call.set_addresses(tensors)
                continue
            binary, ports = self.on_npu[call]
            addresses = [runtime.address_of(tensors[name]) for name, _ in ports]
            registered = call.set_addresses(addresses)
            for (name, wanted), address, is_registered in zip(ports, addresses, registered, strict=True):
                reason = "" if is_registered else self._why_by_address(wanted, by_binary[binary].get(address))
                self.reasons[name] = self.reasons.get(name) or reason
        self._has_addresses = True
        return refusal

    def _shared(self, tensors: Mapping[str, Any]) -> dict[LoadedBinary, ByAddress]:
        """Find those of the tensors that each binary could register."""
        found: dict[LoadedBinary, ByAddress] = {binary: {} for binary, _ in self.on_npu.values()}
        for binary, ports in self.on_npu.values():
            for name, wanted in ports:
                if name in tensors and (lease := runtime.lease_of(tensors[name], name)) is not None:
                    keep_largest(found[binary], SharedTensor(wanted, lease, tensors[name]))
        return found

    def _why_by_address(self, wanted: TensorType, shared: SharedTensor | None) -> str:
        if shared is None:
            return events.ORDINARY
        return self.model.why_no_handles or (reasons.REFUSED if shared.type == wanted else reasons.SAME_ADDRESS)

    def run(self, arguments: Arguments, tensors: dict[str, Any]) -> Report | None:
        """Copy the staged inputs in, run each part, and copy the staged outputs out. Set the addresses first."""
        found: list[Event] | None = [] if self.model.has_listeners else None
        self._copy_staged(arguments, False, found)
        start, of_parts = events.now(), []
        if found is None:
            for call in self.calls:
                call.execute(tensors) if isinstance(call, CpuCall) else call.execute(0)
        else:
            of_parts = self._execute_with_events(tensors)
        duration = events.now() - start
        for argument in arguments.fixed if self._unmade_outputs else ():
            if argument.is_output and argument.spec.name in self._unmade_outputs:
                np.copyto(argument.array, np.reshape(tensors[argument.spec.name], argument.array.shape))
        self._copy_staged(arguments, True, found)
        for name in self._unfixed_outputs:
            arguments.outputs[name] = self._shared_copy(name, tensors[name], found)
        if found is None:
            return None
        staged = {argument.spec.name for argument in arguments.staged}
        in_place = [(name, tensors[name].nbytes, why) for name, why in self.reasons.items() if name not in staged]
        return functools.partial(self.run_reporter(in_place, found + of_parts), start, duration)

    def _copy_staged(self, arguments: Arguments, outputs: bool, found: list[Event] | None) -> None:
        for argument in arguments.staged:
            if argument.is_output == outputs:
                start = events.now()
                argument.transfer(argument.array)
                if found is not None:
                    found.append(self.copy_event(start, argument.spec.name, argument.array.nbytes, argument.reason))

    def _shared_copy(self, name: str, value: Any, found: list[Event] | None) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        start = events.now()
        result = np.empty_like(value) if value.dtype.hasobject else sm.empty_like(value)
        result[...] = value
        if found is not None:
            found.append(self.copy_event(start, name, value.nbytes, reasons.DATA_DEPENDENT))
        return result

    # ---- Events ----

    def run_reporter(
        self, tensors: Sequence[tuple[str, int, str]], others: Sequence[Event] = ()
    ) -> Callable[[int, int], None]:
        """Return a function that reports a run, given its start and duration.

        Each tensor is a name, its bytes, and why it goes by address. The other events follow the run's own.
        """
        specs = {**self.inputs, **self.outputs}
        rows = (
            *((name, nbytes, events.BY_ADDRESS if why else events.REGISTERED, why) for name, nbytes, why in tensors),
            *((name, specs[name].nbytes, events.ADVICE, reasons.FLOAT_EDGE) for name in sorted(self.plan.float_edges)),
        )
        graph, backend, tracer = self.plan.name, self.model.description, self.model.tracer
        traffic = self._traffic  # Not called yet: it may have to look the costs up.

        def report(start_ns: int, duration_ns: int) -> None:
            events.emit_run(start_ns, duration_ns, graph, backend, (*rows, *traffic()), tracer)
            for event in others:
                events.emit(event, tracer)

        return report

    def copy_event(self, start: int, name: str, nbytes: int, reason: str) -> Event:
        duration, line = events.now() - start, events.user_line()
        return Event("tensor", start, duration, nbytes, *line, self.plan.name, name, events.COPIED, reason)

    def _execute_with_events(self, tensors: dict[str, Any]) -> list[Event]:
        """Run each part. Return an event for each of several, and QNN's own events if a listener wants them."""
        found, line = [], events.user_line()
        asks_qnn = events.wants_backend_events(self.model.tracer)
        for position, (part, call) in enumerate(zip(self.plan.parts, self.calls, strict=True)):
            start = events.now()
            if isinstance(call, CpuCall):
                call.execute(tensors)
            else:
                binary, _ = self.on_npu[call]
                call.execute(binary.profiler() if asks_qnn else 0)
                for event in binary.profile_events() if asks_qnn else ():
                    duration = event.value * 1000 if event.unit == abi.MICROSECONDS else 0
                    found.append(Event("qnn", start, duration, 0, *line, abi.text(event.name), count=event.value))
            if len(self.calls) > 1 or isinstance(call, CpuCall):
                label = f"{position} {summary_of(part)}"
                found.append(Event("part", start, events.now() - start, 0, *line, self.plan.name, label))
        return found
