"""Injects a fault into the compiler's worker: it aborts whenever it converts, or runs, a node of some op."""

import os
from pathlib import Path


def install_into_workers(monkeypatch, folder, op, fault="crash_on"):
    (folder / "sitecustomize.py").write_text(f"import crashing_compiler; crashing_compiler.{fault}({op!r})")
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


def crash_on_running(op):
    """Abort when a part with such a node runs on the NPU, as QNN does for some."""
    from qnn_exec._run.graph import Graph

    real = Graph.run

    def run(self, *arguments, **options):
        if any(op in node for part in self.parts if part.device == "npu" for node in part.nodes):
            os.abort()
        return real(self, *arguments, **options)

    Graph.run = run
