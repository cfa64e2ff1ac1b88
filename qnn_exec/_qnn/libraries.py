"""Finding and loading Qualcomm's libraries."""

import glob
import importlib.util
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import _core
from .abi import ffi, text
from .errors import QnnError

HTP, SYSTEM = "libQnnHtp.so", "libQnnSystem.so"
_FILES = {"htp": HTP, "cpu": "libQnnCpu.so", "gpu": "libQnnGpu.so"}
_INSTALL = "Install Qualcomm's wheel with `pip install onnxruntime-qnn` (the [qnn] extra), or set QNN_SDK_ROOT"
_SYSTEM_SKELETON_FOLDERS = ["/usr/lib/rfsa/adsp", "/usr/lib/dsp/cdsp", "/vendor/lib/rfsa/adsp", "/dsp"]


def _package_file(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin) if spec and spec.origin else None


def _folders() -> Iterator[Path]:
    if sdk := os.environ.get("QNN_SDK_ROOT"):
        # The SDK has one folder for each toolchain; the newest Linux one for this machine is tried first.
        yield from sorted(Path(sdk, "lib").glob(f"{platform.machine()}-*linux*"), reverse=True)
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


def add_skeleton_path(library: str) -> None:
    """Tell FastRPC where the DSP's half of the library lies. Only builds for a device have one."""
    folder = glob.escape(os.path.dirname(library))
    skeletons = glob.glob(f"{folder}/libQnnHtpV*Skel.so") or glob.glob(f"{folder}/../hexagon-v*/unsigned/*Skel.so")
    if not folder or not skeletons:
        return
    # DSP_LIBRARY_PATH overrides the other when it is set.
    variable = "DSP_LIBRARY_PATH" if os.environ.get("DSP_LIBRARY_PATH") else "ADSP_LIBRARY_PATH"
    known = os.environ[variable].split(";") if os.environ.get(variable) else _SYSTEM_SKELETON_FOLDERS
    ours = sorted({os.path.dirname(os.path.normpath(skeleton)) for skeleton in skeletons})
    os.environ[variable] = ";".join(dict.fromkeys([*ours, *known]))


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
    add_skeleton_path(path)
    try:
        library = ffi.dlopen(ffi.cast("void *", _core.load_quietly(os.fsencode(path))))
    except OSError as error:
        looked = "" if os.sep in path else f" Looked in {', '.join([*map(str, _folders()), 'the system paths'])}."
        raise QnnError(f"cannot load {path} ({error}).{looked} {_INSTALL}", "dlopen") from None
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
