"""The pool by address, for callers who hold raw pointers."""

import dataclasses
import itertools
from typing import Any, ClassVar

from .. import _core, _fork
from .buffer import live_block


@dataclasses.dataclass(frozen=True)
class CustomMemTensorInfo:
    """A description of a tensor inside a block, for `SharedBuffer.add_custom_mem_tensor_info`.

    Fields that disagree with each other are a `ValueError`.

    Attributes:
        custom_mem: The address of the block.
        tensor_addr: The address of the tensor, which is `custom_mem + pos`.
        pos: The tensor's offset in the block.
        tensor_bytes: The tensor's size in bytes.
        shape: The tensor's shape.
        dtype: The type of its items.
    """

    custom_mem: int
    tensor_addr: int
    pos: int
    tensor_bytes: int
    shape: tuple[int, ...]
    dtype: Any

    def __post_init__(self) -> None:
        for field in ("custom_mem", "tensor_addr", "pos", "tensor_bytes"):
            object.__setattr__(self, field, _core.checked_size(getattr(self, field), field))
        shape, dtype, nbytes = _core.layout(self.shape, self.dtype)
        if self.tensor_addr != self.custom_mem + self.pos:
            raise ValueError(f"pos is {self.pos}, but tensor_addr - custom_mem is {self.tensor_addr - self.custom_mem}")
        if self.tensor_bytes != nbytes:
            raise ValueError(f"tensor_bytes is {self.tensor_bytes}, but {dtype}{list(shape)} takes {nbytes}")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", dtype)


class _BlockNotes:
    def __init__(self, address: int, serial: int) -> None:
        self.address, self.serial = address, serial
        self.bases: dict[int, int] = {}
        # Each with its number in `_described`, or 0 for an arena's.
        self.infos: dict[CustomMemTensorInfo, int] = {}


