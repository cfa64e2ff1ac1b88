"""What was written for a release, or saved by it, keeps working. samples/release-* keep those files unchanged.

A file that a release left as it was is kept only under the earlier one. The slow scripts are run by
models/test_released_examples.py.
"""

import pickle
import shutil
import sys

import numpy as np
import pytest
from graphs import assert_close
from onnx_models import parsed
from support import SAMPLES, run

import qnn_exec as qe
import sharedmem as sm

FIRST, SECOND = SAMPLES / "release-0.1", SAMPLES / "release-0.2"
SAVED = SECOND / "saved"  # By make_files.py, which shows the models.
PAGES_WITHOUT_TORCH = ["custom_memory", "deploying", "frames", "onnx", "onnxruntime", "removing_copies"]
PAGES_WITHOUT_TORCH += ["several_graphs", "socs", "verifying"]
SCRIPTS = [*sorted(FIRST.glob("snippets_*.py")), *(SECOND / f"snippets_{page}.py" for page in PAGES_WITHOUT_TORCH)]
SCRIPTS += [FIRST / name for name in ("copies_before.py", "copies_after.py", "data_loader.py")]
NEEDS = {"snippets_processes.py": [pytest.mark.needs("fds")]}

X = np.float32([[[1, -5], [2, 3]], [[2, 1], [1, 4]]])
Y = [9, 21]  # Three times the determinants of Relu(X).


@pytest.mark.parametrize(
    "script", [pytest.param(s, id=f"{s.parent.name}-{s.name}", marks=NEEDS.get(s.name, ())) for s in SCRIPTS]
)
def test_its_scripts_run(script, tmp_path):
    said = run(sys.executable, script, cwd=tmp_path, env={"PYTHONSAFEPATH": ""}).stderr
    # That page wrote a slot inside its cache, without saying overlap=True.
    assert said.count("overlap=True") == 1 if script == FIRST / "snippets_custom_memory.py" else said == ""


def test_its_pickles_open():
    stored = pickle.loads((FIRST / "models.pickle").read_bytes())
    assert stored["quantization"] == qe.Quantization([0.5, 2], [1, 0], axis=0)
    assert stored["spec"] == qe.TensorSpec("x", (4,), np.dtype("uint8"), 4, qe.Quantization(0.5, 128))
    assert stored["support"] == qe.NodeSupport("g", "n", "Relu", True, "")
    assert stored["init"] == qe.InitContext(method_name="g")
    assert (type(stored["error"]), stored["error"].code_name) == (qe.QnnError, "mapping failed")
    builder = stored["builder"]
    builder.output(builder._values[-1])
    assert qe.Program(builder).signature == qe.Program(stored["program"]).signature == stored["signature"]
    graph = qe.compile(stored["program"]).graph()
    assert graph.outputs["y"].dequantize(graph.run({"x": np.ones(4)})["y"]).tolist() == [2, 3, 4, 5]


def test_new_pickles_of_values_name_no_private_module():
    stored = pickle.loads((FIRST / "models.pickle").read_bytes())
    for name in ("quantization", "spec", "support", "init", "error"):
        assert b"qnn_exec._" not in pickle.dumps(stored[name])


def assert_is_the_split_model(graph, batch):
    parts = [(part.device, *part.nodes) for part in graph.parts]
    assert parts == [("npu", "rectify"), ("cpu", "determinant"), ("npu", "scale")]
    outputs = graph.run({"x": X[:batch]})
    assert list(outputs) == ["y", "a"]
    assert_close(outputs["y"], Y[:batch])
    assert_close(outputs["a"], np.maximum(X[:batch], 0))


@pytest.mark.parametrize("backend", ["htp", "sim"])
def test_its_split_model_loads_and_can_be_saved_again(backend, tmp_path):
    with qe.load(SAVED / "split.onnx", backend) as context:
        assert_is_the_split_model(context.graph("split"), 2)
        context.save(tmp_path / "again.onnx")
    assert_is_the_split_model(qe.load(tmp_path / "again.onnx", backend).graph("split"), 2)


def test_its_model_of_several_graphs_loads():
    with qe.load(SAVED / "graphs.onnx") as context:
        assert_is_the_split_model(context.graph("one"), 1)
        assert_is_the_split_model(context.graph("two"), 2)


def test_its_model_with_quantized_inputs_and_outputs_loads():
    graph = qe.load(SAVED / "quantized_io.onnx").graph()
    ports = [(spec.dtype, spec.quantization) for spec in (graph.inputs["x"], graph.outputs["y"])]
    assert ports == [(np.uint8, qe.Quantization(0.5, 100)), (np.uint8, qe.Quantization(0.25, 100))]
    assert graph.run({"x": np.uint8([[98, 100, 101, 106]])})["y"].tolist() == [[92, 100, 104, 124]]


