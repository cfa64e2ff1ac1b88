"""The compiler's worker, kept running between jobs: starting it takes twenty times as long as a small model does."""

import contextlib
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

from qnn_exec._compiler import jobs, worker


@contextlib.contextmanager
def warm_compiler(without_row=lambda: ""):
    """A crash is still reported as one, and the next job gets a new worker.

    `without_row` names a row of the table of faults to leave out of the next job.
    """
    running = []

    def run_worker(folder):
        if not running:
            command = [sys.executable, __file__]
            running.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        (folder / jobs.OUTPUT).touch()
        print(json.dumps([str(folder), without_row()]), file=running[0].stdin, flush=True)
        return 0 if running[0].stdout.readline() else stop() or 1

    def stop():
        with running.pop() as process:
            process.kill()
        return process.returncode

    try:
        with mock.patch.object(jobs, "_run_worker", run_worker):
            yield
    finally:
        if running:
            stop()


def _serve():
    from qnn_exec._compiler.onnx import convert, faults

    replies, nowhere = os.fdopen(os.dup(1), "w"), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    sessions, real = [], convert.onnxruntime.InferenceSession

    def keeping_qnn_started(*arguments, **options):
        session = real(*arguments, **options)
        if not sessions and len(session.get_providers()) > 1:
            sessions.append(session)
        return session

    convert.onnxruntime.InferenceSession = keeping_qnn_started
    worker._end_with_parent = worker.system.exit_at_once = lambda *_: None
    table = faults.TABLE
    for line in sys.stdin:
        *sys.argv[1:], left_out = json.loads(line)
        faults.TABLE = [row for row in table if row.name != left_out]
        worker.logger.handlers.clear()
        try:
            worker.main()
        except Exception:
            (Path(sys.argv[1]) / jobs.OUTPUT).write_text(traceback.format_exc())
        print(file=replies, flush=True)


if __name__ == "__main__":
    _serve()
