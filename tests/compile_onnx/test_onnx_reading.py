"""Models that onnx-ir cannot hold as they are, and models that are not sound."""

import numpy as np
import onnx
import pytest
from graphs import noise
from onnx import TensorProto, helper, numpy_helper
from onnx_models import assert_agrees, dense, parsed, reference

import qnn_exec as qe

pytestmark = pytest.mark.usefixtures("warm")


def test_a_classifier_that_returns_maps(tmp_path):
    model = parsed("g (float[2,3] x) => (float[2,3] p) { p = Softmax(x) }")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    model.graph.node.append(helper.make_node("ZipMap", ["p"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[4, 5, 6]))
    row = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    model.graph.output.append(helper.make_value_info("y", helper.make_sequence_type_proto(row)))
    inputs, context = {"x": noise(2, 3)}, qe.compile_onnx(model, cpu_fallback=True)
    context.save(tmp_path / "m.onnx")
    for graph in (context.graph(), qe.load(tmp_path / "m.onnx").graph()):
        assert [part.device for part in graph.parts] == ["npu", "cpu"]
        for found, wanted in zip(graph.run(inputs)["y"], reference(model, inputs)["y"], strict=True):
            assert found == pytest.approx(wanted, abs=0.01)
    assert qe.InferenceSession(model.SerializeToString()).get_outputs()[1].type == "seq(map(int64,tensor(float)))"


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
@pytest.mark.parametrize("is_node", [False, True])
def test_sparse_weights(indices, is_node):
    model = parsed("g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([7, 9]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    if is_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    found = qe.compile_onnx(model).graph().run({"x": np.ones((2, 3), np.float32)})
    assert_agrees(found, {"y": np.float32([[1, 8, 1], [1, 1, 10]])})


def test_local_functions_and_constant_branches_are_inlined():
    text = """g (float[4] x) => (float[4] y) {
        a = own.Twice(x)
        y = If<then_branch = t () => (float[4] b) { b = own.Twice(a) },
               else_branch = e () => (float[4] c) { c = Neg(a) }>(yes) }
    <domain: "own", opset_import: ["": 19]> Twice (v) => (w) { w = Add(v, v) }"""
    model, inputs = parsed(text, yes=np.array(True)), {"x": noise(4)}
    model.opset_import.add(domain="own", version=1)
    assert_agrees(qe.compile_onnx(model).graph().run(inputs), {"y": 4 * inputs["x"]})


def test_weights_that_were_external_data_before_the_model_was_saved_again(tmp_path):
    weights, x = noise(256, 256) / 16, noise(1, 256)
    dense(tmp_path / "p.onnx", weights, batch=1, save_as_external_data=True, location="p.data")
    onnx.save(onnx.load(tmp_path / "p.onnx"), tmp_path / "q.onnx")
    assert qe.verify(tmp_path / "q.onnx").ok
    with pytest.warns(RuntimeWarning, match="no empty input"):
        session = qe.InferenceSession(
            onnx.load(dense(tmp_path / "r.onnx", weights, save_as_external_data=True)).SerializeToString()
        )
        assert session.run(None, {"in/x:0": x[:0]})[0].shape == (0, 256)


def test_a_large_weight_at_an_odd_offset_in_its_model():
    weights, inputs = noise(256, 256) / 16, {"x": noise(1, 256)}
    for name in ("w", "ww"):
        model = parsed(f"g (float[1,256] x) => (y) {{ t = Transpose({name})  y = MatMul(x, t) }}", **{name: weights})
        assert_agrees(qe.compile_onnx(model).graph().run(inputs), reference(model, inputs))


@pytest.mark.parametrize(
    "node", ['Concat<axis=0>(x, "")', 'Add("", x)', "Add(x)", 'Where(x, "", x)', 'Gather(x, "")', 'Sum(x, "", x)']
)
def test_a_missing_input_is_named(node):
    with pytest.raises(ValueError, match=r"not a valid ONNX model: node 'y' \(\w+\) lacks its input \d"):
        qe.compile_onnx(parsed(f"g (float[4] x) => (y) {{ y = {node} }}"), cpu_fallback=True)
