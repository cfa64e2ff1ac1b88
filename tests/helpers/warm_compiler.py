"""The compiler's worker, kept running between jobs: starting it takes twenty times as long as a small model does."""

import contextlib
import gc
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from qnn_exec._compiler import jobs, worker


@contextlib.contextmanager
def warm_compiler(without_rule=lambda: "", keeps_small_parts=False):
    """A crash is still reported as one, and the next job gets a new worker.

    `without_rule` names a rule to leave out of the next job, or all those for an op, as "any for Gather".
    With `keeps_small_parts`, no NPU part joins the CPU's.
    """
    running = []

    def run_worker(folder, copy_inputs):
        copy_inputs()
        if not running:
            command = [sys.executable, __file__]
            running.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        (folder / jobs.OUTPUT).touch()
        print(json.dumps([str(folder), without_rule(), keeps_small_parts]), file=running[0].stdin, flush=True)
        return int(reply) if (reply := running[0].stdout.readline()) else stop() or 1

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


def _serve(replies):
    import onnxruntime

    from qnn_exec._onnx import rules, work

    sessions, real = [], onnxruntime.InferenceSession

    def keeping_qnn_started(*arguments, **options):
        session = real(*arguments, **options)
        if not sessions and len(session.get_providers()) > 1:
            sessions.append(session)
        return session

    onnxruntime.InferenceSession = keeping_qnn_started
    gc.set_threshold(worker._OBJECTS_BETWEEN_COLLECTIONS)
    every_rule, worth_a_call = rules.RULES, work._WORTH_A_CALL
    for line in sys.stdin:
        folder, left_out, keeps_small_parts = json.loads(line)
        work._WORTH_A_CALL = 0 if keeps_small_parts else worth_a_call
        rules.RULES = [
            rule for rule in every_rule if left_out not in (rule.name, *(f"any for {op}" for op in rule.ops.split()))
        ]
        Path(folder, jobs.OUTCOME).write_bytes(worker.work(Path(folder)))
        print(0, file=replies, flush=True)


def _serve_in_forks():
    """Replace a worker that crashes by a fork, which has its modules already."""
    for module in ("onnxruntime", "qnn_exec._compiler.onnx_job"):
        importlib.import_module(module)
    replies, nowhere = os.fdopen(os.dup(1), "w"), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    while hasattr(os, "fork") and (child := os.fork()):
        if not (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])):
            return
        print(status, file=replies, flush=True)
    _serve(replies)


if __name__ == "__main__":
    _serve_in_forks()
