"""Rules for convolutions."""

import math

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..graphs import RESHAPING_OPS
from ..windows import has_needless_output_padding
from .floats import in_half
from .indexing import sliced
from .padding import constant_widths, padded
from .rule import Rule, Site

_MOST_SEPARATE_GROUPS, _MOST_PACKED_CHANNELS = 8, 4
_ROWS = 8  # of a tile
_MERGED_OR_MOVED = ("Add", "BatchNormalization", "Mul", "Transpose", *RESHAPING_OPS)


def _per_axis(site: Site, name: str, default: int) -> NDArray[np.int64]:
    return np.array(site.attributes.get(name) or [default] * len(site.shape()[2:]))


def _take_over_padding(site: Site) -> ir.Value | None:
    """Have a Conv do the padding of a Pad in front of it. onnxruntime would, but it would do so for pools too."""
    if not (pad := site.producer(0, "Pad")) or _pads_by_less_than_nothing(site):
        return None
    filling = pad.array(2) if pad.has(2) else pad.attributes.get("value", 0)
    if (pads := constant_widths(pad)) is None or pads[:, :2].any() or pads.min() < 0 or not np.all(filling == 0):
        return None
    total = (pads[:, 2:] + _pads(site)).ravel().tolist()
    return site.again(pad.input(), *site.inputs[1:], auto_pad=None, pads=total)


def _pads(site: Site) -> NDArray[np.int64]:
    """Return a Conv's padding, however it is given: a row for before each axis, and one for after."""
    if not (mode := site.attributes.get("auto_pad", "")).startswith("SAME"):
        return np.reshape(site.attributes.get("pads") or [0, 0] * len(site.shape()[2:]), (2, -1))
    total = np.maximum(_needed_padding(site), 0)
    before = (total + (mode == "SAME_LOWER")) // 2
    return np.array([before, total - before])


def _spans(site: Site) -> NDArray[np.int64]:
    return np.add(np.subtract(site.shape(1)[2:], 1) * _per_axis(site, "dilations", 1), 1)


def _needed_padding(site: Site) -> NDArray[np.int64]:
    last_start = np.subtract(site.output_shape[2:], 1) * _per_axis(site, "strides", 1)
    return np.asarray(last_start + _spans(site) - site.shape()[2:], np.int64)


def _pads_past_the_kernel(site: Site) -> bool:
    return bool(np.any(_pads(site)[0] >= _spans(site)))


