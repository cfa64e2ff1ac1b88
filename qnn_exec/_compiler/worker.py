"""The compiler's process: `python -m qnn_exec._compiler.worker FOLDER`. `jobs.py` is the other side."""

import json
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any

from .. import _backend, _program_file
from .._errors import QnnError, logger
from . import compose, jobs
from .options import CompileOptions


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
    if job["task"] == "onnx":
        from .onnx_convert import convert

        return convert(Path(job["model"]), job["shapes"], job["backend"], options, folder, report)
    backend = _backend.get(job["backend"])
    graphs = _program_file.read(folder / jobs.PROGRAM, "the program")
    if job["task"] == "check":
        return list(compose.verdicts(backend, graphs, options))
    return compose.compile_graphs(backend, graphs, options, folder / jobs.BINARY, report)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    folder, keeper = Path(sys.argv[1]), _LogKeeper()
    threading.Thread(target=_end_with_parent, daemon=True).start()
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
    (folder / jobs.RESULT).write_text(json.dumps({**result, "log": keeper.lines}))
    os._exit(0)  # Tearing the compiler down would only take time.


if __name__ == "__main__":
    main()
