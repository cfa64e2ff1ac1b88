"""Runs QNN's compiler in a process of its own.

It may abort on an odd graph, cannot be interrupted, keeps the SoC as global state and prints to standard
output. In a child, none of that reaches the user's process.
"""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._log import logger
from .._model import program_file
from .._model.builder import Definition
from .._os import system
from .._qnn.errors import QnnError
from .._storage.blob import Blob
from . import scratch
from .options import CompileOptions

JOB, PROGRAM, STAGE, OUTPUT, RESULT, BINARY = "job.json", "program", "stage", "output", "result.json", "model.bin"
INPUTS = "inputs"
CRASHED = "QNN's compiler crashed"
PASSED_ON = (ValueError, MemoryError, OSError, ImportError)

_QUIET_SECONDS = 1.0
_POLL_SECONDS = 0.02


def _wait(worker: "subprocess.Popen[bytes]", stage_file: Path) -> None:
    start, shown = time.monotonic(), ""
    if not (sys.stderr and sys.stderr.isatty()):
        system.wait_for(worker)
    try:
        while worker.poll() is None:
            time.sleep(_POLL_SECONDS)
            elapsed = time.monotonic() - start
            stage = stage_file.read_text("utf-8", "replace")
            line = f"compiling, {elapsed:.0f} s: {stage}"[: shutil.get_terminal_size().columns - 1]
            if elapsed >= _QUIET_SECONDS and line != shown:
                print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
                shown = line
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _run_worker(folder: Path) -> int:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SHAREDMEM_")}
    # The worker must find this very package, and the same dependencies, however they were put on the path.
    environment["PYTHONPATH"] = os.pathsep.join([*filter(None, map(str, sys.path)), str(Path(__file__).parents[2])])
    command = [sys.executable, "-P", "-m", "qnn_exec._compiler.worker", str(folder)]
    with (
        (folder / OUTPUT).open("wb") as output,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            creationflags=system.CHILD_FLAGS,
        ) as worker,
    ):
        try:
            _wait(worker, folder / STAGE)
        finally:
            worker.kill()
    return worker.returncode


def _copy_in(files: Mapping[str, Blob], folder: Path) -> None:
    """The worker gets copies, so that it compiles the very bytes that the cache's key covers."""
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as copy:
            copy.writelines(file.chunks())
        if Blob.open(folder / name).signature != file.signature:
            raise OSError(f"{file.label} was written to while it was being compiled: compile it again")


def make(*arguments: Any, **details: Any) -> Blob:
    """`run`, for a task that writes a binary."""
    binary: Blob = run(*arguments, **details)
    return binary


def run(
    task: str,
    backend: str,
    options: CompileOptions,
    graphs: Sequence[Definition] = (),
    files: Mapping[str, Blob] | None = None,
    **details: Any,
) -> Any:
    """The task's result: a `Blob` if it wrote a binary. The worker finds `files` under INPUTS."""
    with scratch.folder() as folder:
        job = {"task": task, "backend": backend, "options": dataclasses.asdict(options), **details}
        (folder / JOB).write_text(json.dumps(job))
        (folder / STAGE).write_text("starting")
        if graphs:
            program_file.write(graphs, folder / PROGRAM)
        _copy_in(files or {}, folder / INPUTS)
        status = _run_worker(folder)

        printed = [line for line in (folder / OUTPUT).read_text("utf-8", "replace").splitlines() if line.strip()]
        for line in printed:
            logger.debug("%s", line)
        if status or not (folder / RESULT).exists():
            ending = system.describe_ending(status)
            stage = (folder / STAGE).read_text("utf-8", "replace")
            raise QnnError("\n  ".join([f"{CRASHED} ({ending}) at: {stage}", *printed[-4:]]), task, 0, printed)
        result = json.loads((folder / RESULT).read_text())
        for level, line in result["log"]:
            logger.log(level, "%s", line)
        if "error" in result:
            raise {kind.__name__: kind for kind in (QnnError, *PASSED_ON)}[result["error"]](*result["arguments"])
        return scratch.take(folder / BINARY, "the compiled model") if (folder / BINARY).exists() else result["value"]
