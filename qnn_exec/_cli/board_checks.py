"""What `doctor` asks of a board's system: the libraries that QNN links to, and the files that the DSP loads."""

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from .._qnn import fastrpc, libraries, socs
from .findings import Finding, Lack, examine

_DSP_PACKAGE = (
    "install your board's DSP files: on Debian, hexagon-dsp-binaries (non-free-firmware), "
    "or just its hexagon-dsp-binaries-VENDOR-BOARD"
)


def _glibc() -> str:
    name, version = platform.libc_ver()
    if not libraries.has_recent_glibc():
        raise Lack(f"{name} {version}".strip() or "not glibc")
    return version


def _system_library(file: str) -> str:
    ctypes.CDLL(file)
    return file


def _fastrpc_library() -> str:
    opened = fastrpc.open_library()
    return opened if opened == fastrpc.LINK_NAME else f"{opened}, offered to the stubs as {fastrpc.LINK_NAME}"


def _stub(backend_path: str, htp: int | None) -> str:
    stubs = sorted(Path(backend_path).parent.glob(f"libQnnHtpV{htp or '*'}Stub.so"))
    path = str(stubs[0]) if stubs else f"libQnnHtpV{htp or 68}Stub.so"
    try:
        ctypes.CDLL(path, os.RTLD_NOW)
    except OSError as error:
        raise Lack(error, libraries.advice_for(str(error))) from None
    return f"opened {path}"


def _dsp_file(name: str) -> str:
    if path := fastrpc.find_dsp_file(name):
        return str(path)
    board = fastrpc.board_name()
    raise Lack(f"no {name} on FastRPC's path" + (f" for {board!r}" if board else ""))


def system_findings() -> Iterator[Finding]:
    advice = "Qualcomm's wheel needs glibc 2.34 (libc6), as in Debian 12 or Ubuntu 22.04; or set QNN_SDK_ROOT"
    yield examine("glibc", _glibc, advice)
    for file in ("libstdc++.so.6", "libatomic.so.1"):
        yield examine(file.partition(".")[0], functools.partial(_system_library, file), libraries.advice_for(file))


def dsp_findings(backend_path: str, soc: int | None) -> Iterator[Finding]:
    """In the order in which a first call reaches them."""
    known = socs.find(soc or 0)
    htp = known.htp if known else None
    yield examine("FastRPC", _fastrpc_library, libraries.advice_for(fastrpc.LINK_NAME), required=True)
    yield examine("stub", lambda: _stub(backend_path, htp), "", required=True)
    # Images differ in where they keep these, so only the DSP itself can fail the board for them.
    if htp:
        advice = "install onnxruntime-qnn, or put the skeleton's folder on ADSP_LIBRARY_PATH"
        yield examine("skeleton", lambda: _dsp_file(f"libQnnHtpV{htp}Skel.so"), advice)
    shell = "fastrpc_shell_3" if fastrpc.wants_signed_domain() else "fastrpc_shell_unsigned_3"
    for check, name in (("DSP shell", shell), ("DSP libc++", "libc++.so.1"), ("DSP libc++abi", "libc++abi.so.1")):
        yield examine(check, functools.partial(_dsp_file, name), _DSP_PACKAGE)
