"""Rules for ops that pick, place or rank elements, and for ops that go wrong on five axes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..._model.builder import Value
from .rule import Rule, Site, resized

CONSTANT, EDGE = 0, 3  # Pad's schemes
_ADD, _MULTIPLY = 1, 2  # a scatter's reductions
# QNN's TopK keeps an index in 16 bits.
_LONGEST_TOP_K = 2**16
_MOST_SHORT_ROWS = 16


def _around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """Return a shape of three axes, with `axis` in the middle."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def picked(site: Site, value: Value, axis: int, indices: ArrayLike, into: Value | None = None) -> Value:
    """Add a Gather of these places along one axis."""
    places = site.constant(indices, np.int32)
    into = into or site.like(value, resized(value.shape, axis, places.shape[0]))
    if len(value.shape) <= 4:
        return site.step("Gather", value, places, into=into, axis=axis)
    merged = site.reshape(value, _around(value.shape, axis))
    return site.step("Reshape", picked(site, merged, 1, indices), into=into)


def _pads_only_the_end(site: Site) -> bool:
    before, after = site.parameter("pad_amount")[-1]
    return bool(site.parameter("scheme") == CONSTANT and before == 0 < after)


def _pad_both_ends(site: Site) -> None:
    """Pad the start too, and drop that element. QNN would merge a StridedSlice into the Pad again."""
    (*others, (_, after)), shape = site.parameter("pad_amount"), site.result.shape
    wider = site.again(into=site.like(site.result, (*shape[:-1], shape[-1] + 1)), pad_amount=[*others, [1, after]])
    picked(site, wider, len(shape) - 1, np.arange(shape[-1]) + 1, into=site.result)


def _repeat_by_gathering(site: Site) -> None:
    (*others, last), shape, extent = site.parameter("pad_amount"), site.result.shape, site.input().shape[-1]
    source = site.input()
    if np.any(others):
        source = site.again(into=site.like(source, (*shape[:-1], extent)), pad_amount=[*others, [0, 0]])
    picked(site, source, len(shape) - 1, np.pad(np.arange(extent), last, "edge"), into=site.result)


def _steps_through_integers(site: Site) -> bool:
    return len(site.input().shape) > 2 and site.has_integers and any(row[2] != 1 for row in site.parameter("ranges"))


def _has_plain_ranges(site: Site) -> bool:
    is_masked = any(site.parameter(name) for name in site.node.parameters if name != "ranges")
    return not is_masked and min(start for start, _, _ in site.parameter("ranges")) >= 0


def _slice_by_gathering(site: Site) -> None:
    value = site.input()
    for axis, (start, stop, step) in enumerate(site.parameter("ranges")):
        if (kept := range(start, stop, step)) != range(value.shape[axis]):
            value = picked(site, value, axis, kept)
    site.step("Reshape", value, into=site.result)


