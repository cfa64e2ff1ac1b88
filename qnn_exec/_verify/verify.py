"""Runs a model on the backend and on onnxruntime's CPU provider."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sharedmem.runtime import as_numpy

from .._compiler import scratch
from .._entry import compile_onnx
from .._model.specs import TensorSpec, is_float
from .._run.context import Context
from .._run.cpu_part import CpuSession
from .._storage.atomic import PathLike
from . import report, samples
from .report import OutputReport, VerifyReport

if TYPE_CHECKING:
    from .._onnx.checking import CheckedModel

_LARGEST_HALF = int(np.finfo(np.float16).max)
# Models mask with such values, and it does not matter that the NPU makes them smaller.
_MASKING = -1e9


class _Comparison:
    """One model and its inputs. The model can be cut short at any tensor, and is then written to `folder`."""

    def __init__(
        self, model: "CheckedModel", label: str, feeds: Mapping[str, Any], folder: Path, tolerance: float | None
    ) -> None:
        self.model, self.feeds, self._label, self._folder = model, feeds, label, folder
        usual = report.QUANTIZED_TOLERANCE if model.quantized else report.FLOAT_TOLERANCE
        self._tolerance = usual if tolerance is None else tolerance

    def as_far_as(self, outputs: Sequence[str]) -> Path:
        self.model.write_as_far_as(outputs, path := self._folder / "model.onnx")
        return path

    def reference(self, path: Path) -> dict[str, Any]:
        return CpuSession(path, self._label, is_optimized=False).run(self.feeds)

    def compare(self, name: str, ours: Any, theirs: Any) -> OutputReport:
        batch = next((len(value) for value in self.feeds.values() if getattr(value, "ndim", 0) > 1), None)
        return report.compare(name, ours, theirs, self._tolerance, batch, name in self.model.quantized)


def _without_masks(ours: Any, theirs: Any) -> tuple[Any, Any]:
    if not isinstance(theirs, np.ndarray) or not is_float(theirs.dtype) or ours.shape != theirs.shape:
        return ours, theirs
    is_masked = (theirs.astype(np.float64) <= _MASKING) & (ours <= -_LARGEST_HALF / 2)
    return np.where(is_masked, 0, ours), np.where(is_masked, 0, theirs)


def _hint(comparison: _Comparison, tensor: str, inputs: Sequence[str]) -> str:
    values = comparison.reference(comparison.as_far_as([tensor, *inputs]))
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

    if (found := comparison.model.first_divergence(output, diverges)) is None:
        return {}
    return {"node": found.node, "op": found.op, "hint": _hint(comparison, found.result, found.inputs)}


def _as_fed(value: Any, spec: TensorSpec) -> Any:
    """Convert an input here, so that both sides get the very same values."""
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

    If they disagree, the model is compiled again in pieces to find the first node that diverges.

    Args:
        source: The model, as a path, bytes or a `ModelProto`.
        inputs: Arrays by input name. They fix dynamic shapes, and those left out are made up from `seed`.
        soc: As for `compile`.
        shapes: As for `compile_onnx`.
        backend: As for `load`.
        tolerance: The error allowed, as a share of a row's largest value. By default 0.03, or 0.1 if quantized.
        seed: For the inputs that are made up.
        **options: The other options of `compile_onnx`. Here `cpu_fallback` is on by default, and the report lists
            the nodes that fell back.
    """
    if not isinstance(inputs, Mapping | None):
        raise TypeError(f"inputs maps names to arrays, and is not a {type(inputs).__name__}")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be 0 or more, not {tolerance!r}")
    if options.get("quantized_io"):
        raise ValueError("verify compares the model's own inputs and outputs: leave out quantized_io")
    from .._onnx import checking, files, interface

    file, given = files.read_source(source), dict(inputs or {})
    declared = interface.inputs(file)
    if unknown := [name for name in given if name not in declared]:
        raise ValueError(f"unknown inputs {unknown}: the model has {list(declared)}")
    tensors = [name for name in given if declared[name].dtype is not None]
    sizes = {name: np.shape(given[name]) for name in tensors} | dict(shapes or {})
    options = {"cpu_fallback": True, **options}

    with compile_onnx(file.source, soc, sizes, backend, **options) as context:
        graph, model = context.graph(), checking.CheckedModel(file)
        feeds = samples.seeded({n: spec for n, spec in graph.inputs.items() if n not in given}, model.table_size, seed)
        feeds |= {name: _as_fed(value, graph.inputs[name]) for name, value in given.items()}
        ours = graph.run(feeds)
        on_cpu = tuple(name for part in graph.parts if part.device == "cpu" for name in part.nodes)
        ran_on = context.backend + (f" for {context.soc}" if context.soc else "")

    def compile_part(path: Path) -> Context:
        return compile_onnx(path, soc, sizes, backend, **{**options, "cpu_fallback": True, "cache": False})

    with scratch.folder() as folder:
        comparison = _Comparison(model, file.label, feeds, folder, tolerance)
        theirs = comparison.reference(comparison.as_far_as(list(ours)))
        outputs = {name: comparison.compare(name, ours[name], theirs[name]) for name in ours}
        result = VerifyReport(file.label, ran_on, outputs, on_cpu)
        wrong = next((name for name, output in outputs.items() if not output.ok), None)
        return result if wrong is None else dataclasses.replace(result, **_blame(comparison, wrong, compile_part))
