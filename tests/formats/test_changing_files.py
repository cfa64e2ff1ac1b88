"""Files that are overwritten, replaced or abandoned while they are in use."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from child import child_command, run_child
from graphs import adder, assert_close, noise, projector
from onnx_models import dense
from safetensors.numpy import save_file
from support import MIB, sparse_file

import qnn_exec as qe
from qnn_exec._compiler import compilation, jobs
from qnn_exec._onnx import rules

WIDTH = 1024


def bytes_read():
    counters = psutil.Process().io_counters()
    return counters.read_bytes if psutil.WINDOWS else counters.read_chars


@pytest.mark.parametrize("kind", ["binary", "program", "named data"])
@pytest.mark.needs("gcc")
def test_a_file_may_be_overwritten_during_a_load(kind, tmp_path):
    for seed in range(2):
        weights, path = noise(WIDTH, WIDTH, seed=seed) / 16, tmp_path / str(seed)
        if kind == "named data":
            save_file({"w": weights}, path)
        else:
            (qe.compile if kind == "binary" else qe.Program)(projector("main", weights)).save(path)

    def child(kind):
        x, named = noise(1, WIDTH), qe.Program(projector("main", (WIDTH, WIDTH)))
        right = [x @ noise(WIDTH, WIDTH, seed=seed) / 16 for seed in range(2)]

        def load():
            if kind == "named data":
                return qe.load(named, init=qe.InitContext(named_data="model"))
            return qe.load("model")

        shutil.copy("0", "model")
        copying = "for i in $(seq 3000); do cp 0 model; sleep 0.0$((i % 4))3; cp 1 model; done"
        writer, loaded, refused = subprocess.Popen(["sh", "-c", copying]), 0, 0
        try:
            while (loaded < 5 or refused < 25) and writer.poll() is None:
                try:
                    context = load()
                except (OSError, ValueError):
                    refused += 1
                    continue
                y = context.graph().run({"x": x})["y"]
                assert any(np.allclose(y, expected, atol=0.05) for expected in right)
                loaded += 1
        finally:
            writer.kill()
        assert loaded and refused

    run_child(child, kind, cwd=tmp_path)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("moment", [(jobs.system, "wait_for"), (jobs, "compile")])
def test_the_key_covers_the_bytes_that_are_compiled(tmp_path, monkeypatch, in_place, moment):
    monkeypatch.setenv("QNN_EXEC_CACHE", str(tmp_path / "cache"))
    weights, x, path = noise(16, 8), noise(2, 16), tmp_path / "m.onnx"
    original, other = (dense(path, w, batch=2).read_bytes() for w in (weights, -weights))
    path.write_bytes(original)

    proceed = getattr(*moment)

    def after_a_change(*arguments):
        times = path.stat()
        if not in_place:
            path.unlink()
        path.write_bytes(other)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        return proceed(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(*moment, after_a_change)
        try:
            qe.compile_onnx(path)
        except OSError as error:
            assert "written to" in str(error)
    path.write_bytes(original)
    assert_close(qe.compile_onnx(path).graph().run({"in/x:0": x})["out/y:0"], (x @ weights).clip(0))


def test_another_release_of_this_library_compiles_again(tmp_path, monkeypatch):
    monkeypatch.setenv("QNN_EXEC_CACHE", str(tmp_path))
    for version in ("1", "1", "2"):
        monkeypatch.setattr("sharedmem.__version__", version)
        qe.compile(adder())
    assert len(list(tmp_path.glob("*.qnncache"))) == 2


def test_a_corrected_rule_compiles_again(tmp_path, monkeypatch):
    assert Path(rules.__file__).parents[1] in compilation._SOURCES
    monkeypatch.setenv("QNN_EXEC_CACHE", str(tmp_path / "cache"))
    (copy := tmp_path / "source" / "rules").mkdir(parents=True)
    monkeypatch.setattr(compilation, "_SOURCES", [copy.parent])
    for rule in ("wrong", "wrong", "right"):
        (copy / "casts.py").write_text(rule)
        qe.compile(adder())
    assert len(list(tmp_path.glob("cache/*.qnncache"))) == 2


@pytest.mark.parametrize("kills_the_child_too", [False, True])
@pytest.mark.needs("signals")
def test_a_killed_compile_leaves_no_weights_behind(tmp_path, kills_the_child_too):
    def compile_large():
        qe.compile(projector("m", noise(2048, 2048)), cache=False)

    def compile_small():
        qe.compile(adder(), cache=False)

    victim = psutil.Popen(child_command(compile_large), env={**os.environ, "TMPDIR": str(tmp_path)})
    while not (workers := [child for child in victim.children() if "worker" in " ".join(child.cmdline())]):
        assert victim.poll() is None
        time.sleep(0.005)
    if kills_the_child_too:
        victim.suspend()
        workers[0].kill()
    victim.send_signal(signal.SIGKILL if kills_the_child_too else signal.SIGTERM)
    victim.wait()
    while workers[0].is_running() and workers[0].status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    assert bool(os.listdir(tmp_path)) == kills_the_child_too
    run_child(compile_small, env={"TMPDIR": tmp_path})
    assert os.listdir(tmp_path) == []


def test_a_compile_leaves_anothers_folder_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with jobs.scratch.folder() as folder:
        (folder / "weights").touch()
        qe.compile(adder(), cache=False)
        assert (folder / "weights").exists()


@pytest.mark.parametrize("start", [b"", b"junk", b"\x08\x09", b"\x08\x09\x3a\xf8\xff\xff\xff\x05", b'12345678{"'])
@pytest.mark.parametrize("name", ["junk.onnx", "junk.bin"])
def test_junk_is_refused_without_being_read(tmp_path, name, start):
    sparse_file(tmp_path / name, start, 1536 * MIB)
    with pytest.raises(ValueError, match="junk"):  # Also makes the imports that it needs.
        qe.compile_onnx(tmp_path / name)
    before = bytes_read()
    for open_it in (qe.load, qe.compile_onnx, qe.Program):
        with pytest.raises(ValueError, match="junk"):
            open_it(tmp_path / name)
    assert bytes_read() - before < 16 * MIB
