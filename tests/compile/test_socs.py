import re

import numpy as np
import pytest
from graphs import adder, assert_close, noise, projector
from onnx_models import dense
from support import PROJECT

import qnn_exec as qe
from qnn_exec._qnn import socs


def test_the_docs_have_the_table():
    page = (PROJECT / "docs/reference/socs.md").read_text("utf-8")
    for soc in socs.SOCS:
        cells = [", ".join(soc.names), soc.number, f"v{soc.htp}"]
        cells += ["yes" if fact else "no" for fact in (soc.runs_floats, soc.shares_weights)]
        assert f"| {' | '.join(map(str, cells))} |" in page


def test_names_as_people_write_them():
    assert all(socs.number_of(name) == soc.number for soc in socs.SOCS for name in soc.names)
    for number, names in {
        77: ["QCS9075", "Dragonwing IQ-9075"],
        82: ["QCS8275"],
        93: ["QCM6490", " qcs6490\n", "RB3gen2", "93"],
        69: ["SM8750P", "qualcomm-snapdragon-8-elite"],
        52: ["SA8775P"],
        60: ["X1E80100", "X1E-80-100", "X Elite", "Snapdragon® X Elite"],
    }.items():
        assert [socs.number_of(name) for name in names] == [number] * len(names)
    # The 8+ Gen 1 is not the 8 Gen 1, and no source that we have gives its number.
    for name, said in (("QCS6409", "similar names: QCS6490"), ("QRB5165", "no HTP"), ("8+ Gen 1", "unknown")):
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


def test_the_first_example_for_a_board_runs_on_a_qcs6490(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socs, "HOST_DEFAULT", "QCS6490")
    page, names = (PROJECT / "docs/guide/installing.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["ctx"].soc == "QCS6490" and (names["step"].outputs["y"] == 128).all()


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
