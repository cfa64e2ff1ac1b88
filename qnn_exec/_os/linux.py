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
    """Safe from any thread, since the file's position plays no part."""
    return os.preadv(fd, [target], offset)


def private_memory(nbytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    # Faulting in small pages would take longer than a read into them.
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def put_in_place(written: Path, target: Path, mode: int) -> None:
    """Syncs a file and renames it. Whoever has the old target open goes on reading that."""
    written.chmod(mode)
    with written.open("rb") as file:
        os.fsync(file.fileno())
    written.replace(target)


def remove_open_file(path: Path, aside: Path) -> None:
    """Frees the name, and its folder, at once. `aside` is a folder on the same disk that will stay."""
    path.unlink()


def alias(path: Path, target: str) -> None:
    path.symlink_to(target)


def is_mine(path: Path) -> bool:
    return path.lstat().st_uid == os.geteuid()


def wait_for(child: "subprocess.Popen[bytes]") -> None:
    """Ctrl-C ends the wait."""
    child.wait()


def describe_ending(status: int) -> str:
    return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"


def wait_until_input_closes() -> None:
    os.read(0, 1)


def exit_at_once(status: int) -> NoReturn:
    os._exit(status)
