"""Quantization parameters, and conversion between real numbers and the integers that store them."""

import dataclasses
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharedmem.runtime import events, try_dequantize, try_quantize

QUANTIZATION = "quantization"
events.add_reasons(
    {QUANTIZATION: "keep the data in the graph's integer type, or convert once with spec.quantize(x, out=...)"},
    {QUANTIZATION: events.AS_STORED},
)


@dataclasses.dataclass(frozen=True)
class Quantization:
    """Maps a tensor's stored integers to real numbers: real = scale * (stored - zero_point).

    Attributes:
        scale: A positive number, which is rounded to float32. With an `axis`, a sequence with one for each index.
        zero_point: The integer that stands for 0. With an `axis`, one for each index or one for all.
        axis: The axis along which the scale varies, or None if the whole tensor has one.
    """

    scale: Any
    zero_point: Any = 0
    axis: int | None = None

    def __post_init__(self) -> None:
        with np.errstate(over="ignore"):
            scale, zero_point = np.asarray(self.scale, np.float32), np.asarray(self.zero_point)
        if scale.ndim != (self.axis is not None) or zero_point.shape not in ((), scale.shape):
            raise ValueError("give one scale and zero point, or an axis and a sequence of each, equally long")
        if not np.all(np.isfinite(scale) & (scale > 0)):
            raise ValueError(f"a scale must be positive and finite, not {self.scale!r}")
        if zero_point.dtype.kind not in "iu" or np.any((zero_point <= -(2**31)) | (zero_point >= 2**31)):
            raise ValueError(f"a zero point must be a 32-bit integer, not {self.zero_point!r}")
        for field, values in (("scale", scale), ("zero_point", np.broadcast_to(zero_point, scale.shape))):
            object.__setattr__(self, field, tuple(values.tolist()) if scale.ndim else values.item())
        object.__setattr__(self, "axis", None if self.axis is None else operator.index(self.axis))

    def _for_kernels(self, rank: int) -> tuple[Any, Any]:
        return (self.scale, self.zero_point) if self.axis is None else self._broadcast(rank, np.float64)

    def _broadcast(self, rank: int, dtype: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        shape = [1] * rank
        if self.axis is not None:
            shape[self.axis] = -1
        return np.asarray(self.scale, dtype).reshape(shape), np.asarray(self.zero_point, dtype).reshape(shape)


def _working_type(stored: np.dtype[Any]) -> type:
    # float32 holds every 16-bit integer exactly.
    return np.float32 if stored.itemsize <= 2 else np.float64


def quantize_into(
    target: NDArray[Any], source: NDArray[Any], quantization: Quantization | None, name: str, is_scratch: bool = True
) -> None:
    """Quantize `source` into `target`. A NaN raises, and leaves the target untouched unless it `is_scratch`."""
    assert quantization is not None
    if target.size and try_quantize(target, source, *quantization._for_kernels(target.ndim), is_scratch):
        return
    # numpy takes what the kernels leave: NaN, overlap and unusual types.
    working = _working_type(target.dtype)
    scale, zero_point = quantization._broadcast(target.ndim, working)
    with np.errstate(over="ignore"):
        steps = np.divide(source, scale, out=np.empty(target.shape, working))
    if np.isnan(steps.min()):
        raise ValueError(f"cannot quantize {name!r}: it contains NaN")
    np.rint(steps, out=steps)
    steps += zero_point
    limits = np.iinfo(target.dtype)
    np.copyto(target, np.clip(steps, limits.min, limits.max, out=steps), casting="unsafe")


def dequantize_into(
    target: NDArray[Any], source: NDArray[Any], stored: np.dtype[Any], quantization: Quantization | None
) -> None:
    assert quantization is not None
    is_kernels_precision = source.dtype is stored or _working_type(source.dtype) is _working_type(stored)
    if is_kernels_precision and try_dequantize(target, source, *quantization._for_kernels(target.ndim)):
        return
    working = _working_type(stored)
    scale, zero_point = quantization._broadcast(target.ndim, working)
    np.multiply(np.subtract(source, zero_point, dtype=working), scale, out=target, casting="unsafe")
