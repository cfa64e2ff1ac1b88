"""Rules for ops that pick or place elements."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..graphs import shape_of
from .ranks import along_axis, reduced
from .rule import Rule, Site

_LONGEST_SCATTERED_ROW = 2**15
_MOST_SHORT_ROWS, _MOST_ODD_BYTES = 16, 256


def picked_indices(site: Site, node: ir.Node) -> list[NDArray[np.int64]] | None:
    """Ask onnxruntime which elements a node picks from the site's first input, and return them for each axis."""
    shape = site.shape()
    grids = [np.broadcast_to(grid, shape) for grid in np.indices(shape, np.float32, True)]
    results = site.editor.evaluator.run_on(node, grids)
    if results is None or results[0].shape != site.output_shape:
        return None
    first = (0,) * (len(shape) - 1)
    return [np.moveaxis(result, axis, -1)[first].astype(np.int64) for axis, result in enumerate(results)]


def gather_along_axes(site: Site, source: ir.Value, indices: Sequence[NDArray[np.int64]]) -> ir.Value:
    """Pick these elements, with a Gather for each axis that changes. `source` is quantized as the first input is."""
    result = source
    for axis, (extent, picked) in enumerate(zip(shape_of(source) or (), indices, strict=True)):
        if not np.array_equal(picked, np.arange(extent)):
            result = _gathered(site, result if result is source else site.requantized(result), picked, axis)
    return result


def _gathered(site: Site, source: ir.Value, picked: NDArray[np.int64], axis: int) -> ir.Value:
    return along_axis(site, source, axis, lambda value, at: site.step("Gather", value, site.constant(picked), axis=at))


def as_gathers(site: Site) -> ir.Value | None:
    """Rewrite a node that only picks elements, along each axis by itself."""
    indices = picked_indices(site, site.node)
    return None if indices is None else gather_along_axes(site, site.input(), indices)


def sliced(site: Site, source: ir.Value, kept: Mapping[int, slice]) -> ir.Value:
    """Add a Slice, given what it keeps of each axis that it changes."""
    starts, ends, steps = zip(*((each.start, each.stop, each.step) for each in kept.values()), strict=True)
    if site.opset < 10 and set(steps) == {1}:
        return site.step("Slice", source, starts=list(map(int, starts)), ends=list(map(int, ends)), axes=list(kept))
    return site.step("Slice", source, *map(site.constant, (starts, ends, list(kept), steps)))


def slices_of(site: Site) -> dict[int, slice] | None:
    """Return what a Slice keeps of each axis that it names, if that is known ahead."""
    starts, ends, axes, steps = map(site.array, range(1, 5))
    if starts is None or ends is None or (site.has(3) and axes is None) or (site.has(4) and steps is None):
        return None
    axes = np.arange(len(starts)) if axes is None else axes % len(site.shape())
    bounds = zip(starts, ends, np.ones_like(starts) if steps is None else steps, strict=True)
    return {int(axis): slice(*map(int, each)) for axis, each in zip(axes, bounds, strict=True)}


