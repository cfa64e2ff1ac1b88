"""Warns when one graph's quantized output is another's input, and the two read its integers differently."""

import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._log import warn_user
from .._model.quantization import Quantization
from .._model.specs import TensorSpec
from .arguments import Arguments

# The quantized tensor that each live array stands for, and whether that is an output, by the array's id.
# It has the outputs that runs allocate, and the arrays of bindings.
_tensors: dict[int, tuple[TensorSpec, bool, object]] = {}


def remember(array: NDArray[Any], spec: TensorSpec, is_output: bool = True) -> NDArray[Any]:
    key = id(array)
    # The callback runs no Python code, in which a Ctrl-C would be lost.
    _tensors[key] = spec, is_output, weakref.ref(array, functools.partial(_tensors.pop, key))
    return array


def _are_close(first: Quantization, second: Quantization) -> bool:
    """Whether they differ only as two exporters' rounding would make them."""
    is_alike = np.array_equal(first.zero_point, second.zero_point)
    return is_alike and np.allclose(first.scale, second.scale, rtol=1e-6, atol=0)


def _described(quantization: Quantization) -> str:
    if quantization.axis is not None:
        return f"a scale for each index of axis {quantization.axis}"
    return f"scale {quantization.scale:.7g} and zero point {quantization.zero_point}"


class ScaleCheck:
    """Compares the arrays that one graph is given with the tensors that they already stand for."""

    def __init__(self, inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec]) -> None:
        self._inputs, self._outputs = ([spec for spec in specs if spec.quantization] for specs in (inputs, outputs))
        self._seen: set[tuple[TensorSpec, TensorSpec]] = set()

    def before_run(self, inputs: Any, out: Any) -> None:
        """Check a run's arguments. Their errors are left for the run to raise."""
        if type(inputs) is dict or isinstance(inputs, Mapping):
            for spec in self._inputs:
                self._check(inputs.get(spec.name), spec, False)
        if out is not None and isinstance(out, Mapping):
            for spec in self._outputs:
                array: Any = out.get(spec.name)
                self._check(array, spec, True)
                # An earlier result that is used again now holds this one.
                if (known := _tensors.get(id(array))) and known[1] and known[0] is not spec:
                    remember(array, spec)

    def after_bind(self, by_parity: Sequence[Arguments]) -> None:
        """Check a binding's arrays, and remember them."""
        quantized = [argument for each in by_parity for argument in each.fixed if argument.spec.quantization]
        for argument in quantized:
            self._check(argument.given, argument.spec, argument.is_output)
        read_as = {id(argument.given): argument.spec.quantization for argument in quantized if not argument.is_output}
        for argument in quantized:
            key, quantization = id(argument.given), argument.spec.quantization
            if argument.is_output and read_as.get(key, quantization) != quantization:
                # A graph that runs in place changes the array's meaning at every run.
                _tensors.pop(key, None)
            elif argument.is_output or key not in _tensors:
                remember(argument.given, argument.spec, argument.is_output)

    def _check(self, array: Any, spec: TensorSpec, is_output: bool) -> None:
        known = _tensors.get(id(array)) or _tensors.get(id(getattr(array, "base", None)))
        if known is None or known[1] == is_output or known[0].quantization == spec.quantization:
            return
        written, read = (spec, known[0]) if is_output else (known[0], spec)
        if (written, read) in self._seen or not array.dtype == written.dtype == read.dtype:
            return
        assert written.quantization is not None and read.quantization is not None
        if not _are_close(written.quantization, read.quantization):
            warn_user(
                f"output {written.name!r} has {_described(written.quantization)}, but its array is also input "
                f"{read.name!r}, which has {_described(read.quantization)} and so reads other numbers from it. Give "
                "both one quantization, or pass the input the floats of the output's spec.dequantize()"
            )
        self._seen.add((written, read))
