import os
import re
import subprocess

import numpy as np
import pytest
from child import child_command
from graphs import adder, assert_close, noise, projector
from numpy.lib.stride_tricks import sliding_window_view
from onnx_models import dense

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._compiler import jobs

SAME_SIZE = {"stride": [1, 1], "pad_amount": [[1, 1], [1, 1]]}


def convolve(x, filters, bias):
    windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    return np.einsum("nhwcij,ijco->nhwo", windows, filters) + bias


def test_a_convolution_network_and_its_intermediates():
    x, filters, bias, dense = noise(1, 8, 8, 3), noise(3, 3, 3, 4, seed=1), noise(4, seed=2), noise(5, 64, seed=3) / 8
    b = qe.GraphBuilder()
    operands = [b.input("x", x.shape, "float32"), b.constant("filters", filters), b.constant("bias", bias)]
    active = b.op("Relu", [b.op("Conv2d", operands, (1, 8, 8, 4), name="conv", params=SAME_SIZE)], (1, 8, 8, 4))
    halving = {"filter_size": [2, 2], "stride": [2, 2], "pad_amount": [[0, 0], [0, 0]]}
    flat = b.op("Reshape", [b.op("PoolMax2d", [active], (1, 4, 4, 4), params=halving)], (1, 64), name="flat")
    b.output(b.op("FullyConnected", [flat, b.constant("dense", dense), None], (1, 5), name="y"))

    convolved = convolve(x, filters, bias)
    pooled = np.maximum(convolved, 0).reshape(4, 2, 4, 2, 4).max((1, 3)).reshape(1, 64)
    outputs = qe.compile(b, backend="sim", dump=["conv", "flat"]).graph().run({"x": x})
    for name, expected in {"y": pooled @ dense.T, "conv": convolved, "flat": pooled}.items():
        assert_close(outputs.pop(name), expected)
    assert not outputs and len(qe.compile(b, dump=True).graph().outputs) == 5
    with pytest.raises(ValueError, match="cannot dump.*'bias'"):
        qe.compile(b, dump=["bias"])


