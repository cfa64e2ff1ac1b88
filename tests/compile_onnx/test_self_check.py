"""A model is checked on samples when it is compiled, and a node that is wrong moves to the CPU."""

import contextlib

import numpy as np
import onnxruntime
import pytest
from graphs import noise
from onnx_models import assert_agrees, parsed, quantized_dense, reference
from warm_compiler import warm_compiler

import qnn_exec as qe
from qnn_exec._compiler import jobs

pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("error::RuntimeWarning")]

# Half precision cannot hold the product of two large numbers.
MEAN = """g (float[N,8] x) => (float[N,8] y) {
    [first] a = Abs(x)   [shift] s = Add(a, a)   [product] b = Mul(a, s)   [root] c = Sqrt(b)   [last] y = Neg(c) }"""
SMALL, LARGE = {"x": np.full((2, 8), 3, np.float32)}, {"x": np.full((2, 8), 1000, np.float32)}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QNN_EXEC_CACHE", str(tmp_path))


@pytest.fixture
def started(monkeypatch):
    """The kinds of job that the compiler's child has been given."""
    kinds, finished = [], jobs._finished
    monkeypatch.setattr(jobs, "_finished", lambda job, files: kinds.append(type(job).__name__) or finished(job, files))
    return kinds


def on_cpu(graph):
    return [node for part in graph.parts if part.device == "cpu" for node in part.nodes]


def compiled_with_warning(model, **options):
    with pytest.warns(RuntimeWarning) as caught:
        graph = qe.compile_onnx(model, **options).graph()
    (warning,) = caught
    assert warning.filename == __file__
    return graph, str(warning.message)


def test_a_check_that_passes_costs_one_compile_and_one_trial_and_a_warm_start_nothing(started):
    for _ in range(2):
        graph = qe.compile_onnx(parsed(MEAN), samples=[SMALL, {"x": noise(2, 8)}], cpu_fallback=True).graph()
        assert started == ["CompileOnnx", "Trial"]
    assert on_cpu(graph) == [] and graph.inputs["x"].shape == (2, 8)


def test_a_node_that_overflows_on_any_sample_moves_to_the_cpu_also_on_a_warm_start(started):
    for is_warm in (False, True):
        started.clear()
        graph, message = compiled_with_warning(parsed(MEAN), samples=[SMALL, LARGE], cpu_fallback=True)
        assert "'product' (Mul)" in message and "2e+06" in message and "65504" in message
        assert on_cpu(graph) == ["product", "root"] and bool(started) is not is_warm
        assert_agrees(graph.run(LARGE), reference(parsed(MEAN), LARGE))


def test_other_samples_are_checked_anew_on_the_cached_binary(started):
    qe.compile_onnx(parsed(MEAN), samples=[SMALL])
    started.clear()
    qe.compile_onnx(parsed(MEAN), samples=[{"x": SMALL["x"] + 1}])
    assert started == ["Trial"]


def test_without_fallback_the_node_stays_and_is_warned_of():
    graph, message = compiled_with_warning(parsed(MEAN), samples=[LARGE])
    assert "'product' (Mul)" in message and "cpu_fallback=True" in message and on_cpu(graph) == []


def test_a_fault_that_no_rule_knows_is_found_and_moved():
    text = """g (int64[2,16] mask) => (y) {
        b = Cast<to=9>(mask)   f = Flatten<axis=2>(b)   [pick] g = Gather(f, places)   y = Cast<to=1>(g) }"""
    model, feed = parsed(text, places=np.arange(32).reshape(2, 1, 1, 16)), {"mask": np.int64([[1] * 16, [0] * 16])}
    with warm_compiler(without_rule=lambda: "any for Gather"):
        graph, message = compiled_with_warning(model, samples=[feed], cpu_fallback=True)
    assert "'pick' (Gather)" in message and "run alone" in message and "pick" in on_cpu(graph)
    assert_agrees(graph.run(feed), reference(model, feed))


def test_two_separate_faults_move_under_one_warning():
    text = """g (float[2,8] x, float[2,8] z) => (float[2,8] y, float[2,8] w) {
        a = Add(x, x)   [one] b = Mul(a, x)   y = Sqrt(b)   [other] w = Softmax(z) }"""
    feed = {**LARGE, "z": 3000 + noise(2, 8)}
    graph, message = compiled_with_warning(parsed(text), samples=[feed], cpu_fallback=True)
    assert "'one' (Mul)" in message and "'other' (Softmax)" in message
    assert_agrees(graph.run(feed), reference(parsed(text), feed))


def drifting(steps=100):
    """Each step adds less than half precision can see beside the sum so far."""
    nodes = " ".join(f"v{step + 1} = Add(v{step}, small)" for step in range(steps))
    model = parsed(f"g (float[1,8] v0, float[1,8] small) => (float[1,8] v{steps}) {{ {nodes} }}")
    return model, {"v0": np.ones((1, 8), np.float32), "small": np.full((1, 8), 4.8e-4, np.float32)}


