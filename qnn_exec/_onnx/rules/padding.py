"""Rules for Pad, and for a Concat that QNN makes a Pad of."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ..graphs import QUANTIZING, inputs_of, shape_of
from .indexing import as_gathers, gather_along_axes, sliced
from .ranks import along_axis
from .rule import Rule, Site

# Marks a folded sequence whose rows are joined again. It is right when cut and padded, and a barrier would be slow.
JOINED_ROWS = "joined rows"


def padded(site: Site, pads: list[int], mode: str) -> ir.Value:
    """Add a Pad of the first input."""
    operands, attributes = ([site.constant(pads)], {}) if site.opset >= 11 else ([], {"pads": pads})
    return site.requantized(site.step("Pad", site.input(), *operands, mode=mode, **attributes))


def pad_widths(pad: Site) -> NDArray[np.int64] | None:
    """Return a row for before each axis and one for after, if a Pad pads by known amounts."""
    given = pad.array(1) if pad.has(1) else pad.attributes.get("pads")
    axes = pad.array(3) if pad.has(3) else np.arange(len(pad.shape()))
    if given is None or axes is None or not pad.shape():
        return None
    result = np.zeros((2, len(pad.shape())), np.int64)
    result[:, axes] = np.reshape(given, (2, -1))
    return result


def constant_widths(pad: Site) -> NDArray[np.int64] | None:
    """Return its widths if a Pad pads with a constant."""
    return pad_widths(pad) if pad.attributes.get("mode", "constant") == "constant" else None


def _with_widths(site: Site, pads: NDArray[np.int64] | None, source: ir.Value | None = None) -> ir.Value | None:
    if pads is None:
        return None
    if site.has(1):
        return site.again(source or site.input(), site.constant(pads.ravel()), *site.inputs[2:3])
    return site.again(source or site.input(), pads=pads.ravel().tolist())


def _innermost_axes(site: Site) -> set[int]:
    """Return the axes that may come last on the NPU: layers keep their channels last, and Transposes are moved."""
    rank, neighbours = len(site.shape()), (*site.node.predecessors(), *site.node.successors())
    if any(node.op_type == "Transpose" for node in neighbours):
        return set(range(rank))
    return {rank - 1, 1} if rank > 2 else {rank - 1}


def _axes_padded_at_the_end(site: Site) -> list[int]:
    pads = constant_widths(site)
    return [] if pads is None else [axis for axis in _innermost_axes(site) if pads[0, axis] == 0 < pads[1, axis]]


def _pad_both_ends(site: Site) -> ir.Value | None:
    """Pad the start of those axes too, and drop that element. QNN would merge a Slice into the Pad again."""
    extra = np.isin(range(len(site.shape())), _axes_padded_at_the_end(site))
    if not (wider := _with_widths(site, np.asarray(pad_widths(site)) + np.outer([1, 0], extra))):
        return None
    kept = [np.arange(extent) + more for extent, more in zip(site.output_shape, extra, strict=True)]
    return gather_along_axes(site, site.requantized(wider), kept)


def _appends_a_filling(site: Site) -> bool:
    """Whether a Concat adds a constant of one value to a tensor, at the end of an innermost axis."""
    filling = site.array(1) if len(site.inputs) == 2 else None
    if filling is None or np.any(filling != filling.flat[0]):
        return False
    return site.attributes["axis"] % filling.ndim in _innermost_axes(site)


def _prepend_and_rotate(site: Site) -> ir.Value:
    first, filling = inputs_of(site.node)
    axis, order = site.attributes["axis"], [np.arange(extent) for extent in site.output_shape]
    order[axis] = np.roll(order[axis], -(shape_of(filling) or ())[axis])
    return gather_along_axes(site, site.again(filling, first), order)


def _crops(site: Site) -> bool:
    return (widths := constant_widths(site)) is not None and bool(widths.min() < 0)


def _crop_first(site: Site) -> ir.Value | None:
    widths = np.asarray(pad_widths(site))
    cut = zip(*np.minimum(widths, 0), site.shape(), strict=True)
    kept = {axis: slice(-before, extent + after, 1) for axis, (before, after, extent) in enumerate(cut)}
    if any(each.start >= each.stop for each in kept.values()):
        return None
    return _with_widths(site, np.maximum(widths, 0), site.requantized(sliced(site, site.input(), kept)))


def _fills_a_volume(site: Site) -> bool:
    is_affected = site.is_quantized or (site.dtype() == np.float16 and (site.has(2) or "value" in site.attributes))
    return len(site.shape()) > 4 and is_affected and constant_widths(site) is not None


def _pad_axis_by_axis(site: Site) -> ir.Value:
    result = site.input()
    for axis, widths in enumerate(np.asarray(pad_widths(site)).T):
        if widths.any():
            result = _padded_along(site, result if result is site.input() else site.requantized(result), axis, widths)
    return result


def _padded_along(site: Site, value: ir.Value, axis: int, widths: NDArray[np.int64]) -> ir.Value:
    pads = np.outer(widths, [0, 1, 0])
    return along_axis(site, value, axis, lambda merged, _: _with_widths(site, pads, merged) or merged)


def _is_cut_by_the_model(site: Site, position: int) -> bool:
    cut = site.source(position, "Gather", "Slice", "Split")
    if cut and cut.node.op_type == "Gather" and (cut.array(1) is None or math.prod(cut.shape(1)) > 1):
        return False  # QNN makes a slice only of one constant index.
    if not cut or (cut.dtype().kind in "iu" and cut.dtype().itemsize < 4):  # The NPU has no barrier for those.
        return False
    return JOINED_ROWS not in cut.input().meta


def _padded_slices(site: Site) -> list[int]:
    """Find the inputs that are sliced and then padded, by a Pad or by a Concat with a constant."""
    positions = range(len(site.inputs))
    if site.node.op_type == "Pad":
        is_padded = constant_widths(site) is not None
    else:
        is_padded = any(site.input(position).is_initializer() for position in positions)
    return [position for position in positions if is_padded and _is_cut_by_the_model(site, position)]


def _pad_after_barriers(site: Site) -> ir.Value:
    is_pad = site.node.op_type == "Pad"
    return site.after_a_barrier() if is_pad else site.again(*site.behind_barriers(_padded_slices(site)))


def _fillings(site: Site) -> list[NDArray[Any] | None]:
    """Return the constants with which a Pad or a Concat pads. None stands for an unknown one."""
    if site.node.op_type == "Concat":
        arrays = map(site.array, range(len(site.inputs)))
        return [array for array in arrays if array is not None and np.all(array == array.flat[0])]
    filling = site.array(2) if site.has(2) else np.asarray(site.attributes.get("value", 0))
    return [filling] * (constant_widths(site) is not None)


def _fills_with_a_huge_integer(site: Site) -> bool:
    fillings = _fillings(site) if site.dtype().name in ("int32", "int64") else []
    return any(each is not None and abs(int(each.flat[0])) > 2**24 for each in fillings)


def _readers(value: ir.Value) -> set[str]:
    """Return the ops that read a value, looking through its quantization."""
    nodes = value.consumers()
    return {op for n in nodes for op in (_readers(n.outputs[0]) if n.op_type in QUANTIZING else [n.op_type])}


def _is_left_to_its_readers(site: Site) -> bool:
    """Whether QNN may leave the padding to later nodes. Few of them are known to fill it in."""
    if not (fillings := _fillings(site)):
        return False
    if site.dtype().kind != "f":  # It would fill them in as floats.
        return site.dtype().name in ("int32", "int64") and bool(_readers(site.output) & {"Concat", "Tile"})
    is_zero = all(each is not None and not each.any() for each in fillings)
    return bool(_readers(site.output) - {"Gather", "Reshape", *["Conv"] * is_zero, *["Max"] * (not site.quantizers)})


def _fill_at_once(site: Site) -> ir.Value:
    if site.dtype().kind != "f":  # QNN sees through a barrier here.
        return site.step("Gather", site.again(), site.constant(np.arange(site.output_shape[0]), np.int32))
    if not site.quantizers:
        return site.barrier(site.again())
    return site.quantized_barrier(site.quantized_as_output(site.again()))


def _copies_wrongly(site: Site) -> bool:
    mode = site.attributes.get("mode", "constant")
    return bool(mode == "edge" or (mode != "constant" and len(site.shape()) > 4))


# fmt: off
RULES = (
    Rule("Pad with axes", "Pad", "onnxruntime breaks a Pad with axes when it moves a Transpose past it",
         lambda site: site.has(3), lambda site: _with_widths(site, pad_widths(site)), is_fusion=True),
    Rule("Pad by an input", "Pad", "QNN takes only a constant for the filling",
         lambda site: any(filling is None for filling in _fillings(site))),
    Rule("huge filling", "Concat Pad", "QNN rounds a filling beyond 2**24 to a float",
         _fills_with_a_huge_integer, is_tolerable=True),
    Rule("Pad that crops", "Pad", "QNN drops it if it adds as much as it cuts",
         _crops, _crop_first),
    Rule("Pad of a slice", "Concat Pad", "QNN can leave what was cut off in the padding",
         _padded_slices, _pad_after_barriers),
    Rule("filling of a volume", "Pad", "QNN misreads a float16 or quantized constant where it pads five axes",
         _fills_a_volume, _pad_axis_by_axis),
    Rule("Pad at the end", "Pad", "QNN leaves other values where it pads only the end of the innermost axis",
         _axes_padded_at_the_end, _pad_both_ends),
    Rule("Concat as a Pad", "Concat", "QNN makes a Pad of it, and leaves other values in the padding",
         _appends_a_filling, _prepend_and_rotate),
    Rule("Pad", "Pad", "QNN pads with zeros along the last axis in the mode 'edge', and crashes on five axes",
         _copies_wrongly, as_gathers),
    Rule("padding left unfilled", "Concat Pad", "QNN merges it with a pool, a layer or a Pad, and is wrong or crashes",
         _is_left_to_its_readers, _fill_at_once),
)
# fmt: on
