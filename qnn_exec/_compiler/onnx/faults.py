"""The one table of nodes that QNN or its converter takes and then gets wrong, by op and attribute.

Each row was seen with QNN 2.51 on x86-64, and has a case in tests/onnx_nodes/test_faults.py.
"""

import dataclasses
from collections.abc import Callable, Collection

import numpy as np

from ..._model import onnx_nodes, onnx_types
from . import padding, ranges, rewrites, windows
from .site import Site
from .windows import Pool


@dataclasses.dataclass(frozen=True)
class Fault:
    """`ops` is empty for any op. Without a rewrite, or where that has no form, the node is kept from the NPU."""

    name: str
    ops: str
    reason: str
    applies: Callable[[Site], object]
    rewrite: Callable[[Site], object] | None = None


def _tensors(site: Site) -> list[str]:
    return [*onnx_nodes.reads(site.node), *filter(None, site.node.output)]


def _has_unknown_shape(site: Site) -> bool:
    return any(site.graph.shape(name) is None or site.graph.dtype(name).hasobject for name in _tensors(site))


def _has_empty_tensor(site: Site) -> bool:
    # An empty list of axes or scales is how a model leaves that input out.
    optional = site.inputs[1:] if site.node.op_type.startswith(("Reduce", "Resize", "Squeeze", "Reshape")) else []
    names = (name for name in _tensors(site) if name not in optional)
    return any(0 in (site.graph.shape(name) or ()) for name in names)


def _hides_nodes(site: Site) -> bool:
    """The converter takes a plain If, and its branches are then beyond this table's reach."""
    inner = {node.op_type for node in onnx_nodes.nested([site.node])}
    return bool(onnx_nodes.subgraphs(site.node)) and not inner <= {"If", "Constant", "Identity", "Add", "Sub", "Mul"}


def _casts(sources: str, targets: str) -> Callable[[Site], bool]:
    return lambda site: site.dtype().name in sources.split() and site.output_dtype.name in targets.split()


def _undoes_a_cast(site: Site) -> bool:
    """From an integer that a Cast made from a float, with nothing computed in between."""
    maker = site.maker()
    while maker and maker.op_type in ranges.MOVING and site.graph.dtype(maker.input[0]).kind in "iu":
        maker = site.graph.makers.get(maker.input[0])
    is_from_float = maker and maker.op_type == "Cast" and site.graph.dtype(maker.input[0]).kind == "f"
    return bool(is_from_float) and site.dtype().kind in "iu" and site.output_dtype.kind == "f"


def _pads_uneven_tiles(site: Site) -> bool:
    is_padded = any(site.attributes.get("output_padding", ())) or "output_shape" in site.attributes
    steps = zip(site.shape(1)[2:], site.attributes.get("strides", ()), strict=False)
    return is_padded and {kernel == stride > 1 for kernel, stride in steps} == {True, False}


def _has_even_kernel_after_padding(site: Site) -> bool:
    pool = Pool(site)
    return any(pool.before) and any(kernel % 2 == 0 for kernel in pool.kernel)


def _may_index_integers_from_the_end(site: Site) -> bool:
    is_integers = site.dtype().kind in "biu" or site.is_quantized
    return is_integers and ((indices := site.value(1)) is None or bool(np.any(indices < 0)))


def _broadcasts_over_five_axes(site: Site) -> bool:
    shapes = {site.shape(position) for position in range(len(site.inputs))} - {()}
    return len(site.output_shape) > 4 and site.output_shape[0] > 1 and len(shapes) > 1


def _multiplies_over_five_axes(site: Site) -> bool:
    """Only weights crash it."""
    is_broadcast = len(site.shape(1)) > 4 and len(site.shape()) > 1 and site.shape()[:-2] != site.shape(1)[:-2]
    return is_broadcast and site.inputs[1] in site.graph.constants


def _divides_by_a_power_of_two(site: Site) -> bool:
    divisors = site.value(1) if site.dtype().kind == "i" else None
    return divisors is not None and bool(np.any((divisors > 1) & (divisors & (divisors - 1) == 0)))


def _writes_packed_output(site: Site) -> bool:
    return site.output in site.graph.outputs and onnx_types.is_packed(site.output_dtype)


def _normalizes_one_element(site: Site) -> bool:
    axis = site.attributes.get("axis", -1 if site.opset >= 13 else 1)
    return set(site.shape()[axis:][: 1 if site.opset >= 13 else None]) == {1}


