"""What a graph costs inside the NPU: `graph.cost`, `estimate`, and the profile's account of it."""

import dataclasses
import json
import sys

import numpy as np
import onnx
import pytest
from child import run_child
from graphs import noise
from onnx_models import parsed, quantized_dense
from support import SAMPLES

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._cli import main
from qnn_exec._qnn import socs

pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("error::RuntimeWarning")]

MIB, ESTIMATED = 1 << 20, "QCS9100"
# 1 MiB of weights in half precision, and 128 KiB in and 256 KiB out in float32.
LAYER = parsed("g (float[64,512] x) => (float[64,1024] y) { y = MatMul(x, w) }", w=noise(512, 1024))
SPLIT = parsed(
    """g (float[64,512] x) => (y) { a = MatMul(x, w)   [middle] b = Neg(a)   y = MatMul(b, v) }""",
    w=noise(512, 1024),
    v=noise(1024, 512),
)
# 2 MiB of scores are needed twice.
SPILLING = parsed(
    """g (float[1024,8] x) => (y) {
        t = Transpose(x)   s = MatMul(x, t)   p = Softmax(s)   a = MatMul(p, x)   b = Relu(a)   y = MatMul(p, b) }"""
)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QNN_EXEC_CACHE", str(tmp_path / "cache"))


def forget(tmp_path):
    for entry in (tmp_path / "cache").glob("*.qnncache"):
        entry.unlink()


@pytest.mark.parametrize("soc", [pytest.param(ESTIMATED, marks=pytest.mark.needs("estimator")), "SM8650"])
def test_the_traffic_is_that_of_the_weights_and_the_edges(soc):
    cost = qe.compile_onnx(LAYER, soc).graph().cost
    assert cost.read_bytes == pytest.approx(MIB + MIB / 8, rel=0.02) and cost.written_bytes == MIB // 4
    assert (cost.soc, cost.spilled_bytes, cost.cpu_nodes) == (soc, 0, ())
    assert MIB + 3 * MIB / 8 <= cost.memory_bytes < 2 * MIB
    if soc == ESTIMATED:
        assert 0 < cost.seconds_bounds[0] <= cost.seconds <= cost.seconds_bounds[1] < 0.001
    else:
        assert cost.seconds is cost.seconds_bounds is None


@pytest.mark.needs("estimator")
def test_parts_add_up_and_survive_the_cache_and_saving(tmp_path):
    def compiled():
        return qe.compile_onnx(SPLIT, ESTIMATED, cpu_nodes=["middle"])

    cost, single = compiled().graph().cost, qe.estimate(LAYER, ESTIMATED)
    assert cost.read_bytes == pytest.approx(2 * MIB + 3 * MIB / 8, rel=0.02) and cost.cpu_nodes == ("middle",)
    assert 1.5 < cost.seconds / single.seconds < 2.5 and compiled().graph().cost == cost
    compiled().save(tmp_path / "split.onnx")
    forget(tmp_path)
    assert qe.load(tmp_path / "split.onnx").graph().cost == qe.estimate(tmp_path / "split.onnx") == cost


@pytest.mark.needs("estimator")
def test_loading_and_running_a_bare_binary_leaves_out_openssl(tmp_path):
    qe.compile_onnx(LAYER).save(tmp_path / "layer.bin")
    assert run_child(modules_after_a_run, tmp_path / "layer.bin").stdout.split() == ["False", "True"]


def modules_after_a_run(path):
    graph = qe.load(path).graph()
    graph.run({"x": np.zeros((64, 512), np.float32)})
    print("_hashlib" in sys.modules, graph.cost.read_bytes is not None)


@pytest.mark.needs("estimator")
def test_a_bare_binary_has_its_cost_where_it_was_saved_and_elsewhere_its_memory(tmp_path):
    context = qe.compile_onnx(LAYER, ESTIMATED)
    context.save(tmp_path / "layer.bin")
    cost = context.graph().cost
    assert qe.load(tmp_path / "layer.bin").graph().cost == cost
    forget(tmp_path)
    expected = qe.Cost(ESTIMATED, memory_bytes=cost.memory_bytes)
    assert qe.load(tmp_path / "layer.bin").graph().cost == qe.estimate(tmp_path / "layer.bin", "X Elite") == expected
    assert "estimated time unknown" in " ".join(str(expected).split())


@pytest.mark.needs("estimator")
def test_a_built_graph_and_a_dlc_have_costs():
    builder = qe.GraphBuilder("main")
    builder.output(builder.op("Relu", [builder.input("x", (256, 256), "float32")], (256, 256), name="y"))
    cost = qe.estimate(builder, ESTIMATED)
    assert cost.read_bytes == MIB // 4 and cost == qe.compile(builder, ESTIMATED).graph().cost
    assert qe.estimate(SAMPLES / "layers.dlc", ESTIMATED).seconds > 0
    with pytest.raises(qe.QnnError, match="no float arithmetic"):
        qe.estimate(builder, "QCS6490")


