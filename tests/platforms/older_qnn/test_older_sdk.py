"""Runs only under `make test-older-qnn`, with QNN_SDK_ROOT naming a release that is older than the wheel's."""

import json
import sys

import pytest
from graphs import adder, assert_close, noise
from onnx_models import parsed
from support import run

import qnn_exec as qe

RELU = parsed("g (float[4] x) => (float[4] y) { y = Relu(x) }").SerializeToString()
CAUSE = r"cannot start .*libQnnHtp.so: \w.*older v2\.47.*unset QNN_SDK_ROOT"


def test_onnx_models_name_the_real_cause():
    with pytest.raises(qe.QnnError, match=CAUSE):
        qe.compile_onnx(RELU)
    with pytest.warns(RuntimeWarning, match=f"runs on onnxruntime's CPU provider.*{CAUSE}"):
        assert_close(qe.InferenceSession(RELU).run(None, {"x": noise(4)})[0], noise(4).clip(0))


def test_doctor_foresees_it_and_the_refusal_of_a_newer_binary(tmp_path):
    qe.Program(adder()).save(tmp_path / "m.qnnp")
    command = [sys.executable, "-m", "qnn_exec"]
    run(*command, "compile", "m.qnnp", "-o", "m.bin", cwd=tmp_path, env={"QNN_SDK_ROOT": ""})
    report = json.loads(run(*command, "doctor", "m.bin", "--json", cwd=tmp_path, status=1).stdout)
    advice = {check["check"]: check["advice"] for check in report["checks"]}
    assert "unset QNN_SDK_ROOT" in advice["ONNX converter"] and "upgrade" in advice["model's QNN"]
    with pytest.raises(qe.QnnError, match=r"newer than this v2\.47"):
        qe.load(tmp_path / "m.bin")
