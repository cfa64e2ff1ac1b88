"""Runs only under `make test-older-qnn`, on the release whose wheel has the cpu backend."""

import pytest
from graphs import assert_close, noise, projector

import qnn_exec as qe


def test_compile_save_load_and_run(tmp_path):
    x, weights = noise(1, 64), noise(64, 32, seed=1)
    qe.compile(projector("main", weights), backend="cpu").save(tmp_path / "cpu.bin")
    with qe.load(tmp_path / "cpu.bin", "cpu") as context:
        assert_close(context.graph().run({"x": x})["y"], x @ weights, 1e-5)
        with pytest.warns(RuntimeWarning, match="no performance modes"):
            context.set_performance("burst")
    with pytest.raises(ValueError, match="another backend"):
        qe.load(tmp_path / "cpu.bin", "htp")
