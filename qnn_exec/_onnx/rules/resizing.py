"""Rules for the ops that resample an image."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from .indexing import gather_along_axes, picked_indices
from .rule import Rule, Site

# Where a node keeps the model's scales, if they were raised for the sake of ONNX's shapes.
GIVEN_SCALES = "given_scales"


def _parameter(site: Site, name: str) -> int | None:
    """Return the position of a Resize's or an Upsample's `scales` or `sizes`, if it has them."""
    positions = {"scales": 1} if len(site.inputs) == 2 else {"scales": 2, "sizes": 3}
    position = positions.get(name)
    return position if position and site.has(position) and 0 not in site.shape(position) else None


def _keeps_aspect(site: Site) -> bool:
    return bool(site.attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch")


def _transformation(site: Site) -> str:
    return str(site.attributes.get("coordinate_transformation_mode", "half_pixel" if site.opset > 10 else "asymmetric"))


def _is_nearest(site: Site) -> bool:
    return bool(site.attributes.get("mode", "nearest") == "nearest")


def _ratios(site: Site) -> NDArray[np.float64]:
    axes = site.attributes.get("axes", range(len(site.shape())))
    return np.array([site.output_shape[axis] / site.shape()[axis] for axis in axes])


def _has_unknown_scales(site: Site) -> bool:
    position = _parameter(site, "scales")
    return position is not None and site.array(position) is None and _transformation(site) != "align_corners"


def _assume_whole_scales(site: Site) -> ir.Value | None:
    """Take the scales from the shape that the model declares for the result, if that is a multiple of the input's."""
    if np.any((ratios := _ratios(site)) % 1):
        return None
    inputs, position = list(site.inputs), _parameter(site, "scales") or 0
    site.assumption = f"takes {site.input(position).name!r} to be {ratios.tolist()}, as QNN cannot read scales at a run"
    inputs[position] = site.constant(ratios, np.float32)
    return site.again(*inputs)


def _has_other_scales(site: Site) -> bool:
    """Whether its scales are not simply the output's extents over the input's, which is what QNN goes by."""
    if _transformation(site) == "align_corners":
        return False
    ratios, position = _ratios(site), _parameter(site, "scales")
    if (given := site.array(position) if position else site.attributes.get("scales", ratios)) is None:
        return False
    return not np.allclose(ratios[0] if _keeps_aspect(site) and not position else np.asarray(given), ratios, 1e-6, 0)


def _shrinks_to_one(site: Site) -> bool:
    is_shrunk = any(new == 1 < old for old, new in zip(site.shape(), site.output_shape, strict=True))
    return is_shrunk and _transformation(site) == "pytorch_half_pixel"


def _repeats_plainly(site: Site) -> bool:
    """Whether it is the one nearest Resize that QNN has, which repeats each element a whole number of times."""
    is_floor = site.opset <= 10 or site.attributes.get("nearest_mode") == "floor"
    is_whole = all(new % old == 0 for old, new in zip(site.shape(), site.output_shape, strict=True))
    return is_floor and is_whole and _transformation(site) == "asymmetric" and not _has_other_scales(site)


