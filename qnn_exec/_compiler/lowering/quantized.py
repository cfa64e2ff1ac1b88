"""Rules for quantized ops, which are to keep the meaning of their real numbers."""

from .indexing import accumulates
from .rule import Rule, Site

_TRANSPOSES = ("transpose_in0", "transpose_in1")


def _changes_scale(site: Site) -> bool:
    given, wanted = site.input().spec.quantization, site.result.spec.quantization
    return bool(given and wanted and given != wanted and site.input().dtype == site.result.dtype)


def _convert_afterwards(site: Site) -> None:
    site.step("Convert", site.again(into=site.like(site.input(), site.result.shape)), into=site.result)


def _leaves_room_below_zero(site: Site) -> bool:
    """Whether its result's 8 bits have a zero point other than the lowest value, or than 128."""
    quantization, usual = site.result.spec.quantization, {"int8": (-128,), "uint8": (0, 128)}
    name = site.result.dtype.name
    return quantization is not None and name in usual and quantization.zero_point not in usual[name]


def _can_be_negative(site: Site) -> bool:
    quantization = site.input().spec.quantization
    return quantization is not None and bool(site.input().dtype.kind == "i" or quantization.zero_point)


def _axis_of_scales(site: Site) -> int | None:
    """Return the axis along which a layer's weights have a scale for each index."""
    quantization = site.input(1).spec.quantization
    return None if quantization is None or quantization.axis is None else quantization.axis % len(site.input(1).shape)


def _leaves_out_a_transpose(site: Site) -> bool:
    return _axis_of_scales(site) is not None and not site.node.parameters.keys() >= set(_TRANSPOSES)


def _state_the_transposes(site: Site) -> None:
    site.again(into=site.result, **{name: site.parameter(name, False) for name in _TRANSPOSES})


def _longer_axes(site: Site) -> list[int]:
    return [axis for axis in site.parameter("axes") if site.input().shape[axis] > 1]


def _reduces_an_axis_of_one(site: Site) -> bool:
    return site.input().spec.quantization is not None and 0 < len(_longer_axes(site)) < len(site.parameter("axes"))


def _reduce_the_longer_axes(site: Site) -> None:
    axes = _longer_axes(site)
    kept = site.like(site.result, [1 if axis in axes else extent for axis, extent in enumerate(site.input().shape)])
    site.step("Reshape", site.again(into=kept, axes=axes, keep_dims=True), into=site.result)


def _scatters_between_scales(site: Site) -> bool:
    data, updates, result = (value.spec.quantization for value in (site.input(), site.input(2), site.result))
    return data is not None and (not data == updates == result or accumulates(site))


# fmt: off
RULES = (
    Rule("change of scale", "Reshape Transpose StridedSlice Squeeze ExpandDims DepthToSpace SpaceToDepth",
         "QNN moves the stored integers, and ignores the result's other scale",
         _changes_scale, _convert_afterwards),
    Rule("quantized Softmax", "Softmax", "QNN ignores the zero point of the result",
         _leaves_room_below_zero),
    Rule("quantized CumulativeSum", "CumulativeSum", "QNN can ignore the zero point of what it sums",
         _can_be_negative),
    Rule("MatMul", "MatMul", "QNN crashes on weights with many scales, unless both transposes are stated",
         _leaves_out_a_transpose, _state_the_transposes),
    Rule("FullyConnected", "FullyConnected", "QNN misreads weights with a scale for each input, not for each output",
         lambda site: _axis_of_scales(site) == 1),
    Rule("quantized ReduceMax", "ReduceMax ReduceMin", "QNN computes nothing if one of several axes has one element",
         _reduces_an_axis_of_one, _reduce_the_longer_axes),
    Rule("quantized Scatter", "ScatterElements", "QNN copies the stored integers, whatever their scales",
         _scatters_between_scales),
)
# fmt: on