class SharedBuffer(_fork.LockOwner):
    """The pool by address, for callers who hold raw pointers. The process has one instance.

    Every method is safe from any thread. An address outside any live block is a `ValueError`, except in
    `is_allocated` and `get_custom_mem_base`.
    """

    _instance: ClassVar["SharedBuffer"]
    # By block serial, which a later block at the same address does not share.
    _notes: ClassVar[dict[int, _BlockNotes]] = {}
    _prune_at = 0
    # What runtimes register without being asked, numbered in order of arrival, each with its block's serial.
    _described: ClassVar[dict[int, tuple[CustomMemTensorInfo, int]]] = {}
    _infos_added = 0

    def __new__(cls) -> "SharedBuffer":
        return cls._instance

    def __init__(self) -> None:
        """Do nothing, since the one instance is set up at import."""

    @classmethod
    def instance(cls) -> "SharedBuffer":
        """Return the one instance."""
        return cls._instance

    def alloc_mem(self, nbytes: int, alignment: int = 256) -> int:
        """Allocate a block that lives until `free_mem`, and return its aligned address."""
        block = _core.allocate(nbytes, alignment, False, False)
        address = block.address
        try:
            block.hold_by_address()
        except BaseException:
            # Interrupted: the caller will never learn the address.
            _core.free_address(address)
            raise
        return address

    def free_mem(self, address: int) -> None:
        """Release a block from `alloc_mem`. Its memory stays until its last view has gone."""
        if not _core.free_address(address):
            raise ValueError(f"address {address:#x} did not come from alloc_mem, or was freed already")

    def is_allocated(self, address: int) -> bool:
        """Return whether a live block starts at this address."""
        block = _core.lease_at(address)
        return block is not None and block.address == address and not block.freed

    def mem_to_fd(self, address: int) -> int:
        """Return the file descriptor of the region around this address. Do not close it.

        Other blocks may share the region, and a device that writes from offset 0, as V4L2 does, overwrites them.
        """
        return live_block(address).fd

    def get_allocated_size(self, address: int) -> int:
        """Return the bytes set aside for the block around this address."""
        return live_block(address).capacity

    def get_unaligned_addr(self, address: int) -> int:
        """Return the start of the region around this address. The difference is the offset in the file descriptor."""
        return live_block(address).region_address

    def add_custom_mem_tensor_addr(self, tensor_address: int, custom_mem: int) -> None:
        """Note a tensor inside the block at `custom_mem`. It is registered at its first run."""
        with self._lock:
            self._notes_for(custom_mem, tensor_address, 1).bases[tensor_address] = custom_mem

    def get_custom_mem_base(self, tensor_address: int) -> int | None:
        """Return the address of the block that a tensor was noted in, or None."""
        block = _core.lease_at(tensor_address)
        with self._lock:
            notes = None if block is None or block.freed else self._notes.get(block.serial)
            return None if notes is None else notes.bases.get(tensor_address)

    def add_custom_mem_tensor_info(self, info: CustomMemTensorInfo) -> None:
        """Describe a tensor in full. Contexts with an input or output like it register it before they run."""
        if not isinstance(info, CustomMemTensorInfo):
            raise TypeError(f"expected a CustomMemTensorInfo, not a {type(info).__name__}")
        with self._lock:
            self._infos_added += 1
            self._add(info, self._infos_added)

    def custom_mem_tensor_infos(self) -> frozenset[CustomMemTensorInfo]:
        """Return every described tensor whose block is live, the tensors of arenas included."""
        with self._lock:
            self._prune()
            return frozenset(info for notes in list(self._notes.values()) for info in notes.infos)

    def _add_arena(self, infos: list[CustomMemTensorInfo]) -> None:
        with self._lock:
            for info in infos:
                self._add(info, 0)

    def _add(self, info: CustomMemTensorInfo, number: int) -> None:
        notes = self._notes_for(info.custom_mem, info.tensor_addr, info.tensor_bytes)
        notes.bases[info.tensor_addr] = info.custom_mem
        self._described.pop(notes.infos.get(info, 0), None)
        notes.infos[info] = number
        if number:
            self._described[number] = (info, notes.serial)

    def _notes_for(self, custom_mem: int, tensor_address: int, nbytes: int) -> _BlockNotes:
        block = live_block(custom_mem)
        end = block.address + block.nbytes
        if not custom_mem <= _core.checked_size(tensor_address, "the tensor's address") <= end - nbytes:
            raise ValueError(
                f"a tensor at {tensor_address:#x} does not lie inside the block from {custom_mem:#x} to {end:#x}"
            )
        if len(self._notes) >= self._prune_at:
            self._prune()
        return self._notes.setdefault(block.serial, _BlockNotes(block.address, block.serial))

    def _prune(self) -> None:
        # Blocks die where Python cannot run, so their notes are dropped here, in amortized constant time.
        for serial, notes in list(self._notes.items()):
            if not _is_live(notes.address, serial):
                for number in notes.infos.values():
                    self._described.pop(number, None)
                self._notes.pop(serial, None)
        self._prune_at = 2 * len(self._notes) + 16


def _is_live(address: int, serial: int) -> bool:
    block = _core.lease_at(address)
    return block is not None and block.serial == serial and not block.freed


def described_tensors(cursor: int) -> tuple[int, list[CustomMemTensorInfo]]:
    """Return a new cursor, and the live infos that were added since this cursor (0 at first)."""
    manager = SharedBuffer._instance
    if cursor == manager._infos_added:
        return cursor, []
    with manager._lock:
        latest = manager._infos_added
        numbers = list(itertools.takewhile(cursor.__lt__, reversed(manager._described)))
        entries = [entry for number in reversed(numbers) if (entry := manager._described.get(number))]
    return latest, [info for info, serial in entries if _is_live(info.custom_mem, serial)]


SharedBuffer._instance = object.__new__(SharedBuffer)
_fork.LockOwner.__init__(SharedBuffer._instance)
