"""A Pad with a constant: what it adds, and forms of it that QNN gets right."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from .site import Site


def widths(site: Site) -> NDArray[np.int64] | None:
    """A row for before each axis, and one for after. None unless it pads with a constant, by known amounts."""
    given = site.value(1) if site.has(1) else site.attributes.get("pads")
    axes = site.value(3) if site.has(3) else np.arange(len(site.shape()))
    if given is None or axes is None or not site.shape() or site.attributes.get("mode", "constant") != "constant":
        return None
    result = np.zeros((2, len(site.shape())), np.int64)
    result[:, axes] = np.reshape(given, (2, -1))
    return result


def _filling(site: Site) -> Any:
    return site.value(2) if site.has(2) else site.attributes.get("value", 0)


def only_extends_rows(site: Site) -> bool:
    """Whether the last axis is padded at its end alone, and another axis is padded too."""
    pads = widths(site)
    return pads is not None and pads[0, -1] == 0 < pads[1, -1] and bool(pads[:, :-1].any())


def pad_both_ends(site: Site) -> None:
    """And drop the extra element. A Concat with the filling would not do: QNN makes a Pad of it again."""
    if (pads := widths(site)) is None:
        return
    pads[0, -1] = 1
    if site.has(1):
        wider = site.again(site.inputs[0], site.constant(pads.ravel()), *site.inputs[2:3])
    else:
        wider = site.again(pads=pads.ravel().tolist())
    kept = site.constant(np.arange(site.output_shape[-1]) + 1)
    site.step("Gather", site.requantized(wider), kept, axis=len(site.shape()) - 1)


def merge_into_convolution(site: Site) -> None:
    """Has a Conv do the padding of a Pad in front of it. onnxruntime would, but it would do so for pools too."""
    maker = site.maker()
    if not maker or maker.op_type != "Pad" or site.attributes.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return
    pad = Site(site.graph, maker)
    if (pads := widths(pad)) is None or pads[:, :2].any() or pads.min() < 0 or not np.all(_filling(pad) == 0):
        return
    total = (pads[:, 2:].ravel() + site.attributes.get("pads", 0)).tolist()
    attributes = {**site.attributes, "auto_pad": None, "pads": total}
    merged = helper.make_node(
        "Conv", [maker.input[0], *site.inputs[1:]], site.node.output, site.node.name, **attributes
    )
    site.node.CopyFrom(merged)