@pytest.mark.parametrize(("asked", "used"), [("X Elite", ESTIMATED), ("QCS6490", "SA8540"), ("8 Elite", "SA8797")])
@pytest.mark.needs("estimator")
def test_an_soc_without_an_estimator_gets_the_nearest_and_says_which(asked, used):
    cost = qe.estimate(quantized_dense(), asked)
    assert cost.soc == used and cost.seconds > 0 and cost.cpu_nodes == ()
    assert f"{used}, in place of the {cost.stands_in_for}" in str(cost) and "estimates" in str(cost)


@pytest.mark.needs("estimator")
def test_the_stand_in_has_the_vtcm_of_a_smaller_soc(monkeypatch):
    module, seen = sys.modules[qe.estimate.__module__], []
    real = module.cost_of
    monkeypatch.setattr(module, "cost_of", lambda plan, infos: seen.extend(infos) or real(plan, infos))
    assert qe.estimate(quantized_dense(), "QCS6490").soc == "SA8540"
    assert [graph.vtcm_mb for info in seen for graph in info.graphs.values()] == [2]


@pytest.mark.needs("estimator")
def test_the_stand_in_does_not_take_floats_that_the_soc_lacks():
    assert qe.estimate(LAYER, "QCS6490").cpu_nodes == ("y (MatMul)",)


@pytest.mark.needs("estimator")
def test_ops_that_had_no_cost_are_said():
    cost = dataclasses.replace(qe.estimate(LAYER, ESTIMATED), ops_without_cost=3)
    assert "not counting 3 ops that have no cost" in str(cost)


@pytest.mark.needs("estimator")
def test_the_command(tmp_path, capsys):
    onnx.save(SPLIT, path := str(tmp_path / "model.onnx"))
    assert main(["estimate", path, "--soc", "X Elite", "--cpu-node", "middle"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "in place of the SC8380XP" in shown and "spilled to DDR 0 B" in shown and "on the CPU middle" in shown
    assert main(["estimate", path, "--json", "--optimization", "1"]) == 0
    lower, upper = (found := json.loads(capsys.readouterr().out))["seconds_bounds"]
    assert lower <= found["seconds"] <= upper and found["cpu_nodes"] == []


def test_a_compiler_that_gives_no_time_is_warned_of(monkeypatch):
    monkeypatch.setattr(socs, "nearest_with_estimator", lambda number: number)
    with pytest.warns(RuntimeWarning, match="gives no time .* Linux on x86-64"):
        cost = qe.estimate(LAYER, "SM8650")
    assert cost.seconds is None and cost.written_bytes == MIB // 4


def profiled(step):
    with sm.profile() as profile:
        step.run()
    inside = {row["what"]: row["nbytes_per_run"] for row in json.loads(profile.to_json())["inside"]}
    return inside, " ".join(profile.table().split())


def test_the_profile_shows_the_traffic_of_a_graph_that_copies_nothing():
    graph = qe.compile_onnx(LAYER, backend="sim").graph()
    inside, table = profiled(graph.bind())
    assert inside == {"read": graph.cost.read_bytes, "written": MIB // 4}
    assert "256.0 KiB written" in table and "estimate" in table and "no copies" in table


@pytest.mark.needs("estimator")
def test_the_profile_never_says_no_copies_of_a_graph_that_spills(tmp_path):
    context = qe.compile_onnx(SPILLING, backend="sim", vtcm_mb=1)
    inside, table = profiled(context.graph().bind())
    assert inside["spilled"] == context.graph().cost.spilled_bytes > MIB
    assert "no copies" not in table and "MiB spilled fix: compile with a larger vtcm_mb" in table
    assert qe.estimate(SPILLING, vtcm_mb=8).spilled_bytes == 0
    context.save(tmp_path / "model.bin")
    forget(tmp_path)
    inside, table = profiled(qe.load(tmp_path / "model.bin", "sim").graph().bind())
    assert inside == {"or more spilled": context.spill_fill_size} and "no copies" not in table


def test_nor_of_one_that_rewrites_its_state():
    text = "g (float[64,64] past, float[1,64] x) => (y) { kept = Slice(past, one, end)  y = Concat<axis=0>(kept, x) }"
    graph = qe.compile_onnx(parsed(text, one=np.int64([1]), end=np.int64([64])), backend="sim").graph()
    inside, table = profiled(graph.bind(state={"past": "y"}))
    assert inside["of state rewritten"] == 64 * 64 * 4 and "no copies" not in table and "append=" in table
    assert "no copies" in profiled(graph.bind())[1]
