"""The compiler's process: `python -m qnn_exec._compiler.worker FOLDER`. `jobs.py` is the other side."""

import json
import logging
import shutil
import sys
import threading
from pathlib import Path
from typing import Any

from .._log import logger
from .._model import program_file
from .._os import system
from .._qnn import backends
from .._qnn.errors import QnnError
from .._storage.blob import Blob
from . import compose, dlc_compose, jobs
from .context_writer import ContextWriter
from .options import CompileOptions

_ATTEMPTS_TO_CLEAN_UP = 5


class _LogKeeper(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((record.levelno, record.getMessage()))


def _work(folder: Path, job: dict[str, Any]) -> Any:
    def report(stage: str) -> None:
        (folder / jobs.STAGE).write_text(stage, "utf-8")

    options = CompileOptions(**job["options"])
    backend = backends.get(job["backend"])
    if job["task"] in ("dlc", "list dlc"):
        context, path = ContextWriter(backend, options), folder / jobs.INPUTS / job["model"]
        if job["task"] == "list dlc":
            return dlc_compose.list_graphs(context, path, job["label"], report)
        dlc_compose.add_graphs(context, path, job["label"], report)
        return context.write(folder / jobs.BINARY, report)
    program = folder / jobs.PROGRAM
    graphs = program_file.read(Blob.open(program, "the program")) if program.exists() else []
    if job["task"] == "onnx":
        from .onnx.together import compile_models

        return compile_models(job["models"], graphs, backend, options, folder, report)
    if job["task"] == "check":
        return list(compose.verdicts(backend, graphs, options))
    context = ContextWriter(backend, options)
    compose.add_graphs(context, graphs, report)
    return context.write(folder / jobs.BINARY, report)


def _end_with_parent(folder: Path, ending: threading.Lock) -> None:
    system.wait_until_input_closes()
    ending.acquire()
    # The work goes on meanwhile, and may put a new file there.
    for _ in range(_ATTEMPTS_TO_CLEAN_UP):
        shutil.rmtree(folder, ignore_errors=True)
    system.exit_at_once(1)


def main() -> None:
    folder, keeper, ending = Path(sys.argv[1]), _LogKeeper(), threading.Lock()
    threading.Thread(target=_end_with_parent, args=(folder, ending), daemon=True).start()
    logger.addHandler(keeper)
    logger.setLevel(logging.DEBUG)
    result: dict[str, Any]
    try:
        result = {"value": _work(folder, json.loads((folder / jobs.JOB).read_text()))}
    except QnnError as error:
        result = {"error": "QnnError", "arguments": [str(error), error.call, error.code, error.log]}
    except jobs.PASSED_ON as error:
        kind = next(kind for kind in jobs.PASSED_ON if isinstance(error, kind))
        result = {"error": kind.__name__, "arguments": [str(error)]}
    finally:
        ending.acquire()  # A clean-up that has begun must not be cut short.
    (folder / jobs.RESULT).write_text(json.dumps({**result, "log": keeper.lines}))
    system.exit_at_once(0)  # Tearing the compiler down would only take time.


if __name__ == "__main__":
    main()
