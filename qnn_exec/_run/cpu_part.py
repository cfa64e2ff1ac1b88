"""A part that onnxruntime's CPU provider runs, in place on the graph's buffers."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from sharedmem.runtime import address_of

from .._model.plan import CpuPart
from .._model.specs import TensorSpec, has_fixed_shape


def new_session(part: CpuPart) -> Any:
    """What all the runs of a part share."""
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError("this model has parts for the CPU, which need `pip install onnxruntime-qnn`") from error
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures become exceptions.
    # Its threads would spin on the cores that the next part needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(part.model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions have no base of their own.
        raise ValueError(f"onnxruntime cannot run {', '.join(part.nodes)} on the CPU: {error}") from None


def _bind(bind: Any, name: str, array: Any) -> None:
    from onnx.helper import np_dtype_to_tensor_dtype

    bind(name, "cpu", 0, np_dtype_to_tensor_dtype(array.dtype), array.shape, address_of(array))


class CpuRunner:
    """It keeps addresses and no arrays, so whoever points it at some must keep those alive."""

    def __init__(self, part: CpuPart, session: Any, specs: Mapping[str, TensorSpec]) -> None:
        self._part, self._session, self._binding = part, session, session.io_binding()
        self._unfixed = {name for name, spec in specs.items() if not has_fixed_shape(spec)}
        self._is_fixed = self._unfixed.isdisjoint([*part.inputs.values(), *part.outputs.values()])

    def point_at(self, tensors: Mapping[str, Any]) -> None:
        for ports, bind in (
            (self._part.inputs, self._binding.bind_input),
            (self._part.outputs, self._binding.bind_output),
        ):
            for port, name in ports.items():
                if name not in self._unfixed:
                    _bind(bind, port, tensors[name])
                elif ports is self._part.outputs:
                    bind(port)

    def execute(self, tensors: MutableMapping[str, Any]) -> None:
        """Results whose shape depends on the data are put in `tensors`."""
        if self._is_fixed:
            self._run()
            return
        given = {
            port: np.asarray(tensors[name], order="C")
            for port, name in self._part.inputs.items()
            if name in self._unfixed
        }
        for port, array in given.items():
            _bind(self._binding.bind_input, port, array)
        self.point_at(tensors)  # Lets go of the last run's results.
        self._run()
        for name, value in zip(self._part.outputs.values(), self._binding.get_outputs(), strict=True):
            if name in self._unfixed:
                tensors[name] = value.numpy()

    def _run(self) -> None:
        try:
            self._session.run_with_iobinding(self._binding)
        except RuntimeError as error:
            raise ValueError(f"onnxruntime failed in {', '.join(self._part.nodes)}: {error}") from None
