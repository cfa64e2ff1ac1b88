"""One context's memory handles. Everything here needs the context's gate."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sharedmem import Buffer, runtime
from sharedmem.runtime import events, format_size

from . import _abi
from ._abi import Structs, ffi
from ._errors import QnnError, failure, warn_on_failure
from ._specs import PLAIN_TYPES

# Past the first bound the oldest registration makes room. Those made ahead of use stay, up to the second.
MOST_CACHED = 4096
MOST_AHEAD = 65536


class Form(NamedTuple):
    """What a place is registered as. A handle is only good for one form."""

    shape: tuple[int, ...]
    data_type: int
    nbytes: int


@dataclasses.dataclass(slots=True)
class _Registration:
    form: Form
    # Keeps the region mapped, so nothing else can take this address while the registration lives.
    pin: runtime.Pin


# address -> its form, and a lease on the block around it
Places = dict[int, tuple[Form, runtime.Lease]]


def claim_place(places: Places, address: int, form: Form, block: runtime.Lease) -> None:
    """One place has one handle. The largest tensor gets it, which leaves the least to be copied."""
    if address not in places or places[address][0].nbytes < form.nbytes:
        places[address] = (form, block)


class Registry:
    def __init__(self, api: Any, context: Any, record: Callable[[str, int, int, int], None]) -> None:
        """`context` points to the context's handle."""
        self._api, self._context, self._record = api, context, record
        self._by_address: dict[int, _Registration] = {}
        self._evictable: dict[int, None] = {}  # oldest first
        # Their handles by form and then address, which is how C looks them up.
        self.handles: collections.defaultdict[Form, dict[int, int]] = collections.defaultdict(dict)
        # Goes up whenever a handle dies, which tells bindings to fetch theirs again.
        self.epoch = 0

    def __len__(self) -> int:
        return len(self._by_address)

    def __contains__(self, address: int) -> bool:
        return address in self._by_address

    def acquire(self, places: Places, ahead: bool = False) -> None:
        """Register what is missing in one call, so that all of it is registered or none."""
        missing = {address: place for address, place in places.items() if address not in self.handles[place[0]]}
        if ahead and len(self) - len(self._evictable) + len(missing) > MOST_AHEAD:
            raise ValueError(f"a context keeps at most {MOST_AHEAD} tensors registered ahead: use fewer, larger ones")
        if missing:
            excess = 0 if ahead else max(0, len(self._evictable) + len(missing) - MOST_CACHED)
            oldest = itertools.islice((address for address in self._evictable if address not in places), excess)
            self._deregister({*oldest, *(address for address in missing if address in self)})
            self._register(missing)
            self._evictable.update(dict.fromkeys(missing))
        for address in places if ahead else ():
            self._evictable.pop(address, None)

    def drop_retired(self) -> None:
        self._deregister([address for address, entry in self._by_address.items() if entry.pin.retired])

    def drop_all(self) -> None:
        self._deregister(self._by_address)
        self.epoch += 1

    def _register(self, places: Places) -> None:
        structs = Structs()
        descriptors, handles = ffi.new("memory_descriptor[]", len(places)), ffi.new("handle[]", len(places))
        pins = [runtime.Pin(lease) for _, lease in places.values()]
        for descriptor, pin, (address, (form, lease)) in zip(descriptors, pins, places.items(), strict=True):
            shape = form.shape or (1,)
            descriptor.rank, descriptor.dimensions = len(shape), structs.new("uint32_t[]", shape)
            descriptor.data_type, descriptor.memory_type = form.data_type, _abi.CUSTOM_DESCRIPTOR
            # The size is the whole region's, and must be the same in every registration of the fd.
            where = (_abi.HTP_SHARED_BUFFER, pin.nbytes, pin.fd, address - lease.region_address)
            descriptor.custom = structs.new("htp_memory *", where)
        start = events.now()
        if status := self._api.memRegister(self._context[0], descriptors, len(places), handles):
            raise self._refusal(status, pins)
        for handle, pin, (address, (form, _)) in zip(handles, pins, places.items(), strict=True):
            self._by_address[address] = _Registration(form, pin)
            self.handles[form][address] = _abi.address(handle)
        self._record("register", start, sum(form.nbytes for form, _ in places.values()), len(places))

    def _refusal(self, status: int, wanted: list[runtime.Pin]) -> QnnError:
        def amount(pins: Iterable[runtime.Pin]) -> str:
            sizes = {pin.fd: pin.nbytes for pin in pins}
            return f"{sum(sizes.values())} bytes ({format_size(sum(sizes.values()))}) in {len(sizes)} fds"

        advice = (
            f"None of the {len(wanted)} tensors was registered. They need {amount(wanted)}, "
            f"and this context already maps {amount(entry.pin for entry in self._by_address.values())}"
        )
        if status & 0xFFFF == _abi.MAPPING_FAILED:
            advice += ". Free some buffers and call sm.trim(): a DSP session maps between 2 and 3.5 GB"
            if not all(pin.is_dma_buf for pin in wanted):
                advice += ". Also, a device maps only dma-bufs, and this is a memfd: see `qnn-exec doctor`"
        return failure(status, "memRegister", advice)

    def _deregister(self, addresses: Iterable[int]) -> None:
        dropped = {address: self._by_address[address] for address in addresses}
        if not dropped:
            return
        self.epoch += 1
        handles = ffi.new("handle[]", len(dropped))
        for position, (address, entry) in enumerate(dropped.items()):
            handles[position] = ffi.cast("handle", self.handles[entry.form].pop(address))
            del self._by_address[address]
            self._evictable.pop(address, None)
        start = events.now()
        # The pins go only after this call, so a region is always deregistered before it is freed.
        warn_on_failure(self._api.memDeRegister(handles, len(dropped)), "memDeRegister")
        self._record("deregister", start, sum(entry.form.nbytes for entry in dropped.values()), len(dropped))


def accepts_registration(api: Any, context: Any) -> bool:
    """Register one small tensor, and release it again."""
    registry, lease = Registry(api, context, lambda *event: None), Buffer(4, shareable=True)._lease
    try:
        registry.acquire({lease.address: (Form((4,), PLAIN_TYPES["uint8"], 4), lease)})
    except QnnError:
        return False
    registry.drop_all()
    return True
