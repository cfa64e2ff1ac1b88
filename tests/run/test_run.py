import asyncio
import logging
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from child import run_child
from graphs import adder, assert_close, doubler, noise
from numpy.lib.stride_tricks import as_strided
from support import IS_WINDOWS, address, memfd

import qnn_exec as qe
import sharedmem as sm


def routes(profile):
    return {row.tensor: (row.route, row.reason) for row in profile.tensors}


@pytest.mark.parametrize("backend", ["sim", "htp"])
def test_outputs_are_shared_and_the_callers_to_keep(adder_file, backend):
    context = qe.load(adder_file, backend)
    graph = context.graph()
    a, b = noise(64), noise(64, seed=1)
    results = [graph.run({"a": a, "b": other})["y"] for other in (b, a, b)]
    context.close()
    for y, expected in zip(results, (a + b, a + a, a + b), strict=True):
        assert sm.is_shared(y)
        assert_close(y, expected)


def test_specs(graph):
    assert list(graph.inputs) == ["a", "b"]
    assert graph.outputs["y"] == qe.TensorSpec("y", (64,), np.dtype("float32"), 256, None)


def in_tensor(array):
    tensor = sm.Tensor(array.shape, array.dtype)
    tensor.numpy()[...] = array
    return tensor


def unaligned(array):
    view = sm.empty(array.nbytes + 1, "uint8")[1:].view(array.dtype)
    view[...] = array
    return view


REGISTERED, ORDINARY = ("registered", ""), ("by address", "ordinary memory")
GIVEN_AS = {
    "array": (lambda a: a, REGISTERED),
    "view": (lambda a: sm.asarray(np.stack([0 * a, a]))[1], REGISTERED),
    "tensor": (in_tensor, REGISTERED),
    "buffer": (lambda a: in_tensor(a).buffer, REGISTERED),
    "shared torch": (lambda a: torch.from_numpy(a), REGISTERED),
    "shared jax": (lambda a: jnp.from_dlpack(in_tensor(a)), REGISTERED),
    "adopted fd": (
        lambda a: sm.Buffer.from_fd(memfd(bytes(64) + a.tobytes()), readonly=True).tensor(64, "float32", 64),
        REGISTERED,
    ),
    "ordinary": (np.array, ORDINARY),
    "torch": (lambda a: torch.tensor(a, requires_grad=True), ORDINARY),
    "jax": (lambda a: jnp.array(a.tolist()), ORDINARY),
    "float64": (lambda a: a.astype("float64"), ("copied", "dtype")),
    "big-endian": (lambda a: a.astype(">f4"), ("copied", "dtype")),
    "bfloat16": (lambda a: torch.tensor(a).bfloat16(), ("copied", "dtype")),
    "list": (lambda a: a.tolist(), ("copied", "dtype")),
    "reversed": (lambda a: sm.asarray(a[::-1], copy=True)[::-1], ("copied", "layout")),
    "unaligned": (unaligned, ("copied", "layout")),
}


@pytest.mark.parametrize("kind", GIVEN_AS)
def test_each_kind_of_input_takes_its_route(sim, counts, kind):
    make, route = GIVEN_AS[kind]
    graph, a, b = sim.graph(), noise(64), noise(64, seed=1)
    inputs = {"a": make(a), "b": b}
    with sm.profile() as profile:
        assert_close(graph.run(inputs)["y"], a + b)
    assert routes(profile) == {"a": route, "b": REGISTERED, "y": REGISTERED}
    assert profile.by_address_bytes == counts.copied_bytes == (256 if route == ORDINARY else 0)
    assert profile.copied_bytes == (256 if route[0] == "copied" else 0)
    assert_close(graph.run(inputs)["y"], a + b)
    if route == REGISTERED:
        assert_close(graph.run(inputs, copy=False)["y"], a + b)
    else:
        with pytest.raises(sm.CopyError, match=f"input 'a'.*{route[1]}"):
            graph.run(inputs, copy=False)


def test_a_backend_without_handles_goes_by_address(adder_file):
    a = noise(64)
    with qe.load(adder_file) as context, sm.profile() as profile:
        context.register(a)
        assert_close(context.graph().run({"a": a, "b": a}, copy=False)["y"], 2 * a)
        assert not context.takes_handles
    assert set(routes(profile).values()) == {("by address", "a backend without handles")}
    with pytest.raises(sm.CopyError, match="ordinary"):
        qe.load(adder_file).graph().run({"a": a, "b": a.copy()}, copy=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sm.zeros(64, "float32"),
        lambda: torch.zeros(64),
        lambda: np.zeros(64),
        lambda: np.zeros(128, "float32")[::2],
    ],
)
def test_out_is_written_in_place(graph, make):
    for seed in range(2):
        a, out = noise(64, seed=seed), make()
        result = graph.run({"a": a, "b": a}, out={"y": out})["y"]
        assert_close(np.asarray(out), 2 * a)
        assert np.shares_memory(result, out)


