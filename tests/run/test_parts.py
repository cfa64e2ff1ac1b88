"""Running plans of several parts. They are put together here, so that no converter decides what is tested."""

import asyncio
import random

import numpy as np
import onnx.parser
import pytest
from graphs import adder, assert_close, noise, sim_library

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._model.plan import CpuPart, GraphPlan, Model, NpuPart
from qnn_exec._model.specs import make_spec
from qnn_exec._qnn import backends
from qnn_exec._run.context import open_context
from qnn_exec._run.workspace import lay_out
from qnn_exec._storage.blob import Blob


def specs(names, shape=(64,), dtype="float32"):
    return tuple(make_spec(name, shape, dtype, None) for name in names.split())


def add(a, b, y, binary=0):
    return NpuPart(binary, "main", {"a": a, "b": b}, {"y": y}, (f"add {y}",))


def on_cpu(op, x, y, given="float[64]", result="float[64]"):
    text = f'<ir_version: 9, opset_import: ["": 17]> g ({given} x) => ({result} y) {{ y = {op}(x) }}'
    return CpuPart(onnx.parser.parse_model(text).SerializeToString(), {"x": x}, {"y": y}, (op,))


@pytest.fixture
def load(adder_file):
    def load(*fields, backend="sim", binaries=(adder_file, adder_file), **more):
        model = Model(tuple(map(Blob.open, binaries)), lambda infos: [GraphPlan("g", *fields, **more)])
        return open_context(backends.get(backend), model, qe.InitContext()).graph()

    return load


CHAIN = (
    specs("x unused"),
    specs("z t"),
    (add("x", "x", "s"), on_cpu("Sinh", "s", "t"), add("t", "x", "u", 1), on_cpu("Neg", "u", "v"), add("v", "t", "z")),
    specs("s u v"),
)


@pytest.mark.parametrize("backend", ["sim", "htp"])
def test_a_split_graph_is_one_graph(load, counts, backend):
    graph, x = load(*CHAIN, backend=backend), noise(64)
    assert [(part.device, *part.nodes) for part in graph.parts][:2] == [("npu", "add s"), ("cpu", "Sinh")]
    assert counts.live_handles == (3 if backend == "sim" else 0), "s, u and v are registered ahead"
    inputs = {"x": x, "unused": x}
    step = graph.bind(inputs)
    runs = [lambda: graph.run(inputs, copy=False), step.run, lambda: asyncio.run(graph.run_async(inputs))]
    for seed, run in enumerate(runs * 2):
        x[:] = noise(64, seed=seed)
        with sm.profile() as profile, sm.no_copies():
            outputs = run()
        assert list(outputs) == ["z", "t"] and (profile.runs, profile.copied_bytes) == (1, 0)
        assert_close(outputs["t"], np.sinh(2 * x))
        assert_close(outputs["z"], -x)
        assert [event.tensor for event in profile.events if event.kind == "part"][1] == "1 cpu: Sinh"
    assert counts.copied_bytes == 0
    assert_close(graph.run({"x": x.astype("float64"), "unused": x}, {"t": np.empty(128)[::2]})["z"], -x)


def test_an_unwatched_split_binding_follows_its_inputs_and_stops_at_close(load):
    graph = load(*CHAIN)
    step = graph.bind()
    for seed in range(3):
        step.inputs["x"][:] = x = noise(64, seed=seed)
        assert_close(step.run()["t"], np.sinh(2 * x))
        assert_close(step.outputs["z"], -x)
    step._model.close()
    with pytest.raises(ValueError, match="the context is closed"):
        step.run()


def test_a_cpu_parts_failure_is_named_and_the_binding_runs_again(load):
    text = '<ir_version: 9, opset_import: ["": 17]> g (float[64] x, int64[64] i) => (float[64] y) { y = Gather(x, i) }'
    gather = CpuPart(onnx.parser.parse_model(text).SerializeToString(), {"x": "s", "i": "i"}, {"y": "y"}, ("pick",))
    step = load(specs("x") + specs("i", dtype="int64"), specs("y"), (add("x", "x", "s"), gather), specs("s")).bind()
    step.inputs["x"][:], step.inputs["i"][:] = noise(64), 64
    with pytest.raises(ValueError, match="onnxruntime failed in pick.*out of data bounds"):
        step.run()
    step.inputs["i"][:] = np.arange(64)[::-1]
    assert_close(step.run()["y"], 2 * noise(64)[::-1])


def test_what_was_refused_ahead_is_registered_by_the_first_run(load, counts):
    sim_library().qnn_sim_refuse_registration(1)
    graph, x = load(*CHAIN), noise(64)
    assert_close(graph.run({"x": x, "unused": x}, copy=False)["z"], -x)


