"""Files and processes on Linux."""

import contextlib
import mmap
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

assert sys.platform != "win32"

CHILD_FLAGS = 0

# An opener for FileIO, whose file others may write to, replace or remove.
open_shared = None


def read_at(fd: int, target: memoryview, offset: int) -> int:
    """Read at an offset, and return the count. It does not use the file's position, so any thread may call it."""
    return os.preadv(fd, [target], offset)


def private_memory(nbytes: int) -> mmap.mmap:
    """Allocate anonymous memory to read a large file into."""
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    # Faulting in small pages would take longer than a read into them.
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def put_in_place(written: Path, target: Path, mode: int) -> None:
    """Sync a file and rename it over `target`. Whoever has the old target open goes on reading that."""
    written.chmod(mode)
    with written.open("rb") as file:
        os.fsync(file.fileno())
    written.replace(target)


def remove_open_file(path: Path, aside: Path) -> None:
    """Unlink a file that is open, so that its folder can be removed. Windows moves it to the folder `aside`."""
    path.unlink()


def alias(path: Path, target: str) -> None:
    """Make the library `target` loadable as `path`."""
    path.symlink_to(target)


def is_mine(path: Path) -> bool:
    """Whether the current user owns this path."""
    return path.lstat().st_uid == os.geteuid()


def wait_for(child: "subprocess.Popen[bytes]") -> None:
    """Wait for a child process, in a way that Ctrl-C interrupts."""
    child.wait()


def describe_ending(status: int) -> str:
    return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"


def wait_until_input_closes() -> None:
    os.read(0, 1)


def exit_at_once(status: int) -> NoReturn:
    os._exit(status)
