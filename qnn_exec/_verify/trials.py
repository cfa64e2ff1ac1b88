"""The jobs that run a model beside onnxruntime's CPU provider. In the compiler's worker, a crash harms nobody."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._compiler import jobs, results
from .._compiler.onnx_job import CompileOnnx, model_member
from .._compiler.onnx_models import Compiled
from .._model import layouts
from .._model.init_context import InitContext
from .._model.plan import Model
from .._model.specs import is_float
from .._onnx import ep_context_reader, files
from .._onnx.checking import SourceGraph
from .._onnx.converter import Source
from .._qnn import backends
from .._qnn.backend import Backend
from .._qnn.system import read_info
from .._run.context import open_context
from .._run.cpu_part import CpuSession
from .._storage.blob import Blob
from . import report
from .report import OutputReport
from .samples import Feed

LARGEST_HALF = int(np.finfo(np.float16).max)
# Among a trial's files, if the model is compiled already.
COMPILED_MODEL, COMPILED_BINARY = "compiled.onnx", "compiled.bin"

# Models mask with such values, and it does not matter that the NPU makes them smaller.
_MASKING = -1e9
_piece_numbers = itertools.count()


class UnusableSample(ValueError):
    """The CPU provider cannot run the model on a sample, so there is nothing to compare with."""


def _is_floats(value: object) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype)


def _without_masks(ours: Any, theirs: Any) -> tuple[Any, Any]:
    if not _is_floats(theirs) or ours.shape != theirs.shape:
        return ours, theirs
    is_masked = (theirs.astype(np.float64) <= _MASKING) & (ours <= -LARGEST_HALF / 2)
    return np.where(is_masked, 0, ours), np.where(is_masked, 0, theirs)


def _in_half_precision(value: Any) -> Any:
    is_held = _is_floats(value) and np.all(np.abs(value) <= LARGEST_HALF)
    return np.asarray(value.astype(np.float16), value.dtype) if is_held else value


class Reference:
    """The source model in the worker, where pieces of it run on the CPU provider."""

    def __init__(self, source: Source, folder: jobs.JobFolder) -> None:
        self._path, self._label = folder.input(source.file), source.label
        self.graph = SourceGraph(files.read(Blob.open(self._path, source.label), own_name=self._path.name))

    def piece(self, outputs: Sequence[str], given: Mapping[str, Any]) -> Path:
        path = self._path.with_name(f"qnn-exec-piece-{next(_piece_numbers)}.onnx")
        self.graph.write_piece(outputs, given, path)
        return path

    def run(self, piece: Path, feeds: Sequence[Feed]) -> list[dict[str, Any]]:
        try:
            return list(map(CpuSession(piece, self._label, is_optimized=False).run, feeds))
        except ValueError as error:
            raise UnusableSample(*error.args) from error


def _model_in(compiled: Blob, binaries: tuple[Blob, ...]) -> Model:
    file = files.read(compiled, any_size=True)
    return Model(binaries, lambda infos: [ep_context_reader.plan_of(file, infos)])


def compiled_files(compiled: Compiled, name: str, backend: Backend) -> dict[str, Blob]:
    """Return the files with which a job runs the very binary that was compiled."""
    given = {COMPILED_MODEL: compiled.files[name].source}
    for binary in compiled.model.binaries:
        given[COMPILED_BINARY] = backend.loadable(binary, read_info(binary, backend.path))
    return given


def run_compiled(
    backend: str,
    source: Source,
    feeds: Sequence[Feed],
    wanted: Sequence[Feed],
    folder: jobs.JobFolder,
    piece: Model | None = None,
) -> Iterator[dict[str, Any]]:
    """Run the job's compiled model, or else a piece. Yield each feed's outputs in the form of those that are wanted."""
    moved, path = () if piece else source.options.channels_last, folder.input(COMPILED_BINARY)
    model = piece or _model_in(Blob.open(folder.input(COMPILED_MODEL)), (Blob.open(path),) if path.exists() else ())
    with (
        warnings.catch_warnings(action="ignore"),
        open_context(backends.get(backend), model, InitContext()) as context,
    ):
        graph = context.graph()
        for position, (feed, theirs) in enumerate(zip(feeds, wanted, strict=True), 1):
            folder.report(f"checking {next(iter(theirs))!r} of {source.label}, sample {position} of {len(feeds)}")
            ours = report.as_reals(graph.run(layouts.channels_last(feed, moved)), graph.outputs, theirs)
            yield layouts.channels_first(ours, moved)


@dataclasses.dataclass(frozen=True)
class Trial(jobs.Job[list[dict[str, OutputReport]] | str]):
    """Computes some values on the backend and on the CPU provider, and compares them for each feed.

    The result is a string, with the reason, if the CPU provider cannot compute them.

    Attributes:
        run_backend: The library that runs the model, which the converter's may not be.
        pinned: Intermediates that both sides take from the CPU provider. There is only one feed then.
        rounds_inputs: Round all inputs to half precision first, as the NPU would.
        allows_drift: Pass an output whose errors are small on the whole, and nowhere gross, and a small
            probability that is near its reference.
    """

    run_backend: str
    source: Source
    feeds: Sequence[Feed]
    outputs: Sequence[str]
    tolerance: float
    pinned: Sequence[str] = ()
    rounds_inputs: bool = False
    allows_drift: bool = False

    def _compile(self, folder: jobs.JobFolder, piece: Path, feed: Feed) -> Model:
        shapes = {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}
        options = dataclasses.replace(
            self.source.options, shapes=shapes, cpu_fallback=True, quantized_io=False, dump=False, channels_last=()
        )
        source = dataclasses.replace(self.source, file=str(piece), options=dataclasses.replace(options, half_io=False))
        result = Blob.open(CompileOnnx(self.backend_path, self.soc, self.options, {"piece": source}, []).run(folder))
        binaries = (results.binary_of(result),) if results.has_binary(result) else ()
        return _model_in(results.member_of(result, model_member(0)), binaries)

    def _compare(self, name: str, ours: Any, theirs: Any, feed: Feed, graph: SourceGraph) -> OutputReport:
        if name not in graph.outputs:
            ours, theirs = _without_masks(ours, theirs)
        found = report.compare(name, ours, theirs, self.tolerance, report.batch_of(feed), name in graph.quantized)
        if not self.allows_drift:
            return found
        found = report.as_probabilities(found) if graph.is_probability(name) else found
        return report.allowing_drift(found, ours, theirs)

    def run(self, folder: jobs.JobFolder) -> list[dict[str, OutputReport]] | str:
        folder.report(f"running {self.source.label} on the CPU, to check {self.outputs[0]!r}")
        reference, feeds, given = Reference(self.source, folder), self.feeds, {}
        try:
            if self.pinned:
                given = reference.run(reference.piece(self.pinned, {}), feeds)[0]
                feeds = [{**feeds[0], **given}]
            if self.rounds_inputs:
                feeds = [{name: _in_half_precision(value) for name, value in feed.items()} for feed in feeds]
            wanted = reference.run(piece := reference.piece(self.outputs, given), feeds)
        except UnusableSample as error:
            return str(error)

        model = None if folder.input(COMPILED_MODEL).exists() else self._compile(folder, piece, feeds[0])
        found = run_compiled(self.run_backend, self.source, feeds, wanted, folder, model)
        return [
            {name: self._compare(name, ours[name], theirs[name], feed, reference.graph) for name in self.outputs}
            for feed, ours, theirs in zip(feeds, found, wanted, strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class FindOverflows(jobs.Job[dict[str, float]]):
    """Finds the inputs and intermediates that half precision cannot hold, with the largest magnitude of each."""

    source: Source
    feed: Feed

    def run(self, folder: jobs.JobFolder) -> dict[str, float]:
        folder.report(f"looking for overflows in {self.source.label}")
        reference = Reference(self.source, folder)
        names = reference.graph.intermediates
        values = {**self.feed, **(reference.run(reference.piece(names, {}), [self.feed])[0] if names else {})}
        floats = {name: value.astype(np.float32, copy=False) for name, value in values.items() if _is_floats(value)}
        peaks = {name: float(np.abs(v[~(v <= _MASKING)]).max(initial=0)) for name, v in floats.items()}
        return {name: peak for name, peak in peaks.items() if not peak <= LARGEST_HALF}
