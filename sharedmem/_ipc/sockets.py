"""Passing shareable memory over a Unix socket: an fd, and a description in JSON."""

import os
import struct
from typing import TYPE_CHECKING, Any

import numpy as np

from .._memory.arena import Arena
from .._memory.buffer import Buffer, Tensor

if TYPE_CHECKING:
    import socket

_MAGIC, _VERSION = b"SHMB", 1
_HEADER = struct.Struct("<4sII")  # magic, version, length of the description
_LONGEST_DESCRIPTION = 16 << 20


def _dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype.names is not None:
        raise TypeError("sm.send cannot describe a record dtype: send the tensor's buffer instead")
    return dtype.name if dtype.isbuiltin == 2 else dtype.str


def _check_socket(connection: "socket.socket") -> None:
    import socket

    if not isinstance(connection, socket.socket) or connection.family != socket.AF_UNIX:
        raise TypeError("fds only cross a socket.socket of family AF_UNIX")


def send(connection: "socket.socket", obj: Buffer | Tensor | Arena) -> None:
    """Send a shareable buffer, tensor or arena. No byte of its contents is copied."""
    import json
    import socket

    _check_socket(connection)
    description: dict[str, Any]
    if isinstance(obj, Tensor):
        buffer, description = obj.buffer, {"tensor": (obj.shape, _dtype_name(obj.dtype))}
    elif isinstance(obj, Arena):
        placements = {name: (shape, _dtype_name(dtype), at) for name, (shape, dtype, at) in obj._placements.items()}
        buffer, description = obj.buffer, {"arena": placements}
    elif isinstance(obj, Buffer):
        buffer, description = obj, {}
    else:
        raise TypeError(f"sm.send takes a Buffer, Tensor or Arena, not a {type(obj).__name__}")
    description.update(offset=buffer.offset, nbytes=buffer.nbytes, readonly=buffer.readonly)
    if not buffer.shareable:
        raise ValueError("its fd would show the peer other buffers too: create it with shareable=True")
    text = json.dumps(description).encode()
    socket.send_fds(connection, [_HEADER.pack(_MAGIC, _VERSION, len(text))], [buffer._lease.fd])
    connection.sendall(text)


def _read(connection: "socket.socket", nbytes: int) -> bytes:
    data = b""
    while len(data) < nbytes:
        piece = connection.recv(nbytes - len(data))
        if not piece:
            raise EOFError("the socket closed before a whole buffer had arrived")
        data += piece
    return data


def _rebuild(fd: int, description: dict[str, Any]) -> Buffer | Tensor | Arena:
    buffer = Buffer.from_fd(
        fd, description["nbytes"], description["offset"], readonly=description["readonly"], shareable=True
    )
    if "tensor" in description:
        return buffer.tensor(*description["tensor"])
    if "arena" in description:
        return Arena._over(buffer, description["arena"])
    return buffer


def recv(connection: "socket.socket") -> Buffer | Tensor | Arena:
    """Receive what `send` sent. Nothing is unpickled, and every size is checked against the fd."""
    import json
    import socket

    _check_socket(connection)
    header, fds, _, _ = socket.recv_fds(connection, _HEADER.size, 1)
    try:
        magic, version, length = _HEADER.unpack(header + _read(connection, _HEADER.size - len(header)))
        if magic != _MAGIC or length > _LONGEST_DESCRIPTION:
            raise ValueError("this message did not come from sm.send")
        if version != _VERSION:
            raise ValueError(f"this message has format {version}, and this release reads {_VERSION}: upgrade")
        text = _read(connection, length)
        if not fds:
            raise MemoryError("no fd arrived with the message: the process may be out of file descriptors")
        try:
            return _rebuild(fds[0], json.loads(text))
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"the buffer's description is malformed: {error!r}") from error
    finally:
        for fd in fds:
            os.close(fd)
