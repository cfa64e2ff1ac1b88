"""Inputs that grow. After a run, an output with a few new positions, the *slot*, is copied in behind the others."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharedmem.runtime import address_of

from .. import _core
from .._log import listed
from .._model.plan import GraphPlan
from .._model.specs import TensorSpec, has_fixed_shape
from .arguments import Argument
from .state import Allocate, fill_with_zero, paired_specs, writable_buffer


class CachedInput(NamedTuple):
    """An input, the output that is appended to it, and the axis of its positions."""

    input: TensorSpec
    output: str
    axis: int


class Cache:
    """The inputs that one or more bindings append to, and how many of their positions are in use."""

    def __init__(self, tensors: Sequence[CachedInput], arrays: Mapping[str, NDArray[Any]]) -> None:
        self.tensors, self.arrays = tensors, arrays
        self.capacity = tensors[0].input.shape[tensors[0].axis]
        self.length = 0  # Changed only with the context's lock.

    def checked_length(self, length: Any) -> int:
        if not hasattr(length, "__index__"):
            raise TypeError(f"length must be an integer, not a {type(length).__name__}")
        if not 0 <= operator.index(length) <= self.capacity:
            raise ValueError(f"length must be from 0 to the cache's {self.capacity} positions, not {length}")
        return operator.index(length)

    def check_apart(self, arguments: Sequence[Argument]) -> None:
        """Raise if any other argument of a binding shares memory with the cache."""
        spans = [(argument.address, argument.end, argument) for argument in arguments if argument.spec.nbytes]
        for start, end, cached in spans:
            if cached.is_output or cached.spec.name not in self.arrays:
                continue
            if others := [
                other for first, last, other in spans if first < end and start < last and other is not cached
            ]:
                raise ValueError(f"{others[0]} and {cached} overlap: a cache needs memory of its own")

    def reset(self) -> None:
        self.length = 0
        for each in self.tensors:
            fill_with_zero(self.arrays[each.input.name], each.input)


def _axis(cached: TensorSpec, slot: TensorSpec) -> int:
    problem = f"output {slot.name!r} cannot be appended to input {cached.name!r}"
    if (slot.dtype, slot.quantization) != (cached.dtype, cached.quantization):
        raise ValueError(f"{problem}: they need one dtype and quantization, but are {slot} and {cached}")
    if has_fixed_shape(cached) and has_fixed_shape(slot) and len(slot.shape) == len(cached.shape):
        axes = [axis for axis, extent in enumerate(slot.shape) if extent != cached.shape[axis]]
        if len(axes) == 1 and slot.shape[axes[0]] < cached.shape[axes[0]]:
            return axes[0]
    raise ValueError(
        f"{problem}: the output must be shorter along one axis and equal along the others, but their shapes are "
        f"{slot.shape} and {cached.shape}"
        + (". For an output that replaces an input, use state=" if slot.shape == cached.shape else "")
    )


def _checked_tensors(plan: GraphPlan, pairs: Any) -> list[CachedInput]:
    tensors, described = [], dict[tuple[int, int], str]()
    for cached, slot in paired_specs(plan, pairs, "append"):
        tensors.append(CachedInput(cached, slot.name, axis := _axis(cached, slot)))
        count, capacity = slot.shape[axis], cached.shape[axis]
        described.setdefault((count, capacity), f"{cached.name!r} gains {count} of {capacity} positions")
    if len(described) > 1:
        raise ValueError(f"a cache has one length, but {' and '.join(described.values())} in a run")
    return tensors


def new_cache(plan: GraphPlan, pairs: Any, inputs: Mapping[str, Any], allocate: Allocate) -> Cache | None:
    """Make a binding's cache. An array that is given for one of its inputs keeps its contents."""
    tensors, arrays = _checked_tensors(plan, pairs), {}
    for spec in (each.input for each in tensors):
        if spec.name in inputs:
            arrays[spec.name] = writable_buffer(spec, inputs[spec.name])
        else:
            fill_with_zero(arrays.setdefault(spec.name, allocate(spec)), spec)
    return Cache(tensors, arrays) if tensors else None


def shared_cache(cache: Cache | None, plan: GraphPlan, inputs: Mapping[str, Any]) -> Cache:
    """Return another binding's cache, or raise if a binding of `plan` cannot share it."""
    if cache is None:
        raise ValueError("that binding has no cache to share: bind it with append={input: output}")
    if _checked_tensors(plan, {each.input.name: each.output for each in cache.tensors}) != cache.tensors:
        raise ValueError(f"graph {plan.name!r} cannot share that binding's cache: their tensors differ")
    if taken := [name for name in cache.arrays if name in inputs]:
        raise ValueError(f"{taken} belong to the shared cache: leave them out")
    return cache


class Appender:
    """Copies a binding's slots into its cache. It keeps only the slots' addresses, and its calls need the lock."""

    def __init__(self, cache: Cache, outputs: Mapping[str, NDArray[Any]]) -> None:
        slots = [outputs[each.output] for each in cache.tensors]
        self._cache, self._count = cache, slots[0].shape[cache.tensors[0].axis]
        self.label = listed([each.output for each in cache.tensors], 2)
        self.nbytes = sum(slot.nbytes for slot in slots)
        # The fields of `slot_copy` in bound_run.c.
        copies = [
            (
                address_of(cache.arrays[spec.name]),
                address_of(slot),
                math.prod(spec.shape[:axis]),
                math.prod(spec.shape[axis + 1 :]) * slot.itemsize,
            )
            for (spec, _, axis), slot in zip(cache.tensors, slots, strict=True)
        ]
        table = np.array(copies, np.uintp).tobytes()
        # Copies the slots and adds them to the length, in one step that no interrupt can split.
        self.append = functools.partial(_core.append_slots, cache, cache.capacity, self._count, table)

    def check_room(self) -> None:
        if self._cache.length + self._count > self._cache.capacity:
            raise ValueError(
                f"the cache is full: {self._cache.length} of its {self._cache.capacity} positions are in use, and a "
                f"run adds {self._count}. Set length lower, or call reset()"
            )
