"""`verify` on the file that a user ships, against the model that it came from."""

import numpy as np
import onnx
import pytest
from graphs import noise
from onnx_models import parsed, quantized_dense

import qnn_exec as qe
from qnn_exec._cli import main

pytestmark = pytest.mark.usefixtures("warm")

LAYER = "g (float[2,16] x) => (float[2,8] y) { y = MatMul(x, w) }"
SOURCE, RETRAINED = (parsed(LAYER, w=noise(16, 8) * factor) for factor in (1, 1.2))
FEED = {"x": noise(2, 16) / 4}


@pytest.mark.parametrize("name", ["shipped.bin", "shipped.onnx", None])
def test_a_compiled_model_is_held_to_its_reference(name, tmp_path):
    with qe.compile_onnx(SOURCE) as context:
        if name:
            context.save(tmp_path / name)
        source = tmp_path / name if name else context
        report = qe.verify(source, FEED, reference=SOURCE)
        assert report.ok and not report.made_up and report.model.endswith(name or "the given model")
        report = qe.verify(source, reference=RETRAINED)
        assert not report.ok and report.made_up == ("x",) and "were made up" in str(report)
        assert max(report.outputs["y"].errors) == pytest.approx(0.2 / 1.2, abs=0.01)
        with pytest.raises(ValueError, match="compiled already: .* reference="):
            qe.verify(source, FEED)


def test_renamed_tensors_pair_by_position_and_others_are_refused():
    context = qe.compile_onnx(SOURCE)
    renamed = parsed("g (float[2,16] in) => (float[2,8] out) { out = MatMul(in, w) }", w=noise(16, 8))
    assert qe.verify(context, FEED, reference=renamed).ok
    with pytest.raises(ValueError, match=r"also needs the inputs \['z'\]"):
        qe.verify(context, reference=parsed("g (float[2,16] x, float[2,16] z) => (y) { y = Add(x, z) }"))


@pytest.mark.parametrize("quantized_io", [False, True])
def test_a_quantized_model_is_held_to_its_float_source(quantized_io):
    quantized = quantized_dense()
    weights = (onnx.numpy_helper.to_array(quantized.graph.initializer[0]) - np.float32(128)) / 100
    options = {"soc": "QCS6490", "reference": parsed(LAYER, w=weights), "quantized_io": quantized_io}
    assert qe.verify(quantized, FEED, **options).ok
    # These lie far beyond the range that it was calibrated for.
    clipped = {"x": FEED["x"] * 40}
    report = qe.verify(quantized, clipped, **options)
    assert not report.ok and report.node is None and "the NPU is not the cause" in report.hint
    assert qe.verify(quantized, clipped, "QCS6490").ok


def test_made_up_integers_reach_the_end_of_a_table_and_late_positions():
    text = """g (int64[1,64] ids, int64[1,64] position_ids) => (y, z) {
        y = Gather(table, ids)   p = Cast<to=1>(position_ids)   z = Min(p, limit) }"""
    table = np.ones((5000, 2), np.float32)
    context = qe.compile_onnx(parsed(text, table=table, limit=np.float32(4000)))
    table[4000:] = 2
    report = qe.verify(context, reference=parsed(text, table=table, limit=np.float32(1000)))
    assert [output.ok for output in report.outputs.values()] == [False, False]


def test_the_command_takes_a_reference(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    qe.compile_onnx(SOURCE).save("shipped.bin")
    onnx.save(SOURCE, "source.onnx")
    onnx.save(RETRAINED, "retrained.onnx")
    np.save("x.npy", FEED["x"])
    for inputs in ([], ["x.npy"]):
        assert main(["verify", "shipped.bin", *inputs, "--reference", "source.onnx"]) == 0
        assert capsys.readouterr().out.startswith("shipped.bin on htp for SM8650, against source.onnx")
        assert main(["verify", "shipped.bin", *inputs, "--reference", "retrained.onnx"]) == 1
        assert "MISMATCH" in capsys.readouterr().out
        assert main(["verify", "shipped.bin", *inputs]) == 1 and "--reference" in capsys.readouterr().err
