"""Describing shared memory to QNN."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from sharedmem import runtime
from sharedmem.runtime import events

from .. import _core
from .._model.specs import PLAIN_TYPES
from . import abi
from .abi import Structs, ffi


class Form(NamedTuple):
    """What a place is registered as. A handle is only good for one form."""

    shape: tuple[int, ...]
    data_type: int
    nbytes: int


class Place(NamedTuple):
    """An array in shared memory, with a lease on exactly its bytes, and the form that it is wanted in."""

    form: Form
    lease: runtime.Lease
    array: NDArray[Any]


def plain_place(array: NDArray[Any]) -> Place:
    """An array as a tensor that is not quantized, if it can be registered at all."""
    what = f"a {array.dtype}{list(array.shape)} tensor"
    if not 0 < array.nbytes < 2**32 or array.dtype.name not in PLAIN_TYPES or not array.dtype.isnative:
        raise ValueError(f"QNN cannot hold {what}")
    if not array.flags.c_contiguous:
        raise events.copy_error(what, array.nbytes, events.LAYOUT)
    if (lease := runtime.lease_of(array, what)) is None:
        raise events.copy_error(what, array.nbytes, events.ORDINARY)
    return Place(Form(array.shape, PLAIN_TYPES[array.dtype.name], array.nbytes), lease, array)


def register(context: _core.Context, places: Sequence[Place], keeps_the_rest: bool = False) -> int:
    """Returns QNN's status. After a refusal none is registered, unless `keeps_the_rest`."""
    structs, entries = Structs(), tuple((place.lease.address, place.form, runtime.Pin(place.lease)) for place in places)
    descriptors = ffi.new("memory_descriptor[]", len(entries))
    for descriptor, (address, form, region) in zip(descriptors, entries, strict=True):
        shape = form.shape or (1,)
        descriptor.rank, descriptor.dimensions = len(shape), structs.new("uint32_t[]", shape)
        descriptor.data_type, descriptor.memory_type = form.data_type, abi.CUSTOM_DESCRIPTOR
        # The size is the whole region's, and must be the same in every registration of the fd.
        where = (abi.HTP_SHARED_BUFFER, region.nbytes, region.fd, address - region.region_address)
        descriptor.custom = structs.new("htp_memory *", where)
    return context.register(entries, abi.address(descriptors), keeps_the_rest)
