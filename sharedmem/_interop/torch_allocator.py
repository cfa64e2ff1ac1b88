"""torch's CPU allocator, hooked so that its tensors can be shared, or counted.

torch has no public way to do that, so _native/python/torch_allocator.c replaces two virtual functions of a C++ object.
Before it does, this file checks by reading alone that torch's objects are laid out as that one assumes.
"""

import ctypes
import os
import sys
from typing import NoReturn

from .. import _core
from .._os import system

_WORD = ctypes.sizeof(ctypes.c_void_p)
# A table of virtual functions starts with two other words, and then has both destructors.
_TABLE_HEAD = 2
_ALLOCATE, _IS_SIMPLE, _RAW_DELETER, _COPY_DATA, _TABLE_SLOTS = range(2, 7)
_CPU_DEVICE = 0xFF00  # Type 0, index -1.

_SYMBOLS = {
    "get_allocator": "_ZN3c1015GetCPUAllocatorEv",
    "base_table": "_ZTVN3c109AllocatorE",
    "default_table": "_ZTVN3c1019DefaultCPUAllocatorE",
    "is_simple": "_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE",
    "pure_virtual": "__cxa_pure_virtual",
    "throw_error": "_ZN3c106detail14torchCheckFailEPKcS2_jS2_",
}


def _refuse(difference: str) -> NoReturn:
    raise RuntimeError(
        f"cannot hook the allocator of torch {sys.modules['torch'].__version__}: {difference}. Nothing was changed. "
        "Use torch 2.13, or write results into shared tensors with out=sm.Tensor(...).torch()"
    )


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(address))


def _find_symbols() -> dict[str, int]:
    try:
        library = ctypes.CDLL("libc10.so", os.RTLD_NOLOAD)
        return {name: ctypes.addressof(ctypes.c_char.in_dll(library, symbol)) for name, symbol in _SYMBOLS.items()}
    except (OSError, ValueError) as error:
        _refuse(f"its library is not as expected ({error})")


def _count_slots(table: int) -> int:
    """Count the virtual functions in a table, which ends where the loader stops attributing addresses to it."""
    dladdr, found = ctypes.CDLL(None).dladdr, (ctypes.c_size_t * 4)()
    words = 0
    while dladdr(ctypes.c_void_p(table + words * _WORD), found) and found[3] == table:
        words += 1
    return words - _TABLE_HEAD


def _checked_allocator(symbols: dict[str, int]) -> tuple[int, int]:
    """Check the allocator's table, and return the allocator's address and its deleter's."""
    if {_count_slots(symbols["base_table"]), _count_slots(symbols["default_table"])} != {_TABLE_SLOTS}:
        _refuse("c10::Allocator has another number of virtual functions")
    base_slots = _words(symbols["base_table"] + _TABLE_HEAD * _WORD, _TABLE_SLOTS)
    pure = [slot for slot, function in enumerate(base_slots) if function == symbols["pure_virtual"]]
    if pure != [_ALLOCATE, _COPY_DATA] or base_slots[_IS_SIMPLE] != symbols["is_simple"]:
        _refuse("c10::Allocator has other virtual functions")
    allocator = ctypes.CFUNCTYPE(ctypes.c_size_t)(symbols["get_allocator"])()
    table = symbols["default_table"] + _TABLE_HEAD * _WORD
    if _words(allocator, 1) != [table]:
        _refuse("its CPU allocator is not the default one")
    raw_deleter = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(_words(table, _TABLE_SLOTS)[_RAW_DELETER])
    return allocator, raw_deleter(allocator)


def _check_data_pointer(deleter: int) -> None:
    """Check that a storage has two words of its own, a c10::DataPtr, and then its size."""
    storage = sys.modules["torch"].UntypedStorage(1237, device="cpu")
    if not hasattr(storage, "_cdata"):
        _refuse("its storages have no _cdata")
    data, found_deleter, context, device, nbytes = _words(storage._cdata + 2 * _WORD, 5)
    found = (data, found_deleter, context, device & 0xFFFF, nbytes)
    if found != (storage.data_ptr(), deleter, storage.data_ptr(), _CPU_DEVICE, storage.nbytes()):
        _refuse("c10::DataPtr has another layout")


def install() -> None:
    """Hook torch for the rest of the process, or raise a RuntimeError if this release of it differs."""
    if _core.is_torch_hooked():
        return
    system.require("torch allocator")
    import torch  # noqa: F401

    try:
        symbols = _find_symbols()
        allocator, deleter = _checked_allocator(symbols)
        _check_data_pointer(deleter)
    except RuntimeError:
        if _core.is_torch_hooked():
            return  # Another thread was faster, and the checks saw its work.
        raise
    _core.hook_torch(allocator, symbols["throw_error"])
