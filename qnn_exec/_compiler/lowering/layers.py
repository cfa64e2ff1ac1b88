"""Rules for convolutions, pools and resizing. QNN's images have their channels last."""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from ..._model.builder import Value
from .indexing import CONSTANT, EDGE, picked
from .rule import Rule, Site, op_of

_NEAREST = 0  # Resize's interpolation mode
_HALF_PIXEL, _PYTORCH_HALF_PIXEL, _ASYMMETRIC = 0, 1, 3  # its transformation modes
_FLOOR = 2  # its way of rounding
_NEAREST_SAMPLE = 1  # GridSample's mode


def _overhang(site: Site) -> NDArray[np.int64]:
    """Return by how much a pool's windows overhang each axis, before and after. Rounding up can add to its padding."""
    before = np.array(site.parameter("pad_amount"))[:, 0]
    reach = (np.array(site.result.shape[1:-1]) - 1) * site.parameter("stride") + site.parameter("filter_size")
    return np.stack([before, np.maximum(0, reach - before - site.input().shape[1:-1])], 1)


def _miscounts_padding(site: Site) -> bool:
    overhang, kernel = _overhang(site), np.array(site.parameter("filter_size"))
    pads = np.array(site.parameter("pad_amount"))
    is_centred = (
        np.all(kernel == 2 * pads.T + 1) and np.all(overhang <= pads) and np.all(kernel < site.input().shape[1:-1])
    )
    counts_a_volume = len(kernel) == 3 and site.parameter("count_pad_for_edges", False)
    return bool(overhang.any() and (counts_a_volume or not is_centred))


def _divisors(site: Site, axis: int) -> NDArray[np.int64]:
    """Return how many elements each of a pool's windows averages along one of the image's axes."""
    (before, after), extent = site.parameter("pad_amount")[axis], site.input().shape[axis + 1]
    starts = np.arange(site.result.shape[axis + 1]) * site.parameter("stride")[axis] - before
    low, high = (-before, extent + after) if site.parameter("count_pad_for_edges", False) else (0, extent)
    return np.asarray(np.minimum(starts + site.parameter("filter_size")[axis], high) - np.maximum(starts, low))


def _average_by_convolution(site: Site) -> None:
    """Convolve each channel with equal weights, and then correct each window at an edge by a factor."""
    kernel, image = site.parameter("filter_size"), site.input()
    weights = site.constant(np.full((*kernel, 1, image.shape[-1]), 1 / math.prod(kernel)))
    windows = {"stride": site.parameter("stride"), "pad_amount": _overhang(site).tolist()}
    means = site.step("DepthWiseConv2d", image, weights, into=site.like(site.result), **windows)
    factors = math.prod(kernel) / np.maximum(1, np.outer(_divisors(site, 0), _divisors(site, 1)))
    site.step("ElementWiseMultiply", means, site.constant(factors[None, ..., None]), into=site.result)


def _has_even_kernel_after_padding(site: Site) -> bool:
    return bool(_overhang(site)[:, 0].any() and any(size % 2 == 0 for size in site.parameter("filter_size")))


def _repeat_the_edge_first(site: Site) -> None:
    """Pad by repeating the edge, which cannot change a window's largest value, and pool with no padding."""
    image, amounts = site.input(), [[0, 0], *_overhang(site).tolist(), [0, 0]]
    padded = site.like(image, np.add(image.shape, np.sum(amounts, 1)).tolist())
    site.step("Pad", image, into=padded, scheme=EDGE, pad_amount=amounts)
    site.again(padded, pad_amount=[[0, 0], [0, 0]], rounding_mode=0)


def _skips_columns(site: Site) -> bool:
    height, width = site.parameter("filter_size")
    return bool(height > 1 == width and site.parameter("stride") == [2, 2])


