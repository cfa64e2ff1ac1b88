"""Several graphs from ONNX in one context."""

import numpy as np
import onnx
import pytest
from graphs import adder, assert_close, noise
from onnx_models import parsed

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._qnn import abi, libraries, system
from qnn_exec._qnn.system import read_info
from qnn_exec._storage.blob import Blob

pytestmark = pytest.mark.usefixtures("warm")

WEIGHTS = np.array(noise(1024, 1024)) / 16
SMALL = WEIGHTS[:4, :4] * 16


def projection(weights, last="Relu"):
    size = len(weights)
    return parsed(f"g (float[S,{size}] x) => (float[S,{size}] y) {{ p = MatMul(x, w)  y = {last}(p) }}", w=weights)


SPLIT = parsed(
    "g (float[S,4] x) => (float[S,4] y) { p = MatMul(x, w)  best = Hardmax(p)  y = Add(best, p) }",
    w=SMALL,
)
QUANTIZED = parsed(
    """g (float[2,4] x) => (float[2,4] y) <float s = {0.5}, uint8 z = {10}> {
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  b = Add(a, a)
        r = QuantizeLinear(b, s, z)  y = DequantizeLinear(r, s, z) }"""
)


def split_reference(x):
    return x @ SMALL + np.eye(4)[(x @ SMALL).argmax(1)]


def saved(context, path):
    context.save(path)
    return read_info(Blob.open(path), libraries.find_backend("htp")), path.stat().st_size


