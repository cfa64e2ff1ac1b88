import numpy as np
import onnxruntime
import pytest
from graphs import assert_close, noise
from onnx.helper import make_node
from onnx_models import compile_with_onnxruntime, dense, save_model

import qnn_exec as qe


def assert_is_dense(context, weights):
    x = noise(2, len(weights))
    assert_close(context.graph().run({"in/x:0": x})["out/y:0"], np.maximum(x @ weights, 0))


@pytest.mark.parametrize("embedded", [True, False])
def test_what_onnxruntime_wrote_loads(tmp_path, embedded):
    weights = noise(16, 8)
    compiled = compile_with_onnxruntime(dense(tmp_path / "m.onnx", weights, batch=2), tmp_path / "m_ctx.onnx", embedded)
    assert_is_dense(qe.load(compiled, "sim"), weights)
    with pytest.raises(ValueError, match="compiled already"):
        qe.compile_onnx(compiled)
    if embedded:
        assert_is_dense(qe.load(compiled.read_bytes()), weights)
        return
    (binary,) = tmp_path.glob("*.bin")
    assert_is_dense(qe.load(binary), weights)
    binary.unlink()
    with pytest.raises(FileNotFoundError, match=binary.name):
        qe.load(compiled)


def test_dynamic_shapes_names_and_external_data(tmp_path):
    for seed in range(2):  # Only the external file differs, and the cache must notice.
        (tmp_path / "weights").unlink(missing_ok=True)
        path = dense(tmp_path / "m.onnx", noise(64, 8, seed=seed), save_as_external_data=True, location="weights")
        assert_is_dense(qe.compile_onnx(path, "SM8550", {"in/x:0": (2, 64)}), noise(64, 8, seed=seed))


def test_mistakes_are_named(tmp_path):
    path = dense(tmp_path / "m.onnx", noise(16, 8))
    for shapes, message in (
        (None, r"dynamic shape \['batch', 16\]"),
        ({"x": (1,)}, "inputs are"),
        ({"in/x:0": (2, 17)}, "does not fit"),
    ):
        with pytest.raises(ValueError, match=message):
            qe.compile_onnx(path, shapes=shapes)
    with pytest.raises(ValueError, match="use qe.compile_onnx"):
        qe.load(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match="truncated"):
        qe.compile_onnx(path)


@pytest.mark.parametrize("first", ["Relu", "Sinh"])
def test_unsupported_nodes_are_named_and_nothing_is_split(tmp_path, first):
    nodes = [make_node(first, ["x"], ["r"]), make_node("Det", ["r"], ["y"], name="determinant")]
    with pytest.raises(qe.QnnError, match=r"'determinant' \(Det\).*cpu_fallback=True"):
        qe.compile_onnx(save_model(tmp_path / "m.onnx", nodes, {"x": [2, 3, 3]}, {"y": [2]}, {}))


def test_a_qdq_model(tmp_path):
    def through_integers(source, target, scale):
        return [
            make_node("QuantizeLinear", [source, scale, "zero"], [f"{source}_q"]),
            make_node("DequantizeLinear", [f"{source}_q", scale, "zero"], [target]),
        ]

    nodes = [
        *through_integers("x", "a", "fine"),
        make_node("DequantizeLinear", ["w", "fine", "zero"], ["b"]),
        make_node("MatMul", ["a", "b"], ["product"]),
        *through_integers("product", "y", "coarse"),
    ]
    weights = {
        "w": (noise(16, 8) * 100 + 128).astype("uint8"),
        "fine": np.float32(0.01),
        "coarse": np.float32(0.04),
        "zero": np.uint8(128),
    }
    path, x = save_model(tmp_path / "m.onnx", nodes, {"x": [2, 16]}, {"y": [2, 8]}, weights), noise(2, 16, seed=1)
    assert_close(
        qe.compile_onnx(path).graph().run({"x": x})["y"],
        onnxruntime.InferenceSession(path).run(None, {"x": x})[0],
        0.05,
    )
