"""Measures how well a quantized model, as it was compiled, agrees with its float original."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._compiler import jobs
from .._compiler.onnx_models import Compiled, sources_of
from .._compiler.quantizing import Quantized
from .._compiler.request import Request
from .._model.specs import is_float, is_number
from .._onnx.converter import Source
from .samples import Feed
from .trials import Reference, compiled_files, run_compiled

# A cosine alone would miss an output that is clipped as a whole.
_LEAST_COSINE, _LEAST_SIZE = 0.98, 0.8
_MOST_TENSORS_NAMED = 5


class Agreement(NamedTuple):
    """Two outputs' cosine, or for integers the share that is equal, and the shorter one's length over the other's."""

    cosine: float
    size: float = 1

    @property
    def margin(self) -> float:
        return min(self.cosine - _LEAST_COSINE, self.size - _LEAST_SIZE)

    def __str__(self) -> str:
        return f"a cosine of {self.cosine:.3f}" + f" and {self.size:.0%} of the size" * (self.size < _LEAST_SIZE)


def _agreement(ours: Any, theirs: Any) -> Agreement:
    if not isinstance(theirs, np.ndarray) or not is_number(theirs.dtype) or np.shape(ours) != theirs.shape:
        return Agreement(float(np.array_equal(np.asarray(ours, object), np.asarray(theirs, object))))
    if not is_float(theirs.dtype):
        return Agreement(float(np.mean(ours == theirs)) if theirs.size else 1)
    found, wanted = (np.nan_to_num(side.astype(np.float32)).astype(np.float64).ravel() for side in (ours, theirs))
    shorter, longer = sorted(float(np.linalg.norm(side)) for side in (found, wanted))
    if not shorter:
        return Agreement(float(not longer))
    return Agreement(float(found @ wanted) / shorter / longer, shorter / longer)


@dataclasses.dataclass(frozen=True)
class Compare(jobs.Job[list[dict[str, Agreement]]]):
    """Runs the compiled model and the float one, and gives each output's agreement for each feed."""

    run_backend: str
    original: Source
    feeds: Sequence[Feed]

    def run(self, folder: jobs.JobFolder) -> list[dict[str, Agreement]]:
        folder.report(f"running {self.original.label} in floats")
        reference = Reference(self.original, folder)
        outputs = reference.graph.outputs
        wanted = reference.run(reference.piece(outputs, {}), self.feeds)
        found = run_compiled(self.run_backend, self.original, self.feeds, wanted, folder)
        return [{name: _agreement(a[name], b[name]) for name in outputs} for a, b in zip(found, wanted, strict=True)]


@dataclasses.dataclass(frozen=True)
class FindLosses(jobs.Job[dict[str, float]]):
    """Finds what each tensor loses to rounding and clipping when it is quantized, as a share of a typical value."""

    source: Source
    feed: Feed

    def run(self, folder: jobs.JobFolder) -> dict[str, float]:
        folder.report(f"looking for the tensors of {self.source.label} that lose most")
        reference, losses = Reference(self.source, folder), {}
        pairs = reference.graph.quantized_pairs()
        computed = list(dict.fromkeys(name for pair in pairs.values() for name in pair if name not in self.feed))
        values = {**self.feed, **reference.run(reference.piece(computed, {}), [self.feed])[0]}
        for name, (before, after) in pairs.items():
            if (sizes := np.abs(values[before][values[before] != 0])).size:
                losses[name] = float(np.sqrt(np.mean(np.square(values[after] - values[before]))) / np.median(sizes))
        return losses


def measure(quantized: Quantized, compiled: Compiled, request: Request) -> tuple[dict[str, float], list[str]]:
    """Return each output's least cosine over the samples, and what to warn of."""
    original, job = quantized.original, compiled.job
    name, label, feeds = original.name, original.file.label, original.samples
    sources, needed = sources_of([original], set())
    target = job.backend_path, job.soc, job.options
    given = {**needed, **compiled_files(compiled, name, request.backend)}
    found = jobs.run(Compare(*target, request.backend.path, sources[name], feeds), given)
    warnings = []
    if not quantized.are_held_out:
        warnings.append(f"{label} was calibrated on one sample, and compared on the same: give it a few dozen or more")
    margins = [(each.margin, position, output) for position, row in enumerate(found) for output, each in row.items()]
    if margins and min(margins)[0] < 0:
        _, position, output = min(margins)
        losses = jobs.run(FindLosses(*target, job.sources[name], feeds[position]), compiled.inputs)
        most = sorted(losses, key=lambda tensor: -losses[tensor])[:_MOST_TENSORS_NAMED]
        finer = ", quantize='w8a16'" * (original.options.quantize == "w8a8")
        warnings.append(
            f"quantized, {label} agrees poorly with its float model: on one sample, its output {output!r} has "
            f"{found[position][output]}. The tensors that lose most, as a share of a typical value, are "
            f"{', '.join(f'{each!r} ({losses[each]:.0%})' for each in most)}. "
            f"Try more varied samples{finer}, or cpu_nodes for their nodes"
        )
    return {output: min(row[output].cosine for row in found) for output in found[0]}, warnings
