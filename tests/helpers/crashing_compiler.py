"""Injects a fault into the compiler's worker: it aborts whenever the converter is given a node of some op."""

import os
from pathlib import Path


def install_into_workers(monkeypatch, folder, op):
    (folder / "sitecustomize.py").write_text(f"import crashing_compiler; crashing_compiler.crash_on({op!r})")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.syspath_prepend(Path(__file__).parent)


def crash_on(op):
    from qnn_exec._onnx.converter import Converter

    convert = Converter._run

    def run(self, model, library):
        if any(node.op_type == op for node in model.graph):
            os.abort()
        return convert(self, model, library)

    Converter._run = run
