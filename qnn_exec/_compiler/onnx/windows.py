"""The geometry of pools, Pad and Resize, and forms of them that QNN gets right."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .site import Site


class Pool:
    """A pool's windows. `after` is what the last one really overhangs by, which `ceil_mode` can make more."""

    def __init__(self, site: Site) -> None:
        given, self.extents = site.attributes, site.shape()[2:]
        rank, mode = len(self.extents), given.get("auto_pad", "NOTSET")
        self.kernel, self.strides = given["kernel_shape"], given.get("strides") or [1] * rank
        self.is_dilated = any(step != 1 for step in given.get("dilations", ()))
        pads = (mode == "NOTSET" and given.get("pads")) or [0] * 2 * rank
        self.before, self.asked_after, self.after, self.counts = list(pads[:rank]), list(pads[rank:]), [], []
        for axis, (extent, kernel, stride) in enumerate(zip(self.extents, self.kernel, self.strides, strict=True)):
            if mode.startswith("SAME"):
                total = max(0, (math.ceil(extent / stride) - 1) * stride + kernel - extent)
                self.before[axis] = (total + (mode == "SAME_LOWER")) // 2
                self.asked_after[axis] = total - self.before[axis]
            room = (extent + self.before[axis] + self.asked_after[axis] - kernel) / stride
            last = math.ceil(room) if given.get("ceil_mode") else math.floor(room)
            last -= last * stride >= extent + self.before[axis]  # No window starts in the padding.
            self.counts.append(last + 1)
            self.after.append(max(0, last * stride + kernel - extent - self.before[axis]))
        self.is_implicit = mode != "NOTSET" or bool(given.get("ceil_mode"))
        self.overhangs = any(self.before) or any(self.after)

    @property
    def is_centred(self) -> bool:
        """An odd kernel, smaller than the input, with half of it as padding on each side."""
        sides = zip(self.kernel, self.extents, self.before, self.asked_after, self.after, strict=True)
        return all(k == 2 * before + 1 and before == asked >= after and k < n for k, n, before, asked, after in sides)

    def divisors(self, with_padding: bool) -> NDArray[np.float64]:
        """How many elements each window averages."""
        result = np.ones(())
        for axis, extent in enumerate(self.extents):
            starts = np.arange(self.counts[axis]) * self.strides[axis] - self.before[axis]
            low, high = (-self.before[axis], extent + self.asked_after[axis]) if with_padding else (0, extent)
            result = np.multiply.outer(result, np.minimum(starts + self.kernel[axis], high) - np.maximum(starts, low))
        return result


def with_explicit_pads(site: Site) -> None:
    if not (pool := Pool(site)).is_dilated:
        site.again(auto_pad=None, ceil_mode=None, pads=[*pool.before, *pool.after])


def _padded(site: Site, pads: list[int], mode: str) -> str:
    operands, attributes = ([site.constant(pads)], {}) if site.opset >= 11 else ([], {"pads": pads})
    return site.requantized(site.step("Pad", site.inputs[0], *operands, mode=mode, **attributes))


def padded_first(site: Site) -> None:
    """A Pad, and a pool whose windows all lie inside. Repeating the edge cannot change a window's largest value."""
    if (pool := Pool(site)).is_dilated:
        return
    site.again(_padded(site, [0, 0, *pool.before, 0, 0, *pool.after], "edge"), auto_pad=None, ceil_mode=None, pads=None)


def pads_past_the_kernel(site: Site) -> bool:
    kernel = site.shape(1)[2:]
    sides = zip(
        site.attributes.get("pads", ()), kernel, site.attributes.get("dilations", [1] * len(kernel)), strict=False
    )
    return any(before > (size - 1) * step for before, size, step in sides)


def convolve_padded(site: Site) -> None:
    before, after = np.reshape(site.attributes["pads"], (2, -1)).tolist()
    site.again(_padded(site, [0, 0, *before, 0, 0, *after], "constant"), *site.inputs[1:], pads=None)


def average_by_convolution(site: Site) -> None:
    """A convolution of each channel with equal weights, and then a factor for each window at an edge."""
    if (pool := Pool(site)).is_dilated:
        return
    channels, area = site.shape()[1], math.prod(pool.kernel)
    weights = site.factors(np.full((channels, 1, *pool.kernel), 1 / area))
    pads = [*pool.before, *pool.after]
    result = site.step("Conv", site.inputs[0], weights, group=channels, strides=pool.strides, pads=pads)
    if np.any((factors := area / pool.divisors(bool(site.attributes.get("count_include_pad")))) != 1):
        site.step("Mul", site.requantized(result), site.factors(factors[None, None]))


