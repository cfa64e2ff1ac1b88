"""The graphs of a session that has buckets."""

from typing import NamedTuple

import numpy as np

import sharedmem as sm
from sharedmem.runtime import events

from .._compiler.onnx_models import OnnxGraph
from .._model.onnx_model import Example
from .._model.plan import Model
from .._model.specs import has_fixed_shape
from .._onnx import files
from .._onnx.checking import SourceGraph
from .._qnn import libraries
from .._qnn.errors import QnnError
from .._run import reasons
from .._run.graph import Graph
from .._verify.self_check import CheckedCompile
from . import ort_padding
from .ort_buckets import Buckets, Lengths, described
from .ort_graphs import SessionGraphs, SessionModel, written_to
from .ort_interface import Arrays, Shapes
from .ort_options import Settings
from .ort_padding import ChangedByPadding, OutputSizes, PaddingCheck, Trims, Unpadded


class _Route(NamedTuple):
    """How feeds of one set of shapes run: padded to `shapes`, and with their results trimmed."""

    shapes: Shapes
    trims: Trims


def _output_shapes(graph: Graph) -> dict[str, tuple[int, ...]]:
    return {name: spec.shape for name, spec in graph.outputs.items()}


def _refuse_unfixed_trims(graph: Graph, trims: Trims) -> None:
    if unfixed := [name for name in trims if not has_fixed_shape(graph.outputs[name])]:
        raise ChangedByPadding(f"its output {unfixed[0]!r} grows with padding, and its size depends on the values")


