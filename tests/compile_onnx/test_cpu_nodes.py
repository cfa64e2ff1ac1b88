"""Nodes that the user moves to the CPU."""

import numpy as np
import pytest
from graphs import noise
from onnx_models import assert_agrees, parsed, quantized_dense, reference

import qnn_exec as qe

CHAIN = "g (float[2,8] x) => (float[2,8] y) { a = Neg(x)  [bend] b = Softplus(a)  c = Abs(b)  y = Neg(c) }"


def placed(graph):
    return [(part.device, *part.nodes) for part in graph.parts]


@pytest.mark.parametrize("names", ["bend", ["bend"], iter(["bend", "bend"])])
def test_a_named_node_runs_on_the_cpu_without_fallback(warm, names):
    model, inputs = parsed(CHAIN), {"x": noise(2, 8)}
    graph = qe.compile([qe.OnnxModel(model, cpu_nodes=names)]).graph()
    assert placed(graph) == [("npu", "a (Neg)"), ("cpu", "bend"), ("npu", "c (Abs)", "y (Neg)")]
    assert_agrees(graph.run(inputs), reference(model, inputs))


def test_a_node_without_a_name_goes_by_its_output_or_its_label(warm):
    graph = qe.compile_onnx(parsed(CHAIN), cpu_nodes=["c", "y (Neg)"]).graph()
    assert placed(graph) == [("npu", "a (Neg)", "bend"), ("cpu", "c (Abs)", "y (Neg)")]


@pytest.mark.filterwarnings("ignore:no part of")
def test_a_quantized_node_takes_its_quantization_along(warm):
    model, inputs = quantized_dense(), {"x": noise(2, 16) / 4}
    graph = qe.compile_onnx(model, cpu_nodes=["product"]).graph()
    assert any(part.device == "cpu" and "product" in part.nodes for part in graph.parts)
    np.testing.assert_allclose(graph.run(inputs)["y"], reference(model, inputs)["y"], atol=0.05)


def test_other_nodes_still_need_fallback_and_mistakes_are_named(warm):
    model = parsed("g (float[2,3,3] x) => (y) { [first] a = Relu(x)  [determinant] y = Det(a) }")
    with pytest.raises(qe.QnnError, match=r"1 node of .*'determinant'"):
        qe.compile_onnx(model, cpu_nodes=["first"])
    with pytest.raises(ValueError, match="cpu_nodes names 'frist'.* it has first"):
        qe.compile_onnx(model, cpu_nodes=["frist"])
    with pytest.raises(TypeError, match="cpu_nodes takes names"):
        qe.compile_onnx(model, cpu_nodes=[0])