# fmt: off
TABLE = (
    Fault("unknown shape", "", "the NPU takes only tensors of numbers whose shapes are known ahead",
          _has_unknown_shape),
    Fault("empty Concat", "Concat", "QNN has no empty tensors",
          lambda site: any(0 in site.shape(position) for position in range(len(site.inputs))),
          rewrites.without_empty_inputs),
    Fault("empty tensor", "", "the converter can crash on an empty tensor",
          _has_empty_tensor),
    Fault("subgraph", "", "the nodes inside it cannot be checked",
          _hides_nodes),
    Fault("wide integer", "", "the NPU's integers have 32 bits, and a constant needs more",
          lambda site: site.is_among(ranges.with_wide_integers)),
    Fault("huge float", "", f"the NPU's floats end at {ranges.LARGEST_HALF}, and a larger constant shapes an output",
          lambda site: site.is_among(ranges.with_huge_floats)),
    Fault("infinity", "", "the NPU has no infinity, and the model tests for one",
          lambda site: site.is_among(ranges.testing_for_infinity)),
    Fault("Equal to infinity", "Equal", "the NPU has no infinity, so nothing equals it",
          lambda site: rewrites.infinite_input(site) is not None, rewrites.beyond_half_precision),
    Fault("computed scale", "", "a scale in half precision would quantize to other integers",
          lambda site: site.is_among(ranges.computing_scales)),
    Fault("IsNaN", "IsNaN", "QNN takes infinity and large numbers for NaN, which only a Softmax rules out",
          lambda site: site.dtype() != "float16" and getattr(site.maker(), "op_type", "") != "Softmax"),
    Fault("NonZero", "NonZero NonMaxSuppression", "QNN pads the result to the largest size that it could have",
          lambda site: True),

    Fault("packed output", "QuantizeLinear", "QNN gives each 4-bit value a byte",
          _writes_packed_output),
    Fault("Cast from uint8", "Cast", "QNN turns every byte but 0 into 1.0",
          _casts("uint8", "float32"), rewrites.cast_through_int32),
    Fault("Cast to bool", "Cast", "QNN makes negative integers false, and keeps the value of a byte",
          _casts("uint8 int32 uint32 int64", "bool"), rewrites.compare_with_zero),
    Fault("Cast to uint8", "Cast", "QNN saturates integers where ONNX wraps them",
          _casts("int32 uint32 int64", "uint8"), rewrites.wrap_then_cast),
    Fault("Cast from uint32", "Cast", "QNN reads values from 2**31 on as negative",
          _casts("uint32", "int64 float32")),
    Fault("Cast and back", "Cast", "QNN merges a float's cast to an integer with the cast back, and keeps the fraction",
          _undoes_a_cast, rewrites.keep_casts_apart),

    Fault("Mod", "Mod", "QNN divides in half precision, even integers",
          lambda site: True, rewrites.remainder_by_division),
    Fault("Div", "Div", "QNN rounds a negative integer down when it divides by a constant power of two",
          _divides_by_a_power_of_two, rewrites.divide_by_the_negative),
    Fault("Clip of integers", "Clip", "QNN rounds the bounds to floats",
          lambda site: site.dtype().name in ("int32", "int64"), rewrites.clip_by_comparing),
    Fault("Pow", "Pow", "QNN makes 0 to the power of 0 zero",
          lambda site: site.value(1) is None and not site.is_quantized, rewrites.one_for_a_power_of_zero),
    Fault("Gather", "Gather", "QNN reads the first row's indices for every row of a result with five axes",
          lambda site: len(site.output_shape) > 4 and len(site.shape(1)) > 1, rewrites.gather_by_flat_indices),
    Fault("GatherND", "GatherND", "QNN picks other elements from integers with five axes",
          lambda site: len(site.shape()) > 4 and site.dtype().kind != "f"),
    Fault("Where", "Where", "QNN broadcasts wrongly over five axes",
          _broadcasts_over_five_axes,
          rewrites.over_four_axes),
    Fault("MatMul", "MatMul", "the converter crashes when it broadcasts over five axes",
          _multiplies_over_five_axes, rewrites.over_four_axes),
    Fault("OneHot", "OneHot", "QNN skips indices that count from the end",
          lambda site: site.opset >= 11, rewrites.count_classes_from_the_start),
    Fault("TopK", "TopK", "QNN rounds integers to floats, and puts the last of equal ones first",
          lambda site: site.dtype().kind in "iu"),
    Fault("ReduceLogSumExp", "ReduceLogSumExp", "the sum of so many elements can overflow half precision",
          lambda site: np.prod(site.shape()) > ranges.LARGEST_HALF * np.prod(site.output_shape)),
    Fault("Slice", "Slice", "QNN crashes when it steps backwards through a tensor with five axes",
          lambda site: len(site.shape()) > 4 and site.has(4) and np.any(np.asarray(site.value(4), float) < 0),
          windows.by_indices),
    Fault("negative index", "GatherElements ScatterElements ScatterND", "QNN skips indices that count from the end",
          lambda site: site.value(1) is None, rewrites.count_indices_from_the_start),
    Fault("negative index of integers", "Gather GatherND", "QNN counts from the end only in a tensor of floats",
          _may_index_integers_from_the_end, rewrites.count_indices_from_the_start),
    Fault("HardSwish in two", "Mul", "the converter makes x * HardSigmoid(x) into x * HardSwish(x)",
          lambda site: getattr(site.maker(1), "op_type", "") == "HardSigmoid", rewrites.swap_inputs),
    Fault("Softplus", "Softplus", "QNN's approximation is up to 9% off",
          lambda site: not site.is_quantized, rewrites.softplus_by_polynomial),
    Fault("Tan", "Tan", "QNN divides by a cosine that is too coarse near the poles",
          lambda site: True),
    Fault("Softmax", "Softmax", "QNN takes a factor in front of it for its own scale, even a negative one",
          lambda site: rewrites.negative_factor(site) is not None, rewrites.negate_first),
    Fault("LogSoftmax", "LogSoftmax", "QNN gives large negative numbers along an axis of one element",
          _normalizes_one_element, rewrites.zeros),

    Fault("AveragePool", "AveragePool", "QNN misplaces or miscounts padding, unless that centres an odd kernel",
          lambda site: Pool(site).overhangs and not Pool(site).is_centred, windows.average_by_convolution),
    Fault("LpPool", "LpPool", "QNN misplaces padding, or crashes on it",
          lambda site: Pool(site).overhangs),
    Fault("MaxPool", "MaxPool", "QNN misplaces the padding before an even kernel",
          _has_even_kernel_after_padding, windows.padded_first),
    Fault("pool's ceil_mode", "AveragePool LpPool MaxPool", "the converter miscounts the windows",
          lambda site: site.attributes.get("ceil_mode") and not Pool(site).is_dilated, windows.with_explicit_pads),
    Fault("Conv", "Conv", "QNN misplaces padding that is as wide as the kernel",
          windows.pads_past_the_kernel, windows.convolve_padded),
    Fault("ConvTranspose", "ConvTranspose", "QNN misplaces the output's padding if just one stride is the kernel's",
          _pads_uneven_tiles),
    Fault("Pad at the end", "Pad", "QNN leaves other values where it pads only the end of the last axis",
          padding.only_extends_rows, padding.pad_both_ends),
    Fault("Pad", "Pad", "QNN pads floats with zeros along the last axis in the mode 'edge'",
          lambda site: site.attributes.get("mode") == "edge" and not site.is_quantized, windows.by_indices),

    Fault("Resize by an input", "Resize Upsample", "QNN ignores scales that are not constant",
          windows.has_unknown_scales, windows.assume_whole_scales),
    Fault("nearest Resize", "Resize Upsample", "QNN picks other neighbours, except in a plain repeat",
          lambda site: windows.is_nearest(site) and not windows.repeats_plainly(site), windows.resize_by_indices),
    Fault("Resize by a fraction", "Resize Upsample", "QNN takes the ratio of the sizes for the scale",
          windows.has_other_scales),
    Fault("Resize to one", "Resize", "QNN samples the middle where pytorch_half_pixel takes the first element",
          windows.shrinks_to_one),
    Fault("exclude_outside", "Resize", "QNN ignores exclude_outside",
          lambda site: site.attributes.get("exclude_outside") and site.attributes.get("mode") == "cubic"),
    Fault("GridSample", "GridSample", "QNN rounds to other neighbours in the mode 'nearest'",
          lambda site: site.attributes.get("mode") == "nearest"),

    Fault("Attention", "Attention", "the converter ignores left_window_size and right_window_size",
          lambda site: any(site.attributes.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))),
    Fault("SpaceToDepth", "SpaceToDepth", "the converter ignores the mode 'CRD'",
          lambda site: site.attributes.get("mode") == "CRD"),
)
# fmt: on


def find(site: Site, mended: Collection[Fault]) -> Fault | None:
    """The first row that applies, leaving out those whose rewrites made this node."""
    op = site.node.op_type if not site.node.domain else None
    rows = (row for row in TABLE if row not in mended and (not row.ops or op in row.ops.split()))
    return next((row for row in rows if row.applies(site)), None)
