"""What was written for release 0.1 keeps working. Its snippets and examples are kept here, unchanged."""

import pickle
import sys

import numpy as np
import pytest
from support import SAMPLES, run

import qnn_exec as qe

RELEASE = SAMPLES / "release-0.1"
SCRIPTS = [*sorted(path.name for path in RELEASE.glob("snippets_*.py")), "copies_before.py", "copies_after.py"]
SCRIPTS += ["data_loader.py"]
NEEDS = {"snippets_processes.py": [pytest.mark.needs("fds")]}


@pytest.mark.parametrize("name", [pytest.param(name, marks=NEEDS.get(name, ())) for name in SCRIPTS])
def test_its_scripts_run(name, tmp_path):
    said = run(sys.executable, RELEASE / name, cwd=tmp_path, env={"PYTHONSAFEPATH": ""}).stderr
    # That page wrote a slot inside its cache, without saying overlap=True.
    assert said.count("overlap=True") == 1 if name == "snippets_custom_memory.py" else said == ""


def test_its_pickles_open():
    stored = pickle.loads((RELEASE / "models.pickle").read_bytes())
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
    stored = pickle.loads((RELEASE / "models.pickle").read_bytes())
    for name in ("quantization", "spec", "support", "init", "error"):
        assert b"qnn_exec._" not in pickle.dumps(stored[name])
