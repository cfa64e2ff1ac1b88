"""What lands on the CPU is said, and NPU parts that are not worth a call join it."""

import json

import numpy as np
import onnx
import pytest
from graphs import noise
from onnx_models import assert_agrees, parsed, reference

import qnn_exec as qe
from qnn_exec._cli import main

pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("error::RuntimeWarning")]

# The second product has as many rows as the data says, and three times the first one's weights.
SELECTING = parsed(
    """g (float[N,32] x, bool[N] keep) => (y) {
        [narrow] a = MatMul(x, v)   [select] b = Compress<axis=0>(a, keep)   [wide] y = MatMul(b, w) }""",
    v=noise(32, 32) / 6,
    w=noise(32, 96) / 6,
)
BRANCHING = parsed(
    """g (float[32,32] x, bool fast) => (y) { a = Relu(x)   [choose] y = If(fast) <
        then_branch = one () => (float[32,32] t) { t = MatMul(a, a) },
        else_branch = other () => (float[32,32] e) { e = Neg(a) }> }"""
)


def test_one_warning_gives_the_share_and_the_reason_at_every_start():
    for _ in range(2):
        with pytest.warns(RuntimeWarning) as caught:
            qe.compile_onnx(SELECTING, shapes={"N": 32}, cpu_fallback=True)
        (message,) = (str(warning.message) for warning in caught)
        assert "about 75% of the work" in message and "'wide' (MatMul)" in message and "known ahead" in message


def test_the_work_inside_a_branch_counts():
    with pytest.warns(RuntimeWarning, match=r"about 97% .* 'choose' \(If\), as "):
        qe.InferenceSession(BRANCHING.SerializeToString())


def test_nodes_that_the_user_moved_are_no_surprise():
    model = parsed("g (float[32,32] x) => (y) { a = Relu(x)   [heavy] y = MatMul(a, a) }")
    graph = qe.compile_onnx(model, cpu_nodes=["heavy"]).graph()
    assert [part.device for part in graph.parts] == ["npu", "cpu"]


def test_inspect_shows_the_share_of_a_source_model_ahead(tmp_path, capsys):
    def inspected(model, *arguments):
        onnx.save(model, tmp_path / "model.onnx")
        assert main(["inspect", str(tmp_path / "model.onnx"), *arguments]) == 0
        return " ".join(capsys.readouterr().out.split())

    assert "cpu about 75% of the work, in 2 nodes, above all 'wide'" in inspected(SELECTING, "--shape", "N=32")
    assert json.loads(inspected(SELECTING, "--shape", "N=32", "--json"))["cpu"]["nodes"] == ["select", "wide"]
    assert "cpu unknown: input 'x' has the dynamic shape" in inspected(SELECTING)
    product = parsed("g (float[8,8] x) => (y) { y = MatMul(x, x) }")
    assert "cpu nothing" in inspected(product)
    assert "cpu about 100%" in (shown := inspected(product, "--soc", "QCS6490")) and "computes no floats" in shown


def sandwich(width):
    """A large product, and then a lone Neg of `width` x 9 values between two nodes that QNN refuses."""
    text = f"""g (float[{width},512] x) => (y) {{
        [product] a = MatMul(x, w)   [cut] b = Reshape(a, matrices)   [one] c = Det(b)
        [lone] d = Neg(c)   [fold] e = Reshape(d, matrix)   [other] y = Det(e) }}"""
    return parsed(text, w=noise(512, 81) / 23, matrices=[width, 9, 3, 3], matrix=[width, 3, 3])


def test_a_small_npu_part_joins_the_cpus():
    model, feed = sandwich(4), {"x": noise(4, 512)}
    graph = qe.compile_onnx(model, cpu_fallback=True).graph()
    assert [(part.device, *part.nodes) for part in graph.parts] == [
        ("npu", "product", "cut"),
        ("cpu", "one", "lone", "fold", "other"),
    ]
    assert_agrees(graph.run(feed), reference(model, feed), 0.1)


def test_a_part_that_pays_for_its_call_stays_and_so_does_any_without_fallback():
    for model, options in ((sandwich(12_000), {"cpu_fallback": True}), (sandwich(4), {"cpu_nodes": ["one", "other"]})):
        assert [part.device for part in qe.compile_onnx(model, **options).graph().parts] == ["npu", "cpu"] * 2


def test_a_model_that_is_not_split_keeps_its_small_branch():
    model = parsed(
        "g (float[64,512] x, float[1] z) => (y, n) { y = MatMul(x, w)   n = Neg(z) }", w=np.eye(512, dtype="f")
    )
    assert [part.device for part in qe.compile_onnx(model, cpu_fallback=True).graph().parts] == ["npu"]
