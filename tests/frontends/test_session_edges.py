"""A session's dealings with forks, junk, and the one private hook into onnxruntime."""

import sys

import numpy as np
import onnx
import onnxruntime as ort
import psutil
import pytest
from support import HELPERS, MIB, run, sparse_file

import qnn_exec as qe
from qnn_exec._cli import main


def model(text):
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 17]>' + text)


def bytes_read():
    counters = psutil.Process().io_counters()
    return counters.read_bytes if psutil.WINDOWS else counters.read_chars


@pytest.mark.needs("fork")
@pytest.mark.parametrize("work", ["session_shape", "signatures"])
def test_a_fork_in_the_middle_of_another_threads_work_harms_neither_process(work):
    run(sys.executable, HELPERS / "forks_in_mid_work.py", work, env={"QNN_EXEC_CACHE_LIMIT": 0})


@pytest.mark.parametrize("start", [b"junk", b"\x08\x09"])
@pytest.mark.parametrize("size", [1536 * MIB, 3072 * MIB])
def test_junk_is_refused_unread_by_every_other_way_in(tmp_path, start, size, capsys):
    junk, builder = sparse_file(tmp_path / "junk.onnx", start, size), qe.GraphBuilder()
    builder.output(builder.op("Relu", [builder.constant("w", shape=4, dtype="float32")], 4))

    def refuse_all():
        for open_it in (
            qe.InferenceSession,
            qe.verify,
            qe.check,
            qe.compile,
            lambda path: qe.compile(qe.OnnxModel(path)),
            lambda path: qe.load_group([path]),
            lambda path: qe.compile(builder, init=qe.InitContext(named_data=path)),
        ):
            with pytest.raises(ValueError, match="junk"):
                open_it(junk)
        for command in ("inspect", "run", "verify", "compare"):
            assert main([command, str(junk)]) == 1 and "junk" in capsys.readouterr().err

    refuse_all()  # This makes the imports, which read files too.
    before = bytes_read()
    refuse_all()
    assert bytes_read() - before < 16 * MIB


def test_dimensions_are_overridden_by_denotation_or_else_named():
    source = model("g (float[N,M] x, float[] any) => (float[N,M] y) <float[1] w = {1}> { y = Add(x, w) }")
    source.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([7]))
    options.add_free_dimension_override_by_denotation("DATA_BATCH", 5)
    assert qe.InferenceSession(source.SerializeToString(), options).get_inputs()[0].shape == [5, "M"]
    options.add_external_initializers(["w"], [value])
    with pytest.warns(RuntimeWarning, match=r"own are used for w\); any free dimension overrides"):
        qe.InferenceSession(source.SerializeToString(), options)


@pytest.mark.parametrize("changed", ["initialize_session", "add_initializer"])
def test_an_onnxruntime_that_behaves_otherwise_is_named(monkeypatch, changed):
    if changed == "initialize_session":
        monkeypatch.setattr(ort.capi._pybind_state.InferenceSession, changed, lambda self: None)
    else:
        monkeypatch.setattr(ort.SessionOptions, changed, lambda self, name, value: None)
    source = model("g (float[N] x) => (float[N] y) { y = Relu(x) }").SerializeToString()
    with pytest.warns(RuntimeWarning, match=f"cannot be read from onnxruntime {ort.__version__}"):
        qe.InferenceSession(source, ort.SessionOptions())
