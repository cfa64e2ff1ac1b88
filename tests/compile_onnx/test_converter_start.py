"""When onnxruntime-qnn cannot start, no node is blamed. tests/platforms/older_qnn has a real case of it."""

import onnx
import pytest
from onnx_models import parsed

import qnn_exec as qe
from qnn_exec._model.options import CompileOptions
from qnn_exec._onnx import converter
from qnn_exec._qnn import libraries


def test_an_empty_list_of_devices_is_named(tmp_path, monkeypatch):
    onnx.save(parsed("g (float[4] x) => (float[4] y) { y = Relu(x) }"), path := tmp_path / "m.onnx")
    monkeypatch.setattr(converter, "_devices", list)
    source = converter.Source(path.name, "m.onnx", CompileOptions(cpu_fallback=True))
    with pytest.raises(qe.QnnError, match=r"onnxruntime-qnn [\d.]+ on onnxruntime [\d.]+ finds no device"):
        converter.Converter(path, source, libraries.find_backend("htp"), 57, print).find_failing_nodes()
