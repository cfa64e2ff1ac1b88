"""`doctor`'s checks of a model's file. They read it, but neither compile it nor load it on the backend."""

import importlib.util
import os
from collections.abc import Iterable, Iterator, Sequence

import psutil

from sharedmem._text import format_size

from .._compiler.request import Request
from .._formats import table
from .._log import listed
from .._model.binary_info import BinaryInfo
from .._model.plan import CpuPart, GraphPlan, Model
from .._qnn import backends, compatibility, costs, libraries, socs
from .._qnn.compatibility import Mismatch, Npu
from .._qnn.system import read_info
from .._storage.blob import Blob
from .._storage.kinds import Kind, kind_of
from .findings import CheckFailed, Finding, run_check

# About what one session on the DSP can map.
_MOST_MAPPED = 3500 << 20
_SMALLER = "free memory, quantize the model, or load one of its graphs with InitContext(method_name=...)"


def converter(backend: str) -> str:
    """Check that onnxruntime-qnn can convert ONNX models for a backend, as far as their versions tell."""
    for package in ("onnxruntime", "onnxruntime_qnn"):
        if importlib.util.find_spec(package) is None:
            raise CheckFailed(f"there is no {package}, so only models that are compiled already can load")
    if advice := libraries.converter_mismatch(backends.get(backend).version):
        raise CheckFailed("it is newer than the backend, and may refuse to start", advice, is_certain=False)
    return "suits this release of QNN"


def _raise_worst(mismatches: Iterable[Mismatch | None]) -> None:
    if worst := max(filter(None, mismatches), key=lambda mismatch: mismatch.is_certain, default=None):
        raise CheckFailed(*worst)


def _check_room(nbytes: int, purpose: str) -> str:
    available = psutil.virtual_memory().available
    detail = f"{format_size(nbytes)} {purpose}, and {format_size(available)} is available here"
    if nbytes > available:
        raise CheckFailed(detail, _SMALLER)
    return detail


class _ModelChecks:
    """`_read` fills in what the other checks use."""

    def __init__(self, path: str, request: Request) -> None:
        self._path, self._request = path, request
        self._kind = Kind.FOREIGN
        self._npu: Npu | None = None  # None on a host's emulator, which runs a binary for any SoC.
        self._model: Model | None = None
        self._infos: Sequence[BinaryInfo] = ()
        self._plans: Sequence[GraphPlan] = ()

    def _read(self) -> str:
        file, request = Blob.open(self._path), self._request
        self._kind, self._npu = kind_of(file), request.backend.own_npu()
        if request.soc is not None and (soc := socs.number_of(request.soc)) != (self._npu and self._npu.soc):
            self._npu = Npu(soc, socs.vtcm_mb(soc))
        self._model = model = table.open_ready(file, request)
        if model is None:
            if self._kind is not Kind.ONNX:  # To describe that is to convert it.
                table.describe(file, request)
            return f"{file.label}: {self._kind.value}, not compiled for this SoC"
        _check_room(max((binary.nbytes for binary in model.binaries), default=0), "to read it")
        self._infos = [read_info(binary, request.backend.path) for binary in model.binaries]
        self._plans = model.plans(self._infos)
        if usable := [plan for plan in self._plans if not plan.problem(self._infos)]:
            for plan in usable:
                plan.check(self._infos)
        elif self._plans:
            raise CheckFailed(self._plans[0].problem(self._infos))
        return f"{file.label}: {self._kind.value}, with the graphs {listed([plan.name for plan in usable])}"

    def _soc(self) -> str:
        assert self._model is not None
        backend = self._request.backend
        if any(info.backend_id != backend.api.backend_id for info in self._infos):
            raise CheckFailed(f"it was compiled for another backend than {backend.name}", "choose that with --backend")
        names = ", ".join(dict.fromkeys(socs.name_of(info.soc) for info in self._infos if info.soc))
        detail = f"compiled for the {names}" if names else "it names none"
        if self._npu:
            _raise_worst(compatibility.soc_mismatch(info, self._npu) for info in self._infos)
            return detail
        for binary, info in zip(self._model.binaries, self._infos, strict=True):
            backend.loadable(binary, info)
        return detail + ", and this host emulates any; --soc asks about a device" * backend.is_emulated

    def _vtcm(self) -> str:
        size, npu = max(map(compatibility.most_vtcm_mb, self._infos), default=0), self._npu
        if not size:
            return "it names no size"
        if npu is None:
            return f"{size} MB"
        if npu.vtcm_mb is None:
            unknown = f"it asks for {size} MB, and we do not know how much the {socs.name_of(npu.soc)} has"
            raise CheckFailed(unknown, "run this on the device", is_certain=False)
        _raise_worst(compatibility.vtcm_mismatch(info, npu) for info in self._infos)
        return f"{size} of {npu.vtcm_mb} MB"

    def _release(self) -> str:
        _raise_worst(compatibility.release_mismatch(info, self._request.backend.version) for info in self._infos)
        return f"compiled by {', '.join(dict.fromkeys(info.build_id for info in self._infos)) or 'none'}"

    def _memory(self) -> str:
        assert self._model is not None
        # Every binary stays in memory until all of them are loaded.
        stored = sum(binary.nbytes for binary in self._model.binaries)
        if (held := costs.memory_of(self._plans, self._infos)) is None:
            return _check_room(2 * stored, "to load it, judging by its size")
        detail = f"{format_size(held)} once loaded, " + _check_room(held + stored, "while it loads")
        if self._npu and held > _MOST_MAPPED:
            raise CheckFailed(f"{detail}, but a session on the DSP maps only about 3.5 GB", _SMALLER, is_certain=False)
        return detail

    def _cpu_parts(self) -> str:
        if not (count := sum(isinstance(part, CpuPart) for plan in self._plans for part in plan.parts)):
            return "none"
        if importlib.util.find_spec("onnxruntime") is None:
            raise CheckFailed(f"it has {count}, and there is no onnxruntime to run them", "pip install onnxruntime")
        return f"{count}, for onnxruntime"

    def _compiler(self) -> str:
        backend = self._request.backend
        if self._kind is Kind.ONNX:
            converter(backend.path)
        if backend.is_htp and not backend.is_emulated:
            library = libraries.find(libraries.PREPARE, beside=backend.path)
            if os.path.dirname(backend.path) and not os.path.dirname(library):
                raise CheckFailed(f"there is no {library} beside {backend.path}", "install all of onnxruntime-qnn")
        advice = "`qnn-exec compile` it first, and ask about the result"
        raise CheckFailed("only compiling it can tell whether it fits", advice, is_certain=False)

    def findings(self) -> Iterator[Finding]:
        yield (read := run_check("model", self._read, "", required=True))
        if read.ok and self._model is None:
            yield run_check("model's compile", self._compiler, "install the [qnn] extra", required=True)
        elif read.ok:
            for name, check in (
                ("SoC", self._soc),
                ("VTCM", self._vtcm),
                ("QNN", self._release),
                ("memory", self._memory),
                ("CPU parts", self._cpu_parts),
            ):
                yield run_check(f"model's {name}", check, "", required=True)


def findings(path: str, request: Request) -> list[Finding]:
    return list(_ModelChecks(path, request).findings())
