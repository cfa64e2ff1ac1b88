"""A graph whose arrays stay the same from run to run."""

import contextlib
import types
import weakref
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sharedmem import Buffer, Event, runtime
from sharedmem.runtime import events

from .. import _core
from .appending import Appender, Cache, new_cache, shared_cache
from .arguments import Argument, Arguments, check_names
from .awaiting import in_thread
from .loaded import LoadedModel
from .overlap import Warned, outputs_in_inputs, warn_once
from .reasons import APPENDED, SAME_ADDRESS
from .runner import Report, Runner
from .state import State, check_shareable, new_state, read_by, written_by


class _LiveMapping(Mapping[str, NDArray[Any]]):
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


def _bound_arguments(
    runner: Runner, warned: Warned, inputs: Any, outputs: Any, state: State, cache: Cache | None, overlap: bool
) -> Iterator[Arguments]:
    """Yield the arguments of even runs and, with state, those of odd runs. Only the state's buffers differ."""
    model, is_banned = runner.model, events.copies_are_banned()
    cached = cache.arrays if cache else {}
    if both := [name for name in read_by(0, state.given) if name in cached]:
        raise ValueError(f"{both} are in both state and append: an input is either replaced or appended to")
    for parity in range(2 if state else 1):
        read, written = read_by(parity, state.given), written_by(parity, state.given)
        given = {**inputs, **read, **cached}, {**outputs, **written}
        arguments = Arguments(runner.inputs, runner.outputs, *given, model.new_array, allocates_inputs=True)
        for argument in arguments.fixed:
            argument.refuse_copy(also_ordinary=is_banned)
        if cache:
            cache.check_apart(arguments.fixed)
        overlaps = outputs_in_inputs(arguments.fixed)
        for output, inside in overlaps:
            if output.spec.name in written or inside.spec.name in read:
                raise ValueError(f"{output} and {inside} overlap: state needs two buffers of its own")
        must_register = arguments.fixed if is_banned and model.takes_handles else ()
        warn_once(warned, "bind", [] if overlap else overlaps, must_register)
        yield arguments
        inputs = {**inputs, **{a.spec.name: a.given for a in arguments.fixed if not a.is_output}}
        outputs = {a.spec.name: a.given for a in arguments.fixed if a.is_output}


