"""`qnn-exec doctor`: checks that this machine can run models."""

import argparse
import contextlib
import functools
import importlib.metadata
import os
import platform
import sys
from collections.abc import Iterator

import numpy as np

import qnn_exec as qe
import sharedmem as sm
from sharedmem._diagnostics import PROVIDERS, probe_provider
from sharedmem._text import columns, format_size, printable

from .._compiler.request import Request
from .._os import qualcomm
from .._qnn import backends, libraries, socs
from .._storage import cache
from . import common, model_checks
from .findings import CheckFailed, Finding, run_check

if sys.platform == "win32":
    from . import laptop_checks as checks
else:
    from . import board_checks as checks

_INSTALL = "pip install onnxruntime-qnn onnx onnx-ir (the [qnn] extra)"
# Around the pool's alignment and a page, where a wrong offset would show.
_SELFTEST_OFFSETS = (0, 256, 4096, 4096 + 256, 1 << 20)
_SELFTEST_WIDTH = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help="also say whether this file can load here")
    parser.add_argument("--soc", help="judge MODEL's SoC and VTCM by this SoC, and not by this machine's")
    parser.add_argument("--selftest", action="store_true", help="also allocate, register, run and check the numbers")
    common.add_backend_argument(parser, None)
    common.add_json_argument(parser)


def _provider(name: str) -> str:
    probe_provider(name)
    return "allocates"


def _memory() -> str:
    stats = sm.stats()
    return f"from {stats.provider}, up to {format_size(stats.limit)}{checks.other_limits()}"


def _backend_library(name: str) -> str:
    try:
        backend = backends.get(name)
    except qe.QnnError as error:
        if error.call == "dlopen":
            raise CheckFailed(error, libraries.advice_for(str(error))) from None
        raise CheckFailed(
            error, "QNN loads but does not start: use a Snapdragon, and a release that knows it"
        ) from None
    return f"QNN {backend.version} at {backend.path}"


def _system_library(backend: str) -> str:
    path = libraries.find(libraries.SYSTEM, beside=libraries.find_backend(backend))
    try:
        libraries.load(path)
    except qe.QnnError as error:
        raise CheckFailed(error, libraries.advice_for(str(error))) from None
    return path


def _registration(name: str) -> str:
    if not backends.get(name).takes_handles:
        raise CheckFailed(f"{name} takes no memory handles here")
    if not checks.is_mappable(sm.Buffer(1)) and not backends.get(name).is_emulated:
        raise CheckFailed(f"the memory comes from {sm.stats().provider}, and an NPU maps only {checks.MAPPABLE}")
    return f"{name} takes memory handles"


def _own_soc() -> str:
    if not (number := backends.get("htp").own_soc()):
        raise CheckFailed("no Snapdragon NPU found")
    if not (soc := socs.find(number)):
        return f"number {number}, which this release knows nothing about"
    models = "float and quantized models" if soc.runs_floats else "quantized models only"
    return f"{soc.names[0]} (number {number}): HTP v{soc.htp}, {models}"


def _dsp_session(name: str) -> str:
    backends.get(name).device(0)
    return "opened"


def _board_findings(name: str) -> Iterator[Finding]:
    path, soc = name, None
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # The backend's own line has said why.
        path = libraries.find_backend(name)
        if not (backend := backends.get(name)).is_htp:
            return
        soc = backend.own_soc()
    yield from checks.dsp_findings(path, soc)
    yield run_check("DSP session", lambda: _dsp_session(name), checks.SESSION_ADVICE, required=True)


def _cache_folder() -> str:
    folder = cache.folder()
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise CheckFailed(f"cannot write to {folder}")
    return str(folder)


