"""Describing shared memory to QNN."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from sharedmem import runtime
from sharedmem.runtime import events

from .. import _core
from .._model.binary_info import Port
from .._model.specs import PLAIN_TYPES
from . import abi
from .abi import Structs, ffi


class TensorType(NamedTuple):
    """The shape and QNN data type that an address is registered with. Its handle serves no other."""

    shape: tuple[int, ...]
    data_type: int
    nbytes: int


class SharedTensor(NamedTuple):
    """An array to register, with a lease on exactly its bytes."""

    type: TensorType
    lease: runtime.Lease
    array: NDArray[Any]


def type_of(port: Port) -> TensorType:
    return TensorType((port.contents or port.spec).shape, port.data_type, port.spec.nbytes)


def shared_tensor(array: NDArray[Any]) -> SharedTensor:
    """Describe an array as an unquantized tensor, or raise if it cannot be registered."""
    what = f"a {array.dtype}{list(array.shape)} tensor"
    if not 0 < array.nbytes < 2**32 or array.dtype.name not in PLAIN_TYPES or not array.dtype.isnative:
        raise ValueError(f"QNN cannot hold {what}")
    if not array.flags.c_contiguous:
        raise events.copy_error(what, array.nbytes, events.LAYOUT)
    if (lease := runtime.lease_of(array, what)) is None:
        raise events.copy_error(what, array.nbytes, events.ORDINARY)
    return SharedTensor(TensorType(array.shape, PLAIN_TYPES[array.dtype.name], array.nbytes), lease, array)


def register(handles: _core.Handles, tensors: Sequence[SharedTensor], allows_partial: bool = False) -> int:
    """Register tensors, and return QNN's status. If it refuses one, none is registered, unless `allows_partial`."""
    structs = Structs()
    entries = tuple((tensor.lease.address, tensor.type, runtime.Pin(tensor.lease)) for tensor in tensors)
    descriptors = ffi.new("memory_descriptor[]", len(entries))
    for descriptor, (address, tensor_type, region) in zip(descriptors, entries, strict=True):
        shape = tensor_type.shape or (1,)
        descriptor.rank, descriptor.dimensions = len(shape), structs.new("uint32_t[]", shape)
        descriptor.data_type, descriptor.memory_type = tensor_type.data_type, abi.CUSTOM_DESCRIPTOR
        # The size is the whole region's, and must be the same in every registration of the fd.
        where = (abi.HTP_SHARED_BUFFER, region.nbytes, region.fd, address - region.region_address)
        descriptor.custom = structs.new("htp_memory *", where)
    return handles.register(entries, abi.address(descriptors), allows_partial)