def test_three_shapes_take_little_more_than_one(tmp_path):
    onnx.save(projection(WEIGHTS), path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    rows = {"decode": 1, "verify": 4, "prefill": 32}
    models = [qe.OnnxModel(path, name=name, shapes={"S": count}) for name, count in rows.items()]
    with sm.profile() as first:
        context = qe.compile(models, backend="sim")
    with sm.profile() as second:
        again = qe.compile(models, backend="sim")
    assert [sum(event.kind == "compile" for event in p.events) for p in (first, second)] == [2, 0]  # One is the twin.
    assert (context.graph_names, again.signature) == (list(rows), context.signature)

    info, nbytes = saved(context, tmp_path / "three.bin")
    assert info.shares_weights and nbytes <= 1.15 * saved(qe.compile(models[0]), tmp_path / "one.bin")[1]
    for loaded in (context, again, qe.load(tmp_path / "three.bin", "sim")):
        for name, count in rows.items():
            x = noise(count, 1024)
            assert_close(loaded.graph(name).run({"x": x}, copy=False)["y"], np.maximum(x @ WEIGHTS, 0))


def test_two_files_share_the_weights_that_they_have_in_common(tmp_path):
    weights = WEIGHTS[:256, :256]
    for name in ("Relu", "Tanh"):
        onnx.save(projection(weights, name), tmp_path / f"{name}.onnx")
    models = [qe.OnnxModel(tmp_path / f"{name}.onnx", shapes={"x": (2, 256)}) for name in ("Relu", "Tanh")]
    for choice in (None, False):
        context = qe.compile(models, weight_sharing=choice)
        assert saved(context, tmp_path / "both.bin")[0].shares_weights == (choice is None)
        assert_close(context.graph("Tanh").run({"x": noise(2, 256)})["y"], np.tanh(noise(2, 256) @ weights))


def test_every_option_reaches_every_graph_built_or_not(tmp_path):
    models = [
        qe.OnnxModel(projection(SMALL), "first", {"S": 2}),
        adder("built"),
        qe.OnnxModel(projection(SMALL), shapes={"S": 3}),
    ]
    options = {"soc": "SM8550", "backend": "sim", "vtcm_mb": 2, "optimization": 1, "dump": ["p"]}
    context = qe.compile(models, io_handles=True, **options)
    info, _ = saved(context, tmp_path / "all.bin")
    assert (context.graph_names, context.soc) == (["first", "built", "g"], "SM8550")
    assert {(graph.vtcm_mb, graph.optimization) for graph in info.graphs.values()} == {(2, 1)}
    outputs = context.graph("g").run({"x": noise(3, 4)})
    assert list(outputs) == ["y", "p"]
    assert_close(outputs["p"], noise(3, 4) @ SMALL)
    assert_close(context.graph("built").run({"a": noise(64), "b": noise(64)})["y"], 2 * noise(64))


@pytest.mark.parametrize("io_handles", [False, True])
def test_io_handles_marks_the_ports(io_handles, monkeypatch):
    memory_types, real = set(), system._ports

    def noting(tensors, count, *rest):
        memory_types.update(tensors[index].memory_type for index in range(count))
        return real(tensors, count, *rest)

    monkeypatch.setattr(system, "_ports", noting)
    qe.compile_onnx(projection(SMALL), shapes={"S": 2}, io_handles=io_handles)
    assert memory_types == {abi.HANDLE_MEMORY if io_handles else abi.RAW_MEMORY}


def test_a_model_that_makes_the_converter_fail_leaves_no_graph_behind(tmp_path):
    failing = parsed("g (float[2] x) => (double[2] y) { r = Relu(x)  d = Cast<to = 11>(r)  y = Sqrt(d) }")
    models = [qe.OnnxModel(projection(SMALL), "good", {"S": 1}), qe.OnnxModel(failing, "mended", cpu_fallback=True)]
    context = qe.compile(models)
    assert sorted(context._model.infos[0].graphs) == ["good", "mended"]
    assert_close(context.graph("good").run({"x": noise(1, 4)})["y"], np.maximum(noise(1, 4) @ SMALL, 0))
    assert_close(context.graph("mended").run({"x": np.float32([-1, 4])})["y"], [0, 2])


def test_each_model_has_its_own_fallback_and_edges(tmp_path):
    context = qe.compile(
        [
            *(qe.OnnxModel(SPLIT, f"rows {count}", {"S": count}, cpu_fallback=True) for count in (1, 5)),
            qe.OnnxModel(QUANTIZED, "stored", quantized_io=True),
            qe.OnnxModel(QUANTIZED, "real"),
        ],
        backend="sim",
        weight_sharing=True,
    )
    context.save(tmp_path / "all.onnx")
    for loaded in (context, qe.load(tmp_path / "all.onnx", "sim")):
        for count in (1, 5):
            graph, x = loaded.graph(f"rows {count}"), noise(count, 4)
            assert [part.device for part in graph.parts] == ["npu", "cpu", "npu"]
            assert_close(graph.run({"x": x}, copy=False)["y"], split_reference(x))
        assert loaded.graph("real").inputs["x"].dtype == np.float32
        assert loaded.graph("stored").inputs["x"].quantization == qe.Quantization(0.5, 10)
        assert (loaded.graph("stored").run({"x": np.full((2, 4), 13, np.uint8)})["y"] == 16).all()


def test_mistakes_are_named():
    good = qe.OnnxModel(projection(SMALL), "good", {"S": 1})
    with pytest.raises(ValueError, match="two graphs are named 'good'"):
        qe.compile([good, adder("good")])
    with pytest.raises(ValueError, match=r"'loose'.*dynamic shape"):
        qe.compile([good, qe.OnnxModel(SPLIT, "loose")])
    with pytest.raises(ValueError, match=r"cannot dump \['absent'\]"):
        qe.compile([good], dump="absent")
    with pytest.raises(ValueError, match="unknown graph 'other'"):
        qe.compile([good], init=qe.InitContext(method_name="other"))
    with pytest.raises(qe.QnnError, match=r"Hardmax.*cpu_fallback"):
        qe.compile([good, qe.OnnxModel(SPLIT, shapes={"S": 1})])
    with pytest.raises(ValueError, match="less VTCM"):
        qe.compile([good], vtcm_mb=64)
    with pytest.raises(ValueError, match="OnnxModel"):
        qe.compile([SPLIT.SerializeToString()])
    with pytest.raises(TypeError, match="name"):
        qe.OnnxModel(SPLIT, {"S": 1})
