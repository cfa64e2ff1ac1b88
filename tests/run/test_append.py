import asyncio
import concurrent.futures
import contextlib

import numpy as np
import onnx.parser
import pytest
from child import in_child
from storms import storm

import qnn_exec as qe
import sharedmem as sm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CAPACITY = 12
# A cache with its positions on each of three axes. The last has another dtype.
PAIRS = {"first": "new_first", "middle": "new_middle", "last": "new_last"}
AXES = dict(zip(PAIRS, range(3), strict=True))


def shape_of(name, positions):
    return tuple(positions if axis == AXES[name] else extent for axis, extent in enumerate((2, 3, 5)))


def step_graph(graph_name, count, capacity=CAPACITY):
    """new_NAME = -x_NAME, and seen_NAME = -NAME. The state h counts the runs."""
    b = qe.GraphBuilder(graph_name)
    for name in PAIRS:
        dtype = "float16" if name == "last" else "float32"
        for given, result, positions in ((f"x_{name}", f"new_{name}", count), (name, f"seen_{name}", capacity)):
            shape = shape_of(name, positions)
            b.output(b.op("ElementWiseNeg", [b.input(given, shape, dtype)], shape, name=result))
    operands = [b.input("h", (4,), "int32"), b.constant("one", np.ones(4, "int32"))]
    b.output(b.op("ElementWiseAdd", operands, (4,), name="h_next"))
    return b


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    quantized = qe.GraphBuilder("quantized")
    steps, coarser = qe.Quantization(0.5, 100), qe.Quantization(1.0, 100)
    cache = quantized.input("cache", (4, 8), "uint8", steps)
    for name, rows, result in (("same", 1, steps), ("two", 2, steps), ("coarser", 1, coarser)):
        x = quantized.input(f"x_{name}", (rows, 8), "uint8", steps)
        quantized.output(quantized.op("ElementWiseAdd", [x, x], x.shape, name=name, quantization=result))
    other = quantized.input("other", (4, 8), "uint8", steps)
    quantized.output(quantized.op("ElementWiseAdd", [cache, other], (4, 8), name="sum", quantization=steps))
    graphs = [step_graph("prefill", 4), step_graph("decode", 1), step_graph("longer", 1, 13), quantized]
    qe.compile(graphs).save(path := tmp_path_factory.mktemp("append") / "model.bin")
    return path


@pytest.fixture
def context(model):
    with qe.load(model, "sim") as context:
        yield context


def fill(step, random):
    """Give each slot's source whole numbers, and return what the slots will then hold."""
    for name in PAIRS:
        step.inputs[f"x_{name}"][...] = random.integers(1, 500, step.inputs[f"x_{name}"].shape)
    return {name: -step.inputs[f"x_{name}"] for name in PAIRS}


def positions_of(step, name):
    return np.moveaxis(step.inputs[name], AXES[name], 0)


@pytest.mark.parametrize("watcher", [contextlib.nullcontext, sm.no_copies, sm.profile])
def test_two_graphs_append_to_one_cache_along_any_axis(context, counts, watcher):
    prefill = context.graph("prefill").bind(append=PAIRS)
    decode = context.graph("decode").bind(append=prefill)
    expected = {name: np.zeros((0, *positions_of(decode, name).shape[1:])) for name in PAIRS}
    random, registrations = np.random.default_rng(0), counts.registrations
    with watcher():
        for turn, step in enumerate((decode, prefill, decode, prefill, decode, decode)):
            before, slots = {name: step.inputs[name].copy() for name in PAIRS}, fill(step, random)
            outputs = step.run() if turn % 2 else asyncio.run(step.run_async())
            for name, axis in AXES.items():
                assert np.array_equal(outputs[f"seen_{name}"].round(), -before[name].round())
                expected[name] = np.concatenate([expected[name], np.moveaxis(slots[name], axis, 0)])
                assert prefill.length == decode.length == len(expected[name])
                assert np.array_equal(positions_of(prefill, name)[: step.length].round(), expected[name])
                assert not positions_of(decode, name)[step.length :].any()
    assert (decode.length, counts.registrations, counts.copied_bytes) == (CAPACITY, registrations, 0)


def test_the_profile_counts_the_slots_and_not_the_cache(context):
    step = context.graph("decode").bind(append=PAIRS)
    with sm.profile() as profile, sm.no_copies():
        step.run()
        step.run()
    slots = 4 * 15 + 4 * 10 + 2 * 6
    assert (profile.runs, profile.copied_bytes, profile.by_address_bytes) == (2, 2 * slots, 0)
    assert {(row.route, row.reason) for row in profile.copies} == {("copied", "appended to a cache")}
    assert "new_first, new_middle and 1 more" in str(profile) and "no copies" not in str(profile)


@pytest.mark.parametrize("watcher", [contextlib.nullcontext, sm.profile])
def test_a_full_cache_is_an_error_and_nothing_is_written(context, watcher):
    step, random = context.graph("prefill").bind(append=PAIRS, state={"h": "h_next"}), np.random.default_rng(0)
    step.length = np.int64(5)
    fill(step, random)
    step.run()
    fill(step, random)
    before = {name: array.copy() for name, array in {**step.inputs, **step.outputs}.items()}
    with watcher(), pytest.raises(ValueError, match="full: 9 of its 12 positions are in use, and a run adds 4"):
        step.run()
    assert step.length == 9
    assert all(np.array_equal(array, before[name]) for name, array in {**step.inputs, **step.outputs}.items())
    step.length = 8
    assert step.run()["h_next"][0] == 2 and step.length == CAPACITY
    assert np.array_equal(step.inputs["first"][5:8], before["first"][5:8])
    assert np.array_equal(step.inputs["first"][8:], step.outputs["new_first"])
    step.reset()
    assert step.length == 0 and not any(step.inputs[name].any() for name in (*PAIRS, "h"))