def _resize_by_indices(site: Site) -> ir.Value | None:
    """Rewrite a nearest Resize as a plain repeat where it comes to that, and otherwise as a Gather for each axis."""
    inputs, shape = list(site.inputs), site.shape()
    # Sizes need not be constant, where the result's shape tells them.
    if (position := _parameter(site, "sizes")) and (not _keeps_aspect(site) or len(set(_ratios(site))) == 1):
        axes = site.attributes.get("axes", range(len(shape)))
        inputs[position] = site.constant([site.output_shape[axis] for axis in axes])
    if (position := _parameter(site, "scales")) and GIVEN_SCALES in site.node.meta:
        inputs[position] = site.constant(site.node.meta[GIVEN_SCALES], np.float32)
    probe = site.editor.new_node("probe", site.node.op_type, inputs, attributes=site.node.attributes)
    indices = picked_indices(site, probe)
    probe.resize_inputs(0)
    if indices is None or _transformation(site) == "tf_crop_and_resize":
        return None
    repeats = [len(picked) // extent for extent, picked in zip(shape, indices, strict=True)]
    is_repeat = all(map(np.array_equal, indices, map(np.repeat, map(np.arange, shape), repeats)))
    if not (is_repeat and site.opset > 10 and len(shape) == 4 and repeats[:2] == [1, 1]):
        return gather_along_axes(site, site.input(), indices)
    form = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return site.step("Resize", site.input(), site.constant([], np.float32), site.constant(repeats, np.float32), **form)


def _resize_planes_then_depth(site: Site) -> ir.Value | None:
    """Interpolate in three dimensions by two Resizes in two."""
    (batch, channels, depth, height, width), (*leading, new_depth, new_height, new_width) = (
        site.shape(),
        site.output_shape,
    )
    if (
        leading != [batch, channels]
        or _transformation(site) == "tf_crop_and_resize"
        or site.attributes.get("antialias")
    ):
        return None
    result, nothing = site.input(), site.constant([], np.float32)
    for old, new in (
        ([batch, channels * depth, height, width], [new_height, new_width]),
        ([batch, channels, depth, new_height * new_width], [new_depth, new_height * new_width]),
    ):
        if old[2:] != new:
            planes, sizes = site.requantized(site.reshape(result, old)), site.constant([*old[:2], *new])
            result = site.again(planes, nothing, nothing, sizes, axes=None, keep_aspect_ratio_policy=None)
            result = site.requantized(result)
    return site.reshape(result, site.output_shape)


def _widens_one_column(site: Site) -> bool:
    return not _is_nearest(site) and len(site.shape()) == 4 and site.shape()[3] == 1 < site.output_shape[3]


def _resize_then_repeat(site: Site) -> ir.Value | None:
    if _transformation(site) == "tf_crop_and_resize":
        return None
    nothing, sizes = site.constant([], np.float32), site.constant([*site.output_shape[:3], 1])
    column = site.again(site.input(), nothing, nothing, sizes, axes=None, keep_aspect_ratio_policy=None)
    return site.step("Tile", site.quantized_as_output(column), site.constant([1, 1, 1, site.output_shape[3]]))


# fmt: off
RULES = (
    Rule("Resize by an input", "Resize Upsample", "QNN ignores scales that are not constant",
         _has_unknown_scales, _assume_whole_scales),
    Rule("nearest Resize", "Resize Upsample", "QNN picks other neighbours, except in a plain repeat",
         lambda site: _is_nearest(site) and not _repeats_plainly(site), _resize_by_indices),
    Rule("Resize by a fraction", "Resize Upsample", "QNN takes the ratio of the sizes for the scale",
         _has_other_scales),
    Rule("Resize at opset 10", "Resize Upsample", "the converter samples between the pixels, as later opsets do",
         lambda site: site.opset <= 10 and not _is_nearest(site)),
    Rule("Resize to one", "Resize", "QNN samples the middle where pytorch_half_pixel takes the first element",
         _shrinks_to_one),
    Rule("Resize of a volume", "Resize Upsample", "QNN interpolates wrongly in three dimensions",
         lambda site: len(site.shape()) == 5 and not _is_nearest(site), _resize_planes_then_depth),
    Rule("Resize of one column", "Resize", "QNN interpolates towards zero beside a lone column",
         _widens_one_column, _resize_then_repeat),
    Rule("exclude_outside", "Resize", "QNN ignores exclude_outside",
         lambda site: site.attributes.get("exclude_outside") and site.attributes.get("mode") == "cubic"),
    Rule("RoiAlign", "RoiAlign", "the converter shifts the boxes by half a pixel, which ONNX does only from opset 16",
         lambda site: site.opset < 16),
    Rule("GridSample", "GridSample", "QNN rounds to other neighbours in the mode 'nearest'",
         lambda site: site.attributes.get("mode") == "nearest"),
)
# fmt: on
