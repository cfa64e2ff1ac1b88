"""Copying the arguments that a graph cannot use in place."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharedmem.runtime import cast_into

from .._model.quantization import QUANTIZATION, dequantize_into, quantize_into
from .arguments import Argument


def transfer(argument: Argument, staging: NDArray[Any]) -> None:
    """Convert an input into its staging buffer, or an output out of it."""
    spec = argument.spec
    target, source = (argument.given, staging) if argument.is_output else (staging, argument.given)
    if argument.reason != QUANTIZATION:
        _check_range(argument, source, target.dtype)
        cast_into(target, source)
    elif argument.is_output:
        dequantize_into(target, source, spec.dtype, spec.quantization)
    else:
        quantize_into(target, source, spec.quantization, spec.name)


def _check_range(argument: Argument, source: NDArray[Any], target: np.dtype[Any]) -> None:
    if source.dtype.kind not in "iu" or np.can_cast(source.dtype, target) or not source.size:
        return
    if target.kind in "iu":
        lowest, highest = np.iinfo(target).min, np.iinfo(target).max
    elif target.kind == "b":
        lowest, highest = 0, 1
    elif target == np.float16:
        lowest, highest = -65504, 65504
    else:
        return
    least, most = int(source.min()), int(source.max())
    if least < lowest or most > highest:
        raise ValueError(
            f"{argument} has values from {least} to {most}, out of range for {target} ({lowest} to {highest}): "
            "clip them"
        )
