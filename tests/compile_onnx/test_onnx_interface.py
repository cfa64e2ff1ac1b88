"""An ONNX model keeps its own inputs and outputs, whatever the converter does with them."""

import warnings

import numpy as np
import onnx
import pytest
from graphs import noise
from onnx_models import assert_agrees, dense, parsed, reference

import qnn_exec as qe

pytestmark = pytest.mark.usefixtures("warm")

MODELS = {
    "folded output": "(float[2,4] x) => (float[2,4] y, int64[2] s) { y = Relu(x)  s = Shape(x) }",
    "unused input": "(float[4] zeta, int8[3] unused, float[4] alpha) => (float[4] y) { y = Sub(zeta, alpha) }",
    "unsorted outputs": "(float[4] x) => (float[4] z, float[4] a, float[4] m) { a = Neg(x)  m = Abs(a)  z = Exp(m) }",
    "input as output": "(float[4] x) => (float[4] x, float[4] y) { y = Relu(x) }",
    "copied input": "(int8[4] k, float[4] x) => (int8[4] c, float[4] y) { c = Identity(k)  y = Relu(x) }",
    "equal outputs": "(float[4] x) => (float[4] a, float[4] b, float[4] c) { a = Neg(x)  b = Neg(x)  c = Identity(a) }",
    "output listed twice": "(float[4] x) => (float[4] y, float[4] y) { y = Neg(x) }",
    "weight as output": "(float[4] x) => (float[4] y, int64[1] w) <int64[1] w = {1099511627783}> { y = Neg(x) }",
    "only its shape": "(float[2,2] like, float[4] x) => (float[2,2] y) { s = Shape(like)  y = Reshape(x, s) }",
    "scalars": "(float x, float[3] v) => (float y, float z) { y = Neg(x)  z = ReduceSum<keepdims=0>(v) }",
    "64 bits": "(float[3,4] x, int64[2] i) => (int64[1,4] a, int64[2] j) { a = ArgMax(x)  j = Add(i, i) }",
    "bools and halves": "(float16[4] x) => (bool[4] b, float16[4] y) { y = Neg(x)  b = Less(x, y) }",
    "empty input": "(float[0,4] past, float[2,4] x) => (float[2,4] y) { c = Concat<axis=0>(past, x)  y = Neg(c) }",
    "unsorted nodes": "(float[4] x) => (float[4] y) { y = Abs(a)  a = Neg(x) }",
}  # fmt: skip