def _selftest(arguments: argparse.Namespace) -> str:
    backend, shape = common.backend_of(arguments), (_SELFTEST_WIDTH,)
    # Quantized, because some SoCs run nothing else.
    builder, whole_numbers = qe.GraphBuilder(), qe.Quantization(1.0)
    x = builder.input("x", shape, "uint8", whole_numbers)
    builder.output(builder.op("ElementWiseAdd", [x, x], shape, name="y", quantization=whole_numbers))
    random, size = np.random.default_rng(0), _SELFTEST_OFFSETS[-1] + x.spec.nbytes
    sources, results = sm.Buffer(size, shareable=True), sm.Buffer(size, shareable=True)
    with qe.compile([builder], backend=backend.path, cache=False) as context, sm.profile() as profile:
        for offset in _SELFTEST_OFFSETS:
            x_array, y_array = (buffer.tensor(shape, "uint8", offset).numpy() for buffer in (sources, results))
            step = context.graph().bind({"x": x_array}, {"y": y_array})
            # The second round would show a stale cache in the CPU or the NPU.
            for _ in range(2):
                x_array[...] = random.integers(1, 128, shape)
                step.run()
                if not np.allclose(y_array, 2.0 * x_array, atol=1):
                    raise CheckFailed(f"wrong numbers at offset {offset} on {backend.name}")
    if profile.copies:
        raise CheckFailed(
            f"the numbers are right on {backend.name}, but nothing was registered: {profile.copies[0].reason}"
        )
    return (
        f"right numbers at offsets {list(_SELFTEST_OFFSETS)} of {sm.stats().provider} memory, on {backend.description}"
    )


def _findings(arguments: argparse.Namespace) -> Iterator[Finding]:
    name = arguments.backend or "htp"
    yield Finding("python", True, f"{platform.python_version()} on {checks.machine()}", "", False)
    if is_board := qualcomm.is_device():
        yield from checks.system_findings()
    for package in ("qnn-sharedmem", "numpy", "onnxruntime-qnn", "onnx", "onnx-ir"):
        yield run_check(package, functools.partial(importlib.metadata.version, package), _INSTALL)
    for provider in PROVIDERS:
        yield run_check(
            f"provider {provider}", functools.partial(_provider, provider), checks.PROVIDER_ADVICE[provider]
        )
    yield run_check("shared memory", _memory, "check SHAREDMEM_PROVIDER and SHAREDMEM_LIMIT", required=True)
    yield from checks.access_findings()
    yield run_check(
        f"backend {name}", lambda: _backend_library(name), f"{_INSTALL}, or set QNN_SDK_ROOT", required=True
    )
    yield run_check(
        libraries.SYSTEM.partition(".")[0], lambda: _system_library(name), "put it beside the backend", required=True
    )
    if is_board:
        yield from _board_findings(name)
    advice = f"on a host, use the sim backend to follow a device's path; {checks.REGISTRATION_ADVICE}"
    yield run_check("registration", lambda: _registration(name), advice)
    yield run_check("SoC", _own_soc, f"pass soc= when compiling for a device; the default is {socs.HOST_DEFAULT}")
    yield run_check("ONNX converter", lambda: model_checks.converter(name), _INSTALL)
    yield run_check("compile cache", _cache_folder, "set QNN_EXEC_CACHE to a writable folder")
    if arguments.selftest:
        advice = "fix the failures above; `qnn-exec -v doctor --selftest` shows QNN's log"
        yield run_check("selftest", lambda: _selftest(arguments), advice, required=True)


def doctor(arguments: argparse.Namespace) -> int:
    """Check providers, libraries, permissions, the SoC and perhaps a model, and say what to do about each failure."""
    if arguments.soc is not None and arguments.model is None:
        raise ValueError("--soc needs a MODEL to judge")
    findings, rows, of_model = list(_findings(arguments)), [], []
    if arguments.model is not None:
        of_model = model_checks.findings(arguments.model, Request(arguments.backend or "htp", soc=arguments.soc))
        findings += of_model
    for finding in findings:
        rows.append(["ok" if finding.ok else "FAIL" if finding.required else "no", finding.check, finding.detail])
        if finding.advice:
            rows.append(["", "", f"-> {finding.advice}"])
    is_usable = all(finding.ok for finding in findings if finding.required)
    report, lines = {"ok": is_usable, "checks": [finding._asdict() for finding in findings]}, [*columns(rows)]
    if of_model:
        verdict = "cannot load" if not is_usable else "can load" if all(each.ok for each in of_model) else "may load"
        report["verdict"] = verdict
        where = f"on the {arguments.soc}, given this machine's QNN and memory" if arguments.soc else "here"
        lines += ["", printable(f"{arguments.model} {verdict} {where}.")]
    common.show(arguments, report, lines)
    return 0 if is_usable else 1
