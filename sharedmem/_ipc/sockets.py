"""Passing shareable memory over a Unix socket: an fd, and a description in JSON."""

import functools
import os
import re
import struct
import weakref
from _thread import LockType, allocate_lock
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _core, _fork
from .._memory.arena import Arena
from .._memory.buffer import Buffer, Tensor
from .._os import system

if TYPE_CHECKING:
    import socket

_MAGIC = b"SHMB"
# Only a strided tensor needs version 2. The first release would ignore its strides, and must refuse it.
_VERSION, _STRIDED_VERSION = 1, 2
_HEADER = struct.Struct("<4sII")  # magic, version, length of the description
_LONGEST_DESCRIPTION = 16 << 20
# All that `_dtype_name` writes. numpy would parse much more, some of it slowly or by recursion.
_DTYPE_NAME = r"[<>|=]?[A-Za-z?]\w{0,31}(\[\w{1,16}\])?"

# By inode, since several objects may stand for one socket, and by direction.
_locks: "dict[tuple[int, str], weakref.ref[LockType]]" = {}
_registry = _fork.LockOwner()
_fork.in_child(_locks.clear)


def _lock_for(action: str, connection: "socket.socket") -> LockType:
    """Return the lock for one direction of a socket. A message takes several calls, which must stay together."""
    key = (os.fstat(connection.fileno()).st_ino, action)
    with _registry._lock:
        if (known := _locks.get(key)) and (lock := known()):
            return lock
        lock = allocate_lock()
        # A callback written in Python, as a WeakValueDictionary's is, would swallow an interrupt.
        _locks[key] = weakref.ref(lock, functools.partial(_locks.pop, key))
        return lock


def _dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype.names is not None:
        raise TypeError("sm.send cannot describe a record dtype: send the tensor's buffer instead")
    return dtype.name if dtype.isbuiltin == 2 else dtype.str


def _check_socket(connection: "socket.socket") -> None:
    import socket

    system.require("sockets")
    if not isinstance(connection, socket.socket) or connection.family != socket.AF_UNIX:
        raise TypeError("fds only cross a socket.socket of family AF_UNIX")


def send(connection: "socket.socket", obj: Buffer | Tensor | Arena) -> None:
    """Send shareable memory to another process, which calls `recv`. No byte of its contents is copied.

    On Windows this raises `NotImplementedError`: use `multiprocessing` there.

    Args:
        connection: A connected socket of family AF_UNIX.
        obj: A buffer, tensor or arena that was made with `shareable=True`.
    """
    import json
    import socket

    _check_socket(connection)
    description: dict[str, Any]
    if isinstance(obj, Tensor):
        buffer, description = obj.buffer, {"tensor": (obj.shape, _dtype_name(obj.dtype))}
        if not obj._is_contiguous:
            description["strides"] = obj.strides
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
    lease, version = buffer._lease, _STRIDED_VERSION if "strides" in description else _VERSION
    with _lock_for("send", connection):
        socket.send_fds(connection, [_HEADER.pack(_MAGIC, version, len(text))], [lease.fd])
        connection.sendall(text)


def _read(connection: "socket.socket", nbytes: int) -> bytes:
    data = bytearray()
    while len(data) < nbytes:
        piece = connection.recv(nbytes - len(data))
        if not piece:
            raise EOFError("the socket closed before a whole buffer had arrived")
        data += piece
    return bytes(data)


def _read_description(connection: "socket.socket", header: bytes) -> bytes:
    magic, version, length = _HEADER.unpack(header + _read(connection, _HEADER.size - len(header)))
    if magic != _MAGIC or length > _LONGEST_DESCRIPTION:
        raise ValueError("this message did not come from sm.send")
    if version not in (_VERSION, _STRIDED_VERSION):
        raise ValueError(f"this message has format {version}, and this release reads up to {_STRIDED_VERSION}: upgrade")
    return _read(connection, length)


def _checked_dtype(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(_DTYPE_NAME, name, re.ASCII):
        raise TypeError("a dtype must be a short name, such as '<f4' or 'bfloat16'")
    return name


def _rebuild(fd: int, description: dict[str, Any]) -> Buffer | Tensor | Arena:
    buffer = Buffer.from_fd(
        fd, description["nbytes"], description["offset"], readonly=description["readonly"], shareable=True
    )
    if "tensor" in description:
        shape, dtype = description["tensor"]
        return buffer.tensor(shape, _checked_dtype(dtype), strides=description.get("strides"))
    if "arena" in description:
        entries = description["arena"].items()
        return Arena._over(buffer, {name: (shape, _checked_dtype(dtype), at) for name, (shape, dtype, at) in entries})
    return buffer


def recv(connection: "socket.socket") -> Buffer | Tensor | Arena:
    """Receive the buffer, tensor or arena that `send` sent over this Unix socket, as a view of the same memory.

    Nothing is unpickled, and every size is checked against the file descriptor. A malformed message is a
    `ValueError`, and a socket that closes first is an `EOFError`.
    """
    import json
    import socket

    _check_socket(connection)
    with _lock_for("receive", connection):
        header, fd, owner = _core.receive_with_fd(connection, _HEADER.size, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
        try:
            text = _read_description(connection, header)
        except BaseException:
            del owner  # Or the traceback would keep the fd open.
            raise
    if owner is None:
        raise MemoryError("no fd arrived with the message: the process may be out of file descriptors")
    try:
        return _rebuild(fd, json.loads(text))
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"the buffer's description is malformed: {repr(error)[:200]}") from error
    finally:
        del owner
