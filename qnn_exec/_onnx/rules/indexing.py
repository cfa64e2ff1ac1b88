"""Rules for ops that pick, place or rank elements."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from .rule import Rule, Site


def picked_indices(site: Site, node: ir.Node) -> list[NDArray[np.int64]] | None:
    """Ask onnxruntime which elements a node picks from the site's first input, and return them for each axis."""
    shape = site.shape()
    grids = [np.broadcast_to(grid, shape) for grid in np.indices(shape, np.float32, True)]
    results = site.editor.evaluator.run_on(node, grids)
    if results is None or results[0].shape != site.output_shape:
        return None
    first = (0,) * (len(shape) - 1)
    return [np.moveaxis(result, axis, -1)[first].astype(np.int64) for axis, result in enumerate(results)]


def gather_along_axes(site: Site, indices: Sequence[NDArray[np.int64]]) -> ir.Value:
    """Pick these elements of the first input, with a Gather for each axis that changes."""
    pairs = enumerate(zip(site.shape(), indices, strict=True))
    changed = [axis for axis, (extent, picked) in pairs if not np.array_equal(picked, np.arange(extent))]
    result = site.input()
    for count, axis in enumerate(changed or [0]):
        result = site.requantized(result) if count else result
        result = site.step("Gather", result, site.constant(indices[axis]), axis=axis)
    return result


def as_gathers(site: Site) -> ir.Value | None:
    """Rewrite a node that only picks elements, along each axis by itself."""
    indices = picked_indices(site, site.node)
    return None if indices is None else gather_along_axes(site, indices)


def _gather_by_flat_indices(site: Site) -> ir.Value:
    gathered = site.again(site.input(), site.reshape(site.input(1), [-1]))
    return site.reshape(site.requantized(gathered), site.output_shape)


def _from_the_start(site: Site, position: int, extents: Sequence[int]) -> ir.Value:
    indices, dtype = site.input(position), site.dtype(position)
    added = site.constant(extents if len(extents) > 1 else extents[0], dtype)
    is_negative = site.step("Less", indices, site.constant(0, dtype))
    return site.step("Where", is_negative, site.step("Add", indices, added), indices)


def _count_indices_from_the_start(site: Site) -> ir.Value:
    if site.node.op_type.endswith("ND"):
        extents = site.shape()[site.attributes.get("batch_dims", 0) :][: site.shape(1)[-1]]
    else:
        extents = site.shape()[site.attributes.get("axis", 0) :][:1]
    return site.again(site.input(), _from_the_start(site, 1, extents), *site.inputs[2:])


def _count_classes_from_the_start(site: Site) -> ir.Value | None:
    if site.dtype().kind != "i":
        return None
    depth, indices = site.output_shape[site.attributes.get("axis", -1)], site.input()
    is_outside = site.step("Less", indices, site.constant(-depth, site.dtype()))  # It must stay outside.
    return site.again(site.step("Where", is_outside, indices, _from_the_start(site, 0, [depth])), *site.inputs[1:])


def _may_index_integers_from_the_end(site: Site) -> bool:
    is_integers = site.dtype().kind in "biu" or site.is_quantized
    return is_integers and ((indices := site.array(1)) is None or bool(np.any(indices < 0)))


def _steps_backwards_over_five_axes(site: Site) -> bool:
    return len(site.shape()) > 4 and site.has(4) and bool(np.any(np.asarray(site.array(4), float) < 0))


# fmt: off
RULES = (
    Rule("NonZero", "NonZero NonMaxSuppression", "QNN pads the result to the largest size that it could have"),
    Rule("Gather", "Gather", "QNN reads the first row's indices for every row of a result with five axes",
         lambda site: len(site.output_shape) > 4 and len(site.shape(1)) > 1, _gather_by_flat_indices),
    Rule("GatherND", "GatherND", "QNN picks other elements from integers with five axes",
         lambda site: len(site.shape()) > 4 and site.dtype().kind != "f"),
    Rule("OneHot", "OneHot", "QNN skips indices that count from the end",
         lambda site: site.opset >= 11, _count_classes_from_the_start),
    Rule("TopK", "TopK", "QNN rounds integers to floats, and puts the last of equal ones first",
         lambda site: site.dtype().kind in "iu"),
    Rule("Slice", "Slice", "QNN crashes when it steps backwards through a tensor with five axes",
         _steps_backwards_over_five_axes, as_gathers),
    Rule("negative index", "GatherElements ScatterElements ScatterND", "QNN skips indices that count from the end",
         lambda site: site.array(1) is None, _count_indices_from_the_start),
    Rule("negative index of integers", "Gather GatherND", "QNN counts from the end only in a tensor of floats",
         _may_index_integers_from_the_end, _count_indices_from_the_start),
    Rule("SpaceToDepth", "SpaceToDepth", "the converter ignores the mode 'CRD'",
         lambda site: site.attributes.get("mode") == "CRD"),
)
# fmt: on
