"""Rules for pooling, whose padding QNN often misplaces."""

import math

import numpy as np
import onnx_ir as ir

from ..windows import Pool
from .floats import can_exceed
from .indexing import sliced
from .padding import padded
from .ranges import LARGEST_HALF
from .rule import Rule, Site
from .stored import has_signed_input


def _miscounts_windows(site: Site) -> bool:
    pool = Pool(site.node)
    is_square = len(pool.kernel) == 2 and len(set(pool.kernel)) == 1
    counts_it_wrongly = not is_square if site.attributes.get("count_include_pad") else site.shape()[0] > 1
    # A batch of images with one channel goes wrong even without padding, and so do many shapes at a stride of 1.
    if (pool.slides or site.shape()[0] > 1 == site.shape()[1]) and not site.is_quantized:
        return True
    if pool.slides and (site.shape()[1] == 1 or not site.quantizers) and not has_signed_input(site):
        return True
    return pool.overhangs and bool(counts_it_wrongly or not pool.is_centred or max(pool.strides) > 2)


def _average_by_convolution(site: Site) -> ir.Value | None:
    """Convolve each channel with equal weights, and then correct each window at an edge by a factor."""
    if (pool := Pool(site.node)).is_dilated or has_signed_input(site):
        return None
    channels, area = site.shape()[1], math.prod(pool.kernel)
    factors = area / pool.divisors(bool(site.attributes.get("count_include_pad")))
    source, shares = site.input(), np.full((channels, 1, *pool.kernel), 1 / area)
    geometry = {"group": channels, "strides": pool.strides, "pads": [*pool.before, *pool.after]}
    # The factors would also magnify the rounding to steps.
    if site.is_quantized and site.editor.has_floats and (factors.max() > 2 or not site.quantizers):
        result = site.step("Conv", site.barrier(source), site.constant(shares, site.dtype()), **geometry)
        return site.step("Mul", result, site.constant(factors[None, None], site.dtype()))
    result = site.step("Conv", source, site.factors(shares), **geometry)
    if np.all(factors == 1):
        return result
    # No factor is below 1, so the result's range holds the sums, and its steps are the finer ones.
    stored = site.quantized_as_output(result)
    return site.step("Mul", site.requantized(result) if stored is result else stored, site.factors(factors[None, None]))


def _has_even_kernel_after_padding(site: Site) -> bool:
    pool = Pool(site.node)
    return any(pool.before) and any(kernel % 2 == 0 for kernel in pool.kernel)


def _pad_first(site: Site) -> ir.Value | None:
    """Pad by repeating the edge, which cannot change a window's largest value, and pool with no padding."""
    if (pool := Pool(site.node)).is_dilated:
        return None
    source = padded(site, [0, 0, *pool.before, 0, 0, *pool.after], "edge")
    return site.again(source, auto_pad=None, ceil_mode=None, pads=None)


def _can_overflow(site: Site) -> bool:
    power, area = site.attributes.get("p", 2), math.prod(site.attributes["kernel_shape"])
    return power > 1 and can_exceed(site.input(), (LARGEST_HALF / area) ** (1 / power))


def _skips_columns(site: Site) -> bool:
    pool = Pool(site.node)
    return len(pool.kernel) == 2 and pool.kernel[0] > 1 == pool.kernel[1] and list(pool.strides) == [2, 2]


def _drop_columns_first(site: Site) -> ir.Value:
    columns = sliced(site, site.input(), {3: slice(0, site.shape()[3], 2)})
    return site.again(site.requantized(columns), strides=[2, 1])


def _reads_a_crop(site: Site) -> bool:
    """Whether a pool or a convolution in groups reads an image whose first rows or columns may have been cut off."""
    cut = site.source(0, "Slice", "Split")
    is_by_channel = site.node.op_type != "Conv" or site.attributes.get("group", 1) > 1
    if not is_by_channel or not cut or cut.shape()[2:] == site.shape()[2:]:
        return False
    return cut.node.op_type == "Split" or (starts := cut.array(1)) is None or bool(starts.any())


def _with_explicit_pads(site: Site) -> ir.Value | None:
    pool = Pool(site.node)
    counts_more = site.attributes.get("count_include_pad") and np.greater(pool.after, pool.asked_after).any()
    if counts_more or np.greater_equal(pool.after, pool.kernel).any():
        return None
    return site.again(auto_pad=None, ceil_mode=None, pads=[*pool.before, *pool.after])


# fmt: off
RULES = (
    Rule("window beyond the input", "AveragePool LpPool MaxPool", "QNN reads stray memory if no window fits the input",
         lambda site: min(Pool(site.node).counts) < 1),
    Rule("pool's ceil_mode", "AveragePool LpPool MaxPool", "the converter and ONNX miscount the windows",
         lambda site: site.attributes.get("ceil_mode"), _with_explicit_pads, is_optional=True),
    Rule("AveragePool", "AveragePool", "QNN misplaces or miscounts windows that overlap or are padded",
         _miscounts_windows, _average_by_convolution),
    Rule("AveragePool of a volume", "AveragePool", "the converter breaks count_include_pad in three dimensions",
         lambda site: len(site.shape()) > 4 and site.attributes.get("count_include_pad"),
         lambda site: site.again(count_include_pad=None)),
    Rule("LpPool", "LpPool", "QNN misplaces windows that overlap or are padded, or crashes on them",
         lambda site: (pool := Pool(site.node)).overhangs or pool.slides),
    Rule("LpPool of large values", "LpPool", "the squares can leave the range of half precision",
         _can_overflow),
    Rule("MaxPool", "MaxPool", "QNN misplaces the padding before an even kernel",
         _has_even_kernel_after_padding, _pad_first),
    Rule("MaxPool of columns", "MaxPool", "QNN crashes on a kernel of one column with strides of 2",
         _skips_columns, _drop_columns_first),
    Rule("window on a slice", "AveragePool Conv MaxPool", "QNN takes the elements as they lay before the Slice",
         _reads_a_crop, Site.after_a_barrier),
)
# fmt: on
