"""Run as a script: forks while another thread is in the middle of the work that the argument names."""

import contextlib
import os
import signal
import sys
import threading

import filelock
import numpy as np
import onnx
from graphs import adder
from support import raises

import qnn_exec as qe
from qnn_exec._compiler import jobs
from qnn_exec._model import program_file
from qnn_exec._storage import blob, cache

HUNG_AFTER_SECONDS = 30


@contextlib.contextmanager
def paused_in(module, name, work):
    """Has a thread do `work`, and keeps it at its call of that function until the block ends."""
    original, reached, resume, results = getattr(module, name), threading.Event(), threading.Event(), []

    def pause(*arguments, **keywords):
        setattr(module, name, original)
        reached.set()
        resume.wait()
        return original(*arguments, **keywords)

    setattr(module, name, pause)
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    assert reached.wait(HUNG_AFTER_SECONDS)
    yield
    resume.set()
    thread.join()
    assert results, "the parent's work failed"


def in_child(work):
    if not (child := os.fork()):
        signal.alarm(HUNG_AFTER_SECONDS)
        work()
        sys.exit()  # With the exit handlers, which must leave the parent's files alone.
    assert os.waitpid(child, 0)[1] == 0


def session_shape():
    text = '<ir_version: 9, opset_import: ["" : 17]> g (float[N] x) => (float[N] y) { y = Relu(x) }'
    session = qe.InferenceSession(onnx.parser.parse_model(text).SerializeToString())

    def refused():
        for size in (2, 3):
            assert "forked" in raises(RuntimeError, session.run, None, {"x": np.ones(size, "float32")})

    with paused_in(jobs, "_run_worker", lambda: session.run(None, {"x": np.ones(2, "float32")})):
        in_child(refused)


def signatures():
    program, data = qe.Program(adder()), blob.Blob.of(b"bytes")
    with paused_in(program_file, "sign", lambda: program.signature), paused_in(blob, "sha256", lambda: data.signature):
        in_child(lambda: (program.signature, data.signature))


def cache_lock():
    """Dies in the middle of a compile, and leaves a child that prints once it has the cache's lock."""
    parent_is_alive, held_open = os.pipe()
    with paused_in(jobs, "_run_worker", lambda: qe.compile(adder())):
        if not os.fork():
            os.close(held_open)
            os.read(parent_is_alive, 1)
            (lock,) = cache.folder().glob("*.lock")
            with filelock.FileLock(lock, timeout=HUNG_AFTER_SECONDS):
                print("free", flush=True)
        os._exit(0)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
