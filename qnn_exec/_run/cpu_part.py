"""A part that onnxruntime's CPU provider runs, in place on the graph's buffers."""

import ctypes
import functools
import os
from collections.abc import Mapping, MutableMapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from sharedmem.runtime import address_of, as_numpy

from .. import _core
from .._log import listed
from .._model.plan import CpuPart, GraphPlan
from .._model.specs import TensorSpec, has_fixed_shape, is_packed
from .._weak import WeakSet

# Each onnxruntime session starts its own thread pool, and its one shared pool cannot be turned on without changing the
# user's sessions too. So only a few parts in the process get a pool, and the others run on the calling thread.
MAX_POOLS = 8
# A part with fewer bytes of weights, inputs and outputs gains too little from threads to take a pool.
MIN_POOLED_BYTES = 32 << 10
_pooled: WeakSet["CpuSession"] = WeakSet()


def _bind(bind: Any, name: str, array: NDArray[Any], memory: NDArray[Any] | None = None) -> None:
    from .._onnx.dtypes import to_code

    bind(name, "cpu", 0, to_code(array.dtype), array.shape, address_of(array if memory is None else memory))


def _packed(array: NDArray[Any]) -> NDArray[Any]:
    from .._onnx.dtypes import pack

    return pack(array)


def _array_of(value: Any) -> NDArray[Any]:
    """Convert one of onnxruntime's tensors, whose own `numpy` knows only numpy's built-in types."""
    from .._onnx.dtypes import from_code, unpack

    if from_code(value.element_type()).isbuiltin == 1:
        return np.asarray(value.numpy())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) if all(value.shape()) else b""
    return unpack(value.element_type(), value.shape(), data)


def _decoded(item: object) -> object:
    """Turn bytes into text. onnxruntime would take their `repr`."""
    return item.decode() if isinstance(item, bytes | bytearray) else item


def _as_given(value: Any, kind: str) -> Any:
    """Convert a value to what onnxruntime's `run` takes for an input of this type."""
    if "map(" in kind and isinstance(value, Mapping):
        return {_decoded(key): _decoded(item) for key, item in value.items()}
    if value is not None and "seq(" in kind:
        return [_as_given(item, kind.partition("seq(")[2]) for item in value]
    if value is None or "map(" in kind:
        return value
    return np.vectorize(_decoded, [object])(np.asarray(value, object)) if "string" in kind else as_numpy(value)


def _open(model: bytes | os.PathLike[str], options: Any) -> Any:
    """Return onnxruntime's session. Its optimizer breaks some valid models, which then go without it."""
    import onnxruntime

    unoptimized = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        # That fusion is wrong for a product with a vector.
        choices = {"enable_fallback": False, "disabled_optimizers": ["MatmulTransposeFusion"]}
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], **choices)
    except Exception:
        if options.graph_optimization_level == unoptimized:
            raise
    options.graph_optimization_level = unoptimized
    return _open(model, options)