def test_a_given_array_is_the_cache_and_keeps_its_contents(context):
    mine = np.full(shape_of("middle", CAPACITY), 7, "float32")
    step = context.graph("decode").bind({"middle": mine}, append={"middle": "new_middle"})
    step.length = 3
    step.run()
    assert mine[1, :, 4].tolist() == [7] * 3 + [0] + [7] * 8


def test_a_quantized_cache_starts_at_real_zero(context):
    graph = context.graph("quantized")
    step = graph.bind({"x_same": graph.inputs["x_same"].quantize(np.ones((1, 8)))}, append={"cache": "same"})
    step.run()
    assert graph.inputs["cache"].dequantize(step.inputs["cache"])[:, 0].tolist() == [2, 0, 0, 0]


def test_threads_each_get_positions_of_their_own(context):
    steps = [context.graph("decode").bind(append=PAIRS)]
    steps += [context.graph("decode").bind(append=steps[0]) for _ in range(2)]

    def run_until_full(number):
        steps[number].inputs["x_first"][...], runs = -number, 0
        with contextlib.suppress(ValueError):
            while steps[number].run():
                runs += 1
        return runs

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for _ in range(10):
            steps[0].length = 0
            runs = list(pool.map(run_until_full, range(3)))
            assert np.bincount(steps[0].inputs["first"][:, 0, 0].round().astype(int), minlength=3).tolist() == runs


def test_a_model_of_several_parts_appends_from_either_device():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17]>
        g (float[4,8] a, float[4,8] b, float[1,8] x) => (float[1,8] new_a, float[1,8] new_b, float[4,8] total) {
            new_a = Add(x, x)  new_b = Sinh(new_a)  both = Add(a, b)  total = Add(both, new_b) }""")
    graph = qe.compile_onnx(model, backend="sim", cpu_fallback=True).graph()
    assert {part.device for part in graph.parts} == {"npu", "cpu"}
    step, x = graph.bind(append={"a": "new_a", "b": "new_b"}), np.float32([0.25, 0.5, 0.75, 0])
    for value in x:
        step.inputs["x"][...] = value
        step.run()
    np.testing.assert_allclose(step.outputs["total"][:, 0], 2 * x + np.sinh(2 * x), atol=0.01)


@pytest.mark.needs("signals")
@in_child(quiet=True)
def test_a_storm_of_interrupts_leaves_length_contents_and_state_in_agreement(model):
    step = qe.load(model, "sim").graph("decode").bind(append=PAIRS, state={"h": "h_next"})
    for name in PAIRS:
        step.inputs[f"x_{name}"][...] = 1

    def run_once():
        step.reset()
        try:
            step.run()
        except KeyboardInterrupt:
            written = [np.count_nonzero(positions_of(step, name)[:, 0, 0]) for name in PAIRS]
            assert written == [step.length] * 3 and step.inputs["h"][0] == step.length
            lengths.add(step.length)
            raise

    for watcher in (contextlib.nullcontext, sm.profile):
        lengths = set()
        with watcher():
            storm(run_once, 600)
        assert 0 in lengths


def test_mistakes(context, model):
    decode, quantized = context.graph("decode"), context.graph("quantized")
    step, cache = decode.bind(append=PAIRS), sm.zeros(shape_of("first", CAPACITY), "float32")
    pair, read_only = {"first": "new_first"}, np.broadcast_to(cache, cache.shape)
    for graph, options, error, said in (
        (decode, {"append": ["first"]}, TypeError, "append is a mapping"),
        (decode, {"append": {"new_first": "first"}}, ValueError, "unknown input 'new_first'"),
        (decode, {"append": {"first": "z"}}, ValueError, "unknown output 'z'"),
        (decode, {"append": {"first": "new_middle"}}, ValueError, "shorter along one axis"),
        (decode, {"append": {"x_first": "seen_first"}}, ValueError, "shorter along one axis"),
        (decode, {"append": {"first": "seen_first"}}, ValueError, "use state="),
        (decode, {"append": {"first": "new_last"}}, ValueError, "one dtype"),
        (decode, {"append": pair, "state": {"first": "seen_first"}}, ValueError, "both state and append"),
        (decode, {"append": pair, "inputs": {"first": read_only}}, ValueError, "read-only"),
        (decode, {"append": pair, "inputs": {"first": cache.astype("float64")}}, sm.CopyError, "dtype"),
        (decode, {"append": pair, "inputs": {"first": cache, "x_first": cache[5:6]}}, ValueError, "of its own"),
        (decode, {"append": pair, "inputs": {"first": cache}, "outputs": {"new_first": cache[1:2]}}, ValueError, "own"),
        (decode, {"append": step, "inputs": {"first": cache}}, ValueError, "shared cache"),
        (decode, {"append": decode.bind()}, ValueError, "no cache"),
        (decode, {"state": step}, ValueError, "no state"),
        (context.graph("longer"), {"append": step}, ValueError, "tensors differ"),
        (qe.load(model, "sim").graph("decode"), {"append": step}, ValueError, "one context"),
        (quantized, {"append": {"cache": "coarser"}}, ValueError, "quantization"),
        (quantized, {"append": {"cache": "same", "other": "two"}}, ValueError, "one length"),
    ):
        with pytest.raises(error, match=said):
            graph.bind(**options)
    for length, error in ((-1, ValueError), (CAPACITY + 1, ValueError), (2**70, ValueError), (1.0, TypeError)):
        with pytest.raises(error, match="length must be"):
            step.length = length
    assert step.length == 0 and not hasattr(decode.bind(), "length")
    context.close()
    with pytest.raises(ValueError, match="closed"):
        step.run()
