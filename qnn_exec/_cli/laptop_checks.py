"""`doctor`'s checks on Windows: the NPU's driver, and the files that it loads. `board_checks.py` has Linux's."""

import ctypes
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import sharedmem as sm
from sharedmem import runtime

from .._os import windows_qualcomm as qualcomm
from .._qnn import fastrpc, libraries, socs
from .findings import CheckFailed, Finding, run_check

assert sys.platform == "win32"

_DRIVER_ADVICE = "on a Snapdragon, install or update the Hexagon NPU driver, from Windows Update or the laptop's maker"
_WHEEL_ADVICE = "install or upgrade onnxruntime-qnn, or put the skeleton's folder on ADSP_LIBRARY_PATH"
PROVIDER_ADVICE = {"rpcmem": f"{_DRIVER_ADVICE}; a host needs none", "section": "free memory, or enlarge the page file"}
SESSION_ADVICE = "fix the failures above; Device Manager shows whether the NPU started, under Neural processors"
REGISTRATION_ADVICE = "on a Snapdragon, get rpcmem working"
MAPPABLE = "the memory of rpcmem"


def is_mappable(buffer: sm.Buffer) -> bool:
    lease = runtime.lease_of(buffer.tensor(1, "uint8").numpy(), "a buffer")
    return lease is not None and lease.fd_is_opaque


def machine() -> str:
    processor = "ARM64" if qualcomm.is_device() else "x64"
    return f"Windows {processor} (this Python is {sysconfig.get_platform()})"


def other_limits() -> str:
    return ""


def _driver() -> str:
    files = runtime.fastrpc_libraries()
    if found := next(filter(os.path.isfile, files), None):
        return os.path.dirname(found)
    raise CheckFailed(f"the driver has no {files[0]}")


def _stub(backend_path: str, htp: int | None) -> str:
    if not (stubs := sorted(Path(backend_path).parent.glob(libraries.stub_file(htp)))):
        raise CheckFailed(f"no {libraries.stub_file(htp)} beside {backend_path}", "upgrade onnxruntime-qnn")
    try:
        ctypes.CDLL(str(stubs[0]))
    except OSError:
        raise CheckFailed(f"cannot load {stubs[0]}, or a library that it needs") from None
    return f"opened {stubs[0]}"


def _skeleton(htp: int | None) -> Path:
    name = f"libQnnHtpV{htp or '*'}Skel.so"
    for folder in fastrpc.listed_folders():
        if found := sorted(Path(folder).glob(name)):
            return found[-1]
    raise CheckFailed(f"no {name} on FastRPC's path")


def _catalog(htp: int | None) -> str:
    """Find the skeleton's signed catalog, without which the driver does not load it."""
    skeleton = _skeleton(htp)
    catalog = skeleton.with_name(skeleton.name.lower().removesuffix("skel.so") + ".cat")
    if not catalog.is_file():
        raise CheckFailed(f"no {catalog.name} beside {skeleton}")
    return str(catalog)


def system_findings() -> Iterator[Finding]:
    yield from ()  # Qualcomm's libraries need only what Python brings.


def access_findings() -> Iterator[Finding]:
    yield run_check("NPU driver", _driver, f"{_DRIVER_ADVICE}; a host has none")


def dsp_findings(backend_path: str, soc: int | None) -> Iterator[Finding]:
    """Check what a call to the DSP needs, in the order in which the first call reaches it."""
    htp = known.htp if (known := socs.find(soc or 0)) else None
    yield run_check("FastRPC", qualcomm.open_fastrpc, _DRIVER_ADVICE, required=True)
    yield run_check("stub", lambda: _stub(backend_path, htp), _DRIVER_ADVICE, required=True)
    yield run_check("skeleton", lambda: str(_skeleton(htp)), _WHEEL_ADVICE)
    yield run_check("catalog", lambda: _catalog(htp), "keep each skeleton with the .cat file that came with it")
