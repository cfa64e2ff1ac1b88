"""What the user gives for a graph's inputs and outputs: checking it, and copying what cannot be used in place."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sharedmem as sm
from sharedmem import runtime
from sharedmem.runtime import events

from .._model.quantization import QUANTIZATION, dequantize_into, quantize_into
from .._model.specs import TensorSpec, has_fixed_shape, is_float, is_number


class Argument:
    """One input or output of one run. The graph sees `array`: `given`, or a staging buffer if there is a `reason`."""

    __slots__ = ("array", "given", "is_output", "is_shared", "reason", "spec")

    def __init__(self, spec: TensorSpec, is_output: bool, value: Any, always_copy: bool = False) -> None:
        self.spec, self.is_output = spec, is_output
        self.given, is_view = self._as_array(value)
        self.array = self.given
        self.reason = self._reason_to_copy(is_view) or (events.REQUESTED if always_copy else "")
        self.is_shared = not self.reason and runtime.block_around(self.given, self) is not None

    def __str__(self) -> str:
        return f"{'output' if self.is_output else 'input'} {self.spec.name!r}"

    @property
    def address(self) -> int:
        return runtime.address_of(self.given)

    @property
    def end(self) -> int:
        return self.address + self.spec.nbytes

    @property
    def tensor_type(self) -> object:
        """A value that is equal for arguments that one registration can serve."""
        return self.spec.shape, self.spec.dtype, self.spec.quantization is None

    def refuse_copy(self, also_ordinary: bool) -> None:
        """Raise `CopyError` if it must be copied or, with `also_ordinary`, if it is not in shared memory."""
        spec = self.spec
        if self.reason:
            dtypes = f", given as {self.given.dtype} for {spec.dtype}" if self.reason == events.DTYPE else ""
            raise events.copy_error(f"{self}{dtypes}", spec.nbytes, self.reason)
        if also_ordinary and not self.is_shared:
            raise events.copy_error(str(self), spec.nbytes, events.ORDINARY)

    def transfer(self, staging: NDArray[Any]) -> None:
        """Convert an input into its staging buffer, or an output out of it."""
        spec = self.spec
        target, source = (self.given, staging) if self.is_output else (staging, self.given)
        if self.reason != QUANTIZATION:
            self._check_range(source, target.dtype)
            runtime.cast_into(target, source)
        elif self.is_output:
            dequantize_into(target, source, spec.dtype, spec.quantization)
        else:
            quantize_into(target, source, spec.quantization, spec.name)

    def _check_range(self, source: NDArray[Any], target: np.dtype[Any]) -> None:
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
                f"{self} has values from {least} to {most}, out of range for {target} ({lowest} to {highest}): "
                "clip them"
            )

    def _as_array(self, value: Any) -> tuple[NDArray[Any], bool]:
        spec = self.spec
        try:
            view = runtime.view_of(value)
            array = np.asarray(value) if view is None else view
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            kind = ValueError if isinstance(error, ValueError) else TypeError
            raise kind(f"{self} cannot be used as an array: {error}") from error
        if isinstance(value, sm.Buffer):
            if array.nbytes != spec.nbytes:
                raise ValueError(
                    f"{self} takes {spec.nbytes} bytes, but the buffer has {array.nbytes}: slice it to size"
                )
            array = array.view(spec.dtype).reshape(spec.shape)
        if array.dtype != spec.dtype and not is_number(array.dtype):
            raise TypeError(f"{self} must be an array of {spec.dtype}, not a {type(value).__name__} of {array.dtype}")
        if self.is_output and (view is None or not array.flags.writeable):
            raise ValueError(f"{self} is read-only: pass a writable array, or leave it out to have one allocated")
        if array.shape != spec.shape:
            if {array.shape, spec.shape} != {(), (1,)}:
                advice = _shape_advice(array, spec)
                raise ValueError(f"{self} must have shape {spec.shape}, not {array.shape}: {advice}")
            array = array.reshape(spec.shape)
        if self.is_output and runtime.overlaps_itself(array):
            raise ValueError(f"{self} has strides {array.strides}, so its items overlap: give each its own memory")
        return array, view is not None

    def _reason_to_copy(self, is_view: bool) -> str:
        spec, array = self.spec, self.given
        if array.dtype == spec.dtype:
            if not is_view:
                return events.ORDINARY
            return "" if array.flags.c_contiguous and array.flags.aligned else events.LAYOUT
        if spec.quantization and is_float(array.dtype):
            return QUANTIZATION
        if not self.is_output and _is_ambiguous(array.dtype, spec):
            raise TypeError(
                f"{self} is quantized and stored as {spec.dtype}, so {array.dtype} could mean two things. For real "
                f"numbers pass floats, as with .astype('float32'); for stored values pass .astype('{spec.dtype}')"
            )
        source, target = (spec.dtype, array.dtype) if self.is_output else (array.dtype, spec.dtype)
        if is_float(source) and not is_float(target):
            raise TypeError(f"{self}: converting {source} to {target} would lose data. Round and cast it yourself")
        return events.DTYPE


class Arguments:
    """The checked inputs and outputs of one run. Outputs that are not given are allocated."""

    __slots__ = ("fixed", "outputs", "staged", "unfixed")

    def __init__(
        self,
        input_specs: Mapping[str, TensorSpec],
        output_specs: Mapping[str, TensorSpec],
        inputs: Any,
        outputs: Any,
        allocate: Callable[[TensorSpec], NDArray[Any]],
        copies_inputs: bool = False,
        allocates_inputs: bool = False,
    ) -> None:
        inputs = check_names(inputs, input_specs, "input", not allocates_inputs)
        outputs = check_names(outputs, output_specs, "output", False)
        self.fixed: list[Argument] = []  # those with a fixed shape
        self.staged: list[Argument] = []  # those of them that have been given a staging buffer
        self.unfixed: dict[str, Any] = {}  # the other inputs, which pass as they are
        self.outputs: dict[str, Any] = dict.fromkeys(output_specs)  # what the caller gets
        for specs, given, is_output in ((input_specs, inputs, False), (output_specs, outputs, True)):
            for name, spec in specs.items():
                if has_fixed_shape(spec):
                    value = given[name] if name in given else allocate(spec)
                    self.fixed.append(argument := Argument(spec, is_output, value, copies_inputs and not is_output))
                    if is_output:
                        self.outputs[name] = argument.given
                elif is_output and name in given:
                    raise ValueError(f"the shape of output {name!r} depends on the data: leave it out")
                elif name in given:
                    self.unfixed[name] = given[name]
                elif not is_output:
                    raise ValueError(f"input {name!r} has no fixed shape, so it cannot be allocated: pass it")
        if len(outputs) > 1:
            _check_outputs_apart(self.fixed)


def _check_outputs_apart(arguments: Sequence[Argument]) -> None:
    outputs = sorted((a for a in arguments if a.is_output and a.spec.nbytes), key=lambda a: a.address)
    strided = [a for a in outputs if not a.given.flags.c_contiguous]
    dense = [a for a in outputs if a.given.flags.c_contiguous]
    for first, second in itertools.chain(itertools.pairwise(dense), itertools.product(strided, outputs)):
        if first is not second and np.shares_memory(first.given, second.given):
            raise ValueError(f"{first} and {second} overlap: give each its own memory")


def _is_ambiguous(given: np.dtype[Any], spec: TensorSpec) -> bool:
    """Whether these integers differ in meaning as real numbers and as stored values."""
    if spec.quantization is None or given.newbyteorder("=") == spec.dtype:
        return False
    return bool(np.any(np.not_equal(spec.quantization.scale, 1)) or np.any(spec.quantization.zero_point))


def _shape_advice(array: NDArray[Any], spec: TensorSpec) -> str:
    if array.size != math.prod(spec.shape):
        return "a graph's shapes are fixed when it is compiled"
    given, wanted = ([extent for extent in shape if extent != 1] for shape in (array.shape, spec.shape))
    if given == wanted or sorted(given) != sorted(wanted):
        return "reshape it"
    # Equal extents keep their order, as height and width do between NHWC and NCHW.
    shape = (1,) * (len(spec.shape) - array.ndim) + array.shape
    axes: list[int] = []
    for extent in spec.shape:
        axes.append(next(axis for axis, size in enumerate(shape) if size == extent and axis not in axes))
    example = (
        f", as in x{'[None]' * (len(shape) - array.ndim)}.transpose{tuple(axes)}" if len(axes) == len(shape) else ""
    )
    return f"its axes are in another order, so transpose it{example}"


def check_names(given: Any, specs: Mapping[str, TensorSpec], kind: str, all_needed: bool) -> Mapping[str, Any]:
    """Return the given inputs or outputs as a mapping, or raise if their names are wrong."""
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{kind}s must be a mapping from the names {list(specs)} to arrays, not a {type(given).__name__}"
        )
    if unknown := [name for name in given if name not in specs]:
        raise ValueError(f"unknown {kind} {', '.join(map(repr, unknown))}: the graph's {kind}s are {list(specs)}")
    if all_needed and (missing := [spec for name, spec in specs.items() if name not in given]):
        listed = ", ".join(f"{spec.name!r} ({spec.dtype}{list(spec.shape)})" for spec in missing)
        raise ValueError(f"missing {kind} {listed}: pass every {kind} of the graph")
    return given
