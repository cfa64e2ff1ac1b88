"""cpu_fallback, quantized_io and io_handles."""

import asyncio
import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import noise
from onnx_models import assert_agrees, parsed, quantized_dense, reference

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._cli import main
from qnn_exec._run.cpu_part import CpuSession

pytestmark = pytest.mark.usefixtures("warm")

SPLIT = """g (float[2,3,3] x) => (float[2] y, float[2,3,3] a) {
    [first] a = Relu(x)   [determinant] d = Det(a)   s = Sinh(d)   [last] y = Neg(s) }"""


def parts_of(graph):
    return [(part.device, list(part.nodes)) for part in graph.parts]


def test_a_split_model_is_one_graph_that_copies_nothing(counts):
    model, inputs = parsed(SPLIT), {"x": noise(2, 3, 3)}
    with qe.compile_onnx(model, backend="sim", cpu_fallback=True) as context:
        graph, wanted = context.graph(), reference(model, inputs)
        assert parts_of(graph) == [("npu", ["first"]), ("cpu", ["determinant", "s (Sinh)"]), ("npu", ["last"])]
        with sm.profile() as profile:
            assert_agrees(graph.run(inputs, copy=False), wanted)
            assert_agrees(graph.bind(inputs).run(), wanted)
            assert_agrees(asyncio.run(graph.run_async(inputs)), wanted)
    assert (profile.copied_bytes, profile.by_address_bytes, counts.copied_bytes) == (0, 0, 0)


def test_a_node_that_fails_the_converter_is_found():
    pool = "g (uint8[1,1,5,5] x, float[4] f) => (y, z) { z = Neg(f)  [pool] y = MaxPool<kernel_shape=[3,3]>(x) }"
    with pytest.raises(qe.QnnError, match=r"1 node of .* 'pool' \(MaxPool\), as the converter fails.*cpu_fallback"):
        qe.compile_onnx(parsed(pool))
    inputs = {"x": np.arange(25, dtype=np.uint8).reshape(1, 1, 5, 5), "f": noise(4)}
    graph = qe.compile_onnx(parsed(pool), cpu_fallback=True).graph()
    assert parts_of(graph) == [("cpu", ["pool"]), ("npu", ["z (Neg)"])]
    assert_agrees(graph.run(inputs), reference(parsed(pool), inputs))


def test_a_float_model_for_an_soc_without_floats_is_told_to_quantize():
    text = "g (float[5,1,4] x) => (float[5,1,3] y) { [product] p = MatMul(x, w)  [bias] y = Add(p, b) }"
    model = parsed(text, w=noise(4, 3), b=noise(3))
    with pytest.raises(qe.QnnError, match=r"'product' \(MatMul\).*quantized model.*quantize="):
        qe.compile_onnx(model, "QCS6490")
    # onnxruntime fuses the two into a node of its own.
    graph = qe.compile_onnx(model, "QCS6490", cpu_fallback=True).graph()
    assert [nodes for device, nodes in parts_of(graph) if device == "cpu"] == [["product", "bias"]]
    with pytest.warns(RuntimeWarning, match="no part .* runs on the NPU.*quantized model"):
        qe.compile_onnx(parsed("g (float[4] x) => (float[4] y) { y = Relu(x) }"), "QCS6490", cpu_fallback=True)


def test_only_a_result_whose_shape_depends_on_the_data_is_copied():
    model = parsed("g (float[6] x) => (float[6] r, int64[1,N] i) { r = Relu(x)  i = NonZero(r) }")
    graph = qe.compile_onnx(model, backend="sim", cpu_fallback=True).graph()
    assert graph.outputs["i"].shape == (1, -1)
    for x in ([1, -1, 2, 0, 3, 4], [0, 0, 0, 0, 0, 5], [0] * 6):
        inputs = {"x": sm.asarray(x, "float32")}
        with sm.profile() as profile:
            assert_agrees(graph.run(inputs), reference(model, inputs))
        assert [(row.tensor, row.reason) for row in profile.copies] == [("i", "shape depends on the data")]


def test_strings_sequences_and_packed_types_pass_through_the_cpu():
    text = """g (float[4] x, string[2] s) => (float[4] y, string[2] t, seq(float[4]) q) {
        r = Relu(x)  p = SequenceConstruct(r, x)  f = SequenceAt(p, zero)  y = Neg(f)  q = SequenceInsert(p, y)
        t = StringConcat(s, s) }"""
    graph = qe.compile_onnx(parsed(text, 21, zero=np.int64(0)), cpu_fallback=True).graph()
    found = graph.run({"x": np.float32([1, -2, 3, -4]), "s": np.array(["a", "b"])})
    assert found["t"].tolist() == ["aa", "bb"] and np.round(found["q"]).tolist()[2] == [-1, 0, -3, 0]
    with pytest.raises(ValueError, match="dimensions for input: s"):
        graph.run({"x": noise(4), "s": np.array(["a", "b", "c"])})

    text = "g (int4[3] x) => (float8e5m2[3] y) { a = DequantizeLinear(x, one)  b = Sinh(a)  y = Cast<to=19>(b) }"
    with pytest.warns(RuntimeWarning, match="no part"):
        graph = qe.compile_onnx(parsed(text, 21, one=np.float32(1)), cpu_fallback=True).graph()
    assert graph.run({"x": np.array([-3, 0, 2], ml_dtypes.int4)})["y"].tolist() == [-10, 0, 3.5]