def test_outputs_that_are_inputs_or_constants(load):
    ones, x = np.ones(64, "float32"), noise(64)
    graph = load(specs("x"), specs("x one y"), (add("x", "one", "y"),), constants={"one": ones})
    step = graph.bind({"x": x})
    for run in (lambda: graph.run({"x": x}), step.run) * 2:
        outputs = run()
        assert np.array_equal(outputs["x"], x) and np.array_equal(outputs["one"], ones)
        assert_close(outputs["y"], x + 1)
        outputs["x"][:] = outputs["one"][:] = 7
        assert np.array_equal(x, noise(64))


def test_only_a_result_whose_shape_depends_on_the_data_is_copied(load):
    parts = (add("x", "x", "s"), on_cpu("NonZero", "s", "where", result="int64[1, n]"))
    graph, x = load(specs("x"), specs("where", (1, -1), "int64"), parts, specs("s")), sm.zeros(64, "float32")
    step, earlier = graph.bind({"x": x}), []
    for run in (lambda: graph.run({"x": x}, copy=False), step.run) * 2:
        with sm.profile() as profile:
            earlier.append(run()["where"])
        assert [(row.tensor, row.reason) for row in profile.copies] == [("where", "shape depends on the data")]
        x[len(earlier)] = 1
    assert [array.tolist() for array in earlier] == [[[]], [[1]], [[1, 2]], [[1, 2, 3]]]
    with pytest.raises(ValueError, match="depends on the data"):
        graph.run({"x": x}, {"where": earlier[-1]})


def test_a_models_own_state_is_carried_by_each_graph_and_binding(load):
    start, x = np.full(64, 10, "float32"), sm.asarray(np.ones(64), "float32")
    parts = (add("x", "sum", "next"), add("next", "x", "y"))
    graph = load(specs("x"), specs("y"), parts, specs("sum next"), constants={"sum": start}, state={"sum": "next"})
    step = graph.bind({"x": x})
    for turn in range(3):
        assert_close([graph.run({"x": x})["y"], step.run()["y"]], 12 + turn)
    step.reset()
    assert_close(step.run()["y"], 12)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ((specs("x", (32,)), specs("y"), (add("x", "x", "y"),)), "'x' is 128 bytes"),
        ((specs("x"), specs("y", dtype="int32"), (add("x", "x", "y"),)), "'y' is 256 bytes of int32"),
        ((specs("x"), specs("y"), (add("x", "later", "y"),)), "does not fit the others"),
        ((specs("x"), specs("y z"), (add("x", "x", "y"),)), "nothing makes"),
        ((specs("x"), specs("y"), (NpuPart(0, "main", {"a": "x"}, {"y": "y"}),)), "only one of them has 'b'"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(load, counts, fields, said):
    with pytest.raises(ValueError, match=said):
        load(*fields)
    assert counts.live_contexts == 0


def test_a_tensor_may_have_another_shape_than_its_port(load, tmp_path):
    qe.compile(adder(shape=(1,))).save(tmp_path / "one.bin")
    graph = load(specs("a b", ()), specs("y", ()), (add("a", "b", "y"),), binaries=[tmp_path / "one.bin"])
    a = sm.asarray(np.float32(2))
    for _ in range(2):
        y = graph.run({"a": a, "b": a}, copy=False)["y"]
        assert (y.shape, y.round()) == ((), 4)


@pytest.mark.parametrize("seed", range(40))
def test_buffers_between_parts_are_reused_only_where_lifetimes_allow(seed):
    choose, tensors, parts, lives = random.Random(seed), [], [], {}
    for position in range(12):
        reads = [spec.name for spec in choose.sample(tensors[-4:], min(2, len(tensors)))]
        tensors.append(make_spec(f"t{position}", (choose.choice([1, 64, 100, 5000]),), choose.choice("fb"), None))
        parts.append(CpuPart(b"", dict(enumerate(reads)), {"y": tensors[-1].name}))
        for name in (*reads, tensors[-1].name):
            lives[name] = range(lives[name][0] if name in lives else position, position + 1)
    nbytes, offsets = lay_out(GraphPlan("g", (), (), tuple(parts), tuple(tensors)))
    assert len(offsets) == 12 and all(offset % 256 == 0 and offset + spec.nbytes <= nbytes for spec, offset in offsets)
    for (a, a_at), (b, b_at) in ((p, q) for p in offsets for q in offsets if p is not q):
        if set(lives[a.name]) & set(lives[b.name]):
            assert a_at + a.nbytes <= b_at or b_at + b.nbytes <= a_at
        assert a_at != b_at or (a.shape, a.dtype) == (b.shape, b.dtype)


def test_a_long_chain_needs_two_buffers():
    parts = tuple(CpuPart(b"", {"x": f"t{i}"}, {"y": f"t{i + 1}"}) for i in range(50))
    assert lay_out(GraphPlan("g", (), (), parts, specs(" ".join(f"t{i}" for i in range(1, 50)))))[0] == 512