class CpuSession:
    """An ONNX model on onnxruntime's CPU provider. `what` names it in messages."""

    def __init__(
        self, model: bytes | os.PathLike[str], what: str, is_optimized: bool = True, has_pool: bool = True
    ) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise ImportError("this model has parts for the CPU, which need `pip install onnxruntime-qnn`") from error
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Failures become exceptions.
        # Its threads would spin on the cores that the next part needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Without it, products of 8-bit integers can saturate on x86.
        options.add_session_config_entry("session.x64quantprecision", "1")
        if not has_pool:
            options.intra_op_num_threads = 1
        if not is_optimized:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = _open(model, options)
        except Exception as error:  # onnxruntime's exceptions have no base of their own.
            raise ValueError(f"onnxruntime cannot run {what} on the CPU: {error}") from None
        # Freeing a session waits for its threads, which a forked child lacks.
        self._keeper = _core.leak_if_forked(self._session)
        self._what, self.new_binding = what, self._session.io_binding
        self._inputs = {value.name: value.type for value in self._session.get_inputs()}
        self._outputs = {value.name: value.type for value in self._session.get_outputs()}
        kinds = (*self._inputs.values(), *self._outputs.values())
        # Strings, sequences, maps and optional values cannot be bound.
        self.can_bind = all(kind.startswith("tensor(") and kind != "tensor(string)" for kind in kinds)

    def _raise_failure(self, error: Exception) -> NoReturn:
        raise ValueError(f"onnxruntime failed in {self._what}: {error}") from None

    def run_bound(self, binding: Any) -> None:
        try:
            self._session.run_with_iobinding(binding)
        except RuntimeError as error:
            self._raise_failure(error)

    def run(self, inputs: Mapping[str, Any], in_place: Mapping[str, NDArray[Any]] | None = None) -> dict[str, Any]:
        """Run on values of any type, and return the outputs that were not written into `in_place`."""
        if not self.can_bind:
            given = {}
            for name, kind in self._inputs.items():
                try:
                    given[name] = _as_given(inputs[name], kind)
                except (TypeError, ValueError) as error:
                    raise ValueError(f"input {name!r} cannot be used as {kind}: {error}") from None
            try:
                return dict(zip(self._outputs, self._session.run(None, given), strict=True))
            except Exception as error:
                self._raise_failure(error)
        binding, in_place = self.new_binding(), in_place or {}
        arrays = {name: np.require(as_numpy(inputs[name]), requirements=("C", "A")) for name in self._inputs}
        memories = {name: _packed(array) for name, array in arrays.items() if is_packed(array.dtype)}
        for name, array in arrays.items():
            _bind(binding.bind_input, name, array, memories.get(name))
        for name in self._outputs:
            _bind(binding.bind_output, name, in_place[name]) if name in in_place else binding.bind_output(name)
        self.run_bound(binding)
        results = zip(self._outputs, binding.get_outputs(), strict=True)
        return {name: _array_of(value) for name, value in results if name not in in_place}


def new_sessions(plan: GraphPlan) -> dict[int, CpuSession]:
    """Make a session for each CPU part of a plan, by its position. The largest parts get the thread pools."""
    sizes = {name: array.nbytes for name, array in plan.constants.items()}
    for spec in (*plan.inputs, *plan.outputs, *plan.intermediates):
        sizes[spec.name] = spec.nbytes if has_fixed_shape(spec) else MIN_POOLED_BYTES
    parts = [
        (len(part.model) + sum(sizes[name] for name in (*part.inputs.values(), *part.outputs.values())), position, part)
        for position, part in enumerate(plan.parts)
        if isinstance(part, CpuPart)
    ]
    sessions = {}
    for nbytes, position, part in sorted(parts, key=lambda row: -row[0]):
        has_pool = nbytes >= MIN_POOLED_BYTES and len(list(_pooled)) < MAX_POOLS
        sessions[position] = CpuSession(part.model, listed(part.nodes) or "a part", has_pool=has_pool)
        if has_pool:
            _pooled.add(sessions[position])
    return sessions


class CpuCall:
    """Runs a CPU part. Like an NPU call, it keeps addresses and no arrays."""

    def __init__(self, part: CpuPart, session: CpuSession, specs: Mapping[str, TensorSpec]) -> None:
        self._part, self._session = part, session
        used = [specs[name] for name in (*part.inputs.values(), *part.outputs.values()) if name in specs]
        self._unfixed = {spec.name for spec in used if not has_fixed_shape(spec)}
        self._unbound = self._unfixed | {spec.name for spec in used if is_packed(spec.dtype)}
        self._binding = session.new_binding() if session.can_bind and not self._unbound else None
        # Runs the part on the addresses that were set. None if some of its tensors cannot be bound.
        self.run_bound = None if self._binding is None else functools.partial(session.run_bound, self._binding)

    def set_addresses(self, tensors: Mapping[str, Any]) -> None:
        if self._binding is not None:
            for port, name in self._part.inputs.items():
                _bind(self._binding.bind_input, port, tensors[name])
            for port, name in self._part.outputs.items():
                _bind(self._binding.bind_output, port, tensors[name])

    def execute(self, tensors: MutableMapping[str, Any]) -> None:
        """Run the part. Results whose shape depends on the data are put in `tensors`."""
        if self.run_bound is not None:
            self.run_bound()
            return
        inputs, outputs = self._part.inputs, self._part.outputs
        in_place = {port: tensors[name] for port, name in outputs.items() if name not in self._unbound}
        for port, value in self._session.run({port: tensors[name] for port, name in inputs.items()}, in_place).items():
            if (name := outputs[port]) in self._unfixed:
                tensors[name] = value
            elif value.shape == tensors[name].shape:
                tensors[name][...] = value
            else:
                raise ValueError(f"the model gives {name!r} the shape {tensors[name].shape}, but it has {value.shape}")
