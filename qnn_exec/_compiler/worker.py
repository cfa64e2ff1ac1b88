"""The compiler's process: `python -m qnn_exec._compiler.worker FOLDER`. `jobs.py` is the other side."""

import gc
import logging
import pickle
import shutil
import sys
import threading
import time
import traceback
from pathlib import Path

from .._log import logger
from .._os import system
from .._qnn.errors import QnnError
from . import jobs

_ATTEMPTS_TO_CLEAN_UP = 5
_POLL_SECONDS = 0.005
# Imports and graphs make many objects that stay, and Python's default would walk them again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
# These say what is wrong with the input or the machine. Any other error is a bug of ours.
_EXPECTED = (ValueError, MemoryError, OSError, ImportError)


class _LogKeeper(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((record.levelno, record.getMessage()))


def _for_the_caller(error: Exception) -> Exception:
    """Return an error of a type that the caller can unpickle, and that the API documents."""
    if isinstance(error, QnnError):
        return QnnError(str(error), error.call, error.code, error.log)
    if kind := next((kind for kind in _EXPECTED if isinstance(error, kind)), None):
        return kind(str(error))
    return QnnError(f"a bug in qnn_exec ended the compile with {error!r}: please report it, with this traceback")


def _end_with_parent(folder: Path, ending: threading.Lock) -> None:
    system.wait_until_input_closes()
    ending.acquire()
    # The work goes on meanwhile, and may put a new file there.
    for _ in range(_ATTEMPTS_TO_CLEAN_UP):
        shutil.rmtree(folder, ignore_errors=True)
    system.exit_at_once(1)


def work(folder: Path) -> bytes:
    """Do the job in this folder, and return its pickled outcome."""
    logger.addHandler(keeper := _LogKeeper())
    logger.setLevel(logging.DEBUG)
    try:
        with (folder / jobs.JOB).open("rb") as file:
            job: jobs.Job[object] = pickle.load(file)
        while not (folder / jobs.COPIED).exists():
            time.sleep(_POLL_SECONDS)
        return pickle.dumps(jobs.Outcome(job.run(jobs.JobFolder(folder)), keeper.lines))
    except Exception as error:
        return pickle.dumps(jobs.Outcome(_for_the_caller(error), keeper.lines, traceback.format_exc()))
    finally:
        logger.removeHandler(keeper)


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    folder, ending = Path(sys.argv[1]), threading.Lock()
    threading.Thread(target=_end_with_parent, args=(folder, ending), daemon=True).start()
    outcome = work(folder)
    ending.acquire()  # A clean-up that has begun must not be cut short.
    (folder / jobs.OUTCOME).write_bytes(outcome)
    system.exit_at_once(0)  # Tearing the compiler down would only take time.


if __name__ == "__main__":
    main()