class BucketGraphs(SessionGraphs):
    """Compiles every bucket into one context at the start, and pads each feed to the next one."""

    def __init__(self, model: SessionModel, settings: Settings, tracer: sm.Profile | None, buckets: Buckets) -> None:
        super().__init__(model, settings, tracer)
        self._buckets, self._is_refused = buckets, False
        self._ahead = {buckets.shapes(bucket): bucket for bucket in buckets.combinations()}
        self._room += len(self._ahead)
        self._names = {key: "_".join(["bucket", *map(str, bucket.values())]) for key, bucket in self._ahead.items()}
        self._routes: dict[Shapes, _Route] = {}
        # Set if a new length can run without the CPU provider.
        self._output_sizes: OutputSizes | None = None
        # By graph, what the check of the NPU's numbers runs on.
        self._samples: dict[str, list[Arrays]] = {}
        self._differing: set[Shapes] = set()
        self._loaded: Model | None = None

    def start(self) -> None:
        try:
            self._cpu.open()
        except ValueError as error:
            raise ValueError(f"buckets need the CPU provider, to check their padding: {error}") from None
        file = files.read_source(self._model.source)
        self._padding = PaddingCheck(SourceGraph(file), self._model.interface, self._buckets, self._cpu.run)
        try:
            # This comes first, so that a refusal costs no compile.
            tried = {key: list(self._padding.try_bucket(bucket)) for key, bucket in self._ahead.items()}
            if self._compile_ahead(file):
                self._finish_checks(tried)
        except ChangedByPadding as error:
            raise ValueError(
                f"padding changes the result of {self._label}, so it cannot have these buckets: on a made-up feed "
                f"{error}. The model must ignore zeros at the end, as it does with a mask that is 0 there"
            ) from None

    def _compile_ahead(self, file: files.OnnxFile) -> bool:
        libraries.refuse_if_forked()
        graphs = [OnnxGraph(name, file, self._request(key).options) for key, name in self._names.items()]
        self._compiler = CheckedCompile(graphs, None, list(self._names.values()), self._request())
        if self._model.checks:
            self._samples = {self._names[key]: [Example(self._padding.made_up(b))] for key, b in self._ahead.items()}
        try:
            self._load_checked()
        except (QnnError, ValueError) as error:
            if not self._survives_failure():
                raise
            others = self._buckets.other_dimensions
            self._fall_back(f"its buckets failed to compile{f', with {others} at 1' * bool(others)}: {error}")
            self._graphs |= dict.fromkeys(self._ahead)
        return self._loaded is not None

    def _load_checked(self) -> None:
        if (model := self._compiler.model(self._samples)) is not self._loaded:
            self._load(model, self._names)
            self._loaded = model

    def _finish_checks(self, tried: dict[Shapes, list[Unpadded]]) -> None:
        sizes = OutputSizes(list(next(iter(self._ahead.values()))))
        for key, runs in tried.items():
            for unpadded in runs:
                _refuse_unfixed_trims(self._graph(key), unpadded.trims)
                sizes.note(unpadded, _output_shapes(self._graph(key)))
            if runs and self._model.checks:
                self._checked_run(_Route(key, runs[0].trims), runs[0], {}, {})
        all_tried = all(tried[key] or not self._buckets.lengths_to_try(b) for key, b in self._ahead.items())
        if not self._model.checks and all_tried and sizes.are_known:
            self._output_sizes = sizes
            self._cpu.release()

    def _graph(self, key: Shapes) -> Graph:
        graph = self._graphs[key]
        assert graph is not None
        return graph

    def run(self, arrays: Arrays, bound: Arrays, earlier: Arrays) -> Arrays:
        key = tuple([array.shape for array in arrays.values()])
        if (route := self._routes.get(key)) is None:
            return self._first_run(key, arrays, bound, earlier)
        if route.shapes == key or self._is_refused:
            return super().run(arrays, bound, earlier)
        return self._run_padded(route, arrays, bound, earlier)

    def _run_padded(self, route: _Route, arrays: Arrays, bound: Arrays, earlier: Arrays) -> Arrays:
        untrimmed = ({name: a for name, a in given.items() if name not in route.trims} for given in (bound, earlier))
        return self._delivered(super().run(self._padded(arrays, route), *untrimmed), route, bound, earlier)

    def _padded(self, arrays: Arrays, route: _Route) -> Arrays:
        feed = dict(arrays)
        for (name, array), shape in zip(arrays.items(), route.shapes, strict=True):
            if array.shape != shape:
                with events.copying(name, array.nbytes, reasons.PADDED):
                    feed[name] = ort_padding.padded(array, shape)
        return feed

    def _delivered(self, results: Arrays, route: _Route, bound: Arrays, earlier: Arrays) -> Arrays:
        """Trim the results. One that is still contiguous, and has no array waiting for it, is a view."""
        results, places = ort_padding.trimmed(results, route.trims), dict(bound)
        for name, result in results.items():
            if name in bound or not isinstance(result, np.ndarray):
                continue
            if getattr(earlier.get(name), "shape", None) == result.shape:
                places[name] = earlier[name]
            elif name in route.trims and not result.flags.c_contiguous:
                places[name] = sm.empty(result.shape, result.dtype)
        for name, place in places.items():
            if place is not results[name]:
                with events.copying(name, place.nbytes, reasons.PADDED):
                    results = written_to({name: place}, results)
        return results

    def _first_run(self, key: Shapes, arrays: Arrays, bound: Arrays, earlier: Arrays) -> Arrays:
        """Find the route for new shapes, and run. It takes no lock, so that one thread's check delays no other."""
        self._model.interface.check_shapes(dict(zip(arrays, key, strict=True)))
        if (lengths := self._buckets.lengths_in(key)) is None:
            return super().run(arrays, bound, earlier)
        shapes = self._buckets.padded(key, self._buckets.bucket_of(lengths))
        if self._is_refused and shapes != key:
            return super().run(arrays, bound, earlier)
        if (graph := self._graphs.get(shapes) or self._graph_for(shapes)) is None:
            return written_to(bound, self._cpu.run(arrays))
        if shapes == key and not (self._model.checks and key in self._ahead):
            self._routes[key] = _Route(key, {})
        elif self._output_sizes is not None and shapes in self._ahead:
            self._routes[key] = _Route(shapes, self._output_sizes.trims(lengths, _output_shapes(graph)))
        elif (unpadded := self._compared(graph, arrays, lengths)) is not None:
            route = _Route(shapes, unpadded.trims)
            if self._model.checks:
                results = self._checked_run(route, unpadded, bound, earlier)
                self._routes[key] = route
                return results
            self._routes[key] = route
        return self.run(arrays, bound, earlier)

    def _compared(self, graph: Graph, arrays: Arrays, lengths: Lengths) -> Unpadded | None:
        """Check a real feed's padding on the CPU provider. If it changes the result, pad no more."""
        libraries.refuse_if_forked()
        try:
            unpadded = self._padding.compare(arrays, lengths)
            _refuse_unfixed_trims(graph, unpadded.trims)
        except ChangedByPadding as error:
            self._is_refused = True
            self.warn_once(
                f"padding changes the result of {self._label}: {error}. From now on its feeds are not padded, "
                "and each new shape is compiled. Earlier results may be wrong"
            )
            return None
        return unpadded

    def _checked_run(self, route: _Route, unpadded: Unpadded, bound: Arrays, earlier: Arrays) -> Arrays:
        """Run a feed padded on the NPU, and compare. A bucket's first mismatch starts a search for the wrong node."""
        # A bound output may overwrite an input.
        kept = {name: ort_padding.padded(array, array.shape) for name, array in unpadded.feed.items()}
        graph, results = self._graphs[route.shapes], self._run_padded(route, unpadded.feed, bound, earlier)
        if (difference := self._padding.npu_difference(results, unpadded)) and route.shapes in self._ahead:
            self._search(self._names[route.shapes], ort_padding.padded_feed(kept, route.shapes))
            if self._graphs[route.shapes] is not graph:
                results = self._run_padded(route, kept, bound, earlier)
                difference = self._padding.npu_difference(results, unpadded)
        if difference and route.shapes not in self._differing:
            self._differing.add(route.shapes)
            self.warn_once(
                f"{self._label} differs from onnxruntime's CPU provider at {described(unpadded.lengths)}: {difference}"
            )
        return results

    def _search(self, name: str, feed: Arrays) -> None:
        with self._lock():
            if len(self._samples[name]) == 1:
                self._samples[name].append({given: np.array(array) for given, array in feed.items()})
                try:
                    self._load_checked()
                except (QnnError, ValueError) as error:
                    self.warn_once(f"{self._label} could not be checked, and may be wrong: {error}")