def test_an_attention_block():
    x, fused = noise(6, 16), noise(16, 48, seed=1) / 2
    b = qe.GraphBuilder()
    projected = b.op("MatMul", [b.input("x", x.shape, "float32"), b.constant("fused", fused)], (6, 48))
    q, k, v = b.op("Split", [projected], outputs=[{"shape": (6, 16)}] * 3, params={"axis": 1, "split_index": [16, 32]})
    scores = b.op("MatMul", [q, k], (6, 6), params={"transpose_in1": True})
    b.output(b.op("MatMul", [b.op("Softmax", [scores], (6, 6), params={"beta": 0.25}), v], (6, 16), name="y"))

    q, k, v = np.split(x @ fused, 3, axis=1)
    weights = np.exp(q @ k.T / 4)
    assert_close(qe.compile(b, backend="sim").graph().run({"x": x})["y"], weights / weights.sum(1, keepdims=True) @ v)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_a_quantized_convolution_with_per_axis_weights(dtype):
    x, filters, steps = noise(1, 8, 8, 3), noise(3, 3, 3, 4, seed=1) * [1, 0.5, 0.25, 0.1], np.iinfo(dtype).max
    given, result = qe.Quantization(2 / steps, steps // 2), qe.Quantization(16 / steps, steps // 2)
    by_filter = qe.Quantization(np.abs(filters).max((0, 1, 2)) / 127, axis=3)
    b = qe.GraphBuilder()
    operands = [
        b.input("x", x.shape, dtype, given),
        b.constant("filters", filters, dtype="int8", quantization=by_filter),
    ]
    b.output(b.op("Conv2d", operands, (1, 8, 8, 4), name="y", params=SAME_SIZE, quantization=result))
    context, expected = qe.compile(b, backend="sim"), convolve(x, filters, 0)
    graph, tolerance = context.graph(), 0.08 if dtype == "uint8" else 0.03
    assert (graph.inputs["x"].quantization, graph.outputs["y"].quantization) == (given, result)

    stored, real = sm.empty(x.shape, dtype), np.empty(expected.shape, "float32")
    context.register(stored)
    assert graph.inputs["x"].quantize(x, out=stored) is stored
    with sm.profile() as profile:
        y = graph.run({"x": stored})["y"]
    assert (profile.registrations, profile.copies) == (1, [])
    assert_close(graph.outputs["y"].dequantize(y), expected, tolerance)
    with sm.profile() as profile:
        graph.run({"x": x}, {"y": real})
    assert {(row.tensor, row.reason) for row in profile.copies} == {("x", "quantization"), ("y", "quantization")}
    assert np.array_equal(real, graph.outputs["y"].dequantize(y))


def test_quantize_rounds_saturates_and_checks():
    spec = qe.GraphBuilder().input("x", (2, 3), "int8", qe.Quantization([0.5, 2], [1, -1], axis=0)).spec
    stored = spec.quantize([[0.74, 1e30, -np.inf], [3, 5, -4]])
    assert stored.tolist() == [[2, 127, -128], [1, 1, -3]]
    assert spec.dequantize(stored).tolist() == [[0.5, 63, -64.5], [4, 4, -4]]
    for arguments, error in (
        ((np.full((2, 3), np.nan),), ValueError),
        ((np.ones(6),), ValueError),
        ((stored, np.ones((2, 3))), TypeError),
    ):
        with pytest.raises(error):
            spec.quantize(*arguments)
    for bad in ((0,), (float("nan"),), (1, 0.5), ([1, 2],), ([1, 2], [0], 0), (1, 2**40)):
        with pytest.raises(ValueError):
            qe.Quantization(*bad)


def test_the_builder_refuses_mistakes_and_stays_usable():
    b = qe.GraphBuilder()
    x, foreign = b.input("x", 4, "float32"), qe.GraphBuilder().input("x", 4, "float32")
    for mistake, error, message in (
        (lambda: b.input("x", 4, "float32"), ValueError, "already has"),
        (lambda: b.input("a\0b", 4, "float32"), ValueError, "printable"),
        (lambda: b.input("z", (0, 2), "float32"), ValueError, "non-empty"),
        (lambda: b.input("z", 2**30, "float32"), ValueError, "4 GiB"),
        (lambda: b.input("z", 4, "complex64"), TypeError, "QNN has only"),
        (lambda: b.input("z", 4, "float32", qe.Quantization(1)), TypeError, "quantized"),
        (lambda: b.input("z", 4, "uint8", qe.Quantization([1, 1], axis=0)), ValueError, "2 scales"),
        (lambda: b.constant("z", [1.5], dtype="int8"), ValueError, "cannot hold"),
        (lambda: b.constant("z"), TypeError, "shape and a dtype"),
        (lambda: b.op("Relu", [foreign], 4), ValueError, "another builder"),
        (lambda: b.op("Relu", [np.ones(4)], 4), TypeError, "constant"),
        (lambda: b.op("Relu", [x], 4, params={"p": 2**40}), ValueError, "32 bits"),
        (lambda: b.op("Split", [x], outputs=[{"shape": 2, "name": "z"}] * 2), ValueError, "already has"),
        (lambda: b.output(x), ValueError, "input or constant"),
        (lambda: qe.compile(b), ValueError, "no output"),
        (lambda: qe.compile([]), ValueError, "at least one"),
    ):
        with pytest.raises(error, match=message):
            mistake()
    b.output(b.op("Relu", [x], 4, name="z"))
    assert_close(qe.compile(b).graph().run({"x": [-1, 0, 1, 2]})["z"], [0, 0, 1, 2])


def test_check_gives_the_backends_reason_for_each_refusal():
    b = adder()
    x = b._values[0]
    b.output(b.op("NoSuchOp", [x], 64, name="unknown"), b.op("Transpose", [x], 64, name="unpermuted"))
    verdicts = {verdict.name: verdict for verdict in qe.check(b, soc="SM8650")}
    assert [verdict.supported for verdict in verdicts.values()] == [True, False, False]
    assert "4005" in verdicts["unknown"].reason and "Parameters" in verdicts["unpermuted"].reason
    assert "FP16" in qe.check(adder(), soc="QCS6490")[0].reason
    with pytest.raises(qe.QnnError, match=r"4005.*'unknown' \(NoSuchOp\)") as caught:
        qe.compile(b)
    assert caught.value.code == 4005 and caught.value.log


def test_socs_and_options_reach_the_binary():
    assert qe.compile(adder()).soc == "SM8650"
    assert qe.compile(adder(), "sm8550").signature == qe.compile(adder(), 43).signature
    context = qe.compile(adder(), "Sm8750", "sim", vtcm_mb=2, optimization=3, io_handles=True)
    info = context._model.infos[0].graphs["main"]
    assert (context.soc, info.vtcm_mb, info.optimization) == ("SM8750", 2, 3)
    assert_close(context.graph().run({"a": np.ones(64), "b": noise(64)})["y"], noise(64) + 1)
    for options, error in (
        ({"soc": "SM1"}, ValueError),
        ({"soc": -1}, ValueError),
        ({"soc": 9999}, qe.QnnError),
        ({"vtcm_mb": 0}, ValueError),
        ({"vtcm_mb": 999}, ValueError),
        ({"optimization": 7}, ValueError),
    ):
        with pytest.raises(error):
            qe.compile(adder(), **options)


def test_shared_weights_are_stored_once(tmp_path, monkeypatch):
    weights, x = noise(512, 512) / 8, noise(4, 512)
    graphs, shared, apart = (
        [projector("prefill", weights, 4), projector("decode", weights)],
        tmp_path / "shared.bin",
        tmp_path / "apart.bin",
    )
    qe.compile(graphs, weight_sharing=False).save(apart)
    compiled = qe.compile(graphs, backend="sim")
    compiled.save(shared)
    assert shared.stat().st_size < 0.6 * apart.stat().st_size
    for context in (compiled, qe.load(shared)):
        assert_close(context.graph("prefill").run({"x": x})["y"], x @ weights)
        assert_close(context.graph("decode").run({"x": x[:1]})["y"], x[:1] @ weights)
    monkeypatch.setenv("QNN_EXEC_CACHE", str(tmp_path / "another machine"))
    with pytest.raises(qe.QnnError, match="only load on a device"):
        qe.load(shared)


def test_a_compiler_that_crashes_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; print('last words', flush=True); os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(qe.QnnError, match=r"(?i)crashed \(aborted\)(.|\n)*last words"):
        qe.compile(adder(), cache=False)


@pytest.mark.needs("posix files")
def test_progress_shows_on_a_terminal_and_is_wiped():
    def child():
        jobs._QUIET_SECONDS = 0
        qe.compile(adder(), cache=False)

    screen, terminal = os.openpty()
    subprocess.run(child_command(child), stderr=terminal, check=True)
    shown = os.read(screen, 10_000).decode()
    assert re.search(r"compiling, 00:00: starting(.|\n)*\r +\r$", shown)


def test_a_model_of_another_kind_is_named_where_a_program_is_wanted(adder_file, tmp_path):
    model = dense(tmp_path / "m.onnx", noise(4, 4))
    for call in (qe.check, qe.Program):
        for source, said in (
            (model, "an ONNX model"),
            (model.read_bytes(), "an ONNX model"),
            (adder_file, "a context"),
        ):
            with pytest.raises(ValueError, match=f"is not a qnn_exec program: it is {said}"):
                call([source])
