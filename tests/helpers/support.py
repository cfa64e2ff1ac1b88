import contextlib
import ctypes
import mmap
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

HELPERS = Path(__file__).parent
TESTS = HELPERS.parent
PROJECT = TESTS.parent
SAMPLES = TESTS / "samples"
MIB = 1 << 20
IS_WINDOWS = sys.platform == "win32"
HOST_PROVIDER = "section" if IS_WINDOWS else "memfd"
if IS_WINDOWS:
    import _winapi


def without_wines_noise(text):
    """onnxruntime says this when it is imported under a Wine that has no display."""
    return text.replace("Failed to create DXGI factory.\n", "") if IS_WINDOWS else text


def run(*command, env=None, status=0, timeout=600, **options):
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        **options,
    )
    assert result.returncode == status, f"status {result.returncode}\n{result.stdout}\n{result.stderr}"
    result.stderr = without_wines_noise(result.stderr)
    return result


def python(code, *arguments, **options):
    """Run code in a new interpreter that has os, sys, np, sm and raises, and can import from tests/helpers."""
    prelude = f"import os, sys; sys.path.insert(0, {str(HELPERS)!r}); "
    prelude += "import numpy as np, sharedmem as sm; from support import raises"
    return run(sys.executable, "-c", f"{prelude}\n{textwrap.dedent(code)}", *arguments, **options)


def raises(kind, function, *arguments, **keywords):
    """The message of the expected error. For child processes, where pytest is slow to import."""
    try:
        function(*arguments, **keywords)
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind} from {function}")


def compile_c(output, *arguments):
    run(
        "gcc", "-std=c11", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter", "-o", output, *arguments
    )
    return output


def prebuilt(name):
    """A DLL from tests/native. platforms/windows.sh builds them, since Windows comes with no compiler."""
    return Path(os.environ["WINDOWS_TEST_LIBRARIES"], f"{name}.dll")


def stand_in_rpcmem(folder, *defines):
    if IS_WINDOWS:
        return prebuilt(defines[0].removeprefix("-D").lower() if defines else "libcdsprpc")
    return compile_c(folder / "libcdsprpc.so", "-shared", "-fPIC", *defines, TESTS / "native" / "faulty_rpcmem.c")


def sparse_file(path, start, nbytes, end=b""):
    """`start`, zeros up to `nbytes`, and `end`. On Windows, `truncate` would write every zero."""
    with path.open("wb") as file:
        file.write(start)
        file.seek(nbytes - 1)
        file.write(b"\0" + end)
    return path


def address(array):
    return array.__array_interface__["data"][0]


def mapped_again(fd, offset, nbytes):
    """These bytes, read through a mapping that the system makes for us."""
    if not IS_WINDOWS:
        with mmap.mmap(fd, offset + nbytes) as mapping:
            return mapping[offset:]
    with _view_of_section(fd) as start:
        return ctypes.string_at(start + offset, nbytes)


@contextlib.contextmanager
def _view_of_section(handle):
    start = _winapi.MapViewOfFile(handle, _winapi.FILE_MAP_WRITE, 0, 0, 0)
    yield start
    ctypes.windll.kernel32.UnmapViewOfFile(ctypes.c_void_p(start))


def memfd(data, flags=None):
    """On Windows, a section's handle."""
    if IS_WINDOWS:
        name = os.urandom(16).hex()
        handle = _winapi.CreateFileMapping(_winapi.INVALID_HANDLE_VALUE, 0, _winapi.PAGE_READWRITE, 0, len(data), name)
        with _view_of_section(handle) as start:
            ctypes.memmove(start, data, len(data))
        return handle
    fd = os.memfd_create("test", os.MFD_CLOEXEC if flags is None else flags)
    os.write(fd, data)
    return fd


# A profile's verdict on a graph whose inputs and outputs were not copied, whatever it moves inside the NPU.
IN_PLACE = re.compile("no copies of the graph's|read and wrote its tensors in place")
