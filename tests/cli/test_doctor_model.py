"""`qnn-exec doctor MODEL`, on real files and the real QNN. Only a board's answer about its NPU is made up."""

import json
import sys
import types

import psutil
import pytest
from graphs import adder, noise, projector
from onnx_models import parsed
from support import SAMPLES

import qnn_exec as qe
from qnn_exec._cli import main
from qnn_exec._compiler import jobs
from qnn_exec._qnn import backends
from qnn_exec._qnn.binary import LoadedBinary
from qnn_exec._qnn.compatibility import Npu
from qnn_exec._qnn.emulator import Emulator


@pytest.fixture
def doctor(capsys):
    """Return the verdict, and the detail and advice of each of the model's checks that did not pass."""

    def call(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(LoadedBinary, "load", lambda *_: pytest.fail("it loaded the model"))
            patch.setattr(jobs, "_run_worker", lambda *_: pytest.fail("it compiled the model"))
            status = main(["doctor", "--json", *map(str, arguments)])
        report = json.loads(capsys.readouterr().out)
        assert status == (report["verdict"] == "cannot load")
        failed = (check for check in report["checks"] if check["check"].startswith("model") and not check["ok"])
        return report["verdict"], {check["check"]: f"{check['detail']}: {check['advice']}" for check in failed}

    return call


@pytest.mark.parametrize(
    ("soc", "verdict", "checks"),
    [
        ("8 Gen 3", "can load", []),
        ("SM8750", "may load", ["SoC"]),
        ("QCS8275", "may load", ["SoC", "VTCM"]),
        ("X Elite", "cannot load", ["SoC"]),
        ("QCS6490", "cannot load", ["SoC", "VTCM"]),
    ],
)
def test_a_host_judges_for_a_device(doctor, adder_file, soc, verdict, checks):
    said, failed = doctor(adder_file, "--soc", soc)
    assert (said, list(failed)) == (verdict, [f"model's {check}" for check in checks])


def test_a_device_is_judged_by_what_it_reports(doctor, adder_file, monkeypatch):
    assert doctor(adder_file) == ("can load", {})
    monkeypatch.setattr(Emulator, "own_npu", lambda self: Npu(57, 2))
    verdict, failed = doctor(adder_file)
    assert verdict == "cannot load" and list(failed) == ["model's VTCM"] and "--vtcm-mb 2" in failed["model's VTCM"]


def test_a_binary_from_a_newer_release(doctor, adder_file, monkeypatch):
    monkeypatch.setattr(backends.get("htp"), "version", "v2.9.0")
    verdict, failed = doctor(adder_file)
    assert verdict == "cannot load" and "newer than this v2.9.0: upgrade" in failed["model's QNN"]


def test_the_memory_is_the_graphs_cost_and_the_file(doctor, tmp_path, monkeypatch):
    context = qe.compile(projector("main", noise(256, 256)))
    context.save(path := tmp_path / "m.bin")
    needed = context.graph().cost.memory_bytes + path.stat().st_size
    for available, verdict in ((needed, "can load"), (needed - 1, "cannot load")):
        monkeypatch.setattr(psutil, "virtual_memory", lambda n=available: types.SimpleNamespace(available=n))
        assert doctor(path)[0] == verdict


@pytest.mark.filterwarnings("ignore:no part of")
def test_cpu_parts_need_onnxruntime(doctor, tmp_path, monkeypatch):
    model = parsed("g (float[2,3,3] x) => (float[2] y) { y = Det(x) }")
    qe.compile_onnx(model, cpu_fallback=True).save(path := tmp_path / "m.onnx")
    (source := tmp_path / "source.onnx").write_bytes(model.SerializeToString())
    assert (doctor(path)[0], doctor(source)[0]) == ("can load", "may load")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in doctor(path)[1]["model's CPU parts"]
    assert doctor(source)[0] == "cannot load"


def test_other_files(doctor, adder_file, tmp_path, capsys):
    qe.Program(adder()).save(tmp_path / "m.qnnp")
    assert doctor(SAMPLES / "orders.pte") == ("can load", {})
    verdict, failed = doctor(tmp_path / "m.qnnp")
    assert verdict == "may load" and "only compiling it can tell" in failed["model's compile"]
    (tmp_path / "cut.bin").write_bytes(adder_file.read_bytes()[:1000])
    for path, said in ((tmp_path / "cut.bin", "truncated"), (SAMPLES / "xnnpack.pte", "not for QNN"), ("no", "no")):
        verdict, failed = doctor(path)
        assert verdict == "cannot load" and said in failed["model"]
    assert main(["doctor", str(adder_file)]) == 0 and capsys.readouterr().out.endswith("can load here.\n")