def _pads_past_a_folded_row(site: Site) -> bool:
    """Whether QNN folds a sequence into rows that are shorter than its padding."""
    *rows, length = site.shape()[2:]
    before, after = _pads(site)[:, -1]
    is_folded = rows in ([], [1]) and length % _ROWS == 0 and site.output_shape[2:] == site.shape()[2:]
    return bool(is_folded and before == after > length // _ROWS and in_half(site))


def _pads_for_wide_strides(site: Site) -> bool:
    return bool(site.shape(1)[-1] == 3 and _per_axis(site, "strides", 1)[-1] == 4 and _pads(site)[0, -1] == 2)


def _pads_for_one_window(site: Site) -> bool:
    """Whether its input is as large as its kernel or one number, and its only window does not lie on that input."""
    is_affected = site.shape()[2:] == site.shape(1)[2:] or math.prod(site.shape()[1:]) == 1
    is_one_window = is_affected and set(site.output_shape[2:]) == {1}
    is_dilated = np.logical_and(_per_axis(site, "dilations", 1) > 1, np.greater(site.shape(1)[2:], 1)).any()
    return is_one_window and bool(_pads(site)[0].any() or is_dilated)


def _convolve_padded(site: Site) -> ir.Value | None:
    before, after = _pads(site).tolist()
    if not any(before + after):
        return None
    source = padded(site, [0, 0, *before, 0, 0, *after], "constant")
    if in_half(site):  # QNN would merge the Pad with the Conv again.
        source = site.barrier(source)
    elif site.quantizers:
        source = site.quantized_barrier(source)
    return site.again(source, *site.inputs[1:], auto_pad=None, pads=None)


def _pads_by_less_than_nothing(site: Site) -> bool:
    """Whether `auto_pad` comes to cropping the input, as it does where a stride is much larger than the kernel."""
    return bool(site.attributes.get("auto_pad", "").startswith("SAME") and _needed_padding(site).min() < -1)


def _strides_over_one_channel(site: Site) -> bool:
    return site.shape(1)[:2] == (1, 1) and _per_axis(site, "strides", 1).max() > 2


def _filters_one_column(site: Site) -> bool:
    if site.shape(1)[0] != 1:
        return False
    if site.quantizers:
        return 1 in site.shape()[2:] and bool(_pads(site).any())
    return len(site.shape()) == 4 and site.shape()[3] == 1 < site.shape(1)[3]


def _doubled(site: Site, position: int) -> ir.Value:
    value, dequantize = site.input(position), site.producer(position, "DequantizeLinear")
    if not dequantize or dequantize.array(0) is None:
        return site.requantized(site.step("Concat", value, value, axis=0), position)
    stored, parameters = dequantize.input(), (site.reshape(each, ()) for each in dequantize.inputs[1:] if each)
    stored = site.step("Concat", stored, stored, axis=0)
    return site.step("DequantizeLinear", stored, *parameters, domain=dequantize.node.domain)


def _with_two_filters(site: Site) -> ir.Value:
    doubled = (_doubled(site, position) for position in (1, 2) if site.has(position))
    return sliced(site, site.quantized_as_output(site.again(site.input(), *doubled)), {1: slice(0, 1, 1)})


def _strides_over_few_groups(site: Site) -> bool:
    has_few_channels = min(site.shape()[1], site.output_shape[1]) <= _MOST_PACKED_CHANNELS
    is_packed = site.node.op_type == "ConvTranspose" or _per_axis(site, "strides", 1).max() > 1
    return bool(site.attributes.get("group", 1) > 1 and has_few_channels and is_packed)


def _as_one_group(site: Site) -> ir.Value:
    """Put the groups' weights along a diagonal, with zeros elsewhere. So few channels fill one tile either way."""
    groups, (outer, inner, *kernel) = site.attributes["group"], site.shape(1)
    blocks = np.kron(np.eye(groups), np.ones((outer // groups, inner))).reshape(outer, -1, *[1] * len(kernel))
    dequantize = site.producer(1, "DequantizeLinear")
    is_by_row = dequantize and (math.prod(dequantize.shape(1)) == 1 or dequantize.attributes.get("axis") == 0)
    if dequantize and is_by_row and len(dequantize.shape(1)) < 2 and (stored := dequantize.array(0)) is not None:
        zeros = np.asarray(dequantize.array(2) if dequantize.has(2) else 0).reshape(-1, 1, *[1] * len(kernel))
        stored = np.where(blocks, np.concatenate([stored] * groups, 1), zeros)
        weights = site.constant(stored, dequantize.dtype()), *dequantize.inputs[1:]
        dense = site.step("DequantizeLinear", *weights, domain=dequantize.node.domain, **dequantize.attributes)
    else:
        repeated = site.step("Concat", *[site.input(1)] * groups, axis=1)
        dense = site.step("Mul", repeated, site.constant(blocks, site.dtype(1)))
    return site.again(site.input(), dense, *site.inputs[2:], group=1)


def _needless_dilations(site: Site) -> NDArray[np.bool]:
    return np.logical_and(_per_axis(site, "dilations", 1) > 1, np.equal(site.shape(1)[2:], 1))


def _without_needless_dilations(site: Site) -> ir.Value:
    return site.again(dilations=np.where(_needless_dilations(site), 1, _per_axis(site, "dilations", 1)).tolist())


def _needless_strides(site: Site) -> NDArray[np.bool]:
    is_one_window: NDArray[np.bool] = np.equal(_pads(site).sum(0) + site.shape()[2:], _spans(site))
    return np.logical_and(_per_axis(site, "strides", 1) > 1, is_one_window)


def _without_needless_strides(site: Site) -> ir.Value:
    strides = np.where(_needless_strides(site), 1, _per_axis(site, "strides", 1))
    return site.again(strides=strides.tolist(), auto_pad=None, pads=_pads(site).ravel().tolist())


def _scales_with_strides(site: Site) -> bool:
    is_depthwise = math.prod(site.shape(1)[1:]) == 1 < site.shape()[1]
    return is_depthwise and _per_axis(site, "strides", 1).max() > 1 and not _pads(site).any()


def _slice_first(site: Site) -> ir.Value:
    strides = enumerate(_per_axis(site, "strides", 1).tolist(), 2)
    kept = sliced(site, site.input(), {axis: slice(0, site.shape()[axis], stride) for axis, stride in strides})
    return site.again(site.requantized(kept), *site.inputs[1:], strides=None, auto_pad=None)


def _makes_an_image_of_a_sequence(site: Site) -> bool:
    """Whether it gives further axes to the result of a padded 1-D Conv."""
    conv = site.first_of(*_MERGED_OR_MOVED).source(0, "Conv") if len(site.output_shape) > 3 else None
    return bool(conv and len(conv.shape()) == 3 and _pads(conv).any())


def _cropping(site: Site) -> NDArray[np.int64]:
    """Return what a ConvTranspose cuts from its full result: a row for before each axis, and one for after."""
    total = (np.array(site.shape()[2:]) - 1) * _per_axis(site, "strides", 1) + _spans(site) - site.output_shape[2:]
    mode = site.attributes.get("auto_pad", "NOTSET")
    if "output_shape" in site.attributes or mode.startswith("SAME"):
        padding = np.maximum(total + _per_axis(site, "output_padding", 0), 0)
        before = (padding + (mode != "SAME_UPPER")) // 2
    else:
        before = np.array(site.attributes.get("pads") or [0] * len(total))[: len(total)]
    return np.array([before, total - before])


def _crops_wrongly(site: Site) -> bool:
    cropping, kernel, strides = _cropping(site), site.shape(1)[2:], _per_axis(site, "strides", 1)
    if has_needless_output_padding(site.node):
        return True
    if cropping.min() < 0 or len(kernel) > 2:
        return bool(cropping.any())
    has_uneven_tiles = {size == stride > 1 for size, stride in zip(kernel, strides, strict=True)} == {True, False}
    is_padded = _per_axis(site, "output_padding", 0).any() or "output_shape" in site.attributes
    return bool(is_padded and (has_uneven_tiles or site.attributes.get("group", 1) > 1))


def _crop_afterwards(site: Site) -> ir.Value:
    """Compute the full result, from an input with enough zeros after it to reach the output's padding, and crop it."""
    before, after = _cropping(site)
    zeros = np.maximum(0, -(after // _per_axis(site, "strides", 1))).tolist()
    source = padded(site, [*[0] * len(site.shape()), 0, 0, *zeros], "constant") if any(zeros) else site.input()
    full = site.again(source, *site.inputs[1:], auto_pad=None, pads=None, output_padding=None, output_shape=None)
    kept = {axis: slice(start, start + site.output_shape[axis], 1) for axis, start in enumerate(before, 2)}
    return sliced(site, site.quantized_as_output(full), kept)


def _has_varying_weights_and_strides(site: Site) -> bool:
    weights = dequantize.input() if (dequantize := site.producer(1, "DequantizeLinear")) else site.input(1)
    return len(set(_per_axis(site, "strides", 1))) > 1 and not site.editor.is_constant(weights)


def _group_by_group(site: Site) -> ir.Value | None:
    if (groups := site.attributes["group"]) > _MOST_SEPARATE_GROUPS or site.is_quantized:
        return None

    def share(position: int, axis: int, group: int) -> ir.Value:
        size = site.shape(position)[axis] // groups
        return sliced(site, site.input(position), {axis: slice(group * size, (group + 1) * size, 1)})

    axes = (1, 0, 0)[: 2 + site.has(2)]
    operands = ([share(position, axis, group) for position, axis in enumerate(axes)] for group in range(groups))
    return site.step("Concat", *(site.again(*each, group=1) for each in operands), axis=1)


# fmt: off
RULES = (
    Rule("Pad before Conv", "Conv", "a Conv pads for nothing, where a Pad copies",
         rewrite=_take_over_padding, is_fusion=True),
    Rule("Conv", "Conv", "QNN misplaces padding that is as wide as the kernel",
         _pads_past_the_kernel, _convolve_padded),
    Rule("Conv of one window", "Conv", "QNN gives zeros for one padded window as large as the input",
         _pads_for_one_window, _convolve_padded),
    Rule("short 1-D Conv", "Conv", "QNN folds a sequence into eight rows, and looks no further than the next row",
         _pads_past_a_folded_row, _convolve_padded),
    Rule("Conv with strides of 4", "Conv", "QNN fails at the run if it pads a kernel of 3 by 2",
         _pads_for_wide_strides, _convolve_padded),
    Rule("negative auto_pad", "Conv", "QNN reads stray memory where auto_pad comes to less than nothing",
         _pads_by_less_than_nothing),
    Rule("stride over one row", "Conv", "QNN folds a lone row into eight, and then strides over those",
         lambda site: _needless_strides(site).any(), _without_needless_strides),
    Rule("strided scaling Conv", "Conv", "QNN strides over only 32 channels of a depthwise kernel of one element",
         _scales_with_strides, _slice_first),
    Rule("Conv of one channel", "Conv", "QNN gives other values for one channel and a stride above 2",
         _strides_over_one_channel, _with_two_filters),
    Rule("Conv of one column", "Conv", "QNN gives other values for one filter over one padded column",
         _filters_one_column, _with_two_filters),
    Rule("dilation of one element", "Conv", "QNN reads other elements if it dilates a kernel of one",
         lambda site: _needless_dilations(site).any(), _without_needless_dilations),
    Rule("image of a 1-D Conv", " ".join(RESHAPING_OPS), "QNN moves it before a padded Conv, as if that were pointwise",
         _makes_an_image_of_a_sequence, Site.after_a_barrier),
    Rule("ConvTranspose", "ConvTranspose", "QNN misplaces this padding, or crashes on it",
         _crops_wrongly, _crop_afterwards),
    Rule("ConvTranspose by an input", "ConvTranspose", "QNN reads stray memory for unequal strides and varying weights",
         _has_varying_weights_and_strides, is_tolerable=True),
    Rule("ConvTranspose of a volume", "ConvTranspose", "QNN mixes up the strides of the height and the width",
         lambda site: len(site.shape()) > 4 and len(set(_per_axis(site, "strides", 1)[1:])) > 1),
    Rule("ConvTranspose in groups", "ConvTranspose", "QNN mixes up the groups in three dimensions",
         lambda site: len(site.shape()) > 4 and site.attributes.get("group", 1) > 1, _group_by_group),
    Rule("few channels in groups", "Conv ConvTranspose", "QNN mixes up the groups as it packs strides into channels",
         _strides_over_few_groups, _as_one_group),
)
# fmt: on
