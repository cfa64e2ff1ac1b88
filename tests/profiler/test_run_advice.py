"""Each kind of advice on a run's own copies is followed by running the very code that it gives."""

import itertools
import json
import linecache
import multiprocessing
import os
import re

import numpy as np
import pytest
from graphs import assert_close, noise, sim_library
from onnx_models import parsed, quantized_dense

import qnn_exec as qe
import sharedmem as sm
from sharedmem.runtime import events

TURNS = 3
numbers = itertools.count()


def profiled(names, loop, before=()):
    """Runs lines before a loop and in it. Returns a profile of the turns after the first."""
    filename, text = f"advised run {next(numbers)}.py", "\n".join(loop) + "\n"
    linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
    exec("\n".join(before), names)
    exec(code := compile(text, filename, "exec"), names)
    with sm.profile(libraries=True) as profile:
        for _ in range(TURNS):
            exec(code, names)
    return profile


def code_of(fix, where):
    return re.findall(f"\n{where}: +(.*)", fix)


def followed(names, loop, reasons, before=()):
    """Checks why the loop's last line copies, and returns a profile of the loop with that line's fix applied."""
    first = profiled(names, loop, before)
    assert {copy.reason for copy in first.copies} == reasons
    (fix,) = {fix for line in first.lines for fix in line.fixes if first.copies[0].fix in fix}
    assert all(piece in first.table() for piece in fix.split("\n"))
    names["first"] = {name: np.array(array) for name, array in names.pop("result", {}).items()}
    advised = [(code_of(fix, f"on line {lineno}") or [line])[0] for lineno, line in enumerate(loop[:-1], 1)]
    advised += code_of(fix, "in the loop") or loop[-1:]
    return profiled(names, advised, code_of(fix, "before the loop"))


def moved(profile):
    return sum(line.nbytes for line in profile.lines)


@pytest.fixture
def names(sim, adder_file):
    given = {"a": np.array(noise(64)), "b": np.array(noise(64, seed=1)), "s": noise(64, seed=2), "y": noise(64)}
    given |= {"frame": np.arange(64, dtype="uint8"), "wide": sm.zeros(64), "long": noise(128)}
    return given | {"np": np, "sm": sm, "qe": qe, "os": os, "graph": sim.graph(), "path": adder_file}


ORDINARY, DTYPE, LAYOUT = {"ordinary memory"}, {"dtype"}, {"layout"}
CALL_OVER_THREE_LINES = "result = graph.run(", "    {'a': (frame / 255).astype(np.float32), 'b': s},", ")"


@pytest.mark.parametrize(
    ("reasons", "loop"),
    [
        (ORDINARY, ["result = graph.run({'a': a * b, 'b': s})"]),
        (ORDINARY, ["x = np.exp(a)", "result = graph.run(inputs={'a': x, 'b': x})"]),
        (ORDINARY, ["x = np.zeros(64, 'float32')", "x += a", "result = graph.run({'a': x, 'b': s})"]),
        (ORDINARY, ["\n".join(CALL_OVER_THREE_LINES)]),
        (ORDINARY, ["result = graph.run({'a': s, 'b': s}, {'y': a})"]),
        (DTYPE, ["x = frame / 255", "result = graph.run({'a': x, 'b': s})"]),
        (DTYPE, ["result = graph.run({'a': s, 'b': s}, out={'y': wide})"]),
        (LAYOUT, ["result = graph.run({'a': s, 'b': s}, {'y': long[::2]})"]),
        (ORDINARY | DTYPE | LAYOUT, ["result = graph.run({'a': a + 1, 'b': frame / 2}, {'y': long[::2]})"]),
        ({"copy requested"}, ["result = graph.run({'a': s, 'b': s}, copy=True)"]),
        ({"overlaps an input"}, ["long[:] = 1", "result = graph.run({'a': long[:64], 'b': s}, {'y': long[32:96]})"]),
    ],
)
def test_the_rewritten_lines_give_the_same_result_and_move_nothing(names, reasons, loop):
    with np.errstate():
        np.setbufsize(16)  # numpy casts through a buffer of its own, which must not pass for a whole array.
        after = followed(names, loop, reasons)
    assert (after.copies, after.runs) == ([], TURNS) and moved(after) < TURNS * names["s"].nbytes
    assert not any("sm.convert" in line.source for line in after.lines)
    assert_close(names["result"]["y"], names["first"]["y"])


