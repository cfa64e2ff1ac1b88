"""Rules for the ops that rank elements."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from .indexing import sliced
from .ranks import reduced
from .rule import Rule, Site
from .stored import has_signed_input

# QNN's searches keep an index in 16 bits. ArgMax takes those for signed when it looks for the first of equal values.
_LONGEST_SEARCH, _LONGEST_ARG_MAX = 2**16, 2**15


def _pieces(site: Site, axis: int, longest: int) -> Iterator[tuple[int, ir.Value]]:
    """Cut the first input along an axis into pieces that QNN can search, and yield each with its first index."""
    extent = site.shape()[axis]
    count = math.ceil(extent / longest)
    for start, stop in itertools.pairwise(extent * piece // count for piece in range(count + 1)):
        yield start, site.requantized(sliced(site, site.input(), {axis: slice(start, stop, 1)}))


def _top_k_in_pieces(site: Site) -> list[ir.Value] | None:
    """Take the best of each piece of the axis, and then the best of those."""
    axis = site.attributes.get("axis", -1) % len(site.shape())
    if site.output_shape[axis] * math.ceil(site.shape()[axis] / _LONGEST_SEARCH) > _LONGEST_SEARCH:
        return None
    values, indices = [], []
    for start, piece in _pieces(site, axis, _LONGEST_SEARCH):
        best, places = site.steps(2, "TopK", piece, *site.inputs[1:], **site.attributes)
        values.append(site.requantized(best))
        indices.append(site.step("Add", site.cast(places, np.int32), site.constant(start, np.int32)))
    candidates = site.requantized(site.step("Concat", *values, axis=axis))
    best, places = site.steps(2, "TopK", candidates, *site.inputs[1:], **site.attributes)
    chosen = site.step("GatherElements", site.step("Concat", *indices, axis=axis), places, axis=axis)
    return [best, site.cast(chosen, np.int64)]


def _seeks_the_least_float(site: Site) -> bool:
    can_be_floats = not site.is_quantized or (has_signed_input(site) and site.editor.has_floats)
    return site.dtype().kind == "f" and can_be_floats


def _searches_long_rows(site: Site) -> bool:
    extent: int = site.shape()[site.attributes.get("axis", 0)]
    if site.dtype().kind == "f":
        return extent > _LONGEST_ARG_MAX
    return _LONGEST_SEARCH < extent < math.prod(site.shape())


def _arg_extreme_in_pieces(site: Site) -> ir.Value:
    """Search each piece of the axis, and then choose among the pieces by their extremes."""
    axis, values, indices = site.attributes.get("axis", 0) % len(site.shape()), [], []
    for start, piece in _pieces(site, axis, _LONGEST_ARG_MAX):
        values.append(site.requantized(reduced(site, site.node.op_type.replace("Arg", "Reduce"), piece, axis)))
        places = site.cast(site.again(piece, keepdims=1), np.int32)
        indices.append(site.step("Add", places, site.constant(start, np.int32)))
    best = site.again(site.requantized(site.step("Concat", *values, axis=axis)), keepdims=1)
    chosen = site.step("GatherElements", site.step("Concat", *indices, axis=axis), best, axis=axis)
    return site.cast(site.reshape(chosen, site.output_shape), np.int64)


# fmt: off
RULES = (
    Rule("TopK", "TopK", "QNN rounds integers to floats",
         lambda site: site.dtype().kind in "iu"),
    Rule("long TopK", "TopK", "QNN keeps only the lower 16 bits of an index",
         lambda site: site.shape()[site.attributes.get("axis", -1)] > _LONGEST_SEARCH, _top_k_in_pieces),
    Rule("ArgMin", "ArgMin", "QNN mixes up many rows of two floats, and ties of signed integers",
         _seeks_the_least_float,
         lambda site: site.step("ArgMax", site.step("Neg", site.input()), **site.attributes)),
    Rule("long ArgMax", "ArgMax ArgMin", "QNN mixes up the upper bits of the indices",
         _searches_long_rows, _arg_extreme_in_pieces),
)
# fmt: on
