import asyncio

import numpy as np
import pytest
from graphs import adder, assert_close, doubler, noise

import qnn_exec as qe
import sharedmem as sm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_outputs_are_fed_back_with_no_copy_and_no_registration(graph, counts):
    step = graph.bind(state={"a": "y"})
    inputs, registrations, places = step.inputs, counts.registrations, set()
    inputs["b"][:] = b = noise(64)
    with sm.profile() as profile, sm.no_copies():
        for turn in range(1, 6):
            read = inputs["a"]
            outputs = step.run() if turn % 2 else asyncio.run(step.run_async())
            assert outputs is step.outputs and outputs["y"] is inputs["a"] and not np.shares_memory(read, inputs["a"])
            assert_close(outputs["y"], turn * b)
            places.add(read.ctypes.data)
    assert (len(places), profile.runs, profile.copied_bytes, counts.copied_bytes) == (2, 5, 0, 0)
    assert counts.registrations == registrations
    step.reset()
    assert_close(step.run()["y"], noise(64))
    inputs["a"][:] = 5
    assert_close(step.run()["y"], 5 + noise(64))


def test_a_window_that_slides_is_right_at_16_mib():
    """With one array as both input and output, it would not be."""
    whole, steps = (1, 1024, 512, 32), qe.Quantization(1.0)
    b = qe.GraphBuilder()
    ranges = {"ranges": [[0, 1, 1], [0, 1000, 1], [0, 512, 1], [0, 32, 1]]}
    kept = b.op(
        "StridedSlice", [b.input("h", whole, "uint8", steps)], (1, 1000, 512, 32), params=ranges, quantization=steps
    )
    rows = [b.input("x", (1, 24, 512, 32), "uint8", steps), kept]
    b.output(b.op("Concat", rows, whole, name="h_next", params={"axis": 1}, quantization=steps))
    random = np.random.default_rng(0)
    expected = random.integers(0, 256, whole, "uint8")
    step = qe.compile(b, backend="sim").graph().bind({"h": sm.asarray(expected)}, state={"h": "h_next"})
    for _ in range(2):
        step.inputs["x"][...] = random.integers(0, 256, rows[0].shape, "uint8")
        expected = np.concatenate([step.inputs["x"], expected[:, :1000]], 1)
        assert np.array_equal(step.run()["h_next"], expected)


def test_given_arrays_are_the_two_buffers(graph):
    first, second = noise(64), sm.zeros(64, "float32")
    step = graph.bind({"a": first, "b": np.ones(64, "float32")}, {"y": second}, state={"a": "y"})
    assert step.run()["y"] is second and step.run()["y"] is first
    assert_close(first, noise(64) + 2)


def test_two_graphs_share_one_state(counts):
    context = qe.compile([adder("prefill"), adder("decode"), doubler("other")], backend="sim")
    prefill = context.graph("prefill").bind(state={"a": "y"})
    decode = context.graph("decode").bind(state=prefill)
    prefill.inputs["b"][:], decode.inputs["b"][:], registrations = 10, 1, counts.registrations
    totals = [round(step.run()["y"][0]) for step in (prefill, decode, decode, prefill, prefill, decode)]
    assert totals == [10, 11, 12, 22, 32, 33] and counts.registrations == registrations
    for graph, options, said in (
        (context.graph("other"), {"state": prefill}, "unknown input 'a'"),
        (context.graph("decode"), {"state": prefill, "inputs": {"a": noise(64)}}, "shared state"),
        (context.graph("decode"), {"state": context.graph("decode").bind()}, "no state"),
        (qe.compile(adder(), backend="sim").graph(), {"state": prefill}, "one context"),
    ):
        with pytest.raises(ValueError, match=said):
            graph.bind(**options)


def test_quantized_state_starts_at_real_zero_and_must_keep_its_steps():
    steps, b = qe.Quantization(0.5, 100), qe.GraphBuilder()
    operands = [b.input(name, (4,), "uint8", steps) for name in ("h", "x")]
    for name, result in (("same", steps), ("coarser", qe.Quantization(1.0, 100))):
        b.output(b.op("ElementWiseAdd", operands, (4,), name=name, quantization=result))
    graph = qe.compile(b).graph()
    step = graph.bind({"x": graph.inputs["x"].quantize([1, 2, 3, 4])}, state={"h": "same"})
    for _ in range(2):
        step.run()
        assert graph.outputs["same"].dequantize(step.run()["same"]).tolist() == [2, 4, 6, 8]
        step.reset()
    with pytest.raises(ValueError, match="'coarser' cannot become input 'h'"):
        graph.bind(state={"h": "coarser"})


def test_mistakes(graph):
    one, read_only = noise(64), np.frombuffer(bytes(256), "float32")
    for options, error, said in (
        ({"state": {"y": "a"}}, ValueError, "unknown input 'y'"),
        ({"state": {"a": "z"}}, ValueError, "unknown output 'z'"),
        ({"state": ["a", "y"]}, TypeError, "mapping"),
        ({"state": {"a": "y", "b": "y"}}, ValueError, "two inputs"),
        ({"state": {"a": "y"}, "inputs": {"a": one}, "outputs": {"y": one}, "overlap": True}, ValueError, "overlap"),
        ({"state": {"a": "y"}, "inputs": {"a": one, "b": one}}, ValueError, "overlap"),
        ({"state": {"a": "y"}, "inputs": {"a": read_only}}, ValueError, "read-only"),
        ({"state": {"a": "y"}, "inputs": {"a": np.ones(64)}}, sm.CopyError, "dtype"),
    ):
        with pytest.raises(error, match=said):
            graph.bind(**options)
