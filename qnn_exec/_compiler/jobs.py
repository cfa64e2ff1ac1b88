"""Runs QNN's compiler in a process of its own.

It may abort on an odd graph, cannot be interrupted, keeps the SoC as global state and prints to standard
output. In a child, none of that reaches the user's process.
"""

import abc
import contextlib
import dataclasses
import os
import pickle
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Generic, TypeVar

from .._log import logger
from .._model.options import CompileOptions
from .._os import system
from .._qnn import backends
from .._qnn.errors import QnnError
from .._storage.blob import Blob
from . import scratch
from .context_writer import ContextWriter

Result = TypeVar("Result")

JOB, STAGE, OUTPUT, OUTCOME, RESULT = "job", "stage", "output", "outcome", "result"
INPUTS, COPIED = "inputs", "inputs-copied"

_KILLED = -9  # SIGKILL, as an exit status
_QUIET_SECONDS = 1.0
_POLL_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class JobFolder:
    """The folder through which the caller and the worker talk."""

    path: Path

    def input(self, name: str) -> Path:
        """Return the worker's copy of a file that the caller gave under this name."""
        return self.path / INPUTS / name

    def report(self, stage: str) -> None:
        """Say what the worker is doing, for the progress line and for the message of a crash."""
        (self.path / STAGE).write_text(stage, "utf-8")

    @property
    def stage(self) -> str:
        return (self.path / STAGE).read_text("utf-8", "replace")


@dataclasses.dataclass(frozen=True)
class Job(abc.ABC, Generic[Result]):
    """Work for the worker process. It and its result travel as pickles."""

    backend_path: str
    soc: int
    options: CompileOptions

    @abc.abstractmethod
    def run(self, folder: JobFolder) -> Result:
        """Do the work, in the worker."""

    def new_context(self) -> ContextWriter:
        return ContextWriter(backends.get(self.backend_path), self.soc, self.options)


@dataclasses.dataclass
class Outcome(Generic[Result]):
    """What the worker leaves behind: its result or else its error, and what it logged."""

    result: Result | Exception
    log: list[tuple[int, str]]
    traceback: str = ""


class CompilerCrash(QnnError):
    """The worker died. `stage` is the last thing that it reported."""

    stage = ""
    was_killed = False


class WorkerTraceback(Exception):
    """Where in the worker an error arose. It is that error's cause."""


def _wait_with_progress(worker: "subprocess.Popen[bytes]", folder: JobFolder) -> None:
    from tqdm import tqdm

    class Progress(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # It would leave a thread behind.

    Progress.set_lock(threading.RLock())  # Its own lock would fix multiprocessing's start method.
    columns, rows = shutil.get_terminal_size()  # tqdm would show nothing on a terminal that gives no size.
    form = "compiling, {elapsed}: {desc}"
    with Progress(
        bar_format=form, ncols=columns - 1, nrows=rows, delay=_QUIET_SECONDS, leave=False, miniters=0
    ) as line:
        while worker.poll() is None:
            line.set_description_str(folder.stage, refresh=False)
            line.update(0)
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(_POLL_SECONDS)


def _run_worker(folder: Path, copy_inputs: Callable[[], None]) -> int:
    """Run the worker, and return its exit status. It makes its imports while its inputs are copied."""
    # The caller's budget and debug mode are not meant for the worker, but a board's libcdsprpc is.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SHAREDMEM_") or name == "SHAREDMEM_LIBCDSPRPC"
    }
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
            copy_inputs()
            if sys.stderr and sys.stderr.isatty():
                _wait_with_progress(worker, JobFolder(folder))
            system.wait_for(worker)
        finally:
            worker.kill()
    return worker.returncode


def _copy_in(files: Mapping[str, Blob], folder: JobFolder) -> None:
    """Give the worker copies, so that it compiles the very bytes that the cache's key covers."""
    for name, file in files.items():
        (path := folder.input(name)).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as copy:
            copy.writelines(file.chunks())
        if Blob.open(path).signature != file.signature:
            raise OSError(f"{file.label} was written to while it was being compiled: compile it again")
    (folder.path / COPIED).touch()


@contextlib.contextmanager
def _finished(job: Job[Result], files: Mapping[str, Blob]) -> Iterator[Result]:
    """Yield a job's result while its folder still exists."""
    with scratch.folder() as path:
        folder = JobFolder(path)
        folder.report("starting")
        with (path / JOB).open("wb") as file:
            pickle.dump(job, file, pickle.HIGHEST_PROTOCOL)
        status = _run_worker(path, lambda: _copy_in(files, folder))

        printed = [line for line in (path / OUTPUT).read_text("utf-8", "replace").splitlines() if line.strip()]
        for line in printed:
            logger.debug("%s", line)
        if status or not (path / OUTCOME).exists():
            message = f"QNN's compiler crashed ({system.describe_ending(status)}) at: {folder.stage}"
            crash = CompilerCrash("\n  ".join([message, *printed[-4:]]), "compile", 0, printed)
            crash.stage, crash.was_killed = folder.stage, status == _KILLED
            raise crash
        outcome: Outcome[Result] = pickle.loads((path / OUTCOME).read_bytes())
        for level, line in outcome.log:
            logger.log(level, "%s", line)
        if isinstance(outcome.result, Exception):
            raise outcome.result from WorkerTraceback(f"in the compiler's process\n{outcome.traceback}")
        yield outcome.result


def run(job: Job[Result], files: Mapping[str, Blob]) -> Result:
    """Run a job in a new worker, which gets copies of `files`, and return its result."""
    with _finished(job, files) as result:
        return result


def compile(job: Job[Path], files: Mapping[str, Blob]) -> Blob:
    """Run a job that writes a file, and return that file."""
    with _finished(job, files) as path:
        return scratch.take(path, "the compiled model")
