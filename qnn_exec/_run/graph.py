"""A graph, and its run on arrays that may change from call to call."""

import functools
import warnings
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

import sharedmem as sm
from sharedmem import runtime
from sharedmem.runtime import events

from .. import _core
from .._model.plan import GraphPlan
from .._model.specs import TensorSpec
from . import routes
from .awaiting import in_thread
from .binding import Binding
from .loaded import LoadedModel
from .overlap import outputs_in_inputs
from .runner import Job, Report, Runner
from .state import State, own_state

Arrays = dict[str, NDArray[Any]]


class Part(NamedTuple):
    device: str  # "npu" or "cpu"
    nodes: tuple[str, ...]  # The source model's, where the file names them.


def _allocator_of(spec: TensorSpec) -> Callable[[], NDArray[Any]]:
    # The pool keeps a registered place for the next request of the same shape, dtype and alignment. A quantized
    # tensor is registered as another type than a plain one, so it asks for another alignment.
    options = {"alignment": 512} if spec.quantization else {}
    return functools.partial(sm.empty, spec.shape, spec.dtype, **options)


class Graph:
    """One graph of a context, from `Context.graph`. Runs on one context take turns, from any thread."""

    name: str
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]

    def __init__(self, model: LoadedModel, plan: GraphPlan) -> None:
        if problem := plan.problem(model.infos):
            raise ValueError(f"graph {plan.name!r} cannot be run: {problem}")
        self._model, self._runner = model, Runner(model, plan)
        self.name, self.inputs, self.outputs = plan.name, self._runner.inputs, self._runner.outputs
        self._parts = self._runner.new_parts()
        self._state = State([], own_state(plan, model.new_array))
        self._fast = self._new_fast_run()
        self._cache_room: runtime.ExtraCache | None = None
        if self._runner.workspace:
            model.locked(self._register_workspace)

    @property
    def parts(self) -> tuple[Part, ...]:
        """What runs where, in order."""
        return tuple(Part(part.device, part.nodes) for part in self._runner.plan.parts)

    def run(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | None = None,
        copy: bool | None = None,
        *,
        overlap: bool = False,
    ) -> Arrays:
        """Run once. Outputs that `out` does not give are new shared arrays, the caller's to keep.

        `copy=False` raises `CopyError` for any tensor that is not shared, contiguous and of the graph's
        dtype; `copy=True` copies every input. An output that lies inside an input is copied, unless
        `overlap=True` says that the graph is safe to run in place.
        """
        if self._fast is not None and not copy:
            reporter, report, needs_shared = self._model.reporter, None, copy is not None
            if events.watchers or reporter.tracer is not None:
                # What watches is a listener, which is told of shared arrays alone, or else may be a ban.
                needs_shared = True
                if reporter.has_listeners:
                    if events.wants_backend_events(reporter.tracer):
                        return self._run_carefully(inputs, out, copy, overlap)
                    reporter.send()
                    report = self._report
            if (outputs := self._fast.try_run(inputs, out, needs_shared, overlap is True, report)) is not None:
                return outputs
        return self._run_carefully(inputs, out, copy, overlap)

    def run_async(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | None = None,
        copy: bool | None = None,
        *,
        overlap: bool = False,
    ) -> Coroutine[Any, Any, Arrays]:
        """`run` on another thread, to be awaited. Leave its arrays alone until it has finished."""
        return in_thread(functools.partial(self.run, inputs, out, copy, overlap=overlap), events.user_line())

    def bind(
        self,
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        *,
        state: Mapping[str, str] | Binding | None = None,
        overlap: bool = False,
    ) -> Binding:
        """Fix the arrays of every later run, and register them now. What is not given is allocated, zeroed.

        With `state={"h": "h_next"}`, output h_next is input h after each run. Given another binding of the same
        context instead, this one shares its state.
        """
        return Binding(self._runner, inputs, outputs, state, overlap)

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"

    def _release(self) -> None:
        self._runner.release()
        self._state, self._cache_room = State([], []), None

    def _new_fast_run(self) -> _core.FastRun | None:
        if (call := self._parts.lone_call) is None:
            return None
        plan, takes_handles = self._runner.plan, self._model.takes_handles
        specs = (*plan.inputs, *plan.outputs)
        positions = {spec.name: position for position, spec in enumerate(specs)}
        of_ports = tuple(positions[name] for name, _ in self._parts.on_npu[0].ports)
        reason = self._model.why_no_handles
        rows = self._runner.rows([(specs[i].name, specs[i].nbytes, reason) for i in dict.fromkeys(of_ports)])
        self._report = functools.partial(self._runner.send_run, rows)
        layouts = tuple((spec.name, spec.shape, spec.dtype, _allocator_of(spec)) for spec in specs)
        helpers = (runtime.view_of, runtime.block_around, runtime.Lease)
        return _core.FastRun(call, layouts, len(plan.inputs), of_ports, takes_handles, *helpers)

    def _register_workspace(self) -> None:
        self._model.make_ready()
        self._parts.register_ahead(self._runner.workspace)

    def _run_carefully(self, inputs: Any, out: Any, copy: bool | None, overlap: bool) -> Arrays:
        runner = self._runner
        self._model.check_open()
        arguments, unfixed = runner.arguments(inputs, out, lambda spec: _allocator_of(spec)(), True, bool(copy))
        ban = "copy=False" if copy is not None and not copy else "no_copies()" if events.copies_are_banned() else ""
        overlaps = outputs_in_inputs(arguments) if out and not overlap else []
        if ban:
            for argument in arguments:
                argument.refuse_copy(also_ordinary=True)
            runner.cautions.warn(ban, overlaps, arguments)
        else:
            for output, _ in overlaps:
                if not self._model.was_asked_ahead(output.given):
                    output.reason = routes.OVERLAP
            runner.cautions.warn("registering it ahead", [pair for pair in overlaps if not pair[0].reason])
        if self._cache_room is None and self._model.takes_handles:
            # Freed arrays then keep their registered places, whatever their size. A loop that holds its last results
            # during a run takes turns with two sets.
            self._cache_room = runtime.ExtraCache(2 * sum(argument.spec.nbytes for argument in arguments))
        job = runner.job(arguments, unfixed)
        report, refusal = self._model.locked(self._run, job, bool(ban))
        runner.send(report)
        if refusal and not self._model.has_warned_of_refusal:
            self._model.has_warned_of_refusal = True
            message = f"the backend refused a mapping, so those tensors go by address and may be copied: {refusal}"
            warnings.warn_explicit(message, RuntimeWarning, *events.user_line())
        return job.outputs

    def _run(self, job: Job, insist: bool) -> tuple[Report | None, str]:
        state = self._state
        self._model.make_ready()
        self._model.register_described_tensors()
        job.tensors.update(state.own_tensors(state.side))
        refusal = self._parts.point_at(job.tensors, insist)
        report = self._runner.execute(self._parts, job)
        state.runs += 1
        return report, refusal