@pytest.mark.parametrize(
    ("reasons", "loop"),
    [
        (LAYOUT, ["result = graph.run({'a': long[::2], 'b': s})"]),
        (DTYPE, ["feed = {'a': frame, 'b': s}", "result = graph.run(feed)"]),
        (ORDINARY, ["x = a * 2", "x, _ = b, 0", "result = graph.run({'a': x, 'b': s})"]),
        (ORDINARY, ["x = [2.0] * 64", "x = np.float32(x)", "result = graph.run({'a': x, 'b': s})"]),
    ],
)
def test_an_input_of_unknown_making_is_converted_by_the_line_and_that_is_said(names, reasons, loop):
    assert "still a pass" in profiled(names, loop).table()
    assert followed(names, loop, reasons).copies == []
    assert_close(names["result"]["y"], names["first"]["y"])


def test_an_output_at_an_inputs_address_gets_its_own(names):
    b = qe.GraphBuilder()
    b.output(b.op("ReduceSum", [b.input("x", (2, 64), "float32")], (64,), name="y", params={"axes": [0]}))
    names |= {"graph": qe.compile(b, backend="sim").graph(), "x": noise(2, 64)}
    after = followed(names, ["graph.run({'x': x}, {'y': x[0]}, overlap=True)"], {"same place as another tensor"})
    assert moved(after) == 0
    assert_close(names["shared_y"], names["x"].sum(0))


def test_a_binding_is_left_to_allocate(names):
    names["name"] = "a"
    assert moved(followed(names, ["step.run()"], ORDINARY, ["step = graph.bind({'a': a})"])) == 0
    assert_close(names["step"].outputs["y"], names["a"] + names["b"])


def test_what_asarray_copied_is_made_in_shared_memory(names):
    names |= {"shape": 64, "dtype": "float32"}
    assert moved(followed(names, ["array = sm.asarray(a + b)"], ORDINARY)) == 0
    assert_close(
        names["graph"].run({"a": names["array"], "b": names["s"]}, copy=False)["y"], sum(map(names.get, "abs"))
    )


def test_what_is_shareable_is_not_pickled(names):
    names |= {"queue": multiprocessing.SimpleQueue(), "shape": 64, "dtype": "float32"}
    before = profiled(names, ["pickle.dumps(tensor)"], ["import pickle", "tensor = sm.Tensor(shape, dtype)"])
    (fix,) = (fix for line in before.lines for fix in line.fixes if "shareable" in fix)
    after = profiled(names, [*code_of(fix, "in the loop"), "got = queue.get()"], code_of(fix, "before the loop"))
    names["tensor"].numpy()[:] = 7
    assert before.copied_bytes > 0 == after.copied_bytes and set(names["got"].numpy()) == {7}


def test_scaling_and_quantizing_become_one_pass(names):
    names["graph"] = qe.compile_onnx(quantized_dense(), backend="sim", quantized_io=True).graph()
    names["frame"] = np.arange(0, 256, 8, dtype="uint8").reshape(2, 16)
    assert moved(followed(names, ["x = frame / 255", "result = graph.run({'x': x})"], {"quantization"})) == 0
    assert np.array_equal(names["result"]["y"], names["first"]["y"])


RUN = ["result = graph.run({'a': s, 'b': y})"]


def test_a_backend_with_handles_registers(names):
    after = followed(names, RUN, {"a backend without handles"}, ["graph = qe.load(path, 'htp').graph()"])
    assert moved(after) == 0 < after.registered_bytes


def test_registration_is_turned_on(names, monkeypatch):
    monkeypatch.setenv("QNN_EXEC_REGISTER", "0")
    set_up = ["backend = 'sim'", "graph = qe.load(path, backend).graph()"]
    after = followed(names, RUN, {"registration is turned off"}, set_up)
    assert moved(after) == 0 < after.registered_bytes


@pytest.mark.filterwarnings("ignore:the backend refused a mapping")
def test_freeing_and_trimming_make_room_for_a_mapping(names, counts):
    names["unused"] = sm.Tensor(2**22, "float32", shareable=True).numpy()[:64]
    names["graph"].run({"a": names["unused"], "b": names["s"]}, {"y": names["y"]})
    full = counts.live_handles
    names["x"] = sm.Tensor(64, "float32", shareable=True).numpy()
    names["refuse_if_full"] = lambda: sim_library().qnn_sim_refuse_mapping(counts.live_handles >= full)
    try:
        after = followed(names, ["refuse_if_full()", "graph.run({'a': x, 'b': s}, {'y': y})"], {"mapping refused"})
    finally:
        sim_library().qnn_sim_refuse_mapping(0)
    assert moved(after) == 0 < after.registered_bytes


