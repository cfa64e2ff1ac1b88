"""onnxruntime's `IOBinding`, for `InferenceSession`."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sharedmem as sm

from .ort_interface import Interface, ort_value, view_of_ort_value


def _check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise ValueError(f"device_type must be 'cpu', not {device_type!r}: the NPU reads an sm.empty array in place")


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> NDArray[Any]:
    if isinstance(element_type, int):
        from .._onnx.dtypes import from_code

        element_type = from_code(element_type)
    dtype = np.dtype(element_type)
    if dtype.hasobject or dtype.kind in "SU" or any(size < 0 for size in shape):
        raise ValueError(f"cannot bind {dtype}{list(shape)} by address")
    if not (nbytes := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if address <= 0:
        raise ValueError(f"buffer_ptr must be an address, not {address}")
    try:
        block = sm.Buffer.from_address(address)
    except ValueError:
        # As with onnxruntime, whoever gives an address keeps that memory alive.
        return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), dtype).reshape(shape)
    return block.tensor(tuple(shape), dtype).numpy()


class IOBinding:
    """The arrays that `InferenceSession.run_with_iobinding` reads and writes in place.

    `InferenceSession.io_binding` makes one. The device is always "cpu", since the NPU reads shared arrays where they
    are. An address in shared memory is checked against its buffer, and keeps it alive. Any other address is taken on
    trust, as in onnxruntime.
    """

    def __init__(self, session: Any) -> None:
        self._interface: Interface = session._interface
        self._inputs: dict[str, Any] = {}
        # None where the session is to allocate the output.
        self._outputs: dict[str, NDArray[Any] | None] = {}
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Bind an array as an input."""
        self._interface.check_names([name], self._interface.inputs)
        self._inputs[name] = self._interface.array_for(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        """Bind an `OrtValue` as an input."""
        _check_device(ortvalue.device_name())
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """Bind the memory at `buffer_ptr` as an input. `element_type` is a numpy dtype or ONNX's number for one."""
        _check_device(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def _bind_output_array(self, name: str, array: NDArray[Any] | None) -> None:
        self._interface.check_names([name], self._interface.outputs)
        if array is not None and array.dtype != self._interface.dtypes[name]:
            raise ValueError(f"output {name!r} is {self._interface.outputs[name].type}, not {array.dtype}")
        self._outputs[name] = array
        self._results.pop(name, None)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Bind the memory at `buffer_ptr` as an output, as `bind_input` does for an input.

        Without an address, the first run allocates the output, and later runs write to it again.
        """
        _check_device(device_type)
        if buffer_ptr is None:
            self._bind_output_array(name, None)
        elif element_type is None or shape is None:
            raise ValueError("a buffer_ptr needs its element_type and shape")
        else:
            self._bind_output_array(name, _array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        """Bind an `OrtValue` as an output."""
        _check_device(ortvalue.device_name())
        array = view_of_ort_value(ortvalue)
        if array.size and array.ctypes.data != ortvalue.data_ptr():
            raise ValueError("this onnxruntime gives only a copy of an OrtValue: use bind_output with its data_ptr()")
        self._bind_output_array(name, array)

    def _output_arrays(self) -> list[Any]:
        outputs = [self._results.get(name, array) for name, array in self._outputs.items()]
        if any(output is None for output in outputs):
            raise RuntimeError("there are no outputs yet: call session.run_with_iobinding first")
        return outputs

    def get_outputs(self) -> list[Any]:
        """Return `OrtValue`s that view the outputs, in the order in which they were bound."""
        return [ort_value(output) for output in self._output_arrays()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Return copies of the outputs, in the order in which they were bound."""
        return [output.copy() for output in self._output_arrays()]

    def clear_binding_inputs(self) -> None:
        """Unbind every input."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Unbind every output."""
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Do nothing: the CPU and the NPU share memory, and a run returns when it has ended."""

    synchronize_outputs = synchronize_inputs
