"""One run of a graph, from checked arguments to its results and events."""

import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sharedmem as sm
from sharedmem import Event
from sharedmem.runtime import events

from .._model.plan import CpuPart, GraphPlan
from .._model.specs import TensorSpec, has_fixed_shape
from . import routes
from .arguments import Argument, check_names
from .copying import transfer
from .cpu_part import new_session
from .loaded import LoadedModel
from .overlap import Cautions, check_outputs_apart
from .parts import Parts
from .workspace import new_workspace

Row = tuple[str, int, str, str]  # a tensor's name, bytes, route and reason


@dataclasses.dataclass
class Job:
    """What a run works on."""

    arguments: list[Argument]
    # All that the parts see, by name: arrays, but for values whose shape depends on the data.
    tensors: dict[str, Any]
    # The caller's outputs, in order.
    outputs: dict[str, Any]
    staged: list[tuple[Argument, NDArray[Any]]] = dataclasses.field(default_factory=list)
    # For outputs that no part makes: each one's array, and the name of the input or constant that fills it.
    filled: list[tuple[NDArray[Any], str]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Report:
    start_ns: int
    duration_ns: int
    rows: tuple[Row, ...]
    further: list[Event]


class Runner:
    """What all the runs and bindings of one graph share."""

    def __init__(self, model: LoadedModel, plan: GraphPlan) -> None:
        self.model, self.plan = model, plan
        self.inputs = types.MappingProxyType({spec.name: spec for spec in plan.inputs})
        self.outputs = types.MappingProxyType({spec.name: spec for spec in plan.outputs})
        self.unfixed_outputs = [spec.name for spec in plan.outputs if not has_fixed_shape(spec)]
        self._unmade_outputs = plan.unmade_outputs
        self._sessions = {i: new_session(part) for i, part in enumerate(plan.parts) if isinstance(part, CpuPart)}
        self.workspace = new_workspace(plan, model.new_buffer)
        self.cautions = Cautions(model.takes_handles)
        self._staging: dict[tuple[str, bool], NDArray[Any]] = {}

    def release(self) -> None:
        """Lets go of its memory. A run in progress holds what it needs."""
        self.workspace, self._staging = {}, {}

    def new_parts(self) -> Parts:
        return Parts(self.model, self.plan, self._sessions)

    def arguments(
        self,
        inputs: Any,
        outputs: Any,
        allocate: Callable[[TensorSpec], NDArray[Any]],
        all_inputs_needed: bool,
        copy_inputs: bool = False,
    ) -> tuple[list[Argument], dict[str, Any]]:
        """The checked arguments, and the inputs that have no fixed shape and so pass as they are."""
        inputs = check_names(inputs, self.inputs, "input", all_inputs_needed)
        outputs = check_names(outputs, self.outputs, "output", False)
        arguments, unfixed = [], {}
        for specs, given, is_output in ((self.inputs, inputs, False), (self.outputs, outputs, True)):
            for name, spec in specs.items():
                if has_fixed_shape(spec):
                    value = given[name] if name in given else allocate(spec)
                    arguments.append(Argument(spec, is_output, value, copy_inputs and not is_output))
                elif is_output and name in given:
                    raise ValueError(f"the shape of output {name!r} depends on the data: leave it out")
                elif name in given:
                    unfixed[name] = given[name]
                elif not is_output:
                    raise ValueError(f"input {name!r} has no fixed shape, so it cannot be allocated: pass it")
        if len(outputs) > 1:
            check_outputs_apart(arguments)
        return arguments, unfixed

    def job(self, arguments: list[Argument], others: Mapping[str, Any]) -> Job:
        """Call without the gate, since it may allocate."""
        job, staging = Job(arguments, {**self.workspace, **others}, dict.fromkeys(self.outputs)), self._staging
        for argument in arguments:
            name, array = argument.spec.name, argument.given
            if argument.is_output:
                job.outputs[name] = array
            if argument.reason:
                key = (name, argument.is_output)
                if key not in staging:
                    staging.setdefault(key, self.model.new_array(argument.spec))
                array = staging[key]
                job.staged.append((argument, array))
            if argument.is_output and name in self._unmade_outputs:
                job.filled.append((array, name))
            else:
                job.tensors[name] = array
        return job

    def execute(self, parts: Parts, job: Job) -> Report | None:
        """Needs the gate, and `parts` pointed at the job's tensors. There is a report if anyone listens."""
        copies: list[Event] | None = [] if self.model.reporter.has_listeners else None
        self._transfer(job, False, copies)
        start, further = events.now(), []
        if copies is None:
            parts.execute(job.tensors)
        else:
            further = parts.execute_with_events(job.tensors)
        duration = events.now() - start
        for array, name in job.filled:
            np.copyto(array, np.reshape(job.tensors[name], array.shape))
        self._transfer(job, True, copies)
        for name in self.unfixed_outputs:
            job.outputs[name] = self._shared_copy(name, job.tensors[name], copies)
        if copies is None:
            return None
        staged = {argument.spec.name for argument, _ in job.staged}
        moved = [(name, job.tensors[name].nbytes, why) for name, why in parts.reasons.items() if name not in staged]
        return Report(start, duration, self.rows(moved), copies + further)

    def rows(self, tensors: Sequence[tuple[str, int, str]]) -> tuple[Row, ...]:
        """For the profile, from each tensor's name, bytes, and reason to go by address."""
        specs = {**self.inputs, **self.outputs}
        return (
            *((name, nbytes, events.BY_ADDRESS if why else events.REGISTERED, why) for name, nbytes, why in tensors),
            *((name, specs[name].nbytes, events.ADVICE, routes.FLOAT_EDGE) for name in sorted(self.plan.float_edges)),
        )

    def send(self, report: Report | None) -> None:
        """Call without the gate."""
        if report is not None:
            self.send_run(report.rows, report.start_ns, report.duration_ns)
            for event in report.further:
                events.emit(event, self.model.reporter.tracer)

    def send_run(self, rows: tuple[Row, ...], start_ns: int, duration_ns: int) -> None:
        reporter = self.model.reporter
        events.emit_run(start_ns, duration_ns, self.plan.name, reporter.backend, rows, reporter.tracer)

    def _copy_event(self, start: int, name: str, nbytes: int, reason: str) -> Event:
        duration, line = events.now() - start, events.user_line()
        return Event("tensor", start, duration, nbytes, *line, self.plan.name, name, events.COPIED, reason)

    def _transfer(self, job: Job, outputs: bool, copies: list[Event] | None) -> None:
        for argument, staging in job.staged:
            if argument.is_output == outputs:
                start = events.now()
                transfer(argument, staging)
                if copies is not None:
                    copies.append(self._copy_event(start, argument.spec.name, staging.nbytes, argument.reason))

    def _shared_copy(self, name: str, value: Any, copies: list[Event] | None) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        start = events.now()
        result = np.empty_like(value) if value.dtype.hasobject else sm.empty_like(value)
        result[...] = value
        if copies is not None:
            copies.append(self._copy_event(start, name, value.nbytes, routes.DATA_DEPENDENT))
        return result
