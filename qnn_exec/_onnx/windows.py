"""The windows of pools and transposed convolutions, which ONNX's inference can count wrongly."""

import math

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from .graphs import inputs_of, outputs_of, shape_of


class Pool:
    """A pool's windows. `after` is what the last one really overhangs by, which `ceil_mode` can make more."""

    def __init__(self, node: ir.Node) -> None:
        given = {name: attribute.value for name, attribute in node.attributes.items()}
        self.extents = (shape_of(inputs_of(node)[0]) or ())[2:]
        rank, mode = len(self.extents), given.get("auto_pad", "NOTSET")
        self.kernel, self.strides = given["kernel_shape"], given.get("strides") or [1] * rank
        spans = [
            (size - 1) * step + 1 for size, step in zip(self.kernel, given.get("dilations") or [1] * rank, strict=True)
        ]
        self.is_dilated = spans != list(self.kernel)
        pads = (mode == "NOTSET" and given.get("pads")) or [0] * 2 * rank
        self.before, self.asked_after, self.after, self.counts = list(pads[:rank]), list(pads[rank:]), [], []
        for axis, (extent, kernel, stride) in enumerate(zip(self.extents, spans, self.strides, strict=True)):
            if mode.startswith("SAME"):
                total = max(0, (math.ceil(extent / stride) - 1) * stride + kernel - extent)
                self.before[axis] = (total + (mode == "SAME_LOWER")) // 2
                self.asked_after[axis] = total - self.before[axis]
            room = (extent + self.before[axis] + self.asked_after[axis] - kernel) / stride
            last = math.ceil(room) if given.get("ceil_mode") else math.floor(room)
            last -= last * stride >= extent + self.before[axis]  # No window starts in the padding.
            self.counts.append(last + 1)
            self.after.append(max(0, last * stride + kernel - extent - self.before[axis]))
        self.overhangs = any(self.before) or any(self.after)
        self.slides = set(self.strides) == {1} and max(self.kernel) > 1 and max(self.counts) > 1

    @property
    def is_centred(self) -> bool:
        """Whether the kernel is odd and smaller than the input, with half of it as padding on each side."""
        sides = zip(self.kernel, self.extents, self.before, self.asked_after, self.after, strict=True)
        return all(k == 2 * before + 1 and before == asked >= after and k < n for k, n, before, asked, after in sides)

    def divisors(self, with_padding: bool) -> NDArray[np.float64]:
        """Return how many elements each window averages."""
        result = np.ones(())
        for axis, extent in enumerate(self.extents):
            starts = np.arange(self.counts[axis]) * self.strides[axis] - self.before[axis]
            low, high = (-self.before[axis], extent + self.asked_after[axis]) if with_padding else (0, extent)
            result = np.multiply.outer(result, np.minimum(starts + self.kernel[axis], high) - np.maximum(starts, low))
        return result


def has_needless_output_padding(node: ir.Node) -> bool:
    """Whether a ConvTranspose's `auto_pad` fixes its result's shape, to which ONNX still adds `output_padding`."""
    is_same = node.attributes.get_string("auto_pad", "").startswith("SAME") and "output_shape" not in node.attributes
    return node.op_type == "ConvTranspose" and is_same and any(node.attributes.get_ints("output_padding", ()))


def correct_shape(node: ir.Node) -> None:
    """Correct the shapes that ONNX infers otherwise than any runtime computes them."""
    # Before opset 22, it counts a window that starts in the padding.
    rounds_up = node.op_type.endswith("Pool") and node.attributes.get_int("ceil_mode")
    if rounds_up and (shape := shape_of(inputs_of(node)[0])):
        for value in outputs_of(node):
            value.shape = ir.Shape([*shape[:2], *Pool(node).counts])
    elif has_needless_output_padding(node) and (shape := shape_of(node.outputs[0])):
        limits = np.multiply((shape_of(inputs_of(node)[0]) or ())[2:], node.attributes.get_ints("strides", [1]))
        node.outputs[0].shape = ir.Shape([*shape[:2], *np.minimum(shape[2:], limits).tolist()])
