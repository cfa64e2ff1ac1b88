"""Where the compile cache is, and who holds its locks."""

import os
import sys
from pathlib import Path

import pytest
from child import run_child
from graphs import adder
from support import HELPERS, IS_WINDOWS, run

import qnn_exec as qe
from qnn_exec._storage import cache


def test_the_cache_is_where_earlier_releases_put_it(monkeypatch, tmp_path):
    monkeypatch.delenv("QNN_EXEC_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache.folder() == Path(os.environ["LOCALAPPDATA"] if IS_WINDOWS else Path.home() / ".cache", "qnn-exec")
    if not IS_WINDOWS:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        assert cache.folder() == tmp_path / "qnn-exec"


@pytest.mark.needs("posix files")
def test_a_user_without_a_home_folder_compiles_without_the_cache(monkeypatch, caplog):
    for name in ("QNN_EXEC_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert qe.compile(adder()).graph_names == ["main"] and "unless QNN_EXEC_CACHE is set" in caplog.text


@pytest.mark.needs("fork")
def test_a_forked_child_does_not_keep_its_dead_parents_lock(tmp_path):
    environment = {"QNN_EXEC_CACHE": tmp_path / "cache", "TMPDIR": tmp_path}
    assert run(sys.executable, HELPERS / "forks_in_mid_work.py", "cache_lock", env=environment).stdout == "free\n"


def test_loading_imports_only_the_libraries_that_it_needs(adder_file, tmp_path):
    def child(binary, program):
        optional = {"filelock", "tqdm", "yaml", "onnx", "onnx_ir", "safetensors"}
        qe.load(binary).graph().bind().run()
        assert not optional & set(sys.modules)
        qe.load(program)
        assert "filelock" not in sys.modules  # A cache hit takes no lock.

    qe.Program(adder()).save(tmp_path / "program")
    qe.load(tmp_path / "program")
    run_child(child, adder_file, tmp_path / "program")