def test_conversions_reuse_one_buffer_and_copy_true_copies(sim, counts):
    inputs, out = {"a": np.ones(64), "b": noise(64)}, {"y": noise(64)}
    sim.graph().run(inputs, out)
    with sm.profile() as profile:
        sim.graph().run(inputs, out)
    assert [event.kind for event in profile.events if event.kind != "tensor"] == ["run"]
    with sm.profile() as profile:
        sim.graph().run(inputs, out, copy=True)
    assert routes(profile)["b"] == ("copied", "copy requested")


GOOD = np.ones(64, "float32")
READ_ONLY = np.frombuffer(bytes(256), "float32")


@pytest.mark.parametrize(
    ("inputs", "out", "error", "message"),
    [
        ({"a": GOOD}, None, ValueError, r"missing input 'b' \(float32\[64\]\)"),
        ({"a": GOOD, "c": GOOD}, None, ValueError, r"unknown input 'c'.*\['a', 'b'\]"),
        ({"a": GOOD, "b": GOOD, "c": GOOD}, None, ValueError, "unknown input 'c'"),
        ({"a": GOOD, "b": GOOD}, {"z": GOOD}, ValueError, "unknown output 'z'"),
        ([GOOD, GOOD], None, TypeError, "mapping"),
        ({"a": GOOD, "b": GOOD[:63]}, None, ValueError, r"input 'b' must have shape \(64,\), not \(63,\)"),
        ({"a": GOOD, "b": GOOD.reshape(8, 8)}, None, ValueError, "reshape it"),
        ({"a": GOOD, "b": GOOD}, {"y": GOOD[:32]}, ValueError, "output 'y' must have shape"),
        ({"a": GOOD, "b": sm.Buffer.host(255)}, None, ValueError, "takes 256 bytes"),
        ({"a": GOOD, "b": None}, None, TypeError, "input 'b' must be an array"),
        ({"a": GOOD, "b": GOOD.astype("complex64")}, None, TypeError, "complex64"),
        ({"a": GOOD, "b": torch.ones(64, device="meta")}, None, TypeError, "input 'b'.*CPU"),
        ({"a": GOOD, "b": GOOD}, {"y": READ_ONLY}, ValueError, "output 'y' is read-only"),
        ({"a": GOOD, "b": GOOD}, {"y": [0.0] * 64}, ValueError, "read-only"),
        ({"a": GOOD, "b": GOOD}, {"y": as_strided(GOOD.copy(), (64,), (0,))}, ValueError, "items overlap"),
        ({"a": GOOD, "b": GOOD}, {"y": as_strided(GOOD.copy(), (64,), (2,))}, ValueError, "items overlap"),
        ({"a": GOOD, "b": GOOD}, {"y": torch.zeros(1).expand(64)}, ValueError, "items overlap"),
        ({"a": GOOD, "b": np.ma.masked_less(GOOD, 2)}, None, TypeError, "input 'b'.*mask"),
        ({"a": GOOD, "b": GOOD}, {"y": np.ma.ones(64, "float32")}, TypeError, "output 'y'.*mask"),
        ({"a": GOOD, "b": GOOD}, {"y": np.ones(64, "int32")}, TypeError, "lose data"),
    ],
)
def test_bad_input_never_reaches_the_backend(graph, counts, inputs, out, error, message):
    with pytest.raises(error, match=message):
        graph.run(inputs, out)
    assert counts.executions == counts.register_calls == 0
    assert_close(graph.run({"a": GOOD, "b": GOOD})["y"], 2 * GOOD)


def test_a_torch_tensor_without_its_storage_is_refused(graph):
    tensor = torch.ones(64)
    tensor.untyped_storage().resize_(0)
    for call in (graph.run, graph.bind):
        with pytest.raises(ValueError, match="input 'b'.*storage"):
            call({"a": GOOD, "b": tensor})


def test_reading_a_torch_tensor_leaves_it_untouched():
    tensor, builder = torch.ones(4), qe.GraphBuilder()
    builder.constant("w", tensor)
    builder.input("x", 4, "uint8", qe.Quantization(0.5)).spec.quantize(tensor)
    assert tensor.resize_(10_000).shape == (10_000,)


def test_integers_convert_only_when_nothing_is_lost():
    graph = qe.compile(doubler(shape=(2,), dtype="int32")).graph()
    assert graph.run({"x0": [3, -4]})["y0"].tolist() == [6, -8]
    with pytest.raises(ValueError, match="out of range for int32"):
        graph.run({"x0": [2**31, 0]})
    with pytest.raises(TypeError, match="float64 to int32"):
        graph.run({"x0": [1.0, 2.0]})
    with pytest.raises(ValueError, match="output 'y0'.*out of range for int8"):
        graph.run({"x0": [100, 0]}, {"y0": np.zeros(2, "int8")})