class Binding:
    """A graph with its arrays fixed and registered, from `Graph.bind`. Write `inputs`, call `run`, read `outputs`.

    While it lives, its numpy arrays cannot be resized, and an `mmap` or `SharedMemory` under them cannot be closed.
    """

    def __init__(self) -> None:
        raise TypeError("a Binding comes from Graph.bind")

    def _init(
        self, runner: Runner, warned: Warned, inputs: Any, outputs: Any, state: Any, append: Any, overlap: bool
    ) -> Self:
        self._model: LoadedModel = runner.model
        self._warned = warned
        inputs = check_names(inputs, runner.inputs, "input", False)
        outputs = check_names(outputs, runner.outputs, "output", False)
        if any(isinstance(other, Binding) and other._model is not self._model for other in (state, append)):
            raise ValueError("only bindings of one context can share state or a cache")
        if isinstance(state, Binding):
            check_shareable(state := state._state, runner.plan, inputs, outputs)
        else:
            state = new_state(runner.plan, {} if state is None else state, inputs, outputs, self._model.new_array)
        cache: Cache | None
        if isinstance(append, Binding):
            cache = shared_cache(append._cache, runner.plan, inputs)
        else:
            cache = new_cache(runner.plan, {} if append is None else append, inputs, self._model.new_array)
        self._state: State = state
        self._cache: Cache | None = cache
        # These four are indexed by the state's parity.
        self._arguments = arguments = list(_bound_arguments(runner, warned, inputs, outputs, state, cache, overlap))
        self._appenders = [Appender(cache, each.outputs) if cache else None for each in arguments]
        self._tensors = [runner.gather(each) | state.own_tensors(parity) for parity, each in enumerate(arguments)]
        self._runners = [runner.copy(sum(each.input.nbytes for each in state.given)) for _ in arguments]
        self._references: list[object] = []
        self._torch_tensors: list[tuple[Argument, Any, int]] = []
        for each in arguments:
            for argument in each.fixed:
                self._keep_memory(argument)
        self._model.locked(self._register)
        is_shared = all(argument.is_shared for argument in arguments[0].fixed)
        self._may_be_copied = not is_shared or SAME_ADDRESS in self._runners[0].reasons.values()
        arrays = [{name: tensors[name] for name in runner.inputs} for tensors in self._tensors]
        self._inputs: Mapping[str, NDArray[Any]] = types.MappingProxyType(arrays[0])
        self._outputs: Mapping[str, NDArray[Any]] = types.MappingProxyType(arguments[0].outputs)
        if state:
            self._inputs = _LiveMapping(lambda: arrays[state.parity])
            self._outputs = _LiveMapping(lambda: arguments[1 - state.parity if state.runs else 0].outputs)
        calls = [each.calls_for_c() for each in self._runners]
        with_appending = (
            (appender.check_room, *parts, appender.append) if appender else parts
            for parts, appender in zip(calls, self._appenders, strict=True)
        )
        self._calls = tuple(with_appending) if calls[0] else ()  # empty if the run needs Python
        self._lock, self._state_if_any = self._model.lock, state or None
        # C can report only a run that is one call.
        self._is_one_call = not state and not cache and runner.only_call() is not None
        return self

    @property
    def inputs(self) -> Mapping[str, NDArray[Any]]:
        """The arrays that the next run reads, by name. Look a state input up after each run: its buffers swap."""
        return self._inputs

    @property
    def outputs(self) -> Mapping[str, NDArray[Any]]:
        """The arrays that hold the last run's results, by name. Later runs overwrite them."""
        return self._outputs

    @property
    def length(self) -> int:
        """The positions of the cache that are in use, and so where the next run appends. Needs `append=`.

        It starts at 0, and can be set to anything up to the cache's size. That leaves the contents as they are.
        """
        return self._own_cache().length

    @length.setter
    def length(self, length: int) -> None:
        cache = self._own_cache()
        self._lock.call(setattr, cache, "length", cache.checked_length(length))

    def run(self) -> Mapping[str, NDArray[Any]]:
        """Run the graph once on the bound arrays, and return `outputs`.

        Raises:
            ValueError: The cache has no room for this run, the context is closed, or torch has moved a bound tensor,
                as it does in `share_memory_()`. Nothing has been written.
            QnnError: QNN failed to run the graph.
        """
        if self._torch_tensors:
            self._check_unmoved()
        if events.watchers or self._model.tracer is not None:
            self._run_watched()
        elif not self._calls or not _core.run_bound(self._lock, self._calls, self._state_if_any, None):
            self._run_in_python()
        return self._outputs

    def run_async(self) -> Coroutine[Any, Any, Mapping[str, NDArray[Any]]]:
        """Run the graph on another thread, to be awaited. Meanwhile another binding's inputs can be filled.

        A run cannot be stopped, so a cancellation waits for its end.
        """
        return in_thread(self.run, events.user_line())

    def reset(self) -> None:
        """Set the state and the cache to zero, or to their zero point if quantized, and `length` to 0.

        A model's own state goes back to its start.
        """
        self._model.locked(self._reset_locked)

    def _reset_locked(self) -> None:
        if self._cache:
            self._cache.reset()
        self._state.reset()

    def _own_cache(self) -> Cache:
        if self._cache is None:
            raise AttributeError("this binding has no cache, and so no length: bind it with append={input: output}")
        return self._cache

    def _keep_memory(self, argument: Argument) -> None:
        """Stop an array's owner from taking its memory away, since the calls keep its address from run to run."""
        owner: Any = argument.given
        while isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        if isinstance(owner, np.ndarray):
            # numpy will not resize an array that has a weak reference, even with refcheck=False.
            self._references.append(weakref.ref(owner))
        elif runtime.is_torch_tensor(owner):
            self._torch_tensors.append((argument, owner, owner.data_ptr()))
            self._references.append(runtime.hold_torch_memory(owner))
        elif not argument.is_shared and not isinstance(owner, Buffer):
            # np.ndarray(buffer=...) keeps no export, so an mmap could be closed under it.
            with contextlib.suppress(TypeError):
                self._references.append(memoryview(owner))

    def _check_unmoved(self) -> None:
        for argument, tensor, address in self._torch_tensors:
            if tensor.data_ptr() != address:
                raise ValueError(
                    f"{argument} has moved since it was bound: torch does that in share_memory_(), and when it sends a "
                    "tensor to another process. Bind it again, or use an sm.Tensor with shareable=True"
                )

    def _register(self) -> None:
        self._model.ensure_loaded()
        self._model.register_described_tensors()
        for parity in range(len(self._runners)):
            self._set_addresses(parity)

    def _set_addresses(self, parity: int) -> None:
        runner, tensors = self._runners[parity], self._tensors[parity]
        runner.set_addresses(tensors)
        self._report = runner.run_reporter([(name, tensors[name].nbytes, why) for name, why in runner.reasons.items()])

    def _run_watched(self) -> None:
        """Run under a profile, a tracer or `no_copies`."""
        model = self._model
        if self._may_be_copied and events.copies_are_banned():
            for argument in self._arguments[0].fixed:
                argument.refuse_copy(also_ordinary=True)
            warn_once(self._warned, "bind", [], self._arguments[0].fixed if model.takes_handles else ())
        if self._calls and self._is_one_call and not events.wants_backend_events(model.tracer):
            model.send_events()
            if _core.run_bound(self._lock, self._calls, None, self._report if model.has_listeners else None):
                return
        self._run_in_python()

    def _run_in_python(self) -> None:
        report, appended = self._model.locked(self._run_locked)
        if report:
            report()
        if appended:
            events.emit(appended, self._model.tracer)

    def _run_locked(self) -> tuple[Report | None, Event | None]:
        parity = self._state.parity
        runner, appender = self._runners[parity], self._appenders[parity]
        if not runner.is_current or self._model.closed:
            self._model.ensure_loaded()
            self._set_addresses(parity)
        if appender:
            appender.check_room()
        report = runner.run(self._arguments[parity], self._tensors[parity])
        start = events.now()
        _core.end_run(self._state, appender.append if appender else None)
        if report and appender:
            return report, runner.copy_event(start, appender.label, appender.nbytes, APPENDED)
        return report, None