def declared(values):
    kinds = {value.name: value.type.tensor_type for value in values}
    return [
        (name, tuple(dim.dim_value for dim in kind.shape.dim), onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        for name, kind in kinds.items()
    ]


@pytest.mark.parametrize("name", MODELS)
def test_the_interface_is_the_models_own_even_after_saving(name, tmp_path):
    model = parsed(f"g {MODELS[name]}")
    inputs = {name: np.asarray(noise(*shape) * 3, dtype) for name, shape, dtype in declared(model.graph.input)}
    compiled = qe.compile_onnx(model, backend="sim")
    compiled.save(tmp_path / "saved.onnx")
    for graph in (compiled.graph(), qe.load(tmp_path / "saved.onnx", "sim").graph()):
        for specs, values in ((graph.inputs, model.graph.input), (graph.outputs, model.graph.output)):
            assert [(spec.name, spec.shape, spec.dtype) for spec in specs.values()] == declared(values)
        assert_agrees(graph.run(inputs), reference(model, inputs))


def test_a_bare_binary_warns_of_what_it_loses(tmp_path):
    with pytest.warns(RuntimeWarning, match=r"outputs will be y \[2, 4\], and not y \[2, 4\], s \[2\].*\.onnx"):
        qe.compile_onnx(parsed("g " + MODELS["folded output"])).save(tmp_path / "lossy.bin")
    assert list(qe.load(tmp_path / "lossy.bin").graph().outputs) == ["y"]
    context = qe.compile_onnx(parsed("g (float[4] x) => (float[4] y) { y = Relu(x) }"), "SM8550")
    with warnings.catch_warnings(action="error"):
        context.save(tmp_path / "whole.bin")
    loaded = qe.load(tmp_path / "whole.bin")
    assert (loaded.signature, loaded.soc) == (context.signature, "SM8550")


def test_integers_beyond_32_bits_are_refused_or_exact():
    x = {"x": np.array([1, 2], np.int64)}
    model = parsed("g (int64[2] x) => (int64[2] y) { [big] a = Add(x, c)  [after] y = Abs(a) }", c=np.int64(2**40))
    with pytest.raises(qe.QnnError, match=r"'big' \(Add\), 'after' \(Abs\), as the NPU's integers have 32 bits"):
        qe.compile_onnx(model)
    with pytest.warns(RuntimeWarning, match="no part"):
        assert qe.compile_onnx(model, cpu_fallback=True).graph().run(x)["y"].tolist() == [2**40 + 1, 2**40 + 2]

    graph = qe.compile_onnx(parsed("g (int64[2] x) => (int64[1,2] y) { y = Reshape(x, s) }", s=[1, 2])).graph()
    assert graph.run({"x": np.array([2**31 - 1, 1 - 2**31])})["y"].tolist() == [[2**31 - 1, 1 - 2**31]]
    with pytest.raises(ValueError, match="32"):
        graph.run({"x": np.array([2**40 + 7, 0])})


def test_a_cast_from_uint8_gives_the_bytes_values():
    x = np.uint8([[0, 1, 2, 64, 127, 128, 200, 255]])
    graph = qe.compile_onnx(parsed("g (uint8[1,8] x) => (float[1,8] y) { y = Cast<to = 1>(x) }")).graph()
    assert_agrees(graph.run({"x": x}), {"y": np.float32(x)}, 1e-6)


def test_scales_that_must_be_assumed_are_warned_of():
    model = parsed('g (float[1,1,2,2] x, float[4] s) => (float[1,1,4,6] y) { [up] y = Resize(x, "", s) }')
    with pytest.warns(RuntimeWarning, match=r"'up' \(Resize\) takes 's' to be \[1.0, 1.0, 2.0, 3.0\]"):
        graph = qe.compile_onnx(model).graph()
    inputs = {"x": noise(1, 1, 2, 2), "s": np.float32([1, 1, 2, 3])}
    assert_agrees(graph.run(inputs), reference(model, inputs))


def test_half_precision_does_what_the_docs_say():
    x = np.array([2049, 1e-8, 1e5, 1e9, np.inf, -np.inf, np.nan], np.float32)
    y = qe.compile_onnx(parsed("g (float[7] x) => (float[7] y) { y = Neg(x) }")).graph().run({"x": x})["y"]
    np.testing.assert_allclose(-y, [2050, 0, 100032, 131008, 131008, -131008, 131008], rtol=1e-6)


def test_a_path_bytes_and_a_proto_share_one_cache_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("QNN_EXEC_CACHE", str(tmp_path / "cache"))
    path = dense(tmp_path / "m.onnx", noise(16, 8))
    proto = onnx.load(path)
    for source, shapes in ((path, {"batch": 3}), (path.read_bytes(), {"in/x:0": (3, 16)}), (proto, {"batch": 3})):
        assert qe.compile_onnx(source, shapes=shapes).graph().outputs["out/y:0"].shape == (3, 8)
    assert len(list((tmp_path / "cache").glob("*.qnncache"))) == 1 and proto == onnx.load(path)
    for shapes, message in (({"batch": (1, 2)}, "takes a size"), ({"batch": 2, "in/x:0": (3, 16)}, "does not fit")):
        with pytest.raises(ValueError, match=message):
            qe.compile_onnx(path, shapes=shapes)
    with pytest.raises(TypeError, match="ModelProto"):
        qe.compile_onnx(proto.graph)


@pytest.mark.needs("symlinks")
def test_a_hubs_cache_of_links_compiles(tmp_path):
    blobs, snapshot, weights = tmp_path / "blobs", tmp_path / "snapshots" / "main", noise(64, 8)
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    dense(snapshot / "m.onnx", weights, batch=2, save_as_external_data=True, location="m.data")
    for index, link in enumerate(sorted(snapshot.iterdir())):
        link.rename(blobs / str(index))
        link.symlink_to(f"../../blobs/{index}")
    x = noise(2, 64)
    found = qe.compile_onnx(snapshot / "m.onnx").graph().run({"in/x:0": x})
    assert_agrees(found, {"out/y:0": np.maximum(x @ weights, 0)})
    with pytest.raises(ValueError, match="from a path"):
        qe.compile_onnx((snapshot / "m.onnx").read_bytes())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{ y = Relu(nowhere) }", "reads 'nowhere'"),
        ("{ z = Relu(x) }", "no node makes"),
        ("{ y = Add(x, z)  z = Neg(y) }", "nothing makes"),
        ("{ [odd] y = Unheard(x) }", "'odd'"),
        ("{ [odd] y = MaxPool(x) }", "'odd'"),
    ],
)
def test_an_invalid_model_is_named(text, message):
    for cpu_fallback in (False, True):
        with pytest.raises(ValueError, match=message):
            qe.compile_onnx(parsed(f"g (float[1,1,4] x) => (float[1,1,4] y) {text}"), cpu_fallback=cpu_fallback)
