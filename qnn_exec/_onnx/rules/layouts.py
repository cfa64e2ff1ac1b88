"""Rules for ops that rearrange integers, which QNN may pass through floats."""

import math

import numpy as np
import onnx_ir as ir

from ..graphs import RESHAPING_OPS
from .rule import Rule, Site

# A list of every element's index is stored in the binary.
_MOST_LISTED_INDICES = 2**16


def _rearranges_blocks(site: Site) -> bool:
    """Whether QNN takes it for a DepthToSpace or the like: it halves or quarters rows, or rebatches five axes."""
    source, shape = site, site.output_shape or (1,)
    if site.dtype().name not in ("int32", "int64"):
        return False
    while source.shape()[-1:] not in ((2 * shape[-1],), (4 * shape[-1],)) or shape[-1] % 32:
        if not (earlier := source.producer(0, *RESHAPING_OPS)):
            return site.dtype() == np.int32 and len(site.shape()) == len(shape) == 5 and site.shape()[0] != shape[0]
        source = earlier
    return True


def _reshape_by_short_rows(site: Site) -> ir.Value:
    length = math.gcd(math.prod(site.shape()), 16)
    return site.reshape(site.barrier(site.reshape(site.input(), [-1, length])), site.output_shape)


def _reshapes_combined_integers(site: Site) -> bool:
    binary = site.producer(0, "Add", "Div", "Mul", "Sub") if site.dtype().name in ("int32", "int64") else None
    return binary is not None and min(math.prod(binary.shape()), math.prod(binary.shape(1))) > 1


def _concatenates_columns_of_integers(site: Site) -> bool:
    return site.dtype().name in ("int32", "int64") and len(site.shape()) > 2 and site.output_shape[-1] == 1


def _concatenate_matrices(site: Site) -> ir.Value:
    rows = math.prod(site.shape()[: site.attributes["axis"]])
    matrices = (site.reshape(value, [rows, -1]) for value in site.inputs if value)
    return site.reshape(site.again(*matrices, axis=1), site.output_shape)


def _transposes_few_integers(site: Site) -> bool:
    return site.dtype().name in ("int32", "int64") and math.prod(site.shape()) <= _MOST_LISTED_INDICES


def _transpose_by_indices(site: Site) -> ir.Value:
    order = np.arange(math.prod(site.shape())).reshape(site.shape()).transpose(site.attributes.get("perm"))
    gathered = site.step("Gather", site.reshape(site.input(), [-1]), site.constant(order.ravel(), np.int32))
    return site.reshape(gathered, site.output_shape)


# fmt: off
RULES = (
    Rule("Reshape of integers", "Flatten Reshape", "QNN rounds integers to floats where it moves them in blocks",
         _rearranges_blocks, _reshape_by_short_rows),
    Rule("Reshape of a sum", " ".join(RESHAPING_OPS), "QNN moves it before integer arithmetic, and misses an operand",
         _reshapes_combined_integers, Site.after_a_barrier),
    Rule("Concat of integers", "Concat", "QNN rounds integers to floats if their last axis has one element",
         _concatenates_columns_of_integers, _concatenate_matrices),
    Rule("Transpose of integers", "Transpose", "QNN rounds integers to floats",
         _transposes_few_integers, _transpose_by_indices),
)
# fmt: on
