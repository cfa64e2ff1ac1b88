"""Buffers, and tensors over them."""

import copy
import errno
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from .. import _core
from .._context_manager import ContextManager
from .._os import system

if TYPE_CHECKING:
    import torch

Shape = int | Sequence[int]

_ADOPTION_FAILURES = {
    errno.EBADF: "is not an open file descriptor",
    errno.ENOTSUP: system.NOT_ADOPTABLE,
    errno.ENODATA: "is empty",
    errno.EACCES: "is not open for reading",
}


class SharedRegion:
    """A region that may be given to other processes.

    Its buffers all refer to this one object, so a message carries the fd once however many it holds.
    """

    # Lets multiprocessing be imported only by programs that have something to send.
    on_creation: ClassVar[list[Callable[[], None]]] = []

    def __init__(self, lease: _core.Lease) -> None:
        self.lease = lease
        for prepare in self.on_creation:
            prepare()


class Buffer(_core.BufferBase):
    """Allocate bytes of shared memory, whose first contents are arbitrary.

    `memoryview(b)` and `b[i:j]` are views of them, and `len(b)` is their number. Leaving a `with` block closes the
    buffer. An ordinary pickle copies the bytes.

    Args:
        nbytes: The size.
        alignment: A power of two up to 2**30. The address is a multiple of it, and of 256.
        shareable: Give the buffer a file descriptor of its own, so that `multiprocessing` and `send` pass it to
            another process without a copy.
    """

    __slots__ = ("__weakref__", "_shared")
    _shared: SharedRegion | None

    def __new__(cls, nbytes: int, alignment: int = 256, *, shareable: bool = False) -> Self:
        lease = _core.allocate(nbytes, alignment, shareable, False)
        return cls._over(lease, SharedRegion(lease) if shareable else None)

    @classmethod
    def _over(cls, lease: _core.Lease, shared: SharedRegion | None = None) -> Self:
        self = _core.BufferBase.__new__(cls, lease)
        self._shared = shared
        return self

    @classmethod
    def host(cls, nbytes: int) -> Self:
        """Allocate ordinary page-aligned memory with the same interface. Its `fd` is None."""
        return cls._over(_core.allocate_host(nbytes))

    @classmethod
    def from_fd(
        cls, fd: int, nbytes: int | None = None, offset: int = 0, *, readonly: bool = False, shareable: bool = False
    ) -> Self:
        """Map a dma-buf or a memfd that was made elsewhere, or on Windows a section object.

        Memory that arrives again, under any fd, keeps its address and its registrations. For that, registered memory
        stays mapped after its last view has gone, until `trim` or until its contexts close.

        Args:
            fd: The file descriptor or handle. It is duplicated, so the caller still closes its own.
            nbytes: The size. By default the buffer runs to the end.
            offset: Where the buffer starts in the file.
            readonly: Map it for reading only. The buffer is also read-only if the fd is.
            shareable: Allow the whole fd to be passed on to another process.
        """
        try:
            whole = _core.adopt(_core.checked_size(fd, "fd"), readonly)
        except OverflowError:
            raise ValueError(f"fd {fd} {_ADOPTION_FAILURES[errno.EBADF]}") from None
        except OSError as error:
            if error.errno in _ADOPTION_FAILURES:
                raise ValueError(f"fd {fd} {_ADOPTION_FAILURES[error.errno]}") from None
            raise MemoryError(f"cannot map fd {fd}: {error.strerror}") from None
        offset = _core.checked_size(offset, "offset")
        lease = whole.slice(offset, max(0, whole.nbytes - offset) if nbytes is None else nbytes)
        return cls._over(lease, SharedRegion(whole) if shareable else None)

    @classmethod
    def from_address(cls, address: int, nbytes: int | None = None) -> Self:
        """Return a view of live shared memory from this address on, by default to the end of its block.

        An address outside any live block is a `ValueError`.
        """
        block = live_block(address)
        offset = address - block.address
        return cls._over(block.slice(offset, block.nbytes - offset if nbytes is None else nbytes))

    @property
    def address(self) -> int:
        """The address of the first byte."""
        return self._lease.address

    @property
    def nbytes(self) -> int:
        """The size in bytes."""
        return self._lease.nbytes

    @property
    def fd(self) -> int | None:
        """The file descriptor of the region around the buffer, or None for host memory. Do not close it.

        Other arrays share that region unless the buffer is `shareable`. A device that is given only the fd, as V4L2 is,
        writes from offset 0 and overwrites them.
        """
        fd = self._lease.fd
        return None if fd < 0 else fd

    @property
    def offset(self) -> int:
        """Where the buffer starts in its file descriptor, in bytes."""
        lease = self._lease
        return lease.address - lease.region_address

    @property
    def readonly(self) -> bool:
        """Whether the memory is mapped for reading only."""
        return self._lease.readonly

    @property
    def shareable(self) -> bool:
        """Whether the buffer can be passed to another process without a copy."""
        return self._shared is not None

    def close(self) -> None:
        """Drop this reference. The memory stays until its last view has gone."""
        super().close()
        self._shared = None

    def tensor(self, shape: Shape, dtype: Any, offset: int = 0, strides: Sequence[int] | None = None) -> "Tensor":
        """Return a `Tensor` over these bytes.

        Args:
            shape: Its shape.
            dtype: The type of its items.
            offset: Where its first item lies in the buffer, in bytes.
            strides: The bytes from one item to the next along each axis, none of them negative. By default the
                tensor is C-contiguous.
        """
        shape, dtype, nbytes = _core.layout(shape, dtype)
        if strides is not None:
            strides = _checked_strides(strides, shape, dtype)
            reach = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
            nbytes = reach + dtype.itemsize if nbytes else 0
            if nbytes > self.nbytes - _core.checked_size(offset, "offset"):
                raise ValueError(
                    f"{dtype}{list(shape)} with strides {strides} spans {nbytes} bytes, "
                    f"which at offset {offset} do not fit in {self.nbytes} bytes"
                )
        lease = self._lease.slice(offset, nbytes)
        if lease.address % dtype.alignment:
            raise ValueError(
                f"offset {offset} leaves {dtype} items unaligned: they need a multiple of {dtype.alignment}"
            )
        return Tensor._over(lease, shape, dtype, self._shared, strides)

    def cpu_access(self, write: bool = True) -> "ContextManager[Buffer]":
        """Return a context manager that keeps CPU caches and devices consistent around its block.

        It makes the kernel's dma-buf sync call on entering and on leaving, and does nothing for other memory. Use it
        when a camera, decoder, GPU or display also uses the buffer. Entering it gives the buffer.

        Args:
            write: Whether the block also writes.
        """
        return _CpuAccess(self, write)

    def __getitem__(self, span: slice) -> "Buffer":
        if not isinstance(span, slice):
            raise TypeError("a Buffer takes a slice, b[i:j]; use memoryview(b) for single bytes")
        start, stop, step = span.indices(self.nbytes)
        if step != 1:
            raise ValueError("a slice of a Buffer cannot have a step")
        return Buffer._over(self._lease.slice(start, max(0, stop - start)), self._shared)

    def __len__(self) -> int:
        return self.nbytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self.closed:
            return "<Buffer closed>"
        return f"<Buffer of {self.nbytes} bytes, fd {self.fd}, offset {self.offset}>"


