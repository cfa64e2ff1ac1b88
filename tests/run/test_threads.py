"""The process's threads do not grow with the CPU parts that it loads."""

import functools

import numpy as np
import onnx.parser
import onnxruntime
import psutil
import pytest
from onnx_models import parsed

import qnn_exec as qe
from qnn_exec._model.plan import CpuPart, GraphPlan, Model
from qnn_exec._model.specs import make_spec
from qnn_exec._qnn import backends
from qnn_exec._run import cpu_part
from qnn_exec._run.context import open_context
from qnn_exec._weak import WeakSet

LARGE = cpu_part.MIN_POOLED_BYTES


@pytest.fixture
def new_pools(monkeypatch, live):
    """Counts the pools started since the test began. Each has three threads, whatever the machine's cores."""
    real = onnxruntime.SessionOptions

    def options():
        made = real()
        made.intra_op_num_threads = 4
        return made

    qe.compile_onnx(
        parsed("g (float[4] x) => (float[4] y) { y = Add(x, x) }")
    ).graph().bind().run()  # QNN's start here.
    monkeypatch.setattr(onnxruntime, "SessionOptions", options)
    monkeypatch.setattr(cpu_part, "_pooled", WeakSet())
    before = psutil.Process().num_threads()
    return lambda: round((psutil.Process().num_threads() - before) / 3)


@functools.cache
def negation(size):
    text = f'<ir_version: 9, opset_import: ["": 17]> g (float[{size}] x) => (float[{size}] y) {{ y = Neg(x) }}'
    return onnx.parser.parse_model(text).SerializeToString()


def negations(*sizes):
    """A context with one CPU part for each size, after a run that gave the right numbers."""
    inputs, outputs = ([make_spec(f"{v}{i}", (n,), "float32", None) for i, n in enumerate(sizes)] for v in "xy")
    parts = [CpuPart(negation(size), {"x": f"x{i}"}, {"y": f"y{i}"}) for i, size in enumerate(sizes)]
    plan = GraphPlan("g", tuple(inputs), tuple(outputs), tuple(parts))
    context = open_context(backends.get("htp"), Model((), lambda infos: [plan]), qe.InitContext())
    results = context.graph().run({spec.name: np.ones(spec.shape, "float32") for spec in inputs})
    assert all((result == -1).all() for result in results.values())
    return context


@pytest.mark.parametrize(("size", "pools"), [(64, 0), (LARGE, cpu_part.MAX_POOLS)])
def test_a_hundred_parts(new_pools, size, pools):
    with negations(*[size] * 100):
        assert new_pools() == pools


def test_eighty_models_share_the_limit_and_closing_gives_pools_back(new_pools):
    contexts = [negations(LARGE) for _ in range(80)]
    assert new_pools() == cpu_part.MAX_POOLS
    for context in contexts:
        context.close()
    assert new_pools() == 0
    with negations(LARGE):
        assert new_pools() == 1


def test_the_largest_parts_get_the_pools(new_pools, monkeypatch):
    monkeypatch.setattr(cpu_part, "MAX_POOLS", 2)
    sessions = negations(LARGE, 3 * LARGE, 64, 2 * LARGE).graph()._runner._sessions
    assert {position for position, session in sessions.items() if session in cpu_part._pooled} == {1, 3}
    assert new_pools() == 2


def test_the_shapes_of_a_session(new_pools, monkeypatch, warm):
    monkeypatch.setattr(cpu_part, "MAX_POOLS", 2)
    session = qe.InferenceSession(
        parsed("g (float[n] x) => (float[n] y) { a = Add(x, x) y = Sinh(a) }").SerializeToString()
    )
    for size in range(LARGE, LARGE + 4):
        assert np.allclose(session.run(None, {"x": np.ones(size, "float32")})[0], np.sinh(2), rtol=0.01)
    assert new_pools() == 2


def test_the_users_own_session_keeps_its_pool(new_pools):
    with negations(*[LARGE] * 10):
        own = onnxruntime.InferenceSession(negation(4), onnxruntime.SessionOptions(), ["CPUExecutionProvider"])
        assert own.run(None, {"x": np.ones(4, "float32")})[0].tolist() == [-1] * 4
        assert new_pools() == cpu_part.MAX_POOLS + 1
