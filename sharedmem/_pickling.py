"""Ordinary pickles, which copy the bytes. A tensor or an arena pickles as its buffer plus a description.

Stored pickles name the `unpickle_` functions of this module: they must keep their names and arguments.
"""

from typing import Any

from ._memory.arena import Arena, Placement
from ._memory.buffer import Buffer, Tensor
from ._profiling import events

# Only a strided tensor needs version 2, so everything else still opens in the first release.
VERSION, STRIDED_VERSION = 1, 2


def _check(version: int) -> None:
    if version not in (VERSION, STRIDED_VERSION):
        raise ValueError(
            f"this pickle has sharedmem format {version}, and this release reads up to {STRIDED_VERSION}: upgrade"
        )


def reduce_buffer(buffer: Buffer) -> tuple[Any, ...]:
    with events.copying("pickle", buffer.nbytes, events.PICKLED):
        return unpickle_buffer, (VERSION, bytes(buffer), buffer.fd is None, buffer.shareable)


def _reduce_tensor(tensor: Tensor) -> tuple[Any, ...]:
    if tensor._is_contiguous:
        return unpickle_tensor, (VERSION, tensor.buffer, tensor.shape, tensor.dtype)
    # The arguments stay four, so that the first release gets as far as saying that it is too old.
    return unpickle_tensor, (STRIDED_VERSION, tensor.buffer, (tensor.shape, tensor.strides), tensor.dtype)


def _reduce_arena(arena: Arena) -> tuple[Any, ...]:
    return unpickle_arena, (VERSION, arena._buffer, arena._placements)


def unpickle_buffer(version: int, data: bytes, host: bool, shareable: bool) -> Buffer:
    _check(version)
    with events.copying("unpickle", len(data), events.PICKLED):
        buffer = Buffer.host(len(data)) if host else Buffer(len(data), shareable=shareable)
        memoryview(buffer)[:] = data
    return buffer


def unpickle_tensor(version: int, buffer: Buffer, layout: Any, dtype: Any) -> Tensor:
    _check(version)
    shape, strides = layout if version == STRIDED_VERSION else (layout, None)
    return buffer.tensor(shape, dtype, strides=strides)


def unpickle_arena(version: int, buffer: Buffer, placements: dict[str, Placement]) -> Arena:
    _check(version)
    return Arena._over(buffer, placements)


def install() -> None:
    """Make buffers, tensors and arenas picklable."""
    for owner, reduce in ((Buffer, reduce_buffer), (Tensor, _reduce_tensor), (Arena, _reduce_arena)):
        # Unlike copyreg, a method also serves subclasses.
        owner.__reduce__ = reduce  # type: ignore[assignment, method-assign]
