"""What onnxruntime would feed a model in a way of its own: adapters, and bytes for strings."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import qnn_exec as qe

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on onnxruntime's CPU provider")


def model(graph):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20, "ai.onnx.ml": 3]> {graph}')


def test_an_active_adapter_is_refused(tmp_path):
    source = model("g(float[2] x, float[2] w) => (float[2] y) <float[2] w = {0, 0}> { y = Add(x, w) }")
    stored, adapter, options = ort.AdapterFormat(), ort.LoraAdapter(), ort.RunOptions()
    stored.set_parameters({"w": ort.OrtValue.ortvalue_from_numpy(weights := np.float32([10, 20]))})
    stored.export_adapter(path := str(tmp_path / "w.onnx_adapter"))
    adapter.Load(path)
    session, feed = qe.InferenceSession(source.SerializeToString()), {"x": np.float32([1, 2])}
    np.testing.assert_allclose(session.run(None, feed, options)[0], [1, 2], rtol=1e-3)

    options.add_active_adapter(adapter)
    peer = ort.InferenceSession(source.SerializeToString(), providers=["CPUExecutionProvider"])
    assert peer.run(None, feed, options)[0].tolist() == (feed["x"] + weights).tolist()
    binding = session.io_binding()
    binding.bind_cpu_input("x", feed["x"])
    binding.bind_output("y")
    with pytest.raises(ValueError, match="active adapter"):
        session.run(None, feed, options)
    with pytest.raises(ValueError, match="active adapter"):
        session.run_with_iobinding(binding, options)

    other = ort.RunOptions()
    other.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    with pytest.warns(RuntimeWarning, match="any active adapter.*gpu:0"):
        session.run(None, feed, other)
    other.add_active_adapter(adapter)
    with pytest.raises(ValueError, match="active adapter"):
        session.run(None, feed, other)


@pytest.fixture(scope="module")
def echo():
    return qe.InferenceSession(model("g(string[N] x) => (string[N] y) { y = Identity(x) }").SerializeToString())


@pytest.mark.parametrize(
    "given",
    [
        np.array([b"hi", "é".encode()], "S4"),
        np.array([b"hi", "é"], object),
        np.array(["hi", "é"], ">U4"),
        np.array(["hi", "é"], np.dtypes.StringDType()),
        np.array([b"hi", b"", "é".encode()])[::2],
        [b"hi", "é"],
        (np.bytes_(b"hi"), np.str_("é")),
    ],
)
def test_strings_arrive_as_text(echo, given):
    assert echo.run(None, {"x": given})[0].tolist() == ["hi", "é"]


@pytest.mark.parametrize("given", [np.array([b"\xff"]), [b"ok", b"\xc3"]])
def test_bytes_that_are_not_utf_8_are_refused(echo, given):
    with pytest.raises(ValueError, match="input 'x'.*utf-8"):
        echo.run(None, {"x": given})


def test_bytes_are_text_in_scalars_sequences_and_maps():
    graph = """g(string s, seq(string[N]) items, map(string, float) counts)
    => (string t, string[N] first, float[1, 2] row) {
        t = Identity(s)
        zero = Constant<value_int = 0>()
        first = SequenceAt(items, zero)
        row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(counts)
    }"""
    source = model(graph)
    source.graph.input[2].type.map_type.value_type.tensor_type.ClearField("shape")
    feed = {"s": np.array(b"hi"), "items": [np.array([b"one"])], "counts": {b"b": 2.0}}
    results = qe.InferenceSession(source.SerializeToString()).run(None, feed)
    assert [result.tolist() for result in results] == ["hi", ["one"], [[0, 2]]]
