"""Qualcomm's libraries on Windows. `linux_qualcomm.py` says what each function is for.

There are three builds: for an ARM64 Python, for an x64 Python on a Snapdragon (ARM64EC), and the x64 emulator.
"""

import contextlib
import ctypes
import functools
import os
import struct
import sys
import sysconfig
from pathlib import Path

from sharedmem.runtime import fastrpc_libraries

assert sys.platform == "win32"

SUFFIX = ".dll"
DSP_FOLDERS: list[str] = []
# Windows does not say which dependency it missed, so its error message points to no package.
PACKAGES: dict[str, str] = {}

_X64, _ARM64 = 0x8664, 0xAA64
# An ARM64EC library calls itself x64. These sections, of thunks between the two, give it away.
_HYBRID_SECTIONS = (b".hexpthk", b".a64xrm")


def library_file(name: str) -> str:
    return f"{name}.dll"


@functools.cache
def is_device() -> bool:
    """Whether the processor is ARM64. Every other call tells an x64 Python on a Snapdragon that it is AMD64."""
    process, machine = ctypes.c_ushort(), ctypes.c_ushort()
    this_process = ctypes.c_void_p(-1)
    if not ctypes.WinDLL("kernel32").IsWow64Process2(this_process, ctypes.byref(process), ctypes.byref(machine)):
        raise OSError("Windows does not say which processor this is")
    return machine.value == _ARM64


def _is_arm64_python() -> bool:
    return sysconfig.get_platform() == "win-arm64"


def sdk_folders(sdk: str) -> list[Path]:
    builds = ["aarch64", "arm64x"] if _is_arm64_python() else ["arm64x"] if is_device() else ["x86_64"]
    return [Path(sdk, "lib", f"{build}-windows-msvc") for build in builds]


def wheel_folders(package: Path) -> list[Path]:
    if _is_arm64_python():
        return [package]
    # Older wheels have one build, at their root.
    return [package / "libs" / ("arm64ec" if is_device() else "amd64"), package]


def _is_plain_x64(path: str | Path) -> bool:
    with contextlib.suppress(OSError, struct.error), open(path, "rb") as file:
        headers = file.read(4096)
        (start,) = struct.unpack_from("<I", headers, 0x3C)
        machine, count, optional_nbytes = struct.unpack_from("<4xHH12xH", headers, start)
        sections = (struct.unpack_from("8s", headers, start + 24 + optional_nbytes + 40 * n)[0] for n in range(count))
        return machine == _X64 and not any(name.rstrip(b"\0") in _HYBRID_SECTIONS for name in sections)
    return False


def suits(library: Path) -> bool:
    return not (is_device() and _is_plain_x64(library))


def is_emulator(htp_library: str) -> bool:
    return not is_device() or _is_plain_x64(htp_library)


def loader_may_search() -> bool:
    # onnxruntime-qnn puts the emulator's folder on the loader's path when it takes the machine for an x64 one.
    return not is_device()


@functools.cache
def open_fastrpc() -> str:
    """Load FastRPC by its path, after which the stubs find it by its name."""
    failures = []
    for file in [chosen] if (chosen := os.environ.get("SHAREDMEM_LIBCDSPRPC")) else fastrpc_libraries():
        try:
            ctypes.CDLL(file)
            return file
        except OSError:
            failures.append(file)
    raise OSError(f"cannot load {' or '.join(failures)}")