def test_bfloat16_keeps_its_type_and_values_through_the_cpu():
    text = "g (bfloat16[2] x) => (bfloat16[2] y) { y = Identity(x) }"
    session = CpuSession(parsed(text, 21).SerializeToString(), "the model")
    found = session.run({"x": np.array([1.5, -3e38], ml_dtypes.bfloat16)})["y"]
    assert found.dtype == ml_dtypes.bfloat16 and found.tolist() == np.array([1.5, -3e38], found.dtype).tolist()


def test_a_model_with_no_npu_part_runs_and_saves(tmp_path):
    model, inputs = parsed("g (float[3,3] x) => (float y) { [determinant] y = Det(x) }"), {"x": noise(3, 3)}
    with pytest.warns(RuntimeWarning, match="no part .* runs on the NPU: the CPU runs determinant") as caught:
        context = qe.compile_onnx(model, cpu_fallback=True)
    assert [warning.filename for warning in caught] == [__file__]
    context.save(tmp_path / "m.onnx")
    for graph in (context.graph(), qe.load(tmp_path / "m.onnx").graph()):
        assert_agrees(graph.run(inputs), reference(model, inputs))
    with pytest.raises(ValueError, match=r"\.onnx"):
        context.save(tmp_path / "m.bin")


def test_quantized_io_gives_the_stored_types_and_the_profile_suggests_it(tmp_path):
    model, x = quantized_dense(), noise(2, 16)
    wanted = reference(model, {"x": x})["y"]
    with sm.profile() as profile:
        qe.compile_onnx(model, "QCS6490", backend="sim").graph().run({"x": x})
    assert "quantized_io=True" in profile.table()

    context = qe.compile_onnx(model, "QCS6490", backend="sim", quantized_io=True, io_handles=True)
    context.save(tmp_path / "m.onnx")
    for graph in (context.graph(), qe.load(tmp_path / "m.onnx", "sim").graph()):
        source, result = graph.inputs["x"], graph.outputs["y"]
        assert (source.dtype, source.quantization) == (np.uint8, qe.Quantization(0.01, 128))
        assert (result.dtype, result.quantization) == (np.uint8, qe.Quantization(0.04, 128))
        stored = source.quantize(x)
        with sm.profile() as profile:
            found = graph.run({"x": stored}, copy=False)["y"]
        np.testing.assert_allclose(result.dequantize(found), wanted, atol=0.041)
        assert "quantized_io" not in profile.table()
    with pytest.warns(RuntimeWarning, match="quantized_io changes nothing"):
        qe.compile_onnx(parsed("g (float[4] x) => (float[4] y) { y = Relu(x) }"), quantized_io=True)


def test_quantized_io_with_16_bits_and_edges_on_the_cpu():
    text = """g (float[2,3,3] x) => (float[2,3,3] same, float[2] y) {
        q = Q(x, s, z)   same = DQ(q, s, z)   a = Add(same, same)   b = Q(a, s, z)   c = DQ(b, s, z)
        [determinant] d = Det(c)   e = Q(d, s, z)   y = DQ(e, s, z) }"""
    text = text.replace("DQ(", "com.microsoft.DequantizeLinear(").replace("= Q(", "= com.microsoft.QuantizeLinear(")
    model, x = parsed(text, s=np.float32(0.001), z=np.uint16(32768)), noise(2, 3, 3)
    model.opset_import.add(domain="com.microsoft", version=1)
    graph = qe.compile_onnx(model, cpu_fallback=True, quantized_io=True).graph()
    assert "a (Add)" in [node for device, nodes in parts_of(graph) if device == "npu" for node in nodes]
    found = graph.run({"x": graph.inputs["x"].quantize(x)})
    assert {array.dtype.name for array in found.values()} == {"uint16"}
    assert_agrees({name: graph.outputs[name].dequantize(found[name]) for name in found}, reference(model, {"x": x}))


def test_the_commands_take_these_options_and_inspect_shows_the_parts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed(SPLIT), "split.onnx")
    onnx.save(quantized_dense(), "quantized.onnx")
    for arguments, message in (("-o s.onnx", "--cpu-fallback"), ("-o s.bin --cpu-fallback", "ends in .onnx")):
        assert main(["compile", "split.onnx", *arguments.split()]) == 1 and message in capsys.readouterr().err
    assert main(["compile", "split.onnx", "-o", "s.onnx", "--cpu-fallback"]) == main(["inspect", "s.onnx"]) == 0
    assert "part 1 cpu determinant, s (Sinh)" in " ".join(capsys.readouterr().out.split())

    assert main(["compile", "quantized.onnx", "-o", "q.bin", "--quantized-io", "--io-handles", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["graphs"][0]["inputs"][0]["dtype"] == "uint8"
    assert main(["run", "q.bin", "--quantized-io"]) == 1 and "for ONNX models" in capsys.readouterr().err
