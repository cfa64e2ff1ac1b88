"""Keeping a torch tensor's memory alive.

`share_memory_()`, which torch also calls to send a tensor to another process, moves a storage and frees its old
memory whatever views exist. So a view holds the memory itself, and not just the tensor.
"""

import sys
import warnings
import weakref
from typing import Any

import numpy as np

from .. import _core


class _StorageOwner:
    """The new owner of a storage's memory, which the storage goes on using at the same address."""

    def __init__(self, storage: Any) -> None:
        address = storage.data_ptr()
        self.__array_interface__ = {"data": (address, False), "shape": (storage.nbytes(),), "typestr": "|u1"}
        self._memory = sys.modules["torch"].from_numpy(np.asarray(self)).untyped_storage()
        storage._swap_data_ptr_(self._memory)
        if self._memory.data_ptr() != address:
            # Another thread has just moved it.
            storage._swap_data_ptr_(self._memory)
            del self._memory


def is_torch_tensor(obj: object) -> bool:
    """Return whether this is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(obj, torch.Tensor)


def hold_torch_memory(tensor: Any) -> object:
    """Return an object that keeps the tensor's present memory alive, or None if there is no need or no way."""
    storage = tensor.untyped_storage()
    # torch moves a storage only once, and would forget that it had if the memory changed owner.
    if storage.is_shared() or not storage.nbytes():
        return None
    known = getattr(storage, "_sharedmem_owner", None)
    owner = known() if known else _core.lease_at(storage.data_ptr())
    if owner is not None or tensor.is_pinned():
        return owner
    if not hasattr(storage, "_swap_data_ptr_"):
        warnings.warn(
            f"torch {sys.modules['torch'].__version__} has no UntypedStorage._swap_data_ptr_, so sharedmem cannot keep "
            "an ordinary tensor's memory alive. While such a tensor is in use here, do not call its share_memory_() "
            "or send it to another process. Use torch 2.13, or a tensor from sm.Tensor(...).torch()",
            RuntimeWarning,
            stacklevel=1,  # Once for the process, not once for each caller.
        )
        return None
    owner = _StorageOwner(storage)
    storage._sharedmem_owner = weakref.ref(owner)
    return owner