def _gather_along(site: Site, sources: Sequence[NDArray[np.int64]]) -> None:
    pairs = enumerate(zip(site.shape(), sources, strict=True))
    changed = [axis for axis, (extent, source) in pairs if not np.array_equal(source, np.arange(extent))]
    result = site.inputs[0]
    for count, axis in enumerate(changed or [0]):
        result = site.requantized(result) if count else result
        result = site.step("Gather", result, site.constant(sources[axis]), axis=axis)


def by_indices(site: Site) -> None:
    if (sources := _sources(site, site.node)) is not None:
        _gather_along(site, sources)


def _parameter(site: Site, name: str) -> int | None:
    """The position of a Resize's or an Upsample's `scales` or `sizes`, if it has them."""
    positions = {"scales": 1} if len(site.inputs) == 2 else {"scales": 2, "sizes": 3}
    position = positions.get(name)
    return position if position and site.has(position) and 0 not in site.shape(position) else None


def _keeps_aspect(site: Site) -> bool:
    return bool(site.attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch")


def _transformation(site: Site) -> str:
    return str(site.attributes.get("coordinate_transformation_mode", "half_pixel" if site.opset > 10 else "asymmetric"))


def is_nearest(site: Site) -> bool:
    return bool(site.attributes.get("mode", "nearest") == "nearest")


def _ratios(site: Site) -> NDArray[np.float64]:
    axes = site.attributes.get("axes", range(len(site.shape())))
    return np.array([site.output_shape[axis] / site.shape()[axis] for axis in axes])


def has_unknown_scales(site: Site) -> bool:
    position = _parameter(site, "scales")
    return position is not None and site.value(position) is None and _transformation(site) != "align_corners"


def assume_whole_scales(site: Site) -> None:
    """The model declares the result's shape. If that is a multiple of the input's, little else is likely."""
    if np.all((ratios := _ratios(site)) % 1 == 0):
        inputs, position = list(site.inputs), _parameter(site, "scales") or 0
        inputs[position] = site.constant(ratios, np.float32)
        site.again(*inputs)
        site.assumption = f"takes {site.inputs[position]!r} to be {ratios.tolist()}, as QNN cannot read scales at a run"


def has_other_scales(site: Site) -> bool:
    """Whether they are not simply the output's extents over the input's, which is what QNN goes by."""
    if _transformation(site) == "align_corners":
        return False
    ratios, position = _ratios(site), _parameter(site, "scales")
    if (given := site.value(position) if position else site.attributes.get("scales", ratios)) is None:
        return False
    return not np.allclose(ratios[0] if _keeps_aspect(site) and not position else np.asarray(given), ratios, 1e-6, 0)


def shrinks_to_one(site: Site) -> bool:
    is_shrunk = any(new == 1 < old for old, new in zip(site.shape(), site.output_shape, strict=True))
    return is_shrunk and _transformation(site) == "pytorch_half_pixel"


def repeats_plainly(site: Site) -> bool:
    """Nearest, in the one form that QNN has: each element a whole number of times."""
    is_floor = site.opset <= 10 or site.attributes.get("nearest_mode") == "floor"
    is_whole = all(new % old == 0 for old, new in zip(site.shape(), site.output_shape, strict=True))
    return is_floor and is_whole and _transformation(site) == "asymmetric" and not has_other_scales(site)


def _sources(site: Site, node: Any) -> list[NDArray[np.int64]] | None:
    """For a node that only picks elements: along each axis, the index of each one picked. onnxruntime is asked."""
    shape = site.shape()
    results = site.graph.run_on(node, [np.broadcast_to(grid, shape) for grid in np.indices(shape, np.float32, True)])
    if results is None or results[0].shape != site.output_shape:
        return None
    first = (0,) * (len(shape) - 1)
    return [np.moveaxis(result, axis, -1)[first].astype(np.int64) for axis, result in enumerate(results)]


def resize_by_indices(site: Site) -> None:
    """A plain repeat where it comes to that, and otherwise a Gather along each axis."""
    node, shape = type(site.node).FromString(site.node.SerializeToString()), site.shape()
    # Sizes need not be constant, where the result's shape tells them.
    if (position := _parameter(site, "sizes")) and (not _keeps_aspect(site) or len(set(_ratios(site))) == 1):
        axes = site.attributes.get("axes", range(len(shape)))
        node.input[position] = site.constant([site.output_shape[axis] for axis in axes])
    if _transformation(site) == "tf_crop_and_resize" or (sources := _sources(site, node)) is None:
        return
    repeats = [len(source) // extent for extent, source in zip(shape, sources, strict=True)]
    is_repeat = all(map(np.array_equal, sources, map(np.repeat, map(np.arange, shape), repeats)))
    if is_repeat and site.opset > 10 and len(shape) == 4 and repeats[:2] == [1, 1]:
        form = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        site.step("Resize", site.inputs[0], site.constant([], np.float32), site.constant(repeats, np.float32), **form)
    else:
        _gather_along(site, sources)
