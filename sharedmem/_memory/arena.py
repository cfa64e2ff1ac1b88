"""Named tensors at fixed offsets in one region."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

from .. import _core
from .buffer import Buffer, Shape, SharedRegion, Tensor
from .manager import CustomMemTensorInfo, SharedBuffer

Placement = tuple[tuple[int, ...], Any, int]  # shape, dtype, offset


class Arena(Mapping[str, Tensor]):
    """Allocate named tensors in one region, as a mapping from each name to a zeroed `Tensor`.

    They share one file descriptor, which QNN calls custom memory.

    Args:
        tensors: The shape and dtype for each name, as in `{"keys": ((8, 64), "float16")}`.
        alignment: A power of two up to 2**30. Each tensor's address is a multiple of it.
        shareable: Let `multiprocessing` and `send` pass the arena to another process without a copy.
    """

    _buffer: Buffer
    _tensors: dict[str, Tensor]

    def __init__(
        self, tensors: Mapping[str, tuple[Shape, Any]], *, alignment: int = 256, shareable: bool = False
    ) -> None:
        if not isinstance(tensors, Mapping):
            raise TypeError(f"an Arena takes a mapping of name -> (shape, dtype), not a {type(tensors).__name__}")
        alignment = _core.checked_alignment(alignment)
        placements, end = {}, 0
        for name, description in tensors.items():
            if not isinstance(name, str) or not isinstance(description, tuple | list) or len(description) != 2:
                raise TypeError(f"an Arena takes name -> (shape, dtype), not {name!r} -> {description!r}")
            shape, dtype, nbytes = _core.layout(*description)
            offset = end + -end % max(alignment, dtype.alignment)
            placements[name] = (shape, dtype, offset)
            end = offset + max(nbytes, 1)
        lease = _core.allocate(end, alignment, shareable, True)
        self._place(Buffer._over(lease, SharedRegion(lease) if shareable else None), placements)

    @classmethod
    def _over(cls, buffer: Buffer, placements: dict[str, Placement]) -> Self:
        self = cls.__new__(cls)
        self._place(buffer, placements)
        return self

    def _place(self, buffer: Buffer, placements: dict[str, Placement]) -> None:
        self._buffer = buffer
        self._tensors = {
            name: buffer.tensor(shape, dtype, offset) for name, (shape, dtype, offset) in placements.items()
        }
        SharedBuffer.instance()._add_arena(
            [
                CustomMemTensorInfo(buffer.address, buffer.address + offset, offset, self[name].nbytes, shape, dtype)
                for name, (shape, dtype, offset) in placements.items()
            ]
        )

    @property
    def _placements(self) -> dict[str, Placement]:
        start = self._buffer.address
        return {name: (tensor.shape, tensor.dtype, tensor.address - start) for name, tensor in self.items()}

    @property
    def buffer(self) -> Buffer:
        """A new `Buffer` over the whole arena."""
        return self._buffer[:]

    @property
    def nbytes(self) -> int:
        """The size of the whole arena in bytes, with the padding between its tensors."""
        return self._buffer.nbytes

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        return f"<Arena of {len(self)} tensors, {self.nbytes} bytes, fd {self._buffer.fd}>"
