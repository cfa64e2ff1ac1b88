"""Windows: memory is a section object, whose handle stands where Linux has an fd, or comes from the NPU's driver."""

import ctypes
import dataclasses
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

assert sys.platform == "win32"

import _winapi  # noqa: E402
import winreg  # noqa: E402

PROVIDERS = ("rpcmem", "section")
HOST_PROVIDER_CALL = "CreateFileMapping"
NOT_ADOPTABLE = "is not the handle of a section object, and Windows has no dma-buf or memfd to adopt"

_UNSUPPORTED = {
    "sockets": "Windows cannot pass memory over a socket: send shareable objects through multiprocessing instead",
    "torch allocator": (
        "torch's allocator cannot be hooked on Windows: "
        "write results into shared tensors with out=sm.Tensor(...).torch()"
    ),
    "cameras": "sm.Camera needs Linux's V4L2: on Windows, capture with OpenCV or PyAV, and wrap that in an sm.Frame",
    "gstreamer": "GStreamer's buffers can be viewed only on Linux: on Windows, decode with PyAV",
    "dma_heap": "Windows has no dma-buf heap",
    "memfd": "Windows has no memfd: the provider for a host is called section",
}
# The NPU's driver, and the one that held FastRPC before there was such a driver.
_DRIVER_SERVICES = ("qcnspmcdm", "qcadsprpc")


def register_at_fork(**callbacks: Callable[[], object]) -> None:
    """Do nothing, since Windows has no fork."""


close_handle = _winapi.CloseHandle


def require(feature: str) -> None:
    if feature in _UNSUPPORTED:
        raise NotImplementedError(_UNSUPPORTED[feature])


def _driver_folder(service: str) -> str | None:
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"SYSTEM\CurrentControlSet\Services\{service}") as key:
            image = str(winreg.QueryValueEx(key, "ImagePath")[0])
    except FileNotFoundError:
        return None
    image = winreg.ExpandEnvironmentStrings(image).strip('"').removeprefix("\\??\\")
    if image.lower().startswith("\\systemroot\\"):
        image = image[len("\\systemroot\\") :]
    # A driver's path is the kernel's, to which a relative one starts at the system's folder.
    return os.path.dirname(os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), image))


def fastrpc_libraries() -> list[str]:
    """Return the path of the library beside the driver in use. The driver store also holds older ones."""
    folders = [folder for service in _DRIVER_SERVICES if (folder := _driver_folder(service))]
    if not folders:
        raise FileNotFoundError(f"no NPU driver is installed: there is no service {' or '.join(_DRIVER_SERVICES)}")
    return [os.path.join(folder, "libcdsprpc.dll") for folder in folders]


def load_for_good(file: str) -> Any:
    try:
        return ctypes.CDLL(file)  # ctypes never unloads a library.
    except OSError as error:
        raise OSError(f"cannot load {file}, or a library that it needs ({error.strerror or 'not found'})") from None


class _MemoryStatus(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("physical", ctypes.c_uint64 * 2),
        ("commit_limit", ctypes.c_uint64),
        ("commit_left", ctypes.c_uint64),
        ("virtual", ctypes.c_uint64 * 3),
    )


def available_memory() -> int:
    import psutil

    return psutil.virtual_memory().available


def headrooms() -> Iterator[int]:
    """Yield what this process can still commit. A section is charged in full when it is made."""
    status = _MemoryStatus(ctypes.sizeof(_MemoryStatus))
    if ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status)):
        yield status.commit_left


@dataclasses.dataclass
class _InheritedHandle:
    handle: int

    def detach(self) -> int:
        return self.handle


def inherit(fd: int) -> Any:
    from multiprocessing import context

    starting: Any = context.get_spawning_popen()
    return _InheritedHandle(starting.duplicate_for_child(fd))


def watch_pipe(writer: Any) -> Callable[[], bool]:
    # A writer cannot ask, but flushing a pipe waits until it has been read.
    flush, handle = ctypes.windll.kernel32.FlushFileBuffers, ctypes.c_void_p(writer.fileno())
    flushing = threading.Thread(target=flush, args=(handle,), daemon=True)
    flushing.start()
    return flushing.is_alive
