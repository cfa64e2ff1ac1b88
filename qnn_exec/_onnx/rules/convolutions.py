"""Rules for convolutions and for padding."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from .indexing import as_gathers
from .rule import Rule, Site


def padded(site: Site, pads: list[int], mode: str) -> ir.Value:
    """Add a Pad of the first input."""
    operands, attributes = ([site.constant(pads)], {}) if site.opset >= 11 else ([], {"pads": pads})
    return site.requantized(site.step("Pad", site.input(), *operands, mode=mode, **attributes))


def _widths(pad: Site) -> NDArray[np.int64] | None:
    """Return a row for before each axis and one for after, if a Pad pads with a constant by known amounts."""
    given = pad.array(1) if pad.has(1) else pad.attributes.get("pads")
    axes = pad.array(3) if pad.has(3) else np.arange(len(pad.shape()))
    if given is None or axes is None or not pad.shape() or pad.attributes.get("mode", "constant") != "constant":
        return None
    result = np.zeros((2, len(pad.shape())), np.int64)
    result[:, axes] = np.reshape(given, (2, -1))
    return result


def _pads_only_the_end_of_rows(site: Site) -> bool:
    """Whether the last axis is padded at its end alone, and another axis is padded too."""
    pads = _widths(site)
    return pads is not None and pads[0, -1] == 0 < pads[1, -1] and bool(pads[:, :-1].any())


def _pad_both_ends(site: Site) -> ir.Value | None:
    """Pad the start of the last axis too, and drop that element. QNN would make a Pad of a Concat again."""
    if (pads := _widths(site)) is None:
        return None
    pads[0, -1] = 1
    if site.has(1):
        wider = site.again(site.input(), site.constant(pads.ravel()), *site.inputs[2:3])
    else:
        wider = site.again(pads=pads.ravel().tolist())
    kept = site.constant(np.arange(site.output_shape[-1]) + 1)
    return site.step("Gather", site.requantized(wider), kept, axis=len(site.shape()) - 1)


def _take_over_padding(site: Site) -> ir.Value | None:
    """Have a Conv do the padding of a Pad in front of it. onnxruntime would, but it would do so for pools too."""
    pad = site.producer(0, "Pad")
    if not pad or site.attributes.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    filling = pad.array(2) if pad.has(2) else pad.attributes.get("value", 0)
    if (pads := _widths(pad)) is None or pads[:, :2].any() or pads.min() < 0 or not np.all(filling == 0):
        return None
    total = (pads[:, 2:].ravel() + site.attributes.get("pads", 0)).tolist()
    return site.again(pad.input(), *site.inputs[1:], auto_pad=None, pads=total)


def _pads_past_the_kernel(site: Site) -> bool:
    kernel = site.shape(1)[2:]
    sides = zip(
        site.attributes.get("pads", ()), kernel, site.attributes.get("dilations", [1] * len(kernel)), strict=False
    )
    return any(before > (size - 1) * step for before, size, step in sides)


def _convolve_padded(site: Site) -> ir.Value:
    before, after = np.reshape(site.attributes["pads"], (2, -1)).tolist()
    return site.again(padded(site, [0, 0, *before, 0, 0, *after], "constant"), *site.inputs[1:], pads=None)


def _pads_uneven_tiles(site: Site) -> bool:
    is_padded = any(site.attributes.get("output_padding", ())) or "output_shape" in site.attributes
    steps = zip(site.shape(1)[2:], site.attributes.get("strides", ()), strict=False)
    return is_padded and {kernel == stride > 1 for kernel, stride in steps} == {True, False}


# fmt: off
RULES = (
    Rule("Pad before Conv", "Conv", "a Conv pads for nothing, where a Pad copies",
         rewrite=_take_over_padding, is_fusion=True),
    Rule("Conv", "Conv", "QNN misplaces padding that is as wide as the kernel",
         _pads_past_the_kernel, _convolve_padded),
    Rule("ConvTranspose", "ConvTranspose", "QNN misplaces the output's padding if just one stride is the kernel's",
         _pads_uneven_tiles),
    Rule("Pad at the end", "Pad", "QNN leaves other values where it pads only the end of the last axis",
         _pads_only_the_end_of_rows, _pad_both_ends),
    Rule("Pad", "Pad", "QNN pads floats with zeros along the last axis in the mode 'edge'",
         lambda site: site.attributes.get("mode") == "edge" and not site.is_quantized, as_gathers),
)
# fmt: on