@pytest.mark.parametrize("backend", ["sim", "htp"])
def test_outputs_may_not_overlap(backend):
    graph, x, room = qe.compile(doubler(count=2), backend=backend).graph(), noise(64), sm.zeros(128, "float32")
    inputs = {"x0": x, "x1": x}
    graph.run(inputs, {"y0": room[:64], "y1": room[64:]})
    graph.run(inputs, {"y0": room[::2], "y1": room[1::2]})
    assert_close(room, np.repeat(2 * x, 2))
    for second in (room[:64], room[63:127], room[::2]):
        for call in (graph.run, graph.bind):
            with pytest.raises(ValueError, match="overlap"):
                call(inputs, {"y0": room[:64], "y1": second})


def test_a_view_of_freed_memory_is_refused(sim, manager):
    start = manager.alloc_mem(256)
    dangling = np.ctypeslib.as_array((np.ctypeslib.ctypes.c_float * 64).from_address(start))
    manager.free_mem(start)
    with pytest.raises(ValueError, match="freed"):
        sim.graph().bind({"a": dangling})


def test_a_binding_sees_later_writes(graph):
    a = torch.zeros(64)
    step = graph.bind({"a": a})
    assert sm.is_shared(step.inputs["b"]) and not step.inputs["b"].any()
    for value in (1, 2):
        a[:], step.inputs["b"][...] = value, 10
        assert step.run() is step.outputs
        assert_close(step.outputs["y"], value + 10)
    with pytest.raises(RuntimeError, match="not resizable"):
        a.resize_(10_000)
    with pytest.raises(TypeError):
        step.inputs["b"] = a
    with pytest.raises(sm.CopyError, match="dtype"):
        graph.bind({"a": np.ones(64)})


def test_a_closed_context_says_so(sim, tmp_path):
    graph, step = sim.graph(), sim.graph().bind()
    graph.run(dict(step.inputs))
    sim.close()
    sim.close()
    uses = [
        step.run,
        graph.bind,
        sim.graph,
        lambda: graph.run(dict(step.inputs)),
        lambda: sim.register(step.inputs),
        lambda: sim.save(tmp_path / "m"),
    ]
    for use in uses:
        with pytest.raises(ValueError, match="context is closed"):
            use()


def test_a_failed_run_has_the_backends_words_and_the_context_goes_on(caplog):
    builder, table = qe.GraphBuilder(), noise(10, 64)
    operands = [builder.constant("table", table), builder.input("i", (1,), "int32")]
    builder.output(builder.op("Gather", operands, (1, 64), name="y", params={"axis": 0}))
    graph = qe.compile(builder).graph()
    with pytest.raises(qe.QnnError, match="graphExecute failed with 1100") as caught:
        graph.run({"i": np.array([10], "int32")})
    assert (caught.value.call, caught.value.code_name) == ("graphExecute", "general error")
    assert ("qnn_exec", logging.ERROR, caught.value.log[0]) in caplog.record_tuples
    assert_close(graph.run({"i": 3})["y"][0], table[3])


def test_nothing_of_qnns_is_printed():
    def child(logs):
        if logs:
            logging.basicConfig(level=logging.DEBUG)
        qe.compile(adder(), cache=False).graph().bind().run()

    result = run_child(child, False)
    assert (result.stdout, result.stderr) == ("", "")
    logged = run_child(child, True)
    chatter = "HtpProvider" if IS_WINDOWS else "LIBNATIVE"
    assert logged.stdout == "" and chatter in logged.stderr and "ERROR" not in logged.stderr


def test_the_next_input_is_filled_while_a_run_is_awaited(adder_file, spy):
    may_finish = threading.Event()
    spy("sim", graphExecute=lambda execute, *arguments: execute(*arguments) if may_finish.wait(30) else 1100)
    graph = qe.load(adder_file, "sim").graph()
    first, second = graph.bind(), graph.bind()

    async def pipeline():
        first.inputs["a"][...] = 1
        running = asyncio.ensure_future(first.run_async())
        await asyncio.sleep(0.01)
        second.inputs["a"][...] = 2
        assert not running.done()
        may_finish.set()
        with sm.no_copies(), pytest.raises(sm.CopyError):
            await graph.run_async({"a": GOOD, "b": GOOD})
        return await running, await second.run_async(), await graph.run_async(second.inputs)

    assert [round(outputs["y"][0]) for outputs in asyncio.run(pipeline())] == [1, 2, 2]
    assert address(first.outputs["y"]) != address(second.outputs["y"])
