"""A binding keeps raw addresses from run to run, so the owners of its arrays must not take the memory away."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from sharedmem import Buffer, runtime

from .arguments import Argument


def _owner_of(array: Any) -> Any:
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return array


class Holds:
    def __init__(self, arguments: Iterable[Argument]) -> None:
        self._holds: list[object] = []
        self.movable: list[tuple[Argument, Any, int]] = []
        for argument in arguments:
            owner = _owner_of(argument.given)
            if isinstance(owner, np.ndarray):
                # numpy will not resize an array that has a weak reference, even with refcheck=False.
                self._holds.append(weakref.ref(owner))
            elif runtime.is_torch_tensor(owner):
                self.movable.append((argument, owner, owner.data_ptr()))
                self._holds.append(runtime.hold_torch_memory(owner))
            elif not argument.is_shared and not isinstance(owner, Buffer):
                # np.ndarray(buffer=...) keeps no export, so an mmap could be closed under it.
                with contextlib.suppress(TypeError):
                    self._holds.append(memoryview(owner))

    def check_unmoved(self) -> None:
        for argument, tensor, address in self.movable:
            if tensor.data_ptr() != address:
                raise ValueError(
                    f"{argument} has moved since it was bound: torch does that in share_memory_(), and when it sends a "
                    "tensor to another process. Bind it again, or use an sm.Tensor with shareable=True"
                )
