"""Outputs that become the next run's inputs. Each has two buffers, which swap roles."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._model.plan import GraphPlan
from .._model.specs import TensorSpec, has_fixed_shape
from .arguments import Argument, check_names

Allocate = Callable[[TensorSpec], NDArray[Any]]


class DoubleBuffer(NamedTuple):
    """An input, the output that becomes it, and the buffers that even and odd runs read."""

    input: TensorSpec
    output: str
    buffers: tuple[NDArray[Any], NDArray[Any]]
    initial: NDArray[Any] | None = None


class State:
    """The state of a graph or binding. `given` has the user's `state=`, and `own` what the model keeps to itself."""

    def __init__(self, given: list[DoubleBuffer], own: list[DoubleBuffer]) -> None:
        self.given, self.own = given, own
        self.runs = 0

    @property
    def parity(self) -> int:
        """The index of the buffers that the next run reads."""
        return self.runs % 2 if self else 0

    def __bool__(self) -> bool:
        return bool(self.given or self.own)

    def own_tensors(self, parity: int) -> dict[str, NDArray[Any]]:
        return {**read_by(parity, self.own), **written_by(parity, self.own)}

    def reset(self) -> None:
        for each in (*self.given, *self.own):
            _reset(each, self.parity)


def read_by(parity: int, state: list[DoubleBuffer]) -> dict[str, NDArray[Any]]:
    return {each.input.name: each.buffers[parity] for each in state}


def written_by(parity: int, state: list[DoubleBuffer]) -> dict[str, NDArray[Any]]:
    return {each.output: each.buffers[1 - parity] for each in state}


def fill_with_zero(buffer: NDArray[Any], spec: TensorSpec) -> None:
    """Fill a tensor with real zero, which for a quantized one is its zero point."""
    buffer[...] = spec.quantization._broadcast(buffer.ndim, np.int64)[1] if spec.quantization else 0


def _reset(pair: DoubleBuffer, parity: int) -> None:
    buffer = pair.buffers[parity]
    if pair.initial is not None:
        buffer[...] = pair.initial.reshape(buffer.shape)
    else:
        fill_with_zero(buffer, pair.input)


def own_state(plan: GraphPlan, allocate: Allocate) -> list[DoubleBuffer]:
    """Allocate the state that a model keeps to itself."""
    specs = {spec.name: spec for spec in plan.intermediates}
    state = [
        DoubleBuffer(specs[name], output, (allocate(specs[name]), allocate(specs[name])), plan.constants.get(name))
        for name, output in plan.state.items()
    ]
    for each in state:
        _reset(each, 0)
    return state


def paired_specs(plan: GraphPlan, pairs: Any, option: str) -> list[tuple[TensorSpec, TensorSpec]]:
    """Return each input with its output, from what the user gave for this option of `bind`."""
    inputs, outputs = ({spec.name: spec for spec in specs} for specs in (plan.inputs, plan.outputs))
    if not isinstance(pairs, Mapping) or not all(isinstance(name, str) for name in pairs.values()):
        raise TypeError(f"{option} is a mapping from input names to output names, or a binding, not {pairs!r:.80}")
    check_names(pairs, inputs, "input", False)
    if len(check_names(dict.fromkeys(pairs.values()), outputs, "output", False)) < len(pairs):
        raise ValueError(f"{option} feeds one output to two inputs: each needs an output of its own")
    return [(inputs[name], outputs[output]) for name, output in pairs.items()]


def _checked_pairs(plan: GraphPlan, pairs: Any) -> list[tuple[TensorSpec, TensorSpec]]:
    specs = paired_specs(plan, pairs, "state")
    for read, written in specs:
        if dataclasses.replace(written, name=read.name) != read or not has_fixed_shape(read):
            raise ValueError(
                f"output {written.name!r} cannot become input {read.name!r}: they need one fixed shape, dtype and "
                f"quantization, but are {written} and {read}"
            )
    return specs


def writable_buffer(spec: TensorSpec, value: Any) -> NDArray[Any]:
    """Return the user's array for a tensor that runs write to, even if the graph has it as an input."""
    argument = Argument(spec, True, value)
    argument.refuse_copy(also_ordinary=False)
    return argument.given


def new_state(
    plan: GraphPlan, pairs: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any], allocate: Allocate
) -> State:
    """Make a binding's state. Arrays given for a pair's input or output become its buffers, and keep their contents."""
    given = []
    for pair in _checked_pairs(plan, pairs):
        first, second = (
            writable_buffer(spec, arrays[spec.name]) if spec.name in arrays else allocate(spec)
            for spec, arrays in zip(pair, (inputs, outputs), strict=True)
        )
        given.append(DoubleBuffer(pair[0], pair[1].name, (first, second)))
        if pair[0].name not in inputs:
            _reset(given[-1], 0)
    return State(given, own_state(plan, allocate))


def check_shareable(state: State, plan: GraphPlan, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
    """Raise unless a binding of `plan` can share this state of another binding."""
    if not state:
        raise ValueError("that binding has no state to share: bind it with state={input: output}")
    pairs = _checked_pairs(plan, {each.input.name: each.output for each in state.given})
    specs = {spec.name: spec for spec in plan.intermediates}
    ours = [(spec, output.name) for spec, output in pairs] + [(specs[name], to) for name, to in plan.state.items()]
    if ours != [(each.input, each.output) for each in (*state.given, *state.own)]:
        raise ValueError(f"graph {plan.name!r} cannot share that binding's state: their tensors differ")
    if taken := [
        spec.name for pair in pairs for spec, given in zip(pair, (inputs, outputs), strict=True) if spec.name in given
    ]:
        raise ValueError(f"{taken} belong to the shared state: leave them out")
