"""Other libraries' arrays and dtypes, seen as numpy's."""

import sys
from typing import Any, cast

import numpy as np

from .. import _core
from . import torch_memory

_DLPACK_CPU = 1


def resolve_dtype(spelling: Any) -> np.dtype[Any]:
    """Return the numpy dtype for anything that numpy takes, a torch dtype, or a name such as "bfloat16"."""
    if type(spelling).__module__ == "torch":
        spelling = str(spelling).removeprefix("torch.")
    if isinstance(spelling, str) and spelling not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  Importing it teaches numpy the names.
    return cast("np.dtype[Any]", np.dtype(spelling))


class _Relabelled:
    """Hands numpy an object's capsule, with bfloat16 disguised as uint16."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.was_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        self.was_bfloat16 = _core.relabel_bfloat16(capsule)
        return capsule


def _view_of_dlpack(source: Any) -> np.ndarray:
    device = source.__dlpack_device__() if hasattr(source, "__dlpack_device__") else (_DLPACK_CPU, 0)
    if device[0] != _DLPACK_CPU:
        raise TypeError(f"the {type(source).__name__} is on DLPack device {tuple(device)}: move it to the CPU")
    relabelled: Any = _Relabelled(source)
    array = np.from_dlpack(relabelled)
    return array.view(resolve_dtype("bfloat16")) if relabelled.was_bfloat16 else array


def _check_torch(tensor: Any) -> None:
    if tensor.device.type != "cpu":
        raise TypeError(f"the torch tensor is on {tensor.device}: move it to the CPU with .cpu()")
    if tensor.is_nested:
        raise TypeError("the torch tensor is nested: pad it with .to_padded_tensor()")
    if tensor.layout != sys.modules["torch"].strided:
        raise TypeError(f"the torch tensor's layout is {tensor.layout}: convert it with .to_dense()")
    if tensor.is_quantized:
        raise TypeError("the torch tensor is quantized: pass its .dequantize() or its .int_repr()")
    if tensor.is_conj() or tensor.is_neg():
        raise TypeError("the torch tensor's memory holds other signs than it shows: call .resolve_conj().resolve_neg()")
    if not tensor.numel():
        return
    try:
        storage = tensor.untyped_storage()
        present = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError:
        raise TypeError(f"the {type(tensor).__name__} has no memory of its own: pass a plain torch tensor") from None
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    if needed > present:
        raise ValueError(
            f"the torch tensor needs {needed} bytes, but its storage has {present}: it was resized or freed"
        )


def _view_of_torch(tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    owner, tensor, is_bfloat16 = torch_memory.hold_torch_memory(tensor), tensor.detach(), tensor.dtype == torch.bfloat16
    # Unlike DLPack, .numpy() stops the storage from being resized, and so freed, under the view.
    array = (tensor.view(torch.int16) if is_bfloat16 else tensor).numpy()
    array.base._sharedmem_owner = owner
    return np.asarray(array.view(resolve_dtype("bfloat16")) if is_bfloat16 else array)


def view_of(source: Any) -> np.ndarray | None:
    """Return a numpy view that keeps the object's memory in place, or None if it exposes none (a list, a number)."""
    if type(source) is np.ndarray:
        return source
    if isinstance(source, np.ndarray):
        if (masked := sys.modules.get("numpy.ma")) and isinstance(source, masked.MaskedArray):
            raise TypeError("a masked array's mask would be ignored: pass its .filled(value), or its .data")
        return np.asarray(source)
    if isinstance(source, _core.TensorBase):
        return source.numpy()
    if isinstance(source, _core.BufferBase):
        return np.frombuffer(memoryview(source), np.uint8)
    if torch_memory.is_torch_tensor(source):
        _check_torch(source)
        return _view_of_torch(source)
    if isinstance(source, np.generic):
        return None
    if hasattr(source, "__dlpack__"):
        return _view_of_dlpack(source)
    try:
        return np.asarray(memoryview(source))
    except TypeError:
        return None


def peek(source: Any) -> np.ndarray | None:
    """Return a view as `view_of` does, but leave a torch tensor resizable. The view must not be kept."""
    if not torch_memory.is_torch_tensor(source):
        return view_of(source)
    _check_torch(source)
    return _view_of_dlpack(source.detach())


def as_numpy(source: Any) -> np.ndarray:
    """Return the object's values, to be read now. The object is left untouched, so the array must not be kept."""
    view = peek(source)
    return np.asarray(source) if view is None else view


def overlaps_itself(array: np.ndarray) -> bool:
    """Return whether any two items of the array share a byte. The answer is exact."""
    if array.flags.c_contiguous:
        return False
    axes = sorted((abs(step), extent) for step, extent in zip(array.strides, array.shape, strict=True) if extent > 1)
    span, interleaves = array.itemsize, False
    for stride, extent in axes:
        interleaves |= stride < span
        span += stride * (extent - 1)
    if not interleaves:
        return False
    if array.nbytes > span:
        return True
    offsets = sum(np.ix_(*(np.arange(extent) * stride for stride, extent in axes)))
    return bool(np.any(np.diff(np.sort(offsets, axis=None)) < array.itemsize))
