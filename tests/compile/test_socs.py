import re

import numpy as np
import pytest
from graphs import adder, assert_close, noise, projector
from onnx_models import dense, quantized_dense
from support import PROJECT

import qnn_exec as qe
from qnn_exec._qnn import socs
from qnn_exec._qnn.compatibility import Npu
from qnn_exec._qnn.emulator import Emulator


def test_the_docs_have_the_table():
    page = (PROJECT / "docs/reference/socs.md").read_text("utf-8")
    for soc in socs.SOCS:
        cells = [", ".join(soc.names), soc.number, f"v{soc.htp}"]
        cells += ["yes" if fact else "no" for fact in (soc.runs_floats, soc.shares_weights)]
        cells.append(socs.vtcm_mb(soc.number) or "unknown")
        assert f"| {' | '.join(map(str, cells))} |" in page


def test_names_as_people_write_them():
    assert all(socs.number_of(name) == soc.number for soc in socs.SOCS for name in soc.names)
    for number, names in {
        77: ["QCS9075", "Dragonwing IQ-9075"],
        82: ["QCS8275"],
        93: ["QCM6490", " qcs6490\n", "RB3gen2", "93"],
        69: ["SM8750P", "qualcomm-snapdragon-8-elite"],
        52: ["SA8775P"],
        60: ["X1E80100", "X1E-80-100", "X Elite", "Snapdragon® X Elite", "X Plus", "X1E-78-100", "X1P64100"],
        36: ["8 Gen 1"],
        42: ["8+ Gen 1"],
        68: ["8s Gen 3"],
        88: ["X2 Elite", "X2 Elite Extreme"],
        94: ["SC8440XP"],
    }.items():
        assert [socs.number_of(name) for name in names] == [number] * len(names)
    for name, said in (("QCS6409", "similar names: QCS6490"), ("QRB5165", "no HTP"), ("8+ Gen 2", "unknown")):
        with pytest.raises(ValueError, match=said):
            socs.number_of(name)


def test_a_kernels_soc_id_is_blamed_and_not_the_model(tmp_path, sim):
    model = dense(tmp_path / "m.onnx", noise(16, 8), batch=1)
    for call, source in ((qe.compile, adder()), (qe.check, adder()), (qe.compile_onnx, model)):
        with pytest.raises(qe.QnnError, match="no SoC number 639.*soc_id"):
            call(source, "639")
    assert_close(sim.graph().run({"a": noise(64), "b": noise(64)})["y"], 2 * noise(64))
    assert qe.compile(adder(), soc=105).soc == "105"  # QNN knows it, and the table does not.


def test_floats_on_an_soc_without_them_ask_for_a_quantized_model():
    with pytest.raises(qe.QnnError, match="needs a quantized model.*qe.Quantization"):
        qe.compile(adder(), "QCS6490")
    assert "needs a quantized model" in qe.check(adder(), "SC8280XP")[0].reason
    assert "quantized model" not in qe.check(adder(dtype="int16"), "QCS6490")[0].reason


def test_the_program_for_a_board_runs_on_a_qcs6490(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (PROJECT / "docs/guide/deploying.md").read_text("utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], {})
    assert (qe.load("model.qnnp", soc="QCS6490").graph().bind().run()["y"] == 128).all()


def test_weights_are_shared_only_from_v73(tmp_path):
    weights = noise(256, 256)
    graphs = [projector("prefill", weights, 4), projector("decode", weights)]

    def size(soc, **options):
        qe.compile(graphs, soc, **options).save(tmp_path / "m.bin")
        return (tmp_path / "m.bin").stat().st_size

    with pytest.warns(RuntimeWarning, match="v73.*SM8450"):
        shared = size("SM8450", weight_sharing=True)
    assert size("SM8450") - shared > np.float16(weights).nbytes / 2


@pytest.mark.filterwarnings("error")
def test_loading_a_binary_for_another_soc_warns(adder_file):
    for load in (qe.load, lambda path, soc: qe.load_group([path], soc=soc)[0]):
        with pytest.warns(RuntimeWarning, match="for the SM8650: soc='SM8550' has no effect") as caught:
            assert load(adder_file, soc="SM8550").soc == "SM8650"
        assert [warning.filename for warning in caught] == [__file__]
    assert qe.load(adder_file, soc="8 Gen 3").soc == "SM8650"


def vtcm_of(context):
    (size,) = {graph.vtcm_mb for info in context._model.infos for graph in info.graphs.values()}
    return size


@pytest.mark.filterwarnings("error")
def test_a_binary_asks_for_no_more_vtcm_than_its_soc_has(warm):
    integers = adder(dtype="int32")
    assert vtcm_of(qe.compile(integers, "QCS6490")) == vtcm_of(qe.compile_onnx(quantized_dense(), "QCS6490")) == 2
    assert vtcm_of(qe.compile(integers, "X Elite")) == 4
    for _ in ("compiled", "cached"):
        with pytest.warns(RuntimeWarning, match="QCS6490 has 2 MB of VTCM.*vtcm_mb=4"):
            assert vtcm_of(qe.compile(integers, "QCS6490", vtcm_mb=4)) == 4


def test_a_device_that_refuses_a_binary_names_the_cause(adder_file, spy, monkeypatch):
    spy("sim", contextCreateFromBinary=lambda real, *arguments: 5005)
    with pytest.raises(qe.QnnError, match="5005.*complains of its 4 MB of VTCM, lower vtcm_mb"):
        qe.load(adder_file, "sim")
    monkeypatch.setattr(Emulator, "own_npu", lambda self: Npu(93, 2))  # stands in for a board's driver
    with pytest.raises(qe.QnnError, match="5005.*--soc QCS6490.*4 MB of VTCM, and the QCS6490 has 2.*vtcm_mb=2"):
        qe.load(adder_file, "sim")


def test_binaries_for_different_htp_versions_take_turns_on_a_host(warm):
    x, graphs = np.arange(64, dtype="int32"), []
    for soc in ("X Elite", "QCS6490", "SC8440XP"):
        graphs.append(qe.compile(adder(dtype="int32"), soc, vtcm_mb=2).graph())
        for graph in graphs:
            assert graph.run({"a": x, "b": x})["y"].tolist() == (2 * x).tolist()