@pytest.fixture
def session(names):
    model = parsed("g (float[1,N] x) => (float[1,N] y) { y = Relu(x) }")
    names["session"] = qe.InferenceSession(model.SerializeToString(), buckets={"N": [64]}, backend="sim")


def test_a_session_is_fed_a_shared_array(names, session):
    names |= {"a": names["a"][None], "shapes": {"x": (1, 64)}, "dtypes": {"x": "float32"}}
    assert moved(followed(names, ["outputs = session.run(None, {'x': a * 2})"], ORDINARY)) == 0
    assert_close(names["outputs"][0], np.maximum(names["a"] * 2, 0))


def test_a_feed_is_made_at_its_buckets_size(names, session):
    names |= {"a": noise(1, 40), "b": noise(1, 40, seed=1), "length": 40}
    names |= {"bucket_shape": (1, 64), "dtype": "float32", "name": "x"}
    after = followed(names, ["outputs = session.run(None, {'x': a + b})"], {"padded to a bucket"})
    assert (after.copies, after.temporaries) == ([], [])
    assert_close(names["outputs"][0][:, :40], np.maximum(names["a"] + names["b"], 0))


def notes_on(names, line, before=()):
    """Returns what a profile says of the graph itself, by reason."""
    profile = profiled(names, [line], before)
    report = json.loads(profile.to_json())
    notes = {row["reason"]: row["fix"] for row in (*report["advice"], *report["inside"]) if row["reason"]}
    assert all(f" {piece}\n" in f"{profile}\n" for fix in notes.values() for piece in fix.split("\n"))
    return notes


STEM = parsed(
    """g (float[1,3,256,256] image) => (y) {
        c = Conv<strides=[2,2]>(image, w)   p = MaxPool<kernel_shape=[4,4], strides=[4,4]>(c)   y = Flatten(p) }""",
    w=noise(8, 3, 3, 3),
)
SPILLING = parsed(
    """g (float[1024,8] x) => (y) {
        t = Transpose(x)   s = MatMul(x, t)   p = Softmax(s)   a = MatMul(p, x)   b = Relu(a)   y = MatMul(p, b) }"""
)
needs_estimator = pytest.mark.needs("estimator")


@pytest.mark.parametrize(
    ("reason", "model", "options"),
    [
        ("float edge of a quantized model", quantized_dense(), {}),
        pytest.param("the NPU transposes it to channels last at each run", STEM, {}, marks=needs_estimator),
        pytest.param("the NPU casts it to half precision at each run", STEM, {}, marks=needs_estimator),
        pytest.param("intermediates exceed the VTCM", SPILLING, {"vtcm_mb": 1}, marks=needs_estimator),
    ],
    ids=["quantized_io", "channels_last", "half_io", "vtcm_mb"],
)
def test_compiling_as_advised_takes_the_work_out_of_the_graph(names, reason, model, options):
    names |= {"model": model, "options": options | {"soc": "QCS9100", "backend": "sim"}}
    names["graph"] = first = qe.compile_onnx(model, **names["options"]).graph()
    fix = notes_on(names, "graph.bind().run()")[reason]
    assert reason not in notes_on(names, "graph.bind().run()", code_of(fix, "before the loop"))
    sizes = [sum(spec.nbytes for spec in graph.inputs.values()) for graph in (names["graph"], first)]
    assert sizes[0] < sizes[1] or names["graph"].cost.seconds < first.cost.seconds


def test_appending_moves_one_position_in_place_of_the_whole_state(names):
    text = """g (float[64,64] past, float[1,64] x) => (new, whole) {
        new = Relu(x)   kept = Slice(past, one, end)   whole = Concat<axis=0>(kept, new) }"""
    names["graph"] = qe.compile_onnx(parsed(text, one=np.int64([1]), end=np.int64([64])), backend="sim").graph()
    names |= {"cache_name": "past", "new_positions_name": "new"}
    (fix,) = notes_on(names, "step.run()", ["step = graph.bind(state={'past': 'whole'})"]).values()
    assert not notes_on(names, *code_of(fix, "in the loop"), code_of(fix, "before the loop"))
    assert profiled(names, code_of(fix, "in the loop")).copied_bytes == TURNS * 64 * 4


def test_every_reason_that_a_caller_can_remove_has_code():
    without = {"appended to a cache", "returned by Decoder.feed", "shape depends on the data"}
    assert qe.Graph and set(events.FIXES) - set(events.CODE) == without
