"""QNN has no scalars, so each is a vector of one. An op that counts axes would then find one too many or too few."""

import dataclasses

import numpy as np

from ..._model.builder import Node, Value
from .rule import Site, Tensors, op_of

_SLICE_MASKS = ("begin_mask", "end_mask", "shrink_axes", "new_axes_mask")


def _with_leading_axis(site: Site, value: Value) -> Value:
    return site.reshape(value, (1, *value.shape))


def steps_for(tensors: Tensors, node: Node) -> list[Node]:
    """Return the nodes that do a node's work on such vectors."""
    values, indices = tensors.graph.values, [index for index in node.inputs if index is not None]
    if not indices or None in node.inputs or all(values[index].shape for index in (*indices, *node.outputs)):
        return [node]
    site, op = Site(tensors, node), op_of(node)
    inputs, shapes = [tensors.values[index] for index in indices], [values[index].shape for index in indices]
    if op in ("ExpandDims", "Squeeze") or (op in ("Pack", "UnPack") and len(inputs) == len(node.outputs) == 1):
        site.step("Reshape", *inputs, into=site.result)
    elif op == "Pack":
        return [dataclasses.replace(node, op="Concat")]
    elif op == "UnPack":
        splits = np.arange(1, len(node.outputs), dtype=np.uint32)
        return [dataclasses.replace(node, op="Split", parameters={**node.parameters, "split_index": splits})]
    elif op == "Gather" and shapes[1:] == [()] and shapes[0]:
        kept = [1 if axis == site.parameter("axis", 0) else extent for axis, extent in enumerate(shapes[0])]
        site.step("Reshape", site.again(into=site.like(site.result, kept)), into=site.result)
    elif op == "OneHot":
        site.step("Reshape", site.again(into=site.like(site.result, (1, *site.result.shape)), axis=1), into=site.result)
    elif op in ("GatherNd", "ScatterNd") and len(inputs) > 1:
        site.again(inputs[0], _with_leading_axis(site, inputs[1]))
    elif op == "StridedSlice" and "ranges" in node.parameters and shapes[0]:
        masks = {mask: np.array(node.parameters[mask] * 2) for mask in _SLICE_MASKS if mask in node.parameters}
        ranges = np.insert(node.parameters["ranges"], 0, (0, 1, 1), axis=0)
        site.again(_with_leading_axis(site, inputs[0]), into=site.result, ranges=ranges, **masks)
    return site.steps or [node]
