"""Which places a context keeps registered. Everything here needs the context's gate.

The context's own table is the truth. The notes here only say what to drop and when: they are made before a
registration and removed after it has gone, so an interrupt can leave a stale one, which does no harm.
"""

import collections
import itertools
from collections.abc import Callable, Iterable

from sharedmem import runtime
from sharedmem._text import format_size
from sharedmem.runtime import events

from .._qnn import abi, memory
from .._qnn.context import QnnContext
from .._qnn.errors import QnnError, failure
from .._qnn.memory import Place

# Past the first bound the oldest registration makes room. Those made ahead of use stay, up to the second.
MOST_CACHED = 4096
MOST_AHEAD = 65536

Places = dict[int, Place]  # by address


def claim(places: Places, place: Place) -> None:
    """One place has one handle. The largest tensor gets it, which leaves the least to be copied."""
    rival = places.get(place.lease.address)
    if rival is None or rival.form.nbytes < place.form.nbytes:
        places[place.lease.address] = place


def _amount(pins: Iterable[runtime.Pin]) -> str:
    sizes = {pin.fd: pin.nbytes for pin in pins}
    return f"{sum(sizes.values())} bytes ({format_size(sum(sizes.values()))}) in {len(sizes)} fds"


class Registrations:
    def __init__(self, context: QnnContext, record: Callable[[str, int, int, int], None]) -> None:
        self._native, self._record = context.native, record
        self._table, self._is_simulated = context.native.registrations, context.backend.name == "sim"
        self._evictable: collections.OrderedDict[int, None] = collections.OrderedDict()  # oldest first
        self._by_region: dict[int, set[int]] = {}

    def __contains__(self, address: int) -> bool:
        return address in self._table

    def _has(self, address: int, place: Place) -> bool:
        return address in self._table and self._table[address][0] == place.form

    def acquire(self, places: Places, ahead: bool = False, insist: bool = True) -> QnnError | None:
        """Register what is missing: all of it, or none. Without `insist`, whatever the backend takes, and its
        refusal of the rest is returned."""
        if not self._table:
            self._evictable.clear()
            self._by_region.clear()
        missing = {address: place for address, place in places.items() if not self._has(address, place)}
        if ahead and len(self._table) - len(self._evictable) + len(missing) > MOST_AHEAD:
            raise ValueError(f"a context keeps at most {MOST_AHEAD} tensors registered ahead: use fewer, larger ones")
        refusal = None
        if missing:
            excess = 0 if ahead else max(0, len(self._evictable) + len(missing) - MOST_CACHED)
            oldest = itertools.islice((address for address in self._evictable if address not in places), excess)
            self._drop([*oldest, *missing])
            refusal = self._register(missing, insist)
        for address in places if ahead else ():
            self._evictable.pop(address, None)
        return refusal

    def drop_regions(self, regions: Iterable[int]) -> None:
        for region in regions:
            self._drop(list(self._by_region.get(region, ())))
            self._by_region.pop(region, None)

    def holds_any(self, regions: Iterable[int]) -> bool:
        """Needs no gate."""
        return any(region in self._by_region for region in regions)

    def drop_all(self) -> None:
        self._drop(list(self._table))

    def _register(self, places: Places, insist: bool) -> QnnError | None:
        if self._is_simulated and any(place.lease.fd_is_opaque for place in places.values()):
            advice = "use the htp backend, or set SHAREDMEM_PROVIDER=section"
            refusal = QnnError(f"sim cannot map the NPU driver's memory: {advice}", "memRegister", abi.MAPPING_FAILED)
            if insist:
                raise refusal
            return refusal
        for address, place in places.items():
            self._by_region.setdefault(place.lease.region_address, set()).add(address)
            self._evictable[address] = None
        start = events.now()
        status = memory.register(self._native, list(places.values()), keeps_the_rest=not insist)
        sizes = [place.form.nbytes for address, place in places.items() if address in self._table]
        if sizes:
            self._record("register", start, sum(sizes), len(sizes))
        if not status:
            return None
        refused = {address: place for address, place in places.items() if address not in self._table}
        self._drop(list(refused))
        if insist or status & 0xFFFF in (abi.DSP_RESTARTED, abi.DSP_LOST):
            raise self._refusal(status, refused)
        return self._refusal(status, refused)

    def _refusal(self, status: int, places: Places) -> QnnError:
        wanted = [runtime.Pin(place.lease) for place in places.values()]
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
        self._native.deregister(addresses)
        for address in addresses:
            self._evictable.pop(address, None)
        if sizes:
            self._record("deregister", start, sum(sizes), len(sizes))
