"""A graph's parts, pointed at one set of arrays. Everything here needs the gate."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from sharedmem import Event, runtime
from sharedmem.runtime import events

from .. import _core
from .._model.plan import GraphPlan, NpuPart, summary_of
from .._model.specs import has_fixed_shape
from .._qnn import abi
from .._qnn.context import form_of
from .._qnn.memory import Form, Place
from . import routes
from .cpu_part import CpuRunner
from .loaded import LoadedBinary, LoadedModel
from .registrations import Places, claim


class NpuRunner:
    def __init__(self, part: NpuPart, binary: LoadedBinary) -> None:
        self.binary = binary
        self.ports = [(name, form_of(port)) for name, port in part.ports(binary.context.info)]
        self.call, self.structs = binary.context.new_call(part.graph, [name for name, _ in self.ports])
        self.step = self.call

    def execute(self, tensors: object) -> None:
        self.call.execute(0)


class Parts:
    """It keeps addresses and no arrays, so whoever points it at some must keep those alive."""

    def __init__(self, model: LoadedModel, plan: GraphPlan, cpu_sessions: Mapping[int, Any]) -> None:
        self._model, self._plan = model, plan
        specs = {spec.name: spec for spec in (*plan.inputs, *plan.outputs, *plan.intermediates)}
        self._runners = [
            NpuRunner(part, model.binaries[part.binary])
            if isinstance(part, NpuPart)
            else CpuRunner(part, cpu_sessions[position], specs)
            for position, part in enumerate(plan.parts)
        ]
        self.on_npu = [runner for runner in self._runners if isinstance(runner, NpuRunner)]
        # For each tensor that the NPU reads or writes: why it goes by address, or "" if it is registered.
        self.reasons: dict[str, str] = {}
        self._is_pointed = False

    @property
    def steps(self) -> "tuple[_core.Step, ...]":
        """A whole run as plain calls, or none if there is more to do. Only QNN's calls know that a model has closed."""
        plan, steps = self._plan, [runner.step for runner in self._runners]
        is_all = None not in steps and not plan.unmade_outputs and all(map(has_fixed_shape, plan.outputs))
        return tuple(filter(None, steps)) if is_all and self.on_npu else ()

    @property
    def lone_call(self) -> _core.Call | None:
        """QNN's execute call, if that is all there is to a run."""
        plan = self._plan
        is_plain = not (plan.intermediates or plan.constants or plan.unmade_outputs)
        is_fixed = all(map(has_fixed_shape, plan.inputs))
        return self.on_npu[0].call if len(self._runners) == len(self.on_npu) == 1 and is_plain and is_fixed else None

    @property
    def is_current(self) -> bool:
        """False once a handle that it may use has died."""
        return self._is_pointed and all(runner.call.is_current for runner in self.on_npu)

    def _places(self, tensors: Mapping[str, Any]) -> dict[LoadedBinary, Places]:
        claimed: dict[LoadedBinary, Places] = {runner.binary: {} for runner in self.on_npu}
        for runner in self.on_npu:
            for name, form in runner.ports:
                if name in tensors and (lease := runtime.lease_of(tensors[name], name)) is not None:
                    claim(claimed[runner.binary], Place(form, lease, tensors[name]))
        return claimed

    def register_ahead(self, tensors: Mapping[str, Any]) -> None:
        """For those of the NPU's tensors that are among these. A refusal is left for a run to report."""
        for binary, places in self._places(tensors).items() if self._model.takes_handles else ():
            binary.registrations.acquire(places, ahead=True, insist=False)

    def point_at(self, tensors: Mapping[str, Any], insist: bool = True) -> str:
        """Without `insist`, what the backend will not register goes by address, and its refusal is returned."""
        self._is_pointed, self.reasons, refusal = False, {}, ""
        claimed = self._places(tensors)
        for binary, places in claimed.items() if self._model.takes_handles else ():
            refusal = str(binary.registrations.acquire(places, insist=insist) or refusal)
        for runner in self._runners:
            if isinstance(runner, CpuRunner):
                runner.point_at(tensors)
                continue
            addresses = [runtime.address_of(tensors[name]) for name, _ in runner.ports]
            registered = runner.call.point_at(addresses)
            for (name, form), address, is_registered in zip(runner.ports, addresses, registered, strict=True):
                reason = "" if is_registered else self._reason(form, claimed[runner.binary].get(address))
                self.reasons[name] = self.reasons.get(name) or reason
        self._is_pointed = True
        return refusal

    def _reason(self, form: Form, place: Place | None) -> str:
        if place is None:
            return events.ORDINARY
        return self._model.why_no_handles or (routes.REFUSED if place.form == form else routes.SAME_PLACE)

    def execute(self, tensors: MutableMapping[str, Any]) -> None:
        for runner in self._runners:
            runner.execute(tensors)

    def execute_with_events(self, tensors: MutableMapping[str, Any]) -> list[Event]:
        """Returns an event for each of several parts, and QNN's own if a listener wants them."""
        found, line = [], events.user_line()
        asks_qnn = events.wants_backend_events(self._model.reporter.tracer)
        for position, (part, runner) in enumerate(zip(self._plan.parts, self._runners, strict=True)):
            start = events.now()
            if asks_qnn and isinstance(runner, NpuRunner):
                runner.call.execute(runner.binary.context.profiler())
                for event in runner.binary.context.profile_events():
                    duration = event.value * 1000 if event.unit == abi.MICROSECONDS else 0
                    found.append(Event("qnn", start, duration, 0, *line, abi.text(event.name), count=event.value))
            else:
                runner.execute(tensors)
            if len(self._runners) > 1 or isinstance(runner, CpuRunner):
                label = f"{position} {summary_of(part)}"
                found.append(Event("part", start, events.now() - start, 0, *line, self._plan.name, label))
        return found
