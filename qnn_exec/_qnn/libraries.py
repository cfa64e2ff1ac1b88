"""Finding and loading Qualcomm's libraries."""

import contextlib
import glob
import importlib.util
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import _core
from . import fastrpc
from .abi import ffi, text
from .errors import QnnError

HTP, SYSTEM = "libQnnHtp.so", "libQnnSystem.so"
_FILES = {"htp": HTP, "cpu": "libQnnCpu.so", "gpu": "libQnnGpu.so"}
_INSTALL = "Install Qualcomm's wheel with `pip install onnxruntime-qnn` (the [qnn] extra), or set QNN_SDK_ROOT"
# By a word of the loader's complaint.
_PACKAGES = {
    "libatomic.so": "Install libatomic (Debian's libatomic1)",
    "libcdsprpc.so": "Install FastRPC's library (Debian's libfastrpc1, in trixie-backports/contrib)",
    "GLIBCXX_": "Install a newer libstdc++ (Debian's libstdc++6)",
    "GLIBC_": "Use a system with a newer glibc (libc6), or an SDK build for this one through QNN_SDK_ROOT",
    "libstdc++.so": "Install libstdc++ (Debian's libstdc++6)",
}
# The wheel, like the SDK's other builds by this compiler, needs this glibc.
_RECENT_GCC, _RECENT_GLIBC = (11,), (2, 34)


def _package_file(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin) if spec and spec.origin else None


def _numbers_in(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def has_recent_glibc() -> bool:
    name, version = platform.libc_ver()
    return name == "glibc" and _numbers_in(version) >= _RECENT_GLIBC


def _toolchain_folders(sdk: str) -> list[Path]:
    """The SDK's Linux builds for this machine: the newest first, but those too new for this system last."""

    def preference(folder: Path) -> tuple[bool, tuple[int, ...], str]:
        gcc = _numbers_in(folder.name.partition("gcc")[2])
        return gcc < _RECENT_GCC or has_recent_glibc(), gcc, folder.name

    folders = Path(sdk, "lib").glob(f"{platform.machine()}-*")
    return sorted((f for f in folders if re.search("linux|ubuntu", f.name)), key=preference, reverse=True)


def _folders() -> Iterator[Path]:
    if sdk := os.environ.get("QNN_SDK_ROOT"):
        yield from _toolchain_folders(sdk)
        yield from (Path(sdk, "lib"), Path(sdk))
    if wheel := _package_file("onnxruntime_qnn"):
        yield wheel.parent


def find(file: str, beside: str = "") -> str:
    """The library's path, or its bare name for the system loader to try."""
    folders = [Path(beside).parent] if os.sep in beside else []
    return next(
        (str((folder / file).resolve()) for folder in [*folders, *_folders()] if (folder / file).is_file()), file
    )


def find_relay() -> str:
    return str(_package_file("qnn_exec._relay"))


def find_backend(backend: str | os.PathLike[str]) -> str:
    name = os.fspath(backend)
    if name.lower() == "sim":
        return str(_package_file("qnn_exec._sim"))
    if name.lower() in _FILES:
        return find(_FILES[name.lower()])
    if os.path.isfile(name):
        return os.path.realpath(name)
    if os.sep in name:
        raise FileNotFoundError(f"there is no backend library at {name}")
    if ".so" not in name:
        raise ValueError(f"unknown backend {name!r}: choose htp, sim, cpu or gpu, or give a library's path")
    return find(name)


def prepare_fastrpc(library: str) -> None:
    """Only builds for a device have stubs, which call FastRPC, and skeletons, which it loads on the DSP."""
    if not (folder := glob.escape(os.path.dirname(library))):
        return
    skeletons = glob.glob(f"{folder}/libQnnHtpV*Skel.so") or glob.glob(f"{folder}/../hexagon-v*/unsigned/*Skel.so")
    if skeletons:
        fastrpc.put_first_on_path(sorted({os.path.dirname(os.path.normpath(skeleton)) for skeleton in skeletons}))
    if os.path.basename(library) == HTP and glob.glob(f"{folder}/libQnnHtpV*Stub.so"):
        with contextlib.suppress(OSError):  # QNN says so if it needs a stub, and `doctor` says why.
            fastrpc.open_library()


def advice_for(complaint: str) -> str:
    """What to install, given what the loader could not find."""
    return next((advice for word, advice in _PACKAGES.items() if word in complaint), _INSTALL)


def refuse_if_forked() -> None:
    if not _core.claim_qnn():
        raise RuntimeError(
            "QNN was started before this process was forked, and cannot be used in the child: "
            "start the process with 'spawn', or fork before loading any model"
        )


def _function(library: Any, name: str) -> Any:
    try:
        return getattr(library, name)
    except ffi.error:
        return None


def load(path: str) -> Any:
    refuse_if_forked()
    prepare_fastrpc(path)
    try:
        library = ffi.dlopen(ffi.cast("void *", _core.load_quietly(os.fsencode(path))))
    except OSError as error:
        looked = "" if os.sep in path else f" Looked in {', '.join([*map(str, _folders()), 'the system paths'])}."
        raise QnnError(f"cannot load {path} ({error}).{looked} {advice_for(str(error))}", "dlopen") from None
    if wrap := _function(library, "qnn_sim_wrap"):
        wrapped = find(HTP)
        load(wrapped)
        if problem := text(wrap(os.fsencode(wrapped))):
            raise QnnError(f"sim cannot wrap {wrapped}: {problem}", "dlopen")
    return library


def interface(path: str, kind: str, entry: str) -> Any:
    """The library's first function table."""
    providers = _function(load(path), entry)
    tables, count = ffi.new(f"{kind} ***"), ffi.new("uint32_t *")
    if not providers or providers(tables, count) or not count[0]:
        raise QnnError(f"{path} is not a QNN library of the right kind: it offers no {entry}", entry)
    return tables[0][0]
