"""A graph, and its run on arrays that may change from call to call."""

import functools
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

import sharedmem as sm
from sharedmem import runtime
from sharedmem.runtime import events

from .. import _core
from .._log import warn_user
from .._model.cost import Cost
from .._model.plan import GraphPlan
from .._model.specs import TensorSpec
from .._qnn.costs import cost_of
from . import reasons
from .arguments import Arguments
from .awaiting import in_thread
from .binding import Binding
from .cpu_part import new_sessions
from .loaded import LoadedModel
from .overlap import Warned, outputs_in_inputs, warn_once
from .runner import Report, Runner
from .scales import ScaleCheck, remember
from .state import State, own_state
from .workspace import new_workspace


class Part(NamedTuple):
    """One step of a graph, as listed by `Graph.parts`.

    Attributes:
        device: Where it runs: "npu" for QNN, or "cpu" for onnxruntime's CPU provider.
        nodes: The source model's nodes that it computes, if the file names them.
    """

    device: str
    nodes: tuple[str, ...]


def _allocator_of(spec: TensorSpec) -> Callable[[], NDArray[Any]]:
    if spec.quantization is None:
        return functools.partial(sm.empty, spec.shape, spec.dtype)
    # The pool keeps a registered address for the next request of the same shape, dtype and alignment. A quantized
    # tensor is registered as another type than a plain one, so it asks for another alignment.
    return lambda: remember(sm.empty(spec.shape, spec.dtype, alignment=512), spec)