def _checked_strides(given: Sequence[int], shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    if not isinstance(given, Sequence | np.ndarray) or isinstance(given, str | bytes):
        raise TypeError(f"strides must be a sequence of byte counts, not a {type(given).__name__}")
    if len(given) != len(shape):
        raise ValueError(f"shape {shape} needs {len(shape)} strides, not {len(given)}")
    strides = tuple(_core.checked_size(stride, "a stride") for stride in given)
    if any(stride % dtype.alignment for stride in strides):
        raise ValueError(
            f"strides {strides} leave {dtype} items unaligned: they are in bytes, "
            f"and need multiples of {dtype.alignment}"
        )
    return strides


class _CpuAccess(ContextManager[Buffer]):
    _lease: _core.Lease | None = None

    def __init__(self, buffer: Buffer, write: bool) -> None:
        self._buffer, self._write = buffer, write

    def _open(self) -> Buffer:
        self._lease = lease = self._buffer._lease
        lease.sync(True, self._write and not lease.readonly)
        return self._buffer

    def _close(self) -> None:
        if lease := self._lease:
            lease.sync(False, self._write and not lease.readonly)
        self._lease = None

    def _clone(self) -> "_CpuAccess":
        return _CpuAccess(self._buffer, self._write)


class Tensor(_core.TensorBase):
    """Allocate shared memory with a shape and a dtype, for numpy, torch and any DLPack consumer.

    Its first contents are arbitrary. It also offers the buffer protocol, and an ordinary pickle copies its bytes.

    Args:
        shape: Its shape.
        dtype: The type of its items, which may be "bfloat16".
        alignment: A power of two up to 2**30. The address is a multiple of it, and of 256.
        shareable: Give the tensor a file descriptor of its own, so that `multiprocessing` and `send` pass it to
            another process without a copy.
    """

    __slots__ = ("__weakref__", "_shared")
    _shared: SharedRegion | None

    def __new__(cls, shape: Shape, dtype: Any = "float64", *, alignment: int = 256, shareable: bool = False) -> Self:
        shape, dtype, _ = _core.layout(shape, dtype)
        lease = _core.allocate_tensor(shape, dtype, alignment, shareable)
        return cls._over(lease, shape, dtype, SharedRegion(lease) if shareable else None)

    @classmethod
    def _over(
        cls,
        lease: _core.Lease,
        shape: Shape,
        dtype: Any,
        shared: SharedRegion | None,
        strides: tuple[int, ...] | None = None,
    ) -> Self:
        self = _core.TensorBase.__new__(cls, lease, shape, dtype, strides)
        self._shared = shared
        return self

    @property
    def address(self) -> int:
        """The address of the first item."""
        return self._lease.address

    @property
    def buffer(self) -> Buffer:
        """A new `Buffer` from this tensor's first byte to its last."""
        return Buffer._over(self._lease, self._shared)

    def torch(self) -> "torch.Tensor":
        """Return a torch view of the same memory. For read-only memory this is a `BufferError`."""
        import torch

        if self._lease.readonly:
            raise BufferError("torch has no read-only tensors: use .numpy(), or copy with torch.tensor(t.numpy())")
        return torch.from_dlpack(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        strides = "" if self._is_contiguous else f", strides {self.strides}"
        return f"<Tensor {self.dtype}{list(self.shape)}{strides}, fd {self.buffer.fd}, offset {self.buffer.offset}>"


def live_block(address: int) -> _core.Lease:
    """Return a lease on the whole block around an address, or raise a ValueError."""
    block = _core.lease_at(address)
    if block is None or block.freed:
        raise ValueError(f"address {address:#x} is not in a live shared buffer")
    return block
