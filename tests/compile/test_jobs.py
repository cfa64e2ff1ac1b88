"""The compiler's jobs and their options."""

import dataclasses
import inspect

import pytest

import qnn_exec as qe
from qnn_exec._compiler import jobs, programs
from qnn_exec._model.options import CompileOptions


def test_a_bug_of_ours_keeps_its_traceback_and_is_not_called_a_crash():
    with pytest.raises(qe.QnnError, match="a bug in qnn_exec .* AttributeError") as caught:
        jobs.run(programs.CheckProgram("htp", 57, CompileOptions(), graphs=["not a graph"]), {})
    assert "crashed" not in str(caught.value)
    assert 'compose.py", line' in str(caught.value.__cause__)


@pytest.mark.parametrize("function", [qe.compile, qe.compile_onnx, qe.OnnxModel])
def test_every_keyword_is_an_option_with_the_same_default(function):
    defaults = {field.name: field.default for field in dataclasses.fields(CompileOptions)}
    keywords = {p.name: p.default for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY}
    keywords = {name: default for name, default in keywords.items() if name not in ("init", "samples")}
    assert keywords and keywords.items() <= defaults.items()
