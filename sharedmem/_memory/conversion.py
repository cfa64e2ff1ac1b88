"""Casting, scaling and a change of layout in one pass, by the kernels in _native/convert."""

from typing import Any, TypeVar

import numpy as np

from .. import _convert
from .._convert import AFFINE, CAST, DEQUANTIZE, FIND_NAN, IN_PLACE, QUANTIZE, run
from .._interop.views import as_numpy, overlaps_itself, peek

Out = TypeVar("Out")

# After one of these results, nothing has been written.
_DECLINED = _convert.UNSUITABLE | _convert.OPERANDS_MAY_OVERLAP | _convert.TARGET_MAY_REPEAT
_NUMBER_TYPES = "bool, integers, float16, bfloat16, float32 and float64"


def convert(source: Any, out: Out, scale: Any = None, bias: Any = None) -> Out:
    """Write `source * scale + bias` into `out` in one pass, and return `out`.

    Both arrays may have any strides, and hold bool, integers, float16, bfloat16, float32 or float64. The arithmetic
    is float32's, or float64's if either holds float64 or integers of 32 bits or more.

    An integer `out` is rounded to nearest even and saturated. A NaN for it is a `ValueError`, raised after the other
    items are written. In a float `out`, overflow gives infinity, with a warning that `np.errstate` controls.

    Args:
        source: Any array, shared or not. A transposed, reversed or sliced view of it chooses the layout.
        out: A writable array of the same shape, whose items do not overlap each other. It may overlap `source`.
        scale: A number, or an array that varies along one axis and broadcasts, such as (3, 1, 1) for CHW.
        bias: A number, or such an array.
    """
    formula = CAST if scale is None and bias is None else AFFINE
    # Adding a positive zero would change a negative one.
    scale, bias = 1.0 if scale is None else scale, -0.0 if bias is None else bias
    if result := run(formula, source, out, scale, bias, IN_PLACE):
        _finish(result, formula, source, out, scale, bias)
    return out


def _finish(result: int, formula: int, source: Any, out: Any, scale: Any, bias: Any) -> None:
    """Check and retry what the kernels declined, and raise or warn of a NaN or an overflow."""
    if result & _convert.UNSUITABLE:
        source, out = _checked_operands(source, out)
        scale, bias = _checked_coefficient("scale", scale, out.shape), _checked_coefficient("bias", bias, out.shape)
        result = run(formula, source, out, scale, bias, IN_PLACE)
    if result & _DECLINED:
        if result & _convert.TARGET_MAY_REPEAT and overlaps_itself(out):
            raise ValueError(f"out has items that share memory (strides {out.strides}), so results would be lost")
        if result & _convert.OPERANDS_MAY_OVERLAP and may_overlap(source, out):
            source = source.copy()
        result = run(formula, source, out, scale, bias, result | IN_PLACE)
    assert not result & _DECLINED
    if result & _convert.NAN:
        raise ValueError(f"a result is NaN, which {out.dtype} cannot hold. out is written, but is arbitrary there")
    if result & _convert.OVERFLOW and out.dtype.kind not in "biu":
        _convert.report_overflow()


def _checked_operands(source: Any, out: Any) -> tuple[np.ndarray, np.ndarray]:
    values, target = as_numpy(source), peek(out)
    if target is None:
        raise TypeError(f"out must be an array to write into, not a {type(out).__name__}")
    for name, array in (("source", values), ("out", target)):
        if not _convert.takes(array):
            raise TypeError(f"{name} holds {array.dtype}, but convert takes {_NUMBER_TYPES}")
    if not target.flags.writeable:
        raise ValueError("out is read-only")
    if values.shape != target.shape:
        is_reordered = sorted(values.shape) == sorted(target.shape)
        fix = "pass a transposed view of one" if is_reordered else "they must be equal"
        raise ValueError(f"source has shape {values.shape} and out {target.shape}: {fix}")
    return values, target


def _checked_coefficient(name: str, given: Any, shape: tuple[int, ...]) -> Any:
    if type(given) in (float, int):
        return given
    array = as_numpy(given)
    if not _convert.takes(array):
        raise TypeError(f"{name} must be a real number or an array of them, not {given!r}")
    varying = [axis for axis in range(-array.ndim, 0) if array.shape[axis] != 1]
    if array.ndim <= len(shape) and len(varying) <= 1 and all(array.shape[axis] == shape[axis] for axis in varying):
        return array
    message = f"{name} has shape {array.shape}, which does not broadcast along one axis of {shape}"
    if array.size in shape:
        later_axes = len(shape) - 1 - shape.index(array.size)
        message += f": reshape it to {(array.size, *[1] * later_axes)}"
    raise ValueError(message)


def may_overlap(source: np.ndarray, out: np.ndarray) -> bool:
    # The exact test can take exponential time. numpy's stubs allow no bound on it, but numpy does.
    return np.may_share_memory(source, out, max_work=10_000)  # type: ignore[arg-type]


# The functions below stand in for numpy, so they must match its results, warnings and errors. They take the ordinary
# case, and leave whatever is unusual to numpy itself, which then starts again. That is why they never work in place.


def cast_into(target: np.ndarray, source: np.ndarray) -> None:
    """Copy and cast as `np.copyto(target, source, casting="unsafe")` does, but faster."""
    # Into another integer type numpy truncates and wraps, where the kernels would round and saturate.
    agrees = target.dtype.kind not in "biu" or source.dtype == target.dtype
    if (
        not agrees
        or _depends_on_ml_dtypes(source.dtype, target.dtype)
        or _is_unusual(run(CAST, source, target, 1.0, 0.0, 0))
    ):
        np.copyto(target, source, casting="unsafe")


def try_quantize(target: np.ndarray, source: np.ndarray, scale: Any, zero_point: Any, is_scratch: bool) -> bool:
    """Write `rint(source / scale) + zero_point`, saturated. False if the caller must compute it, as for a NaN.

    Unless the target `is_scratch`, the source is searched first, so that a NaN leaves the target untouched.
    """
    if not is_scratch and source.dtype.kind not in "biu" and run(FIND_NAN, source, source, 1.0, 0.0, 0) & _convert.NAN:
        return False
    result = run(QUANTIZE, source, target, scale, zero_point, 0)
    # Overflow saturates, and so does a number that the processor calls invalid for an integer.
    return not result or not _is_unusual(result & ~(_convert.OVERFLOW | _convert.INVALID))


def try_dequantize(target: np.ndarray, source: np.ndarray, scale: Any, zero_point: Any) -> bool:
    """Write `(source - zero_point) * scale`, in float32 for up to 16 bits. False if the caller must compute it."""
    if source.itemsize > 2 and _depends_on_ml_dtypes(source.dtype, target.dtype):
        return False
    return not _is_unusual(run(DEQUANTIZE, source, target, scale, zero_point, 0))


def _is_unusual(result: int) -> bool:
    return result != 0 and (result != _convert.UNDERFLOW or np.geterr()["under"] != "ignore")


def _depends_on_ml_dtypes(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Return whether only ml_dtypes gives numpy's result for this cast.

    It drops a NaN's payload on the way to float16, and may round a wide type to bfloat16 twice.
    """
    if target.kind == "V":
        return source.itemsize > 2 and source != np.float32
    return source.kind == "V" and target.char == "e"
