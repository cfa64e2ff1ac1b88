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
    import onnx

    is_onnx_type = isinstance(element_type, int)
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type) if is_onnx_type else element_type)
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
    """Arrays that `run_with_iobinding` reads and writes in place."""

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._inputs: dict[str, Any] = {}
        # None where the session is to allocate the output.
        self._places: dict[str, NDArray[Any] | None] = {}
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._interface.check_names([name], self._interface.inputs)
        self._inputs[name] = self._interface.array_for(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        _check_device(ortvalue.device_name())
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _check_device(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def _bind_place(self, name: str, place: NDArray[Any] | None) -> None:
        self._interface.check_names([name], self._interface.outputs)
        if place is not None and place.dtype != self._interface.dtypes[name]:
            raise ValueError(f"output {name!r} is {self._interface.outputs[name].type}, not {place.dtype}")
        self._places[name] = place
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
        _check_device(device_type)
        if buffer_ptr is None:
            self._bind_place(name, None)
        elif element_type is None or shape is None:
            raise ValueError("a buffer_ptr needs its element_type and shape")
        else:
            self._bind_place(name, _array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        _check_device(ortvalue.device_name())
        place = view_of_ort_value(ortvalue)
        if place.size and place.ctypes.data != ortvalue.data_ptr():
            raise ValueError("this onnxruntime gives only a copy of an OrtValue: use bind_output with its data_ptr()")
        self._bind_place(name, place)

    def _outputs(self) -> list[Any]:
        outputs = [self._results.get(name, place) for name, place in self._places.items()]
        if any(output is None for output in outputs):
            raise RuntimeError("there are no outputs yet: call session.run_with_iobinding first")
        return outputs

    def get_outputs(self) -> list[Any]:
        """OrtValues over the outputs, in the order in which they were bound."""
        return [ort_value(output) for output in self._outputs()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [output.copy() for output in self._outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._places.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Nothing is left to wait for: the CPU and the NPU share memory, and a run returns when it has ended."""

    synchronize_outputs = synchronize_inputs
