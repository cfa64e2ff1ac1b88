"""Pads feeds, trims results, and finds out on the CPU provider whether that changes them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sharedmem as sm

from .._model.specs import is_float, make_spec
from .._onnx.checking import SourceGraph
from .._verify import report, samples
from .ort_buckets import Buckets, Lengths, described
from .ort_interface import Arrays, Interface, Shapes

# Two runs on the CPU differ only in the order of their sums. A mean over 999 positions of 1000 must still show.
_TOLERANCE, _HALF_TOLERANCE = 5e-4, 0.01

# The shape without padding of each output that padding makes larger.
Trims = Mapping[str, tuple[int, ...]]


class ChangedByPadding(ValueError):
    """A model gives another result for a padded feed."""


def corner(array: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    return array[tuple(map(slice, shape))]


def padded(array: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    result: NDArray[Any] = sm.zeros(shape, array.dtype)
    corner(result, array.shape)[...] = array
    return result


def padded_feed(feed: Arrays, shapes: Shapes) -> Arrays:
    pairs = zip(feed.items(), shapes, strict=True)
    return {name: array if array.shape == shape else padded(array, shape) for (name, array), shape in pairs}


def trimmed(results: Arrays, trims: Trims) -> Arrays:
    return {**results, **{name: corner(results[name], shape) for name, shape in trims.items()}}


def _lies_within(small: object, large: object) -> bool:
    if not (isinstance(small, np.ndarray) and isinstance(large, np.ndarray)) or small.ndim != large.ndim:
        return False
    return small.shape != large.shape and all(a <= b for a, b in zip(small.shape, large.shape, strict=True))


@dataclasses.dataclass(frozen=True)
class Unpadded:
    """A feed that padding does not change, with the CPU provider's results for it."""

    lengths: Lengths
    feed: Arrays
    results: Arrays
    trims: Trims


class PaddingCheck:
    """Compares a model's padded runs with its unpadded ones, which `run_on_cpu` makes."""

    def __init__(
        self, graph: SourceGraph, interface: Interface, buckets: Buckets, run_on_cpu: Callable[[Arrays], Arrays]
    ) -> None:
        self._interface, self._buckets, self._run_on_cpu = interface, buckets, run_on_cpu
        self._compared, self._quantized = graph.outputs, graph.quantized
        self._probabilities = set(filter(graph.is_probability, self._compared))
        self._table_sizes = {name: graph.table_size(name) for name in interface.inputs}

    def made_up(self, lengths: Lengths) -> Arrays:
        shapes = dict(zip(self._interface.inputs, self._buckets.shapes(lengths), strict=True))
        specs = {name: make_spec(name, shape, self._interface.dtypes[name], None) for name, shape in shapes.items()}
        feed = samples.seeded(specs, self._table_sizes.get, 0)
        for name, array in feed.items():
            # Such an input may count the positions that are in use.
            if array.dtype.kind == "i" and array.ndim < 2 and not self._table_sizes[name]:
                np.minimum(array, min(*lengths.values(), np.iinfo(array.dtype).max), out=array)
        return feed

    def _variations(self, lengths: Lengths) -> Iterator[Arrays]:
        """Yield made-up feeds. A zero changes a maximum only among negative values, and a minimum among positive."""
        yield (feed := self.made_up(lengths))
        if floats := [name for name, array in feed.items() if is_float(array.dtype) and "mask" not in name.lower()]:
            for sign in (1, -1):
                yield {**feed, **{name: np.array(sign * abs(feed[name]), feed[name].dtype) for name in floats}}

    def _difference(self, found: Arrays, wanted: Arrays, feed: Arrays, is_on_npu: bool) -> str:
        for name in self._compared:
            ours, theirs = found[name], wanted[name]
            if isinstance(theirs, np.ndarray) and np.shape(ours) != theirs.shape:
                return f"the size of its output {name!r} changes in a way that trimming does not undo"
            # A quantizer may choose its scale by all the values, those at the padding too.
            is_coarse = is_on_npu or bool(self._quantized)
            is_half = any(getattr(value, "dtype", None) == np.float16 for value in (theirs, *feed.values()))
            fine = _HALF_TOLERANCE if is_half else _TOLERANCE
            tolerance = report.tolerance_for(bool(self._quantized)) if is_coarse else fine
            result = report.compare(name, ours, theirs, tolerance, report.batch_of(feed), name in self._quantized)
            if is_coarse:
                result = report.as_probabilities(result) if name in self._probabilities else result
                result = report.allowing_drift(result, ours, theirs)
            if not result.ok:
                return f"its output {name!r} is off by {max(result.errors):.2%}"
        return ""

    def npu_difference(self, found: Arrays, unpadded: Unpadded) -> str:
        """Say how the NPU's trimmed results differ from the CPU provider's, or return ''."""
        return self._difference(found, unpadded.results, unpadded.feed, is_on_npu=True)

    def compare(self, feed: Arrays, lengths: Lengths) -> Unpadded:
        """Run a feed with and without its padding, and raise ChangedByPadding unless the two agree."""
        wanted, bucket = self._run_on_cpu(feed), self._buckets.bucket_of(lengths)
        if bucket == lengths:
            return Unpadded(lengths, feed, wanted, {})
        shapes = self._buckets.padded(tuple(array.shape for array in feed.values()), bucket)
        what = f"with {described(lengths)} padded to {described(bucket)}"
        try:
            found = self._run_on_cpu(padded_feed(feed, shapes))
        except ValueError as error:
            raise ChangedByPadding(f"{what}, {error}") from None
        trims = {name: value.shape for name, value in wanted.items() if _lies_within(value, found[name])}
        if difference := self._difference(trimmed(found, trims), wanted, feed, is_on_npu=False):
            raise ChangedByPadding(f"{what}, {difference}")
        return Unpadded(lengths, feed, wanted, trims)

    def try_bucket(self, bucket: Lengths) -> Iterator[Unpadded]:
        """Compare made-up feeds that a bucket pads. Those that the model refuses, such as too short, are left out."""
        for lengths in self._buckets.lengths_to_try(bucket):
            for feed in self._variations(lengths):
                try:
                    yield self.compare(feed, lengths)
                except ChangedByPadding:
                    raise
                except ValueError:
                    continue


class OutputSizes:
    """Learns from padded runs which axis of an output has which dimension's length, whatever the model calls it."""

    def __init__(self, dimensions: Sequence[str]) -> None:
        self._dimensions = dimensions
        self._equal: dict[tuple[str, int], set[str]] = {}
        self._trimmed: set[tuple[str, int]] = set()

    def note(self, unpadded: Unpadded, padded_shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name, value in unpadded.results.items():
            for axis, size in enumerate(getattr(value, "shape", ())):
                equal = self._equal.setdefault((name, axis), set(self._dimensions))
                equal &= {dimension for dimension, length in unpadded.lengths.items() if length == size}
                if name in unpadded.trims and size != padded_shapes[name][axis]:
                    self._trimmed.add((name, axis))

    @property
    def are_known(self) -> bool:
        return all(len(self._equal[place]) == 1 for place in self._trimmed)

    def trims(self, lengths: Lengths, padded_shapes: Mapping[str, tuple[int, ...]]) -> Trims:
        shapes = {name: list(padded_shapes[name]) for name, _ in self._trimmed}
        for name, axis in self._trimmed:
            (dimension,) = self._equal[name, axis]
            shapes[name][axis] = lengths[dimension]
        return {name: tuple(shape) for name, shape in shapes.items() if tuple(shape) != padded_shapes[name]}
