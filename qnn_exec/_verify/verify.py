"""Runs a model on the backend and on onnxruntime's CPU provider."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sharedmem.runtime import as_numpy

from .._compiler import scratch
from .._entry import compile_onnx
from .._formats import onnx as onnx_format
from .._model import onnx_files, onnx_nodes
from .._model.onnx_storage import OnnxFile
from .._model.specs import TensorSpec, is_float
from .._run.context import Context
from .._run.cpu_part import CpuSession
from .._storage.atomic import PathLike
from . import report, samples, search
from .report import OutputReport, VerifyReport

_LARGEST_HALF = int(np.finfo(np.float16).max)
# Models mask with such values, and it does not matter that the NPU makes them smaller.
_MASKING = -1e9


class _Comparison:
    """One model and its inputs. The model can be cut short at any tensor, and is then written to `folder`."""

    def __init__(self, file: OnnxFile, feeds: Mapping[str, Any], folder: Path, tolerance: float | None) -> None:
        self.model, self.feeds, self._file, self._folder = file.model, feeds, file, folder
        file.load_inner_tensors()
        # The integers that stand for reals.
        nodes = (
            node for node in self.model.graph.node if "QuantizeLinear" in node.op_type or "QLinear" in node.op_type
        )
        self._stored = {onnx_nodes.first_result(node) for node in nodes}
        usual = report.QUANTIZED_TOLERANCE if self._stored else report.FLOAT_TOLERANCE
        self._tolerance = usual if tolerance is None else tolerance

    def as_far_as(self, outputs: Sequence[str]) -> Path:
        model, whole = type(self.model).FromString(self.model.SerializeToString()), self.model.graph
        given = [value.name for value in (*whole.input, *whole.initializer)]
        nodes = onnx_nodes.needed_for(onnx_nodes.in_running_order(whole.node, given), outputs)
        used = {*outputs, *(name for node in nodes for name in onnx_nodes.reads(node))}
        declared = {value.name: value for value in whole.output}
        for field, values in (
            ("node", nodes),
            ("input", [value for value in whole.input if value.name in used or value.name in self.feeds]),
            ("output", [declared.get(name) or type(whole.output[0])(name=name) for name in outputs]),
            ("initializer", [tensor for tensor in whole.initializer if tensor.name in used]),
        ):
            model.graph.ClearField(field)
            getattr(model.graph, field).extend(values)
        dataclasses.replace(self._file, model=model).move_weights_to(self._folder / "weights")
        (path := self._folder / "model.onnx").write_bytes(model.SerializeToString())
        return path

    def reference(self, path: Path) -> dict[str, Any]:
        return CpuSession(path, self._file.label, is_optimized=False).run(self.feeds)

    def compare(self, name: str, ours: Any, theirs: Any) -> OutputReport:
        batch = next((len(value) for value in self.feeds.values() if getattr(value, "ndim", 0) > 1), None)
        return report.compare(name, ours, theirs, self._tolerance, batch, name in self._stored)


def _without_masks(ours: Any, theirs: Any) -> tuple[Any, Any]:
    if not isinstance(theirs, np.ndarray) or not is_float(theirs.dtype) or ours.shape != theirs.shape:
        return ours, theirs
    is_masked = (theirs.astype(np.float64) <= _MASKING) & (ours <= -_LARGEST_HALF / 2)
    return np.where(is_masked, 0, ours), np.where(is_masked, 0, theirs)


def _hint(comparison: _Comparison, node: Any, tensor: str) -> str:
    values = comparison.reference(comparison.as_far_as(list(dict.fromkeys([tensor, *filter(None, node.input)]))))
    for name, value in values.items():
        is_floats = isinstance(value, np.ndarray) and is_float(value.dtype)
        if is_floats and not (peak := float(np.abs(value).max(initial=0))) <= _LARGEST_HALF:
            return f"{name!r} reaches {peak:.3g}, and the NPU's floats end at {_LARGEST_HALF}."
    return f"What it reads agrees, and {tensor!r} does not."


def _blame(comparison: _Comparison, output: str, compile: Callable[[Path], Context]) -> dict[str, Any]:
    def diverges(tensor: str) -> bool:
        path = comparison.as_far_as([tensor])
        with warnings.catch_warnings(action="ignore"), compile(path) as context:
            ours = context.graph().run(comparison.feeds)[tensor]
        return not comparison.compare(tensor, *_without_masks(ours, comparison.reference(path)[tensor])).ok

    node, tensor = search.first_diverging(comparison.model.graph, output, diverges)
    if node is None:
        return {}
    return {"node": node.name or node.output[0], "op": node.op_type, "hint": _hint(comparison, node, tensor)}


def _as_fed(value: Any, spec: TensorSpec) -> Any:
    """Both sides must get the very same values, so they are converted here."""
    if spec.dtype.hasobject:
        return value
    array = as_numpy(value)
    with np.errstate(invalid="ignore"):
        fed = np.array(array, spec.dtype, order="C")
    if not is_float(spec.dtype) and not np.array_equal(fed, array):
        raise ValueError(f"input {spec.name!r} is {spec.dtype}, which cannot hold the {array.dtype} values given")
    return fed


def verify(
    source: Any,
    inputs: Mapping[str, Any] | None = None,
    soc: str | int | None = None,
    shapes: Mapping[str, Any] | None = None,
    backend: PathLike = "htp",
    *,
    tolerance: float | None = None,
    seed: int = 0,
    **options: Any,
) -> VerifyReport:
    """Compare an ONNX model's outputs on the backend with those of onnxruntime's CPU provider.

    inputs: by name. They fix dynamic shapes, and those left out are made up from `seed`.
    tolerance: the error allowed, as a share of a row's largest value; by default 0.03, or 0.1 if quantized.
    options: for `compile_onnx`. Here `cpu_fallback` is on by default, and the report lists what fell back.
    """
    if not isinstance(inputs, Mapping | None):
        raise TypeError(f"inputs maps names to arrays, and is not a {type(inputs).__name__}")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be 0 or more, not {tolerance!r}")
    if options.get("quantized_io"):
        raise ValueError("verify compares the model's own inputs and outputs: leave out quantized_io")
    blob = onnx_format.blob_of(source)
    file, given = onnx_format.read_source(blob), dict(inputs or {})
    declared = {value.name: value.type for value in onnx_files.inputs_of(file.model.graph)}
    if unknown := [name for name in given if name not in declared]:
        raise ValueError(f"unknown inputs {unknown}: the model has {list(declared)}")
    tensors = [name for name in given if declared[name].HasField("tensor_type")]
    sizes = {name: np.shape(given[name]) for name in tensors} | dict(shapes or {})
    options = {"cpu_fallback": True, **options}

    with compile_onnx(blob, soc, sizes, backend, **options) as context:
        graph = context.graph()
        feeds = samples.seeded({n: spec for n, spec in graph.inputs.items() if n not in given}, file.model.graph, seed)
        feeds |= {name: _as_fed(value, graph.inputs[name]) for name, value in given.items()}
        ours = graph.run(feeds)
        on_cpu = tuple(name for part in graph.parts if part.device == "cpu" for name in part.nodes)
        ran_on = context.backend + (f" for {context.soc}" if context.soc else "")

    def compile_part(path: Path) -> Context:
        return compile_onnx(path, soc, sizes, backend, **{**options, "cpu_fallback": True, "cache": False})

    with scratch.folder() as folder:
        comparison = _Comparison(file, feeds, folder, tolerance)
        theirs = comparison.reference(comparison.as_far_as(list(ours)))
        outputs = {name: comparison.compare(name, ours[name], theirs[name]) for name in ours}
        result = VerifyReport(blob.label, ran_on, outputs, on_cpu)
        wrong = next((name for name, output in outputs.items() if not output.ok), None)
        return result if wrong is None else dataclasses.replace(result, **_blame(comparison, wrong, compile_part))
