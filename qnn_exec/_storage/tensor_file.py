"""Reads a safetensors file from a blob.

The safetensors package cannot do this for us. Even with `backend="pread"`, its `safe_open` dies of SIGBUS if the file
is truncated while it reads the header. From bytes, it copies every tensor and gives no metadata.
"""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharedmem.runtime import resolve_dtype

from .blob import Blob

_LONGEST_HEADER = 100_000_000  # The format's own bound.
_DTYPES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "U32": "uint32", "I32": "int32",
    "U64": "uint64", "I64": "int64", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64",
}  # fmt: skip


def _are_sizes(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) is int and value >= 0 for value in values)


class TensorFile(Mapping[str, NDArray[Any]]):
    """The arrays of a safetensors file, each read on demand. Whatever is wrong with the file is a ValueError."""

    def __init__(self, file: Blob) -> None:
        length = int.from_bytes(file.read(0, 8), "little")
        if length > min(_LONGEST_HEADER, file.nbytes - 8):
            raise ValueError("its header runs past its end")
        try:
            header = json.loads(file.read(8, length))
        except RecursionError:
            raise ValueError("its header is nested too deeply") from None
        if not isinstance(header, dict) or not isinstance(metadata := header.pop("__metadata__", None) or {}, dict):
            raise ValueError("its header is not a table of tensors")
        self.metadata: dict[str, Any] = metadata
        data = file.span(8 + length, file.nbytes - 8 - length)
        self._entries: dict[str, tuple[Blob, str, list[int]]] = {}
        for name, entry in header.items():
            match entry:
                case {"dtype": str(dtype), "shape": shape, "data_offsets": [int(start), int(end)]} if _are_sizes(shape):
                    self._entries[name] = (data.span(start, end - start), dtype, shape)
                case _:
                    raise ValueError(f"its entry for {name!r:.80} is malformed")

    def __getitem__(self, name: str) -> NDArray[Any]:
        data, code, shape = self._entries[name]
        if code not in _DTYPES:
            raise ValueError(f"tensor {name!r} of {data.label} has the type {code!r:.20}, which QNN lacks")
        dtype = resolve_dtype(_DTYPES[code])
        if len(shape) > 64 or math.prod(shape) * dtype.itemsize != data.nbytes:
            raise ValueError(f"tensor {name!r} of {data.label} does not fit the {data.nbytes} bytes stored for it")
        return np.frombuffer(data.contents(), dtype).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
