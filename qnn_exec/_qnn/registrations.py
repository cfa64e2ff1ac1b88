"""Registering shared memory with QNN."""

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from sharedmem import runtime
from sharedmem._text import format_size
from sharedmem.runtime import events

from .. import _core
from .._model.binary_info import Port
from .._model.specs import PLAIN_TYPES
from . import abi
from .abi import Structs, ffi
from .errors import QnnError, failure

# A run registers into a cache, which evicts its oldest entry. Persistent registrations are never evicted.
MAX_CACHED = 4096
MAX_PERSISTENT = 65536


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


ByAddress = dict[int, SharedTensor]
Record = Callable[[str, int, int, int], None]  # takes an event's kind, start, bytes and count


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


def keep_largest(tensors: ByAddress, tensor: SharedTensor) -> None:
    """Add a tensor, unless one as large starts there. An address has one handle, and this leaves the least to copy."""
    other = tensors.get(tensor.lease.address)
    if other is None or other.type.nbytes < tensor.type.nbytes:
        tensors[tensor.lease.address] = tensor


def _amount(pins: Iterable[runtime.Pin]) -> str:
    sizes = {pin.fd: pin.nbytes for pin in pins}
    return f"{sum(sizes.values())} bytes ({format_size(sum(sizes.values()))}) in {len(sizes)} fds"


class Registrations:
    """The tensors that a loaded binary keeps registered. Its methods need the context's lock.

    The table in C says what is registered, and the indexes here only what to drop and when. An entry is added before
    its registration and removed after it, so an interrupt can leave a stale one, which does no harm.
    """

    def __init__(self, handles: _core.Handles, record: Record, is_sim: bool) -> None:
        self._handles, self._table = handles, handles.registrations
        self._record, self._is_sim = record, is_sim
        self._evictable: collections.OrderedDict[int, None] = collections.OrderedDict()  # oldest first
        self._by_region: dict[int, set[int]] = {}

    def __contains__(self, address: int) -> bool:
        return address in self._table

    def _has(self, address: int, tensor: SharedTensor) -> bool:
        return address in self._table and self._table[address][0] == tensor.type

    def acquire(self, tensors: ByAddress, persistent: bool = False, allows_partial: bool = False) -> QnnError | None:
        """Register those that are not registered yet.

        If the backend refuses one, roll back and raise. With `allows_partial`, keep the others and return the error.
        """
        if not self._table:
            self._evictable.clear()
            self._by_region.clear()
        missing = {address: tensor for address, tensor in tensors.items() if not self._has(address, tensor)}
        if persistent and len(self._table) - len(self._evictable) + len(missing) > MAX_PERSISTENT:
            raise ValueError(
                f"a context keeps at most {MAX_PERSISTENT} tensors registered in advance: use fewer, larger ones"
            )
        refusal = None
        if missing:
            excess = 0 if persistent else max(0, len(self._evictable) + len(missing) - MAX_CACHED)
            oldest = itertools.islice((address for address in self._evictable if address not in tensors), excess)
            self._drop([*oldest, *missing])
            refusal = self._register(missing, allows_partial)
        for address in tensors if persistent else ():
            self._evictable.pop(address, None)
        return refusal

    def drop_regions(self, regions: Iterable[int]) -> None:
        for region in regions:
            self._drop(list(self._by_region.get(region, ())))
            self._by_region.pop(region, None)

    def holds_any(self, regions: Iterable[int]) -> bool:
        """Whether a tensor in one of these regions may be registered. Needs no lock."""
        return any(region in self._by_region for region in regions)

    def drop_all(self) -> None:
        self._drop(list(self._table))

    def _register(self, tensors: ByAddress, allows_partial: bool) -> QnnError | None:
        # sim would take the Windows driver's number for a section handle, and a descriptor does not tell them apart.
        if self._is_sim and any(tensor.lease.fd_is_opaque for tensor in tensors.values()):
            advice = "use the htp backend, or set SHAREDMEM_PROVIDER=section"
            refusal = QnnError(f"sim cannot map the NPU driver's memory: {advice}", "memRegister", abi.MAPPING_FAILED)
            if not allows_partial:
                raise refusal
            return refusal
        for address, tensor in tensors.items():
            self._by_region.setdefault(tensor.lease.region_address, set()).add(address)
            self._evictable[address] = None
        start = events.now()
        status = register(self._handles, list(tensors.values()), allows_partial)
        sizes = [tensor.type.nbytes for address, tensor in tensors.items() if address in self._table]
        if sizes:
            self._record("register", start, sum(sizes), len(sizes))
        if not status:
            return None
        refused = {address: tensor for address, tensor in tensors.items() if address not in self._table}
        self._drop(list(refused))
        if not allows_partial or status & 0xFFFF in (abi.DSP_RESTARTED, abi.DSP_LOST):
            raise self._refusal(status, refused)
        return self._refusal(status, refused)

    def _refusal(self, status: int, tensors: ByAddress) -> QnnError:
        wanted = [runtime.Pin(tensor.lease) for tensor in tensors.values()]
        advice = (
            f"{len(wanted)} tensors were not registered. They need {_amount(wanted)}, "
            f"and this context already maps {_amount(pin for _, pin, _ in self._table.values())}"
        )
        if status & 0xFFFF == abi.MAPPING_FAILED:
            advice += ". Free some buffers and call sm.trim(): a DSP session maps between 2 and 3.5 GB"
            if not all(pin.is_dma_buf or pin.fd_is_opaque for pin in wanted):
                advice += ". Also, a device maps only dma-bufs or rpcmem, and this is neither: see `qnn-exec doctor`"
        return failure(status, "memRegister", advice)

    def _drop(self, addresses: list[int]) -> None:
        sizes = [self._table[address][0].nbytes for address in addresses if address in self._table]
        start = events.now()
        self._handles.deregister(addresses)
        for address in addresses:
            self._evictable.pop(address, None)
        if sizes:
            self._record("deregister", start, sum(sizes), len(sizes))