def _takes_the_first_quarter(site: Site) -> bool:
    """Whether it takes that of short rows, whose last ones do not fill four vectors."""
    *rows, length = site.shape()
    if length not in (4, 8, 16, 32) or math.prod(site.shape()) % 128 == 0 or math.prod(site.shape()) < 32:
        return False
    if site.node.op_type == "Slice":
        return (slices_of(site) or {}).get(len(rows), slice(0)).indices(length) == (0, length // 4, 1)
    if site.attributes.get("axis", 0) not in (-1, len(rows)):
        return False
    if site.node.op_type == "Split":
        return site.output_shape[-1] == length // 4
    return (indices := site.array(1)) is not None and np.array_equal(indices.ravel() % length, range(length // 4))


def _halve_twice(site: Site) -> ir.Value:
    axis, length = len(site.shape()) - 1, site.shape()[-1]
    half = site.quantized_barrier(site.requantized(sliced(site, site.input(), {axis: slice(0, length // 2, 1)})))
    kept = (slices_of(site) or {}) if site.node.op_type == "Slice" else {}
    quarter = sliced(site, half, kept | {axis: slice(0, length // 4, 1)})
    return site.reshape(site.requantized(quarter), site.output_shape)


def _gather_in_int32(site: Site) -> ir.Value:
    return site.cast(site.again(site.cast(site.input(), np.int32), site.input(1)), np.int64)


def _from_the_start(site: Site, position: int, extents: Sequence[int]) -> ir.Value:
    indices, dtype = site.input(position), site.dtype(position)
    added = site.constant(extents if len(extents) > 1 else extents[0], dtype)
    is_negative = site.step("Less", indices, site.constant(0, dtype))
    return site.step("Where", is_negative, site.step("Add", indices, added), indices)


def _count_indices_from_the_start(site: Site) -> ir.Value:
    if site.node.op_type.endswith("ND"):
        extents = site.shape()[: site.shape(1)[-1]]
    else:
        extents = site.shape()[site.attributes.get("axis", 0) :][:1]
    indices = _from_the_start(site, 1, extents)
    if site.node.op_type == "Gather" and site.dtype(1) == np.int32:  # They may yet be an input of a later part.
        indices = site.cast(indices, np.int64)
    return site.again(site.input(), indices, *site.inputs[2:])


def _count_classes_from_the_start(site: Site) -> ir.Value | None:
    if site.dtype().kind != "i":
        return None
    depth, indices = site.output_shape[site.attributes.get("axis", -1)], site.input()
    is_outside = site.step("Less", indices, site.constant(-depth, site.dtype()))  # It must stay outside.
    return site.again(site.step("Where", is_outside, indices, _from_the_start(site, 0, [depth])), *site.inputs[1:])


def _row_numbers(site: Site, batches: int, extents: Sequence[int]) -> ir.Value:
    """Turn the coordinates in the second input into one index each."""
    indices = site.reshape(_from_the_start(site, 1, extents), [batches, -1, len(extents)])
    if len(extents) == 1:
        return indices
    strides = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
    return reduced(site, "ReduceSum", site.step("Mul", indices, site.constant(strides)), 2)


def _gather_rows(site: Site) -> ir.Value:
    """Rewrite a GatherND as a Gather from a matrix, which has a row for each place that the indices can name."""
    batch, (*places, depth) = site.attributes.get("batch_dims", 0), site.shape(1)
    batches, extents = math.prod(site.shape()[:batch]), site.shape()[batch : batch + depth]
    indices = _row_numbers(site, batches, extents)
    if batches > 1:
        indices = site.step("Add", indices, site.constant(np.arange(batches)[:, None, None] * math.prod(extents)))
    rows = site.requantized(site.reshape(site.input(), [batches * math.prod(extents), -1]))
    gathered = site.step("Gather", rows, site.reshape(indices, [math.prod(places)]))
    return site.reshape(site.requantized(gathered), site.output_shape)


def _scatters_over_many_axes(site: Site) -> bool:
    return max(len(site.shape(position)) for position in range(3)) > 4


def _scatter_rows(site: Site) -> ir.Value:
    """Scatter into a matrix, as `_gather_rows` gathers from one."""
    extents = site.shape()[: site.shape(1)[-1]]
    indices = site.reshape(_row_numbers(site, 1, extents), [-1, 1])
    rows = site.requantized(site.reshape(site.input(), [math.prod(extents), -1]))
    updates = site.requantized(site.reshape(site.input(2), [math.prod(site.shape(1)[:-1]), -1]), 2)
    return site.reshape(site.quantized_as_output(site.again(rows, indices, updates)), site.output_shape)


def _scatters_long_rows(site: Site) -> bool:
    return site.shape(1)[-1] < len(site.shape()) and site.shape()[-1] > _LONGEST_SCATTERED_ROW


def _scatter_folded_rows(site: Site) -> ir.Value:
    length = max(each for each in range(1, _LONGEST_SCATTERED_ROW + 1) if site.shape()[-1] % each == 0)
    data, updates = (site.reshape(site.input(at), [*site.shape(at)[:-1], -1, length]) for at in (0, 2))
    data, updates = site.requantized(data), site.requantized(updates, 2)
    return site.reshape(site.quantized_as_output(site.again(data, site.input(1), updates)), site.output_shape)


def _needs_plain_indices(site: Site) -> bool:
    """Whether a Gather may count from the end among integers, or read 32-bit indices straight from an input."""
    is_integers = site.dtype().kind in "biu" or site.is_quantized
    if (indices := site.array(1)) is None:
        return is_integers or site.dtype(1) == np.int32
    return is_integers and bool(np.any(indices < 0))


def _gathers_many_short_rows(site: Site) -> bool:
    dequantize = site.producer(0, "DequantizeLinear")
    stored = dequantize.dtype() if dequantize else site.dtype()
    element_bytes = 2 if stored.kind == "f" else min(stored.itemsize, 4)
    row = math.prod(site.shape()[site.attributes.get("axis", 0) :][1:])
    return row * element_bytes in (8, 16, 32) and math.prod(site.shape(1)) > _MOST_SHORT_ROWS


def _gather_single_elements(site: Site) -> ir.Value:
    """Merge the axis with those after it, and give each element of a row its own index."""
    axis, dtype = site.attributes.get("axis", 0) % len(site.shape()), site.dtype(1)
    extent, row = site.shape()[axis], math.prod(site.shape()[axis + 1 :])
    starts = site.step("Mul", site.reshape(_from_the_start(site, 1, [extent]), [-1, 1]), site.constant(row, dtype))
    indices = site.reshape(site.step("Add", starts, site.constant(np.arange(row), dtype)), [-1])
    merged = site.requantized(site.reshape(site.input(), [-1, extent * row]))
    return site.reshape(site.requantized(site.step("Gather", merged, indices, axis=1)), site.output_shape)


def _gathers_many_odd_bytes(site: Site) -> bool:
    """Whether it picks many single bytes from each of several rows of an odd length."""
    length, *after = site.shape()[site.attributes.get("axis", 0) :]
    stored = dequantize.dtype() if (dequantize := site.producer(0, "DequantizeLinear")) else site.dtype()
    is_from_odd_rows = length % 2 == 1 and math.prod(after) == 1 and math.prod(site.shape()) > length
    return stored.itemsize == 1 and is_from_odd_rows and math.prod(site.shape(1)) > _MOST_ODD_BYTES


def _gather_from_doubled_rows(site: Site) -> ir.Value:
    doubled = site.step("Concat", site.input(), site.input(), axis=site.attributes.get("axis", 0))
    return site.again(site.requantized(doubled), site.input(1))


def _splits_a_column(site: Site) -> bool:
    """Whether its input is a reshaped column, as the converter also makes of a product with a vector."""
    if product := site.producer(0, "MatMul"):
        return len(product.shape(1)) == 1
    return site.shape()[-1] == 1 and site.producer(0, "Reshape") is not None


def _as_slices(site: Site) -> list[ir.Value]:
    axis = site.attributes.get("axis", 0) % len(site.shape())
    ends = itertools.accumulate(((shape_of(value) or ())[axis] for value in site.node.outputs), initial=0)
    return [sliced(site, site.input(), {axis: slice(*bounds, 1)}) for bounds in itertools.pairwise(ends)]


def _steps_wrongly(site: Site) -> bool:
    if (steps := site.array(4)) is None:
        return False
    if site.dtype().name in ("int32", "int64"):
        return bool(np.any(steps != 1))
    return len(site.shape()) > 4 and bool(np.any(steps < 0))


def _accumulates_short_integers(site: Site) -> bool:
    is_short = site.dtype().kind in "iu" and site.dtype().itemsize < 4
    return is_short and site.attributes.get("reduction") in ("add", "mul")


def _scatter_in_int32(site: Site) -> ir.Value:
    data, updates = (site.cast(site.input(position), np.int32) for position in (0, 2))
    return site.cast(site.again(data, site.input(1), updates), site.dtype())


# fmt: off
RULES = (
    Rule("NonZero", "NonZero NonMaxSuppression", "QNN pads the result to the largest size that it could have"),
    Rule("Gather of int64", "Gather GatherElements", "the converter leaves the result in 32 bits, or rounds it",
         lambda site: site.dtype() == np.int64, _gather_in_int32),
    Rule("first quarter", "Gather Slice", "QNN takes other elements from the last rows",
         _takes_the_first_quarter, _halve_twice),
    Rule("Gather of short rows", "Gather", "QNN picks other rows if it gathers many of 8, 16 or 32 bytes",
         _gathers_many_short_rows, _gather_single_elements),
    Rule("Gather of odd rows", "Gather", "QNN picks other bytes from every second row",
         _gathers_many_odd_bytes, _gather_from_doubled_rows),
    Rule("Split of a column", "Split", "QNN takes other elements of a reshaped column, or for the first quarter",
         lambda site: _splits_a_column(site) or _takes_the_first_quarter(site), _as_slices),
    Rule("GatherND", "GatherND", "QNN picks other elements along an axis of one, and from integers with five axes",
         rewrite=_gather_rows),
    Rule("OneHot", "OneHot", "QNN skips indices that count from the end",
         rewrite=_count_classes_from_the_start),
    Rule("Slice", "Slice", "QNN rounds integers to floats when it takes steps, and crashes on five axes",
         _steps_wrongly, as_gathers),
    Rule("Scatter of bytes", "ScatterElements ScatterND", "QNN saturates short integers where ONNX wraps them",
         _accumulates_short_integers, _scatter_in_int32),
    Rule("Scatter of bools", "ScatterElements ScatterND", "QNN adds them as bytes",
         lambda site: site.dtype().kind == "b" and site.attributes.get("reduction") == "add"),
    Rule("Scatter of products", "ScatterElements ScatterND", "QNN rounds a product of integers to a float",
         lambda site: site.dtype().name in ("int32", "int64") and site.attributes.get("reduction") == "mul",
         is_tolerable=True),
    Rule("ScatterND", "ScatterND", "QNN crashes on five axes",
         _scatters_over_many_axes, _scatter_rows),
    Rule("ScatterND of long rows", "ScatterND", "QNN misplaces what lies beyond a row's first 32,768 elements",
         _scatters_long_rows, _scatter_folded_rows),
    Rule("negative index", "GatherElements ScatterElements ScatterND", "QNN skips indices that count from the end",
         lambda site: site.array(1) is None, _count_indices_from_the_start),
    Rule("Gather's indices", "Gather", "QNN counts from the end only among floats, and misreads an input's indices",
         _needs_plain_indices, _count_indices_from_the_start),
    Rule("SpaceToDepth", "SpaceToDepth", "the converter ignores the mode 'CRD'",
         lambda site: site.attributes.get("mode") == "CRD"),
)
# fmt: on