def test_drift_is_called_drift_and_moves_nothing():
    model, feed = drifting()
    graph, message = compiled_with_warning(model, samples=[feed], cpu_fallback=True)
    assert "this is drift" in message and on_cpu(graph) == []
    report = qe.verify(model, feed)
    assert not report.ok and report.node is None and "drift" in report.hint


def test_a_small_probability_is_judged_by_its_difference():
    text = "g (float[1,1] x, float[1,1] b) => (y) { d = Sub(x, b)   p = Sigmoid(d)   y = Flatten(p) }"
    # Half precision rounds each logit by 0.2, which is a fifth of a probability of 0.005.
    quiet, loud = ({"x": np.float32([[x]]), "b": np.float32([[1000]])} for x in (994.7, 999.7))
    qe.compile_onnx(parsed(text), samples=[quiet])
    assert not qe.verify(parsed(text), quiet).ok
    assert "differs from" in compiled_with_warning(parsed(text), samples=[loud])[1]


def test_what_depends_on_chance_is_not_compared():
    text = "g (float[2,8] x) => (y, z) { n = RandomNormalLike(x)   y = Add(x, n)   z = Neg(x) }"
    graph = qe.compile_onnx(parsed(text), samples=[SMALL], cpu_fallback=True).graph()
    np.testing.assert_allclose(graph.run(SMALL)["z"], -SMALL["x"], 1e-3)


def test_each_of_several_models_has_its_own_samples():
    models = [
        qe.OnnxModel(parsed(MEAN), name, cpu_fallback=True, samples=[feed])
        for name, feed in (("small", SMALL), ("large", LARGE))
    ]
    with pytest.warns(RuntimeWarning, match="'product'"):
        context = qe.compile(models)
    assert [bool(on_cpu(context.graph(name))) for name in ("small", "large")] == [False, True]


def test_a_sample_may_hold_the_stored_integers_of_a_quantized_input(started):
    stored = np.random.default_rng(0).integers(256, size=(2, 16), dtype=np.uint8)
    qe.compile_onnx(quantized_dense(), "QCS6490", quantized_io=True, samples=[{"x": stored}, {"x": noise(2, 16) / 2}])
    assert started == ["CompileOnnx", "Trial"]


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ([np.ones(2)], TypeError, "list of dicts"),
        ([{"z": np.ones(2)}], ValueError, "unknown inputs"),
        ([SMALL, {}], ValueError, "lacks the inputs"),
        ([SMALL, {"x": np.ones((3, 8))}], ValueError, r"as \[3, 8\], but the model is compiled for \[2, 8\]"),
    ],
)
def test_a_bad_sample_is_named(samples, error, message):
    with pytest.raises(error, match=message):
        qe.compile_onnx(parsed(MEAN), samples=samples)


LOOK_UP = parsed("g (int64[2] ids) => (y) { y = Gather(table, ids) }", table=noise(4, 4))


def test_a_sample_that_the_reference_refuses_is_an_error():
    with pytest.raises(ValueError, match="cannot check .* on its samples"):
        qe.compile_onnx(LOOK_UP, samples=[{"ids": np.int64([0, 9])}])


def test_a_session_checks_the_first_feed_of_each_shape(started):
    source, single = parsed(MEAN).SerializeToString(), {"x": LARGE["x"][:1]}
    for is_warm in (False, True):
        started.clear()
        session = qe.InferenceSession(source)
        session.run(None, SMALL)
        with pytest.warns(RuntimeWarning, match=r"'product' \(Mul\)"):
            (found,) = session.run(None, single)
        np.testing.assert_allclose(found, reference(source, single)["y"], 0.01)
        devices = {shapes: [part.device for part in parts] for shapes, parts in session.parts.items()}
        assert devices == {((2, 8),): ["npu"], ((1, 8),): ["npu", "cpu", "npu"]}
        assert bool(started) is not is_warm
    started.clear()
    session.run(None, LARGE)
    assert not started


def test_a_session_need_not_check(started):
    qe.InferenceSession(parsed(MEAN).SerializeToString(), check=False).run(None, LARGE)
    assert started == ["CompileOnnx"]


def test_a_sessions_saved_model_is_the_checked_one(tmp_path):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_file_path", str(path := tmp_path / "saved.onnx"))
    with pytest.warns(RuntimeWarning, match="'product'"):
        qe.InferenceSession(parsed(MEAN.replace("[N,", "[2,")).SerializeToString(), options).run(None, LARGE)
    assert on_cpu(qe.load(path).graph()) == ["product", "root"]


def test_a_session_says_so_if_it_cannot_check_and_caches_no_verdict(started):
    with pytest.warns(RuntimeWarning, match="could not be checked"), contextlib.suppress(qe.QnnError):
        qe.InferenceSession(LOOK_UP.SerializeToString()).run(None, {"ids": np.int64([0, 9])})
    started.clear()
    qe.InferenceSession(LOOK_UP.SerializeToString()).run(None, {"ids": np.int64([0, 3])})
    assert started == ["Trial"]
