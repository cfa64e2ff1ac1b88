"""`doctor`'s checks on Linux: the libraries that QNN links to, and the files that the DSP loads."""

import ctypes
import functools
import glob
import os
import platform
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

from sharedmem._diagnostics import PROVIDER_HEAP_PATH, is_dma_buf

from .._os import linux_qualcomm as qualcomm
from .._qnn import fastrpc, libraries, socs
from .findings import CheckFailed, Finding, run_check

assert sys.platform != "win32"

_HEAP_ADVICE = "use a kernel with CONFIG_DMABUF_HEAPS_SYSTEM, and give your user access to the heap; a host needs none"
PROVIDER_ADVICE = {
    "rpcmem": "on a board, install libfastrpc1 or set SHAREDMEM_LIBCDSPRPC, and fix the heap; a host needs none",
    "dma_heap": _HEAP_ADVICE,
    "memfd": "allow memfd_create in this sandbox",
}
SESSION_ADVICE = "fix the failures above; `dmesg` shows whether the cDSP's firmware started"
REGISTRATION_ADVICE = "on a board, get rpcmem or dma_heap working"
MAPPABLE = "dma-bufs"
is_mappable = is_dma_buf
_DSP_PACKAGE = (
    "install your board's DSP files: on Debian, hexagon-dsp-binaries (non-free-firmware), "
    "or just its hexagon-dsp-binaries-VENDOR-BOARD"
)


def _glibc() -> str:
    name, version = platform.libc_ver()
    if not qualcomm.has_recent_glibc():
        raise CheckFailed(f"{name} {version}".strip() or "not glibc")
    return version


def _system_library(file: str) -> str:
    ctypes.CDLL(file)
    return file


def _fastrpc_library() -> str:
    opened = qualcomm.open_fastrpc()
    return opened if opened == qualcomm.LINK_NAME else f"{opened}, offered to the stubs as {qualcomm.LINK_NAME}"


def _stub(backend_path: str, htp: int | None) -> str:
    stubs = sorted(Path(backend_path).parent.glob(libraries.stub_file(htp)))
    path = str(stubs[0]) if stubs else libraries.stub_file(htp or 68)
    try:
        ctypes.CDLL(path, os.RTLD_NOW)
    except OSError as error:
        raise CheckFailed(error, libraries.advice_for(str(error))) from None
    return f"opened {path}"


def _dsp_file(name: str) -> str:
    # A shell starts the DSP's process, and is looked for before the path is.
    listed = [] if name.startswith("fastrpc_shell") else fastrpc.listed_folders()
    folders = [*listed, *map(str, qualcomm.board_folders()), *qualcomm.DSP_FOLDERS, "/usr/lib/dsp", "/vendor/dsp"]
    places = (Path(folder, inner, name) for folder in folders for inner in ("cdsp", ""))
    if path := next(filter(os.path.isfile, places), None):
        return str(path)
    board = qualcomm.board_name()
    raise CheckFailed(f"no {name} on FastRPC's path" + (f" for {board!r}" if board else ""))


def _device_node(pattern: str, access: int) -> str:
    nodes = sorted(glob.glob(pattern))
    if usable := [node for node in nodes if os.access(node, access)]:
        return ", ".join(usable)
    raise CheckFailed(f"no permission for {', '.join(nodes)}" if nodes else f"no {pattern}")


def machine() -> str:
    return f"{platform.system()} {platform.machine()}"


def other_limits() -> str:
    return f" and {resource.getrlimit(resource.RLIMIT_NOFILE)[0]} fds"


def access_findings() -> Iterator[Finding]:
    yield run_check("dma-buf heap", lambda: _device_node(PROVIDER_HEAP_PATH, os.R_OK), _HEAP_ADVICE)
    advice = "on a board, start the cDSP and join the node's group (fastrpc, from fastrpc-support); a host has none"
    yield run_check("DSP device", lambda: _device_node("/dev/*[pt]rpc*", os.R_OK), advice)


def system_findings() -> Iterator[Finding]:
    advice = "Qualcomm's wheel needs glibc 2.34 (libc6), as in Debian 12 or Ubuntu 22.04; or set QNN_SDK_ROOT"
    yield run_check("glibc", _glibc, advice)
    for file in ("libstdc++.so.6", "libatomic.so.1"):
        yield run_check(file.partition(".")[0], functools.partial(_system_library, file), libraries.advice_for(file))


def dsp_findings(backend_path: str, soc: int | None) -> Iterator[Finding]:
    """Check what a call to the DSP needs, in the order in which the first call reaches it."""
    known = socs.find(soc or 0)
    htp = known.htp if known else None
    yield run_check("FastRPC", _fastrpc_library, libraries.advice_for(qualcomm.LINK_NAME), required=True)
    yield run_check("stub", lambda: _stub(backend_path, htp), "", required=True)
    # Images differ in where they keep these, so only the DSP itself can fail the board for them.
    if htp:
        advice = "install onnxruntime-qnn, or put the skeleton's folder on ADSP_LIBRARY_PATH"
        yield run_check("skeleton", lambda: _dsp_file(f"libQnnHtpV{htp}Skel.so"), advice)
    shell = "fastrpc_shell_3" if fastrpc.wants_signed_domain() else "fastrpc_shell_unsigned_3"
    for check, name in (("DSP shell", shell), ("DSP libc++", "libc++.so.1"), ("DSP libc++abi", "libc++abi.so.1")):
        yield run_check(check, functools.partial(_dsp_file, name), _DSP_PACKAGE)
