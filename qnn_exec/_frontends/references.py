"""Compares a loaded graph with a model that it was not compiled from here: an ONNX model, or a torch module."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from .._compiler import scratch
from .._model import layouts
from .._model.specs import TensorSpec, converted, is_float
from .._run.cpu_part import CpuSession
from .._run.graph import Graph
from .._verify import report, samples
from .._verify.report import OutputReport


@dataclasses.dataclass(frozen=True)
class Expected:
    """A feed for the graph, and what the reference called `name` gives for it, by the graph's names."""

    name: str
    feed: Mapping[str, Any]
    outputs: Mapping[str, Any]
    made_up: tuple[str, ...] = ()


def is_module(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _paired(ours: Mapping[str, object], theirs: Mapping[str, object], what: str) -> dict[str, str]:
    """Return the reference's name for each of ours. Converters rename tensors, and then they pair by position."""
    if ours.keys() <= theirs.keys():
        return {name: name for name in ours}
    if len(ours) != len(theirs) or any(a != b and a in theirs for a, b in zip(ours, theirs, strict=True)):
        raise ValueError(f"the model's {what} {list(ours)} do not pair with the reference's {list(theirs)}")
    return dict(zip(ours, theirs, strict=True))


def _renamed(ours: Mapping[str, object], theirs: Mapping[str, Any], what: str) -> dict[str, Any]:
    return {name: theirs[other] for name, other in _paired(ours, theirs, what).items()}


def _with_channels_last(ours: Mapping[str, TensorSpec], theirs: Mapping[str, Sequence[Any] | None]) -> list[str]:
    """Return the tensors whose channels come last here and second in the reference, as after `channels_last`."""
    shapes = ((name, ours[name].shape, shape) for name, shape in theirs.items() if shape)
    return [name for name, own, other in shapes if len(own) == len(other) > 2 and own[1] != other[1] == own[-1]]


def _in_our_layout(ours: Mapping[str, TensorSpec], theirs: Mapping[str, Any], what: str) -> dict[str, Any]:
    renamed = _renamed(ours, theirs, what)
    shapes = {name: getattr(value, "shape", None) for name, value in renamed.items()}
    return layouts.channels_last(renamed, _with_channels_last(ours, shapes))


def _from_torch(module: Any, graph: Graph, examples: Any) -> Expected:
    from . import torch_export

    feed, results = torch_export.run(module, examples)
    name = f"{type(module).__name__} in torch"
    return Expected(
        name, _in_our_layout(graph.inputs, feed, "inputs"), _in_our_layout(graph.outputs, results, "outputs")
    )


def _from_onnx(model: Any, graph: Graph, given: Mapping[str, Any], seed: int) -> Expected:
    from .._onnx import checking, files, interface

    file = files.read_source(model)
    declared, source = interface.inputs(file), checking.SourceGraph(file)
    names = _paired(graph.inputs, declared, "inputs")
    if missing := [name for name in declared if name not in names.values()]:
        raise ValueError(f"the reference also needs the inputs {missing}")
    if unknown := [name for name in given if name not in graph.inputs]:
        raise ValueError(f"unknown inputs {unknown}: the model has {list(graph.inputs)}")
    absent = {name: spec for name, spec in graph.inputs.items() if name not in given}
    feed, theirs = {**samples.seeded(absent, lambda name: source.table_size(names[name]), seed), **given}, {}
    moved = _with_channels_last(graph.inputs, {name: declared[other].shape for name, other in names.items()})
    for name, spec in graph.inputs.items():
        dtype = declared[names[name]].dtype
        reals = samples.as_reals(feed[name], spec) if dtype is not None and is_float(dtype) else feed[name]
        theirs[names[name]] = converted(layouts.channels_first({name: reals}, moved)[name], name, dtype)
    with scratch.folder() as folder:
        files.write_with_external_data(file.model, folder / "reference.onnx")
        results = CpuSession(folder / "reference.onnx", file.label, is_optimized=False).run(theirs)
    name = f"{file.label} on {report.CPU_PROVIDER}"
    return Expected(name, feed, _in_our_layout(graph.outputs, results, "outputs"), tuple(absent))


def expect(reference: Any, graph: Graph, inputs: Any, seed: int) -> Expected:
    """Run the reference on these inputs. For an ONNX model, those that are left out are made up."""
    return (
        _from_torch(reference, graph, inputs)
        if is_module(reference)
        else _from_onnx(reference, graph, inputs or {}, seed)
    )


def compare(graph: Graph, expected: Expected, tolerance: float) -> dict[str, OutputReport]:
    ours, batch = (
        report.as_reals(graph.run(expected.feed), graph.outputs, expected.outputs),
        report.batch_of(expected.feed),
    )
    return {
        name: report.compare(name, ours[name], theirs, tolerance, batch, bool(graph.outputs[name].quantization))
        for name, theirs in expected.outputs.items()
    }
