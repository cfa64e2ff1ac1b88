"""Finding and loading Qualcomm's libraries."""

import contextlib
import glob
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import _core
from .._os import qualcomm
from . import fastrpc
from .abi import ffi, text
from .compatibility import release_of
from .errors import QnnError

HTP, SYSTEM = qualcomm.library_file("QnnHtp"), qualcomm.library_file("QnnSystem")
PREPARE = qualcomm.library_file("QnnHtpPrepare")  # a device's compiler
_FILES = {"htp": HTP, "cpu": qualcomm.library_file("QnnCpu"), "gpu": qualcomm.library_file("QnnGpu")}
_INSTALL = "Install Qualcomm's wheel with `pip install onnxruntime-qnn` (the [qnn] extra), or set QNN_SDK_ROOT"


def _package_file(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin) if spec and spec.origin else None


def _folders() -> Iterator[Path]:
    if sdk := os.environ.get("QNN_SDK_ROOT"):
        yield from qualcomm.sdk_folders(sdk)
        yield from (Path(sdk, "lib"), Path(sdk))
    if wheel := _package_file("onnxruntime_qnn"):
        yield from qualcomm.wheel_folders(wheel.parent)


def find(file: str, beside: str = "") -> str:
    """Return a library's path, or its bare name for the system loader to try."""
    if os.path.dirname(beside) and (neighbour := Path(beside).with_name(file)).is_file():
        return str(neighbour.resolve())
    paths = (folder / file for folder in _folders())
    return next((str(path.resolve()) for path in paths if path.is_file() and qualcomm.suits(path)), file)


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
    if os.path.dirname(name):
        raise FileNotFoundError(f"there is no backend library at {name}")
    if qualcomm.SUFFIX not in name:
        raise ValueError(f"unknown backend {name!r}: choose htp, sim, cpu or gpu, or give a library's path")
    return find(name)


def is_emulator(htp_backend: str) -> bool:
    return qualcomm.is_emulator(find(HTP) if htp_backend == find_backend("sim") else htp_backend)


def stub_file(htp: int | None = None) -> str:
    """Return the name of the library that calls this version of the NPU, or a pattern for any version."""
    return qualcomm.library_file(f"QnnHtpV{htp or '*'}Stub")


def prepare_fastrpc(library: str) -> None:
    """Put the skeletons on the DSP's search path, and open FastRPC for the stubs. Only a device's build has either."""
    if not (folder := glob.escape(os.path.dirname(library))):
        return
    skeletons = glob.glob(f"{folder}/libQnnHtpV*Skel.so") or glob.glob(f"{folder}/../hexagon-v*/unsigned/*Skel.so")
    if skeletons:
        fastrpc.put_first_on_path(sorted({os.path.dirname(os.path.normpath(skeleton)) for skeleton in skeletons}))
    if os.path.basename(library) == HTP and glob.glob(f"{folder}/{stub_file()}"):
        with contextlib.suppress(OSError):  # QNN says so if it needs a stub, and `doctor` says why.
            qualcomm.open_fastrpc()


def advice_for(error: str) -> str:
    """Say what to install, given what the loader could not find."""
    return next((advice for word, advice in qualcomm.PACKAGES.items() if word in error), _INSTALL)


def converter_mismatch(version: str) -> str:
    """Say what to do if onnxruntime-qnn's converter is too new for this release of QNN, or else nothing.

    Its `skip_qnn_version_check` is no cure: option structs move between releases, and would be misread in silence.
    """
    from onnxruntime_qnn.build_and_package_info import qnn_version

    if release_of(version) >= release_of(qnn_version):
        return ""
    return (
        f"The converter was built for QNN {qnn_version}, and this backend is the older {version}: "
        "unset QNN_SDK_ROOT, or install the onnxruntime-qnn that has that release"
    )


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
        if not os.path.dirname(path) and not qualcomm.loader_may_search():
            raise OSError("there is no build of it for this machine")
        library = ffi.dlopen(ffi.cast("void *", _core.load_quietly(os.fsencode(path))))
    except OSError as error:
        looked = (
            "" if os.path.dirname(path) else f" Looked in {', '.join([*map(str, _folders()), 'the system paths'])}."
        )
        raise QnnError(f"cannot load {path} ({error}).{looked} {advice_for(str(error))}", "dlopen") from None
    if wrap := _function(library, "qnn_sim_wrap"):
        wrapped = find(HTP)
        load(wrapped)
        if problem := text(wrap(os.fsencode(wrapped))):
            raise QnnError(f"sim cannot wrap {wrapped}: {problem}", "dlopen")
    return library


def interface(path: str, kind: str, entry: str) -> Any:
    """Load a library, and return its first function table."""
    providers = _function(load(path), entry)
    tables, count = ffi.new(f"{kind} ***"), ffi.new("uint32_t *")
    if not providers or providers(tables, count) or not count[0]:
        raise QnnError(f"{path} is not a QNN library of the right kind: it offers no {entry}", entry)
    return tables[0][0]