def _drop_columns_first(site: Site) -> None:
    batch, height, width, channels = site.input().shape
    ranges = [[0, batch, 1], [0, height, 1], [0, width, 2], [0, channels, 1]]
    columns = site.like(site.input(), (batch, height, (width + 1) // 2, channels))
    site.again(site.step("StridedSlice", site.input(), into=columns, ranges=ranges), stride=[2, 1])


def _kernel(site: Site) -> NDArray[np.int64]:
    return np.array(site.input(1).shape[:2])


def _dilation(site: Site) -> NDArray[np.int64]:
    return np.array(site.parameter("dilation", [1, 1]))


def _has_known_weights(site: Site) -> bool:
    return site.array(1) is not None


def _longer_kernel(site: Site, extra: NDArray[np.int64]) -> Value:
    """Add a convolution's weights again, with so many zeros after each of the kernel's axes."""
    weights, quantization = np.asarray(site.array(1)), site.input(1).spec.quantization
    longer = np.empty((*(_kernel(site) + extra), *weights.shape[2:]), weights.dtype)
    longer[...] = np.asarray(quantization.zero_point) if quantization else 0
    longer[: weights.shape[0], : weights.shape[1]] = weights
    return site.constant(longer, weights.dtype, quantization)


def _filters_per_channel(site: Site) -> int:
    return site.result.shape[-1] // site.input().shape[-1]


def _repeat_the_channels(site: Site) -> None:
    site.again(picked(site, site.input(), 3, np.arange(site.result.shape[-1]) // _filters_per_channel(site)))


def _missing_taps(site: Site) -> NDArray[np.int64]:
    """Return by how much a kernel is too short for the padding before it. QNN adds that of a Pad in front."""
    before = np.array(site.parameter("pad_amount"))[:, 0]
    if (pad := site.producer()) and op_of(pad.node) == "Pad" and pad.parameter("scheme") == CONSTANT:
        before += np.array(pad.parameter("pad_amount"))[1:3, 0]
    return np.asarray(np.maximum(0, -(-before // _dilation(site)) + 1 - _kernel(site)))


def _lengthen_the_kernel(site: Site) -> None:
    extra, pads = _missing_taps(site), np.array(site.parameter("pad_amount"))
    pads[:, 1] += extra * _dilation(site)
    site.again(site.input(), _longer_kernel(site, extra), pad_amount=pads.tolist())


def _misplaces_output_padding(site: Site) -> bool:
    is_unusual = site.parameter("group", 1) > 1 or np.any(_kernel(site) <= site.parameter("stride"))
    return bool(is_unusual and any(site.parameter("output_padding", [0, 0])))


def _without_output_padding(site: Site) -> None:
    """Crop less from the end of the result, and reach what is still missing with a longer kernel."""
    pads = np.array(site.parameter("pad_amount"))
    pads[:, 1] -= site.parameter("output_padding")
    extra = np.maximum(0, -pads[:, 1])
    weights = _longer_kernel(site, extra) if extra.any() else site.input(1)
    site.again(site.input(), weights, pad_amount=np.maximum(0, pads).tolist(), output_padding=[0, 0])


def _strides_over_one_channel(site: Site) -> bool:
    return site.has_floats and site.input(1).shape[2:] == (1, 1) and max(site.parameter("stride")) > 2


def _as_plain_convolution(site: Site) -> None:
    site.steps.append(dataclasses.replace(site.node, op="Conv2d"))


def _crops_a_volume_unevenly(site: Site) -> bool:
    before, after = np.transpose(site.parameter("pad_amount"))
    return bool(np.any(before != after) or np.any(after < site.parameter("output_padding", [0, 0, 0])))


def _is_nearest(site: Site) -> bool:
    return bool(site.parameter("interpolation_mode", _NEAREST) == _NEAREST)


def _picks_other_neighbours(site: Site) -> bool:
    modes = site.parameter("transformation_mode", _HALF_PIXEL), site.parameter("nearest_mode", 0)
    return _is_nearest(site) and modes != (_ASYMMETRIC, _FLOOR)


def _shrinks_to_one(site: Site) -> bool:
    is_shrunk = any(new == 1 < old for old, new in zip(site.input().shape, site.result.shape, strict=True))
    return is_shrunk and site.parameter("transformation_mode", _HALF_PIXEL) == _PYTORCH_HALF_PIXEL


# fmt: off
RULES = (
    Rule("PoolAvg", "PoolAvg2d PoolAvg3d", "QNN miscounts padding or crashes on it, unless that centres an odd kernel",
         _miscounts_padding, _average_by_convolution, lambda site: site.has_floats and site.node.op == "PoolAvg2d"),
    Rule("PoolMax", "PoolMax2d", "QNN misplaces the padding before an even kernel",
         _has_even_kernel_after_padding, _repeat_the_edge_first),
    Rule("PoolMax of columns", "PoolMax2d", "QNN crashes on a kernel of one column with strides of 2",
         _skips_columns, _drop_columns_first, lambda site: not _overhang(site)[1].any()),
    Rule("dilated DepthWiseConv", "DepthWiseConv2d", "QNN misreads a dilated image with several filters to a channel",
         lambda site: _dilation(site).max() > 1 and _filters_per_channel(site) > 1, _repeat_the_channels),
    Rule("Conv", "Conv2d DepthWiseConv2d", "QNN misplaces padding that is as wide as the kernel, or crashes on it",
         lambda site: _missing_taps(site).any(), _lengthen_the_kernel, _has_known_weights),
    Rule("Conv of one channel", "DepthWiseConv2d", "QNN gives other values for one channel and a stride above 2",
         _strides_over_one_channel, _as_plain_convolution),
    Rule("TransposeConv", "TransposeConv2d", "QNN misplaces the output's padding with groups or a short kernel",
         _misplaces_output_padding, _without_output_padding, _has_known_weights),
    Rule("TransposeConv in groups", "TransposeConv3d", "QNN mixes up the groups in three dimensions",
         lambda site: site.parameter("group", 1) > 1),
    Rule("TransposeConv of a volume", "TransposeConv3d", "QNN misplaces uneven padding in three dimensions",
         _crops_a_volume_unevenly),
    Rule("TransposeConv's strides", "TransposeConv3d", "QNN mixes up the strides of the height and the width",
         lambda site: len(set(site.parameter("stride")[1:])) > 1),
    Rule("Resize", "Resize", "QNN interpolates wrongly in three dimensions",
         lambda site: len(site.result.shape) == 5 and not _is_nearest(site)),
    Rule("nearest Resize", "Resize", "QNN can pick other neighbours, unless the mode is asymmetric and rounds down",
         _picks_other_neighbours),
    Rule("Resize to one", "Resize", "QNN samples the middle where pytorch_half_pixel takes the first element",
         _shrinks_to_one),
    Rule("GridSample", "GridSample", "QNN rounds to other neighbours in the mode 'nearest'",
         lambda site: site.parameter("mode", 0) == _NEAREST_SAMPLE),
)
# fmt: on
