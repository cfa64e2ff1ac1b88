"""Compiles a job at most once: through the cache, with weights shared where that pays, and seen by the profiler."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path

import sharedmem as sm
from sharedmem.runtime import events

from .._log import logger, warn_user
from .._model.builder import Definition
from .._qnn import socs
from .._qnn.errors import QnnError
from .._storage.blob import Blob
from .._storage.cache import cached
from .._storage.digests import sha256
from . import jobs, results
from .request import Request

# A binary with shared weights only loads on a device, so a small saving is not worth it.
_LEAST_WORTH_SHARING = 64 << 10
# The code that decides what a binary holds, and what its check finds.
_SOURCES = [Path(__file__).parents[1] / folder for folder in ("_compiler", "_model", "_onnx", "_qnn", "_verify")]

# A graph's weights: for each, something that tells it from the others, and its size.
Weights = set[tuple[Hashable, int]]


def weights_of(graph: Definition) -> Weights:
    return {(value._digest, value.spec.nbytes) for value in graph.values if value._digest}


def _repeated_bytes(graphs: Iterable[Weights]) -> int:
    uses = collections.Counter(weight for graph in graphs for weight in graph)
    return sum(nbytes * (count - 1) for (_, nbytes), count in uses.items())


def _source_signature() -> str:
    """Return a hash of our rules and of the code around them, so that no binary outlives a corrected rule."""
    return sha256(path.read_bytes() for folder in _SOURCES for path in sorted(folder.rglob("*.py")))


@dataclasses.dataclass(frozen=True)
class Compilation:
    """A job that writes a binary, the files that it reads, and each of its graphs' weights.

    `describe` gives JSON data for what is compiled, apart from the files and the options.
    """

    request: Request
    job: jobs.Job[Path]
    describe: Callable[[], object]
    files: Mapping[str, Blob] = dataclasses.field(default_factory=dict)
    weights: Sequence[Weights] = ()
    run: Callable[[jobs.Job[Path], Mapping[str, Blob]], Blob] | None = None  # in place of `jobs.compile`

    @property
    def _shares_weights(self) -> bool:
        choice, is_htp = self.job.options.weight_sharing, self.request.backend.is_htp
        if choice is not None or not is_htp:
            return bool(choice and is_htp)
        return socs.shares_weights(self.job.soc) and _repeated_bytes(self.weights) >= _LEAST_WORTH_SHARING

    def _compile(self, weight_sharing: bool) -> Blob:
        options = dataclasses.replace(self.job.options, weight_sharing=weight_sharing)
        start, result = (
            events.now(),
            (self.run or jobs.compile)(dataclasses.replace(self.job, options=options), self.files),
        )
        duration, backend = events.now() - start, self.request.backend.description
        event = sm.Event("compile", start, duration, result.nbytes, *events.user_line(), backend=backend)
        events.emit(event, self.request.init.tracer)
        return result

    def _compile_as_chosen(self) -> Blob:
        try:
            return self._compile(self._shares_weights)
        except QnnError as error:
            if self.job.options.weight_sharing or not self._shares_weights:
                raise
            logger.warning("compiling again without weight sharing, after: %s", error)
        return self._compile(False)

    def cache_key(self) -> list[object]:
        options = dataclasses.replace(self.job.options, weight_sharing=self._shares_weights)
        files = {name: file.signature for name, file in self.files.items()}
        software = [*self.request.backend.release, sm.__version__, _source_signature()]
        return [self.describe(), files, self.job.soc, options.key, software]

    def result(self) -> Blob:
        """Return what the job writes."""
        if self._shares_weights and socs.find(soc := self.job.soc) and not socs.shares_weights(soc):
            warn_user(f"shared weights need HTP v73 or later, so the {socs.name_of(soc)} may refuse this binary")
        asked, most = self.job.options.vtcm_mb or 0, socs.vtcm_mb(self.job.soc)
        if self.request.backend.is_htp and most and asked > most:
            name = socs.name_of(self.job.soc)
            warn_user(f"the {name} has {most} MB of VTCM, so it may refuse a binary with vtcm_mb={asked} (error 5005)")
        return (
            cached(self.cache_key(), self._compile_as_chosen) if self.job.options.cache else self._compile_as_chosen()
        )

    def loadable(self, result: Blob) -> Blob:
        """Return the result's binary, with whatever this backend needs to load it."""
        if not self._shares_weights:
            return results.binary_of(result)
        backend, cache = self.request.backend, self.job.options.cache
        return backend.with_shared_weights(
            results.binary_of(result), lambda: results.binary_of(self._compile(False)), cache
        )
