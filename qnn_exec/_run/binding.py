"""A graph whose arrays stay the same from run to run."""

import functools
import types
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from sharedmem.runtime import events

from .. import _core
from .arguments import check_names
from .awaiting import in_thread
from .holds import Holds
from .overlap import outputs_in_inputs
from .routes import SAME_PLACE
from .runner import Job, Report, Runner
from .state import State, check_shareable, new_state, read_on, written_on


class _Current(Mapping[str, NDArray[Any]]):
    """A mapping whose arrays change as the state's buffers swap."""

    def __init__(self, get: Callable[[], Mapping[str, NDArray[Any]]]) -> None:
        self._get = get

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._get()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._get())

    def __len__(self) -> int:
        return len(self._get())

    def __repr__(self) -> str:
        return repr(self._get())


def _jobs(runner: Runner, inputs: Any, outputs: Any, state: State, overlap: bool) -> Iterator[Job]:
    """One for each side of the state. They differ in nothing else."""
    is_strict = events.copies_are_banned()
    for side in range(2 if state else 1):
        read, written = read_on(side, state.given), written_on(side, state.given)
        arguments, unfixed = runner.arguments({**inputs, **read}, {**outputs, **written}, runner.model.new_array, False)
        for argument in arguments:
            argument.refuse_copy(also_ordinary=is_strict)
        overlaps = outputs_in_inputs(arguments)
        for output, inside in overlaps:
            if output.spec.name in written or inside.spec.name in read:
                raise ValueError(f"{output} and {inside} overlap: state needs two buffers of its own")
        runner.cautions.warn("bind", [] if overlap else overlaps, arguments if is_strict else ())
        yield runner.job(arguments, {**unfixed, **state.own_tensors(side)})
        inputs = {**inputs, **{a.spec.name: a.given for a in arguments if not a.is_output}}
        outputs = {a.spec.name: a.given for a in arguments if a.is_output}


class Binding:
    """A graph with its arrays fixed and registered, from `Graph.bind`. Write `inputs`, `run()`, read `outputs`."""

    def __init__(self, runner: Runner, inputs: Any, outputs: Any, state: Any, overlap: bool) -> None:
        self._runner, self._model = runner, runner.model
        self._model.check_open()
        inputs = check_names(inputs, runner.inputs, "input", False)
        outputs = check_names(outputs, runner.outputs, "output", False)
        if not isinstance(state, Binding):
            state = new_state(runner.plan, {} if state is None else state, inputs, outputs, self._model.new_array)
        elif state._model is self._model:
            check_shareable(state := state._state, runner.plan, inputs, outputs)
        else:
            raise ValueError("only bindings of one context can share state")
        self._state: State = state
        self._jobs = jobs = list(_jobs(runner, inputs, outputs, state, overlap))
        self._holds = Holds(argument for job in jobs for argument in job.arguments)
        self._parts = [runner.new_parts() for _ in jobs]
        self._model.locked(self._register)
        self._may_be_copied = SAME_PLACE in self._parts[0].reasons.values() or not all(
            a.is_shared for a in jobs[0].arguments
        )
        arrays = [{name: job.tensors[name] for name in runner.inputs} for job in jobs]
        self._inputs: Mapping[str, NDArray[Any]] = types.MappingProxyType(arrays[0])
        self._outputs: Mapping[str, NDArray[Any]] = types.MappingProxyType(jobs[0].outputs)
        if state:
            self._inputs = _Current(lambda: arrays[state.side])
            self._outputs = _Current(lambda: jobs[1 - state.side if state.runs else 0].outputs)
        sides = tuple(parts.steps for parts in self._parts)
        self._bound = _core.BoundRun(self._model.gate, sides, state or None) if sides[0] else None
        # Only such a run can be reported without the help of Python.
        self._is_one_call = not state and self._parts[0].lone_call is not None

    @property
    def inputs(self) -> Mapping[str, NDArray[Any]]:
        return self._inputs

    @property
    def outputs(self) -> Mapping[str, NDArray[Any]]:
        return self._outputs

    def run(self) -> Mapping[str, NDArray[Any]]:
        """Run once on the bound arrays, and return `outputs`."""
        if self._holds.movable:
            self._holds.check_unmoved()
        if events.watchers or self._model.reporter.tracer is not None:
            self._run_watched()
        elif self._bound is None or not self._bound.run(None):
            self._runner.send(self._model.locked(self._run))
        return self._outputs

    def run_async(self) -> Coroutine[Any, Any, Mapping[str, NDArray[Any]]]:
        """`run` on another thread, to be awaited. Meanwhile another binding's inputs can be filled."""
        return in_thread(self.run, events.user_line())

    def reset(self) -> None:
        """Zero the state, or put a model's own state back to where it starts."""
        self._model.locked(self._state.reset)

    def _run_watched(self) -> None:
        if self._may_be_copied and events.copies_are_banned():
            for argument in self._jobs[0].arguments:
                argument.refuse_copy(also_ordinary=True)
            self._runner.cautions.warn("bind", [], self._jobs[0].arguments)
        reporter = self._model.reporter
        if self._bound is not None and self._is_one_call and not events.wants_backend_events(reporter.tracer):
            reporter.send()
            if self._bound.run(self._report if reporter.has_listeners else None):
                return
        self._runner.send(self._model.locked(self._run))

    def _register(self) -> None:
        self._model.make_ready()
        self._model.register_described_tensors()
        for side in range(len(self._jobs)):
            self._point(side)

    def _point(self, side: int) -> None:
        parts, tensors = self._parts[side], self._jobs[side].tensors
        parts.point_at(tensors)
        rows = self._runner.rows([(name, tensors[name].nbytes, why) for name, why in parts.reasons.items()])
        self._report = functools.partial(self._runner.send_run, rows)

    def _run(self) -> Report | None:
        side = self._state.side
        parts = self._parts[side]
        if not parts.is_current or self._model.closed:
            self._model.make_ready()
            self._point(side)
        report = self._runner.execute(parts, self._jobs[side])
        self._state.runs += 1
        return report