def test_its_cache_entry_opens(tmp_path, monkeypatch):
    """Keys differ between releases, so the entry takes the place of one for the same model with another gain."""
    monkeypatch.setenv("QNN_EXEC_CACHE", str(tmp_path))
    text = """split (float[2,2,2] x) => (float[2] y, float[2,2,2] a) <float gain = {5}> {
        [rectify] a = Relu(x)   [determinant] d = Det(a)   [scale] y = Mul(d, gain) }"""
    qe.compile_onnx(parsed(text), cpu_fallback=True).close()
    (entry,) = tmp_path.glob("*.qnncache")
    shutil.copy(SAVED / "split.qnncache", entry)
    assert_is_the_split_model(qe.compile_onnx(parsed(text), cpu_fallback=True).graph(), 2)


def test_its_profile_can_be_compared_with(tmp_path):
    (tmp_path / "script.py").touch()
    command = [sys.executable, "-m", "qnn_exec", "profile", "--compare", SAVED / "profile.json", "script.py"]
    changes = [" ".join(line.split()) for line in run(*command, cwd=tmp_path).stdout.partition("since ")[2].split("\n")]
    assert "copied 32 B 0 B" in changes and "temporaries 64 B 0 B" in changes


def unpickled(name):
    """An object of this type, as release 0.2 pickled it."""
    value = pickle.loads(pickle.loads((SAVED / "objects.pickle").read_bytes())[name])
    assert type(value).__name__ == name
    return value


@pytest.mark.parametrize(
    "value",
    [
        sm.Copy("x", "graph", "copied", "dtype", "script.py", 7, 2, 512, 0.5),
        sm.CustomMemTensorInfo(4096, 4352, 256, 8, (2,), "float32"),
        sm.Event("run", 1, 2, 0, "script.py", 7, "graph", backend="sim"),
        sm.Location(3, 256, 16, 4096),
        sm.Stats("memfd", 1, 256, 512, 2048, 0, 1, 4096),
        qe.InitContext(method_name="g"),
        qe.NodeSupport("g", "n", "Relu", True, ""),
        qe.Quantization([0.5, 2], [1, 0], axis=0),
        qe.TensorSpec("x", (4,), np.dtype("uint8"), 4, qe.Quantization(0.5, 128)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_its_pickled_values_are_equal(value):
    assert unpickled(type(value).__name__) == value


FIELDS = {
    "CopyError": {"args": ("a copy",)},
    "ModelMetadata": {"graph_name": "g", "custom_metadata_map": {}},
    "NodeArg": {"name": "x", "type": "tensor(float)", "shape": ["N", 4]},
    "Part": {"device": "cpu", "nodes": ("determinant",)},
    "QnnError": {"call": "memRegister", "code": 8003, "code_name": "mapping failed"},
    "Temporary": {"library": "numpy", "filename": "script.py", "lineno": 7, "count": 1, "nbytes": 64},
    "Value": {"name": "y", "shape": (4,), "dtype": np.uint8},
    "VerifyReport": {"ok": True, "cpu_nodes": ("determinant",), "node": None},
}


@pytest.mark.parametrize("name", FIELDS)
def test_its_pickled_results_keep_their_fields(name):
    assert {field: getattr(unpickled(name), field) for field in FIELDS[name]} == FIELDS[name]


def test_its_pickled_report_prints():
    report = unpickled("VerifyReport")
    assert [(name, len(output.errors)) for name, output in report.outputs.items()] == [("y", 2), ("a", 2)]
    assert "Every output agrees" in str(report)


def test_its_pickled_memory_keeps_its_contents():
    assert bytes(unpickled("Buffer")) == np.int16([1, 2, 3, 4]).tobytes()
    assert unpickled("Tensor").numpy().tolist() == [[1, 2], [3, 4]]
    assert {name: tensor.numpy().tolist() for name, tensor in unpickled("Arena").items()} == {"a": [5, 6], "b": [7]}


def test_its_pickled_models_compile():
    program = unpickled("Program")
    assert qe.Program(unpickled("GraphBuilder")).signature == program.signature
    assert qe.compile(program).graph().run({"x": np.uint8([0, 1, 2, 3])})["y"].tolist() == [2, 3, 4, 5]
    assert_is_the_split_model(qe.compile([unpickled("OnnxModel")]).graph("one"), 1)
