"""A node on which QNN's compiler crashes counts as unsupported. Each step of the search starts a worker."""

import crashing_compiler
import pytest
from graphs import noise
from onnx_models import assert_agrees, parsed, reference

import qnn_exec as qe
from qnn_exec._compiler import jobs


@pytest.fixture
def warm():
    """In place of this folder's, whose one worker would not have the fault."""


def placed(graph):
    return [(part.device, *part.nodes) for part in graph.parts]


def test_a_node_that_crashes_the_compiler_moves_with_its_repeats_or_is_named(tmp_path, monkeypatch):
    crashing_compiler.install_into_workers(monkeypatch, tmp_path, "Abs")
    model = parsed("g (float[2,8] x) => (float[2,8] y) { [first] a = Abs(x)  b = Neg(a)  [second] y = Abs(b) }")
    graph, inputs = qe.compile_onnx(model, cpu_fallback=True).graph(), {"x": noise(2, 8)}
    assert placed(graph) == [("cpu", "first"), ("npu", "b (Neg)"), ("cpu", "second")]
    assert_agrees(graph.run(inputs), reference(model, inputs))
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "_run_worker", None)
        assert placed(qe.compile_onnx(model, cpu_fallback=True).graph()) == placed(graph)
    with pytest.raises(qe.QnnError, match=r"'only' \(Abs\), as QNN's compiler crashes on it. Pass cpu_fallback"):
        qe.compile_onnx(parsed("g (float[8] x) => (float[8] y) { [only] y = Abs(x) }"))


def test_a_node_that_crashes_the_checks_run_moves_and_harms_nobody(tmp_path, monkeypatch):
    crashing_compiler.install_into_workers(monkeypatch, tmp_path, "Abs", "crash_on_running")
    model, feed = parsed("g (float[2,8] x) => (float[2,8] y) { a = Neg(x)  y = Abs(a) }"), {"x": noise(2, 8)}
    with pytest.warns(RuntimeWarning, match=r"moved 1 node .* 'y' \(Abs\) .* it fails"):
        graph = qe.compile_onnx(model, cpu_fallback=True, samples=[feed]).graph()
    assert placed(graph) == [("npu", "a (Neg)"), ("cpu", "y (Abs)")]
    assert_agrees(graph.run(feed), reference(model, feed))