def _top_k_in_pieces(site: Site) -> None:
    """Take the best of each piece of the rows, and then the best of those."""
    rows, k = site.reshape(site.input(), (-1, site.input().shape[-1])), site.parameter("k")
    (count, length), values, indices = rows.shape, [], []
    pieces = math.ceil(length / _LONGEST_TOP_K)

    def best_of(candidates: Value) -> tuple[Value, Value]:
        results = site.like(rows, (count, k)), site.like(rows, (count, k), np.int32)
        site.again(candidates, into=results)
        return results

    def joined(parts: list[Value]) -> Value:
        return site.step("Concat", *parts, into=site.like(parts[0], (count, k * pieces)), axis=1)

    for start, stop in itertools.pairwise(length * piece // pieces for piece in range(pieces + 1)):
        ranges = [[0, count, 1], [start, stop, 1]]
        best, places = best_of(
            site.step("StridedSlice", rows, into=site.like(rows, (count, stop - start)), ranges=ranges)
        )
        values.append(best)
        indices.append(site.step("ElementWiseAdd", places, start))
    best, places = best_of(joined(values))
    chosen = site.step("GatherElements", joined(indices), places, into=site.like(places), axis=1)
    site.step("Reshape", best, into=site.result)
    if site.results[1].dtype != chosen.dtype:
        chosen = site.cast(chosen, site.results[1].dtype)
    site.step("Reshape", chosen, into=site.results[1])


def _searches_several_long_rows(site: Site) -> bool:
    return site.input().shape[site.parameter("axis")] > _LONGEST_TOP_K and math.prod(site.result.shape) > 1


def _has_few_candidates(site: Site) -> bool:
    return bool(site.parameter("k") * math.ceil(site.input().shape[-1] / _LONGEST_TOP_K) <= _LONGEST_TOP_K // 2)


def _gather_by_flat_indices(site: Site) -> None:
    axis, indices = site.parameter("axis", 0), site.reshape(site.input(1), [-1])
    table = site.reshape(site.input(), _around(site.input().shape, axis))
    gathered = site.like(site.result, resized(table.shape, 1, indices.shape[0]))
    site.step("Reshape", site.again(table, indices, into=gathered, axis=1), into=site.result)


def _has_unknown_indices(site: Site) -> bool:
    return site.input(1).dtype == np.int32 and not (site.input(1)._digest or site.input(1)._key)


def _gathers_by_unknown_indices(site: Site) -> bool:
    return _has_unknown_indices(site) or (site.input(1).dtype == np.uint32 and site.input(1)._is_input)


def _count_from_the_start(site: Site) -> None:
    given, shape = site.input(1), site.input().shape
    extents = shape[: given.shape[-1]] if site.node.op == "ScatterNd" else [shape[site.parameter("axis", 0)]]
    indices = given if len(given.shape) <= 4 else site.reshape(given, (-1, given.shape[-1]))
    if indices.dtype != np.int32:
        indices = site.cast(indices, np.int32)
    from_the_end = site.step("ElementWiseAdd", indices, site.constant(extents, np.int32))
    site.again(site.input(), site.reshape(site.select(site.is_less(indices, 0), from_the_end, indices), given.shape))


def _gathers_many_short_rows(site: Site) -> bool:
    table = site.input()
    element_bytes = 2 if table.dtype.kind == "f" else min(table.dtype.itemsize, 4)
    row_bytes = _around(table.shape, site.parameter("axis", 0))[2] * element_bytes
    return row_bytes in (8, 16, 32) and math.prod(site.input(1).shape) > _MOST_SHORT_ROWS


def _gather_single_elements(site: Site) -> None:
    """Merge the axis with those after it, and give each element of a row its own index."""
    before, extent, row = _around(site.input().shape, site.parameter("axis", 0))
    if (known := site.array(1)) is not None:
        indices = site.constant((known.reshape(-1, 1) * row + np.arange(row)).ravel(), np.int32)
    else:
        rows = site.reshape(site.input(1), (-1, 1))
        starts = site.step("ElementWiseMultiply", rows if rows.dtype == np.int32 else site.cast(rows, np.int32), row)
        indices = site.reshape(site.step("ElementWiseAdd", starts, site.constant(np.arange(row), np.int32)), [-1])
    table, gathered = (
        site.reshape(site.input(), (before, extent * row)),
        site.like(site.result, (before, *indices.shape)),
    )
    site.step("Reshape", site.again(table, indices, into=gathered, axis=1), into=site.result)


def _has_integers_on_five_axes(site: Site) -> bool:
    return site.has_integers and len(site.input().shape) == 5


def _sum_axis_by_axis(site: Site) -> None:
    value, shape = site.input(), site.input().shape
    for axis in site.parameter("axes"):
        merged, shape = site.reshape(value, _around(shape, axis)), resized(shape, axis, 1)
        value = site.again(merged, into=site.like(value, _around(shape, axis)), axes=[1], keep_dims=True)
    site.step("Reshape", value, into=site.result)


def _sum_in_two_parts(site: Site) -> None:
    """Sum the lowest byte apart from the rest, so that each sum has few enough digits for a float."""
    high = site.step("ElementWiseDivide", site.input(), -256)
    low = site.step("ElementWiseSubtract", site.input(), site.step("ElementWiseMultiply", high, -256))
    high, low = (site.again(part, into=site.like(site.result)) for part in (high, low))
    site.step("ElementWiseAdd", site.step("ElementWiseMultiply", high, -256), low, into=site.result)


def _broadcasts_over_five_axes(site: Site) -> bool:
    shapes = {site.input(position).shape for position in range(3)} - {(1,)}
    return len(site.result.shape) == 5 and site.result.shape[0] > 1 and len(shapes) > 1


def accumulates(scatter: Site) -> bool:
    return scatter.parameter("reduction", 0) in (_ADD, _MULTIPLY)


# fmt: off
RULES = (
    Rule("Pad at the end", "Pad", "QNN leaves other values where it pads only the end of the last axis",
         _pads_only_the_end, _pad_both_ends),
    Rule("Pad by the edge", "Pad", "QNN pads the last axis with zeros in place of its edge",
         lambda site: site.has_floats and site.parameter("scheme") == EDGE and any(site.parameter("pad_amount")[-1]),
         _repeat_by_gathering),
    Rule("StridedSlice", "StridedSlice", "QNN rounds integers when it steps over 3 or 4 axes, and crashes on 5",
         _steps_through_integers, _slice_by_gathering, _has_plain_ranges),
    Rule("TopK of integers", "TopK", "QNN rounds integers to floats, and puts the last of equal ones first",
         lambda site: site.has_integers),
    Rule("Gather into five axes", "Gather", "QNN reads the first row's indices for every row of a five-axis result",
         lambda site: len(site.result.shape) == 5 and len(site.input(1).shape) > 1, _gather_by_flat_indices),
    Rule("Gather's indices", "Gather", "QNN misreads indices that are an input, or that count from the end",
         _gathers_by_unknown_indices, _count_from_the_start),
    Rule("Gather of short rows", "Gather", "QNN picks other rows if it gathers many of 8, 16 or 32 bytes",
         _gathers_many_short_rows, _gather_single_elements),
    Rule("negative index", "GatherElements ScatterElements ScatterNd", "QNN skips indices that count from the end",
         _has_unknown_indices, _count_from_the_start),
    Rule("long TopK", "TopK", "QNN keeps only the lower 16 bits of an index",
         lambda site: site.input().shape[-1] > _LONGEST_TOP_K, _top_k_in_pieces, _has_few_candidates),
    Rule("long Argmax", "Argmax Argmin", "QNN mixes up the upper bits of several rows' indices",
         _searches_several_long_rows),
    Rule("GatherNd", "GatherNd", "QNN picks other elements from integers with five axes",
         _has_integers_on_five_axes),
    Rule("ReduceSum", "ReduceSum", "QNN reads and writes stray memory when it sums integers over five axes",
         _has_integers_on_five_axes, _sum_axis_by_axis),
    Rule("sum of integers", "CumulativeSum ReduceSum", "QNN rounds the sum to a float",
         lambda site: site.has_integers and site.input().dtype == np.int32, _sum_in_two_parts,
         lambda site: len(site.input().shape) <= 4),
    Rule("Select", "ElementWiseSelect", "QNN broadcasts wrongly over five axes",
         _broadcasts_over_five_axes),
    Rule("Scatter of bytes", "ScatterElements", "QNN gives other values when it adds or multiplies bytes",
         lambda site: site.has_integers and site.result.dtype.itemsize == 1 and accumulates(site)),
)
# fmt: on
