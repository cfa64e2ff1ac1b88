"""Turns a float model and its samples into a quantized model, through the worker and the cache."""

import dataclasses
import itertools
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._model import layouts
from .._model.onnx_model import Example
from .._model.options import CompileOptions
from .._model.specs import converted, is_float
from .._onnx import files, interface, quantizer
from .._onnx.converter import Source
from .._onnx.graphs import is_quantized
from .._storage.blob import Blob
from . import jobs, scratch
from .compilation import Compilation
from .onnx_models import OnnxGraph, sources_of, tool_versions
from .request import Request

_SAMPLES = "samples.pickle"
_HELD_OUT_EVERY, _MOST_HELD_OUT = 5, 8

Feed = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class QuantizeOnnx(jobs.Job[Path]):
    source: Source
    count: int
    held_out: tuple[int, ...]

    def _feeds(self, folder: jobs.JobFolder) -> Iterator[Feed]:
        with folder.input(_SAMPLES).open("rb") as file:
            for position in range(self.count):
                feed = pickle.load(file)
                folder.report(f"calibrating {self.source.label}, sample {position + 1} of {self.count}")
                if position not in self.held_out:
                    yield feed

    def run(self, folder: jobs.JobFolder) -> Path:
        folder.report(f"preparing {self.source.label}")
        return quantizer.quantize(folder.input(self.source.file), self.source, self.soc, self._feeds(folder))


@dataclasses.dataclass(frozen=True)
class Quantized:
    """A quantized graph, and its float original with the samples to compare them on, in the source's own layout."""

    graph: OnnxGraph
    original: OnnxGraph
    are_held_out: bool


def _as_declared(graph: OnnxGraph, feeds: Iterable[Feed]) -> Iterator[Example]:
    """Check each sample, and copy it in the source model's layout and types."""
    declared, shapes = interface.inputs(graph.file), interface.fixed_shapes(graph.file, graph.options.shapes or {})
    for position, given in enumerate(feeds):
        feed = layouts.channels_first(given, graph.options.channels_last)
        if missing := [name for name in declared if name not in feed]:
            raise ValueError(f"sample {position} lacks the inputs {missing}")
        for name, shape in interface.shapes_of(graph.file, feed).items():
            if list(shape) != shapes[name]:
                raise ValueError(
                    f"sample {position} has {name!r} as {list(shape)}, but the model is compiled for {shapes[name]}"
                )
        copy = Example({name: converted(feed[name], name, each.dtype) for name, each in declared.items()})
        for name in (name for name in shapes if is_float(copy[name].dtype) and not np.isfinite(copy[name]).all()):
            raise ValueError(f"sample {position} has NaN or infinity in {name!r}, which no integer can stand for")
        yield copy


def _spool(feeds: Iterable[Example], path: Path) -> tuple[int, dict[int, Example]]:
    """Write the samples to a file as they come. Return their number, and by position those kept from calibration."""
    held_out, last = dict[int, Example](), dict[int, Example]()
    with path.open("wb") as file:
        for position, feed in enumerate(feeds):
            pickle.dump(dict(feed), file, pickle.HIGHEST_PROTOCOL)
            last = {position: feed}
            if (position + 1) % _HELD_OUT_EVERY == 0 and len(held_out) < _MOST_HELD_OUT:
                held_out[position] = feed
    return max(last) + 1, held_out or last


def quantize(graph: OnnxGraph, request: Request) -> Quantized:
    """Quantize a graph as its options say. Its samples are read once, and few of them stay in memory."""
    options, label = graph.options, graph.file.label
    if is_quantized(graph.file.model):
        raise ValueError(f"{label} is quantized already: leave out quantize, or give its float source")
    if not graph.samples:
        raise ValueError(f"quantize needs samples: real inputs of {label}, a few dozen or more, each a dict of arrays")
    plain = CompileOptions(shapes=options.shapes, cpu_nodes=options.cpu_nodes, quantize=options.quantize)
    sources, needed = sources_of([dataclasses.replace(graph, options=plain)], set())
    source = sources[graph.name]
    with scratch.folder() as folder:
        feeds = _as_declared(graph, itertools.chain(graph.samples, graph.further_samples))
        count, held_out = _spool(feeds, folder / _SAMPLES)
        needed[_SAMPLES] = scratch.take(folder / _SAMPLES, "the samples")
    job_options, skipped = CompileOptions(cache=options.cache, weight_sharing=False), tuple(held_out) * (count > 1)
    job = QuantizeOnnx(request.backend.path, request.target_soc, job_options, source, count, skipped)
    result: Blob = Compilation(request, job, lambda: [source.options.key, tool_versions()], needed).result()

    file, samples = files.read(result.span(0, result.nbytes, label)), list(held_out.values())
    options = dataclasses.replace(
        options, shapes=source.options.shapes, cpu_nodes=quantizer.cpu_nodes_of(file), quantize=None
    )
    return Quantized(
        dataclasses.replace(graph, file=file, options=options, samples=samples[:1], further_samples=()),
        dataclasses.replace(graph, samples=samples),
        count > 1,
    )
