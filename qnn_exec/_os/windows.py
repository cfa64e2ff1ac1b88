"""Files and processes on Windows. `linux.py` says what each function is for."""

import contextlib
import ctypes
import mmap
import os
import shutil
import stat
import subprocess
import sys
import time
import uuid
from ctypes import wintypes
from pathlib import Path
from typing import Any, NoReturn

assert sys.platform == "win32"

import _winapi  # noqa: E402
import msvcrt  # noqa: E402

# Or a program without a console would flash one at every compile.
CHILD_FLAGS = subprocess.CREATE_NO_WINDOW

_SHARE_ALL = 7
_END_OF_FILE = 38
_LONGEST_READ = 1 << 30
_POLL_SECONDS = 0.02
_CRASHES = {0xC0000005: "access violation", 0xC00000FD: "stack overflow", 0xC0000409: "aborted"}


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_size_t * 2), ("offset", ctypes.c_uint64), ("event", wintypes.HANDLE))


_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_POINTER, _DWORD = wintypes.LPVOID, wintypes.DWORD
_kernel.CreateFileW.argtypes = (wintypes.LPCWSTR, _DWORD, _DWORD, _POINTER, _DWORD, _DWORD, wintypes.HANDLE)
_kernel.CreateFileW.restype = ctypes.c_ssize_t
_kernel.ReadFile.argtypes = (wintypes.HANDLE, _POINTER, _DWORD, _POINTER, _POINTER)


def open_shared(path: Any, flags: int) -> int:
    # Python's own open() would keep everyone from renaming or removing the file.
    if "\0" in (name := os.fsdecode(path)):
        raise ValueError("embedded null character")
    handle = _kernel.CreateFileW(name, _winapi.GENERIC_READ, _SHARE_ALL, None, _winapi.OPEN_EXISTING, 0, None)
    if handle == -1:
        code = ctypes.get_last_error()
        if os.path.isdir(name):
            raise IsADirectoryError(f"Is a directory: {name!r}")
        raise OSError(0, ctypes.FormatError(code).rstrip("."), name, code)
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def read_at(fd: int, target: memoryview, offset: int) -> int:
    start, count, place = ctypes.c_char.from_buffer(target), _DWORD(), _Overlapped(offset=offset)
    handle, wanted = msvcrt.get_osfhandle(fd), min(len(target), _LONGEST_READ)
    succeeded = _kernel.ReadFile(handle, ctypes.byref(start), wanted, ctypes.byref(count), ctypes.byref(place))
    if not succeeded and (code := ctypes.get_last_error()) != _END_OF_FILE:
        raise ctypes.WinError(code)
    return count.value


def private_memory(nbytes: int) -> mmap.mmap:
    return mmap.mmap(-1, nbytes)


def _move_aside(path: Path, folder: Path) -> Path:
    return path.rename(folder / f".{uuid.uuid4().hex}.unfinished")


def _discard(path: Path) -> None:
    """Delete a file if possible. An open one goes when its last reader closes it."""
    with contextlib.suppress(OSError):
        path.chmod(stat.S_IWRITE)
        path.unlink()


def put_in_place(written: Path, target: Path, mode: int) -> None:
    with written.open("r+b") as file:
        os.fsync(file.fileno())
    try:
        written.replace(target)
    except PermissionError:
        # An open file cannot be replaced, but it can be renamed. For a moment, the name then leads nowhere.
        old = _move_aside(target, target.parent)
        try:
            written.replace(target)
        except BaseException:
            old.rename(target)
            raise
        _discard(old)
    target.chmod(mode)


def remove_open_file(path: Path, aside: Path) -> None:
    with contextlib.suppress(OSError):
        _discard(_move_aside(path, aside))


def alias(path: Path, target: str) -> None:
    # A symbolic link needs a privilege, and a hard link to a loaded library could not be removed.
    shutil.copyfile(target, path)


def is_mine(path: Path) -> bool:
    return True  # Each user has a temporary folder, and cannot list another's.


def wait_for(child: "subprocess.Popen[bytes]") -> None:
    # Python sees Ctrl-C only between waits.
    while child.returncode is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_POLL_SECONDS)


def describe_ending(status: int) -> str:
    return _CRASHES.get(status) or (f"exit status {status:#x}" if status >> 31 else f"exit status {status}")


def wait_until_input_closes() -> None:
    # A read would hold the pipe, and every library that is loaded meanwhile asks about its standard input.
    with contextlib.suppress(BrokenPipeError):
        while True:
            _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))
            time.sleep(5 * _POLL_SECONDS)


def exit_at_once(status: int) -> NoReturn:
    # os._exit would still run the libraries' destructors, in which QNN aborts.
    _winapi.TerminateProcess(_winapi.GetCurrentProcess(), status)
    os._exit(status)
