"""One tensor of one run: checking what the user gave, and choosing its route."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sharedmem as sm
from sharedmem import runtime
from sharedmem.runtime import events, view_of

from ._registry import Form, Places, claim_place
from ._specs import TensorSpec, dequantize_into, is_float, is_number, quantize_into


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    spec: TensorSpec
    form: Form
    is_output: bool

    def __str__(self) -> str:
        return f"{'output' if self.is_output else 'input'} {self.spec.name!r}"


def block_around(array: NDArray[Any], what: object) -> runtime.Lease | None:
    """The live block that a contiguous array lies in, or None if it is ordinary memory."""
    address = runtime.address_of(array)
    block = runtime.lease_at(address)
    if block is not None and address + array.nbytes <= block.address + block.nbytes:
        return block
    if block is None and sm.locate(array) is None:
        return None
    raise ValueError(f"{what} lies in shared memory that is freed, or runs past the end of its buffer")


class Operand:
    __slots__ = ("address", "array", "block", "copy_ns", "given", "is_registered", "reason", "slot")

    def __init__(self, slot: Slot, value: Any, always_copy: bool = False) -> None:
        self.slot = slot
        self.given, is_view = _as_array(slot, value)
        self.reason = _reason_to_copy(slot, self.given, is_view)
        if always_copy and not self.reason:
            self.reason = events.REQUESTED
        self.is_registered = False
        self.copy_ns = 0
        self.block: runtime.Lease | None = None
        self.array: NDArray[Any] | None = None
        self.address = 0
        if not self.reason:
            self.use(self.given)

    def use(self, array: NDArray[Any]) -> None:
        """Set the array that the backend will see: the given one, or its stand-in."""
        self.array, self.address, self.block = array, runtime.address_of(array), block_around(array, self.slot)

    @property
    def is_copied(self) -> bool:
        return self.array is not self.given

    @property
    def route(self) -> str:
        return events.COPIED if self.is_copied else events.REGISTERED if self.is_registered else events.BY_ADDRESS

    def refuse_copy(self, also_ordinary: bool) -> None:
        spec = self.slot.spec
        if self.is_copied:
            what = (
                f"{self.slot}, given as {self.given.dtype} for {spec.dtype}"
                if self.reason == events.DTYPE
                else self.slot
            )
            raise events.copy_error(str(what), spec.nbytes, self.reason)
        if also_ordinary and self.block is None:
            raise events.copy_error(str(self.slot), spec.nbytes, events.ORDINARY)

    def transfer(self) -> None:
        """Copy an input into its stand-in, or an output out of it."""
        assert self.array is not None
        start = events.now()
        target, source = (self.given, self.array) if self.slot.is_output else (self.array, self.given)
        if self.reason == events.QUANTIZATION:
            (dequantize_into if self.slot.is_output else quantize_into)(target, source, self.slot.spec)
        else:
            _check_range(self.slot, source, target.dtype)
            np.copyto(target, source, casting="unsafe")
        self.copy_ns = events.now() - start


def _as_array(slot: Slot, value: Any) -> tuple[NDArray[Any], bool]:
    spec = slot.spec
    try:
        view = view_of(value)
        array = np.asarray(value) if view is None else view
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{slot} cannot be used as an array: {error}") from error
    if isinstance(value, sm.Buffer):
        if array.nbytes != spec.nbytes:
            raise ValueError(f"{slot} takes {spec.nbytes} bytes, but the buffer has {array.nbytes}: slice it to size")
        array = array.view(spec.dtype).reshape(spec.shape)
    if not is_number(array.dtype):
        raise TypeError(f"{slot} must be an array of {spec.dtype}, not a {type(value).__name__} of {array.dtype}")
    if slot.is_output and (view is None or not array.flags.writeable):
        raise ValueError(f"{slot} is read-only: pass a writable array, or leave it out to have one allocated")
    if array.shape != spec.shape:
        if {array.shape, spec.shape} != {(), (1,)}:
            fix = (
                "reshape it"
                if array.size * spec.dtype.itemsize == spec.nbytes
                else "a graph's shapes are fixed when it is compiled"
            )
            raise ValueError(f"{slot} must have shape {spec.shape}, not {array.shape}: {fix}")
        array = array.reshape(spec.shape)
    return array, view is not None


def _reason_to_copy(slot: Slot, array: NDArray[Any], is_view: bool) -> str:
    spec = slot.spec
    if array.dtype == spec.dtype:
        if not is_view:
            return events.ORDINARY
        return "" if array.flags.c_contiguous and array.flags.aligned else events.LAYOUT
    if spec.quantization and is_float(array.dtype):
        return events.QUANTIZATION
    source, target = (spec.dtype, array.dtype) if slot.is_output else (array.dtype, spec.dtype)
    if is_float(source) and not is_float(target):
        raise TypeError(f"{slot}: converting {source} to {target} would lose data. Round and cast it yourself")
    return events.DTYPE


def _check_range(slot: Slot, source: NDArray[Any], target: np.dtype[Any]) -> None:
    if source.dtype.kind not in "iu" or np.can_cast(source.dtype, target):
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
            f"{slot} has values from {least} to {most}, out of range for {target} ({lowest} to {highest}): clip them"
        )


def check_names(given: Any, slots: Mapping[str, Slot], kind: str, all_needed: bool) -> Mapping[str, Any]:
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{kind}s must be a mapping from the names {list(slots)} to arrays, not a {type(given).__name__}"
        )
    if unknown := [name for name in given if name not in slots]:
        raise ValueError(f"unknown {kind} {', '.join(map(repr, unknown))}: the graph's {kind}s are {list(slots)}")
    if all_needed and (missing := [slot.spec for name, slot in slots.items() if name not in given]):
        listed = ", ".join(f"{spec.name!r} ({spec.dtype}{list(spec.shape)})" for spec in missing)
        raise ValueError(f"missing {kind} {listed}: pass every {kind} of the graph")
    return given


def check_outputs_apart(operands: Sequence[Operand]) -> None:
    outputs = sorted((o for o in operands if o.slot.is_output), key=lambda o: o.address)
    direct, strided = [o for o in outputs if not o.is_copied], [o for o in outputs if o.is_copied]
    for first, second in itertools.chain(itertools.pairwise(direct), itertools.product(strided, outputs)):
        if first is not second and np.shares_memory(first.given, second.given):
            raise ValueError(f"{first.slot} and {second.slot} overlap: give each its own memory")


def choose_routes(operands: Sequence[Operand], takes_handles: bool) -> Places:
    """Mark each operand as registered or not, and return the places to register."""
    places: Places = {}
    for operand in operands if takes_handles else ():
        if operand.block is not None:
            claim_place(places, operand.address, operand.slot.form, operand.block)
    for operand in operands:
        place = places.get(operand.address)
        operand.is_registered = place is not None and place[0] == operand.slot.form
        if operand.is_registered or operand.is_copied:
            continue
        if operand.block is None:
            operand.reason = events.ORDINARY
        else:
            operand.reason = events.SAME_PLACE if takes_handles else events.NO_HANDLES
    return places
