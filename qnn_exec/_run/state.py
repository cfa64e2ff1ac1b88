"""Outputs that become the next run's inputs. Each has two buffers, which swap roles."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._model.plan import GraphPlan
from .._model.specs import TensorSpec


class Carried(NamedTuple):
    input: TensorSpec
    output: str
    buffers: tuple[NDArray[Any], NDArray[Any]]
    initial: NDArray[Any] | None = None


class State:
    """`given` is what the user feeds back, and `own` what the model keeps to itself."""

    def __init__(self, given: list[Carried], own: list[Carried]) -> None:
        self.given, self.own = given, own
        self.runs = 0

    @property
    def side(self) -> int:
        """Which buffer of each pair the next run reads."""
        return self.runs % 2 if self else 0

    def __bool__(self) -> bool:
        return bool(self.given or self.own)

    def own_tensors(self, side: int) -> dict[str, NDArray[Any]]:
        return {**read_on(side, self.own), **written_on(side, self.own)}

    def reset(self) -> None:
        for carried in (*self.given, *self.own):
            _start(carried, self.side)


def read_on(side: int, state: list[Carried]) -> dict[str, NDArray[Any]]:
    return {carried.input.name: carried.buffers[side] for carried in state}


def written_on(side: int, state: list[Carried]) -> dict[str, NDArray[Any]]:
    return {carried.output: carried.buffers[1 - side] for carried in state}


def _start(carried: Carried, side: int) -> None:
    buffer, quantization = carried.buffers[side], carried.input.quantization
    if carried.initial is not None:
        buffer[...] = carried.initial.reshape(buffer.shape)
    else:
        buffer[...] = quantization._broadcast(buffer.ndim, np.int64)[1] if quantization else 0


def new_carried(
    spec: TensorSpec, output: str, allocate: Callable[[TensorSpec], NDArray[Any]], initial: NDArray[Any] | None = None
) -> Carried:
    carried = Carried(spec, output, (allocate(spec), allocate(spec)), initial)
    _start(carried, 0)
    return carried


def own_state(plan: GraphPlan, allocate: Callable[[TensorSpec], NDArray[Any]]) -> list[Carried]:
    specs: Mapping[str, TensorSpec] = {spec.name: spec for spec in plan.intermediates}
    return [new_carried(specs[name], output, allocate, plan.constants.get(name)) for name, output in plan.state.items()]
