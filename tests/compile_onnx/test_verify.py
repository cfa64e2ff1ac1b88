import json

import numpy as np
import onnx
import pytest
from graphs import noise
from onnx_models import parsed, quantized_dense
from warm_compiler import warm_compiler

import qnn_exec as qe
from qnn_exec._cli import main
from qnn_exec._verify.report import compare

pytestmark = pytest.mark.usefixtures("warm")

# Half precision cannot hold the product of two large numbers.
NORM = """g (float[N,8] x) => (float[N,8] y, float[N,8] fine) {
    a = Neg(x)   fine = Abs(a)   twice = Add(fine, fine)   [square] b = Mul(fine, twice)   c = Sqrt(b)
    d = Add(c, fine)   y = Neg(d) }"""
ROWS = np.float32([[1] * 8, [1000] * 8])


def test_a_mismatch_is_reported_by_row_with_its_first_node():
    report = qe.verify(parsed(NORM), {"x": ROWS})
    assert not report.ok and not report and (report.node, report.op) == ("square", "Mul")
    assert [error <= 0.03 for error in report.outputs["y"].errors] == [True, False] and report.outputs["fine"].ok
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert [line.split()[-1] for line in lines if line.startswith("y row")] == ["ok", "MISMATCH"]
    assert "'square' (Mul)" in lines[-1] and "65504" in lines[-1]
    assert qe.verify(parsed(NORM), {"x": ROWS}, tolerance=0.9).ok


def test_seeded_inputs_and_the_tolerance_suit_the_model():
    report = qe.verify(parsed(NORM), shapes={"N": 3}, backend="sim")
    assert report.ok and report.node is None and len(report.outputs["y"].errors) == 3
    assert 0 < max(report.outputs["y"].errors) < report.outputs["y"].tolerance == 0.03
    assert (
        report
        == qe.verify(parsed(NORM), shapes={"N": 3}, backend="sim")
        != qe.verify(parsed(NORM), shapes={"N": 3}, backend="sim", seed=1)
    )
    report = qe.verify(quantized_dense(), soc="QCS6490")
    assert report.ok and report.outputs["y"].tolerance == 0.1
    report = qe.verify(parsed("g (float[2,3,3] x) => (y) { a = Relu(x)  [determinant] y = Det(a) }"))
    assert report.ok and "cpu_fallback=True: determinant" in str(report)


def test_seeded_inputs_catch_a_mask_that_is_mixed_up():
    """This is how transformers picks from a mask, and QNN gives every row the first one's."""
    text = """g (int64[2,16] ids, int64[2,16] attention_mask) => (y) {
        e = Gather(table, ids)   b = Cast<to=9>(attention_mask)   f = Flatten<axis=2>(b)
        [pick] g = Gather(f, places)   m = Reshape(g, rows)   y = Where(m, e, zero) }"""
    weights = {"table": noise(3, 4), "places": np.arange(32).reshape(2, 1, 1, 16), "rows": [2, 16, 1]}
    model = parsed(text, zero=np.float32(0), **weights)
    with warm_compiler(without_rule=lambda: "any for Gather"):
        report = qe.verify(model, cache=False)
    assert report.node == "pick" and [error > 0.03 for error in report.outputs["y"].errors] == [False, True]
    assert qe.verify(model).ok


@pytest.mark.parametrize(
    ("ours", "theirs", "verdicts"),
    [
        (np.float32([[1, np.nan], [1, np.inf]]), np.float32([[1, np.nan], [1, np.inf]]), [True, True]),
        (np.float32([[1, np.nan], [1, 65536]]), np.float32([[1, 2], [1, np.inf]]), [False, False]),
        (np.float32([[100, 1], [0.03, 0], [90, 0]]), np.float32([[101, 0], [0.01, 0], [99, 0]]), [True, True, False]),
        (np.int64([[2**60, 1], [2**60, 1]]), np.int64([[2**60, 1], [2**60 + 1, 1]]), [True, False]),
        (np.zeros((2, 0)), np.zeros((2, 0)), [True]),
        (np.zeros(2), np.zeros(3), [False]),
        (np.array(["a"], object), np.array(["b"], object), [False]),
        ([np.ones(2), np.ones(3)], [np.ones(2), np.zeros(3)], [True, False]),
    ],
)
def test_what_counts_as_agreeing(ours, theirs, verdicts):
    report = compare("y", ours, theirs, 0.03, None, False)
    assert [error <= report.tolerance for error in report.errors] == verdicts


def test_mistakes_are_named():
    model = parsed("g (int32[2] x) => (y) { y = Add(x, x) }")
    for inputs, error, message in (
        ({"z": [1, 2]}, ValueError, "unknown inputs"),
        ({"x": [1.5, 2]}, ValueError, "cannot hold"),
        ({"x": [1, 2, 3]}, ValueError, "does not fit"),
        ([[1, 2]], TypeError, "maps names"),
    ):
        with pytest.raises(error, match=message):
            qe.verify(model, inputs)


def test_the_command_exits_1_on_a_mismatch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed(NORM), "m.onnx", save_as_external_data=True)
    np.save("rows.npy", ROWS)
    np.savez("small.npz", x=ROWS / 100)
    (ROWS / 100).tofile("small.raw")
    for arguments in ("--shape N=3", "small.npz", "x=small.raw --shape N=2"):
        assert main(["verify", "m.onnx", *arguments.split()]) == 0 and "agrees" in capsys.readouterr().out
    assert main(["verify", "m.onnx", "rows.npy", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["node"], len(report["outputs"]["y"]["errors"])) == (False, "square", 2)
    assert main(["verify", "m.onnx", "rows.npy", "--cpu-node", "square", "--cpu-node", "c"]) == 0
    assert main(["verify", "m.onnx"]) == 1 and "dynamic shape" in capsys.readouterr().err