class Graph:
    """One graph of a context, from `Context.graph`. Any thread may run it, and runs on one context take turns."""

    def __init__(self) -> None:
        raise TypeError("a Graph comes from Context.graph")

    def _init(self, model: LoadedModel, plan: GraphPlan) -> Self:
        if problem := plan.problem(model.infos):
            raise ValueError(f"graph {plan.name!r} cannot be run: {problem}")
        runner = Runner(model, plan, new_sessions(plan), new_workspace(plan, model.new_buffer))
        self._model, self._plan, self._inputs, self._outputs = model, plan, runner.inputs, runner.outputs
        self._runner: Runner | None = runner  # until the context closes
        self._state = State([], own_state(plan, model.new_array))
        self._fast = self._new_fast_run(runner)
        self._extra_cache: runtime.ExtraCache | None = None
        self._warned: Warned = set()
        is_quantized = any(spec.quantization for spec in (*plan.inputs, *plan.outputs))
        self._scales = ScaleCheck(plan.inputs, plan.outputs) if is_quantized else None
        if runner.workspace:
            model.locked(runner.register_workspace)
        return self

    @property
    def name(self) -> str:
        """The graph's name in its context."""
        return self._plan.name

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        """The spec of each input by name, in the graph's order."""
        return self._inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """The spec of each output by name, in the graph's order."""
        return self._outputs

    @property
    def parts(self) -> tuple[Part, ...]:
        """What runs on the NPU and what on the CPU, in order."""
        return tuple(Part(part.device, part.nodes) for part in self._plan.parts)

    @property
    def cost(self) -> Cost | None:
        """What QNN's compiler expects a run to cost on the NPU, or None if nothing is known.

        A binary that another tool compiled gives only its memory. Only a few SoCs have a time: see `estimate`.
        """
        return cost_of(self._plan, self._model.infos)

    @property
    def agreement(self) -> dict[str, float] | None:
        """For a graph compiled with `quantize`, how well each output agrees with the float model's. Otherwise None.

        It is the least cosine over the samples that were kept out of the calibration. For integers, it is the share
        that is equal.
        """
        return None if self._plan.agreement is None else dict(self._plan.agreement)

    def run(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | None = None,
        copy: bool | None = None,
        *,
        overlap: bool = False,
    ) -> dict[str, NDArray[Any]]:
        """Run the graph once.

        An array is a numpy array, a torch tensor, or any CPU object with DLPack or the buffer protocol. Its shape
        must match exactly, except that an `sm.Buffer` only needs the right size. It is used in place if it is
        C-contiguous and of the graph's dtype. Another dtype is converted, and floats are quantized for a quantized
        tensor. As with its own `.numpy()`, a torch tensor cannot be resized afterwards.

        Args:
            inputs: An array for every input, by name.
            out: Writable arrays for any of the outputs, by name.
            copy: False refuses any array that is not shared, C-contiguous and of the graph's dtype. True copies every
                input. By default, only what cannot be used in place is copied.
            overlap: True says that the graph is safe to run with an output inside an input. Otherwise such an output
                is copied, or stays in place with a `RuntimeWarning` if it was registered or copies are forbidden.

        Returns:
            Every output by name. Those not given in `out` are new shared arrays, which are the caller's to keep.

        Raises:
            ValueError: A name or shape is wrong, an integer is out of range, outputs or the items of one output
                overlap, or the context is closed.
            TypeError: A value is not an array of numbers, is masked, or would be converted from floats to integers.
            sm.CopyError: `copy=False` or `sm.no_copies()` cannot be kept.
            QnnError: QNN failed to run the graph.
        """
        if self._scales is not None:
            self._scales.before_run(inputs, out)
        if self._fast is not None and not copy:
            model, report, needs_shared = self._model, None, copy is not None
            if events.watchers or model.tracer is not None:
                # C can neither report nor refuse an array in ordinary memory.
                needs_shared = True
                if model.has_listeners:
                    if events.wants_backend_events(model.tracer):
                        return self._run_in_python(inputs, out, copy, overlap)
                    model.send_events()
                    report = self._report
            if (outputs := self._fast.try_run(inputs, out, needs_shared, overlap is True, report)) is not None:
                return outputs
        return self._run_in_python(inputs, out, copy, overlap)

    def run_async(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | None = None,
        copy: bool | None = None,
        *,
        overlap: bool = False,
    ) -> Coroutine[Any, Any, dict[str, NDArray[Any]]]:
        """Run the graph on another thread, to be awaited. It takes the arguments of `run`, and gives its result.

        Leave the arrays alone until it has finished. A run cannot be stopped, so a cancellation waits for its end.
        """
        return in_thread(functools.partial(self.run, inputs, out, copy, overlap=overlap), events.user_line())

    def bind(
        self,
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        *,
        state: Mapping[str, str] | Binding | None = None,
        append: Mapping[str, str] | Binding | None = None,
        overlap: bool = False,
    ) -> Binding:
        """Fix the arrays of every later run, and register them now.

        Args:
            inputs: Arrays for any of the inputs, by name. The others are allocated, and zeroed.
            outputs: The same for the outputs.
            state: Inputs, each with the output that becomes it after a run, as in `{"h": "h_next"}`. The two need one
                shape, dtype and quantization, and get two buffers that swap roles. Or another binding of this
                context, whose state the new one shares.
            append: Inputs that form a cache, each with the output that holds its new positions, as in
                `{"keys": "new_keys"}`. After a run that output is copied into the input at `Binding.length`, along
                the one axis where it is shorter. Or another binding of this context, whose cache the new one shares.
            overlap: True says that the graph is safe to run with an output inside an input, which is otherwise a
                `RuntimeWarning`.

        Raises:
            sm.CopyError: An array would have to be converted, so that later writes to it would be lost.
            QnnError: The backend refused to register an array. Nothing from this call stays registered.
        """
        runner = self._open_runner()
        binding = object.__new__(Binding)._init(runner, self._warned, inputs, outputs, state, append, overlap)
        if self._scales is not None:
            self._scales.after_bind(binding._arguments)
        return binding

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {', '.join(self.inputs)} -> {', '.join(self.outputs)}>"

    def _release(self) -> None:
        """Drop the memory and the CPU sessions of a closed context's graph. A run in progress holds what it needs."""
        self._runner, self._state, self._extra_cache = None, State([], []), None

    def _open_runner(self) -> Runner:
        runner = self._runner
        self._model.check_open()
        assert runner is not None
        return runner

    def _new_fast_run(self, runner: Runner) -> _core.FastRun | None:
        if (call := runner.only_call()) is None:
            return None
        model, specs = self._model, (*self._plan.inputs, *self._plan.outputs)
        positions = {spec.name: position for position, spec in enumerate(specs)}
        _, ports = runner.on_npu[call]
        of_ports = tuple(positions[name] for name, _ in ports)
        used = [specs[position] for position in dict.fromkeys(of_ports)]
        self._report = runner.run_reporter([(spec.name, spec.nbytes, model.why_no_handles) for spec in used])
        layouts = tuple((spec.name, spec.shape, spec.dtype, _allocator_of(spec)) for spec in specs)
        helpers = (runtime.view_of, runtime.block_around, runtime.Lease)
        return _core.FastRun(call, layouts, len(self._plan.inputs), of_ports, model.takes_handles, *helpers)

    def _run_in_python(self, inputs: Any, out: Any, copy: bool | None, overlap: bool) -> dict[str, NDArray[Any]]:
        """Do any run that C declines: check the arguments, decide what to copy, register, and run the parts."""
        model, runner = self._model, self._open_runner()
        arguments = Arguments(self._inputs, self._outputs, inputs, out, lambda spec: _allocator_of(spec)(), bool(copy))
        ban = "copy=False" if copy is not None and not copy else "no_copies()" if events.copies_are_banned() else ""
        overlaps = outputs_in_inputs(arguments.fixed) if out and not overlap else []
        if ban:
            for argument in arguments.fixed:
                argument.refuse_copy(also_ordinary=True)
            warn_once(self._warned, ban, overlaps, arguments.fixed if model.takes_handles else ())
        elif overlaps:
            for output, _ in overlaps:
                if not model.was_registered(output.given):
                    output.reason = reasons.OVERLAP
            warn_once(self._warned, "registering it ahead", [pair for pair in overlaps if not pair[0].reason])
        if self._extra_cache is None and model.takes_handles:
            # Freed arrays then stay registered, whatever their size. A loop that holds its last results during a run
            # alternates between two sets.
            self._extra_cache = runtime.ExtraCache(2 * sum(argument.spec.nbytes for argument in arguments.fixed))
        report, refusal = model.locked(self._run_locked, runner, arguments, runner.gather(arguments), not ban)
        if report:
            report()
        if refusal and not model.has_warned_of_refusal:
            model.has_warned_of_refusal = True
            warn_user(f"the backend refused a mapping, so those tensors go by address and may be copied: {refusal}")
        return arguments.outputs

    def _run_locked(
        self, runner: Runner, arguments: Arguments, tensors: dict[str, Any], allows_partial: bool
    ) -> tuple[Report | None, str]:
        state = self._state
        self._model.ensure_loaded()
        self._model.register_described_tensors()
        tensors.update(state.own_tensors(state.parity))
        refusal = runner.set_addresses(tensors, allows_partial)
        report = runner.run(arguments, tensors)
        state.runs += 1
        return report, refusal
