"""Compiles ONNX models, checks them on their samples, and moves the nodes that are wrong to the CPU."""

import dataclasses
import json
from collections.abc import Mapping, Sequence

from .._compiler import onnx_models, quantizing
from .._compiler.onnx_models import Compiled, OnnxGraph
from .._compiler.request import Request
from .._log import listed, logger, warn_user
from .._model.binary_info import BinaryInfo
from .._model.onnx_model import Example
from .._model.plan import GraphPlan, Model
from .._model.program import Program
from .._qnn.errors import QnnError
from .._storage import cache
from .._storage.blob import Blob
from . import agreement, samples
from .diagnosis import Cause, Checker
from .samples import Feed
from .trials import UnusableSample

# Each takes a compile, a check and a search.
_MOST_MOVES = 6


@dataclasses.dataclass
class _Verdict:
    """By graph, the nodes that must run on the CPU, and all that the user is to be told. It is cached as JSON."""

    moved: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    is_complete: bool = True
    agreement: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)


def _described(cause: Cause) -> str:
    if cause.blamed is None:
        return cause.text
    others = [name for name in cause.nodes if name != cause.blamed.name]
    more = f". The same holds for {listed(others)}" if others else ""
    return f"{cause.blamed.name!r} ({cause.blamed.op}) is wrong on the NPU: {cause.text}{more}"


class CheckedCompile:
    """The models and built graphs of one context, in the order of `names`. It compiles them no more than it must."""

    def __init__(
        self, graphs: Sequence[OnnxGraph], program: Program | None, names: list[str], request: Request
    ) -> None:
        self._program, self._names, self._request = program, names, request
        self._quantized = {g.name: quantizing.quantize(g, request) for g in graphs if g.options.quantize}
        self._graphs = [self._quantized[g.name].graph if g.options.quantize else g for g in graphs]
        self._latest: tuple[dict[str, list[str]], Compiled] | None = None
        self._warned: set[str] = set()

    def _compile(self, moved: Mapping[str, list[str]]) -> Compiled:
        if self._latest is None or self._latest[0] != moved:
            graphs = [graph.with_cpu_nodes(moved.get(graph.name, ())) for graph in self._graphs]
            self._latest = dict(moved), onnx_models.compile_graphs(graphs, self._program, self._names, self._request)
        return self._latest[1]

    def _first_fault(
        self, graph: OnnxGraph, given: Sequence[Feed], moved: Mapping[str, list[str]]
    ) -> tuple[str, Cause] | None:
        """Check a graph. If it is wrong, say how, and find the cause."""
        compiled = self._compile(moved)
        if not compiled.files[graph.name].has_npu_part:
            return None
        feeds = [samples.as_fed(feed, graph.file, compiled.files[graph.name], graph.options) for feed in given]
        checker = Checker(compiled, graph, self._request)
        try:
            reports = checker.run(feeds, allows_drift=True)
        except QnnError as error:
            causes = (checker.diagnose(feed, output) for feed in feeds for output in checker.graph.outputs)
            symptom = f"its run fails ({str(error).splitlines()[0]})"
            return symptom, next((cause for cause in causes if cause.nodes), Cause("no node fails by itself"))
        for position, (feed, outputs) in enumerate(zip(feeds, reports, strict=True)):
            for output in (output for output in outputs.values() if not output.ok):
                symptom = f"its output {output.name!r} is off by {max(output.errors):.0%} on sample {position}"
                return symptom, checker.diagnose(feed, output.name)
        return None

    def _check(self, graph: OnnxGraph, feeds: Sequence[Feed], verdict: _Verdict) -> None:
        label, fixed = graph.file.label, list[Cause]()
        while fault := self._first_fault(graph, feeds, verdict.moved):
            symptom, cause = fault
            moved = verdict.moved.get(graph.name, [])
            new = [name for name in cause.nodes if name not in moved]
            if not (new and graph.options.cpu_fallback and len(fixed) < _MOST_MOVES):
                advice = ". Pass cpu_fallback=True, or name it in cpu_nodes" * (
                    bool(new) and not graph.options.cpu_fallback
                )
                verdict.warnings.append(
                    f"{label} differs from onnxruntime's CPU provider: {symptom}; {_described(cause)}{advice}"
                )
                break
            verdict.moved[graph.name] = [*moved, *new]
            fixed.append(cause)
        if fixed:
            count = len(verdict.moved[graph.name])
            where = f"{count} node{'s' * (count != 1)} of {label} to the CPU"
            verdict.warnings.insert(0, f"the check moved {where}. {'. '.join(map(_described, fixed))}")

    def _find_verdict(self, feeds: Mapping[str, Sequence[Feed]]) -> _Verdict:
        verdict = _Verdict()
        self._compile(verdict.moved)  # Its errors are not the check's.
        for graph in (graph for graph in self._graphs if graph.name in feeds):
            try:
                self._check(graph, feeds[graph.name], verdict)
            except (UnusableSample, QnnError) as error:
                # A check that the user did not ask for must not keep a model from running.
                if not all(isinstance(feed, Example) for feed in feeds[graph.name]):
                    raise ValueError(f"cannot check {graph.file.label} on its samples: {error}") from None
                verdict.warnings.append(f"{graph.file.label} could not be checked, and may be wrong: {error}")
                verdict.is_complete = False
        for name, quantized in self._quantized.items():
            verdict.agreement[name], warnings = agreement.measure(
                quantized, self._compile(verdict.moved), self._request
            )
            verdict.warnings += warnings
        return verdict

    def _verdict(self, feeds: Mapping[str, Sequence[Feed]]) -> _Verdict:
        if not self._request.options.cache:
            return self._find_verdict(feeds)
        compilation = onnx_models.compilation_of(self._graphs, self._program, self._request)
        signatures = {name: list(map(samples.signature, each)) for name, each in feeds.items()}
        held_out = {name: [samples.signature({**f}) for f in q.original.samples] for name, q in self._quantized.items()}
        key = ["verdict", compilation.cache_key(), signatures, held_out]
        if stored := cache.look_up(key):
            return _Verdict(**json.loads(bytes(stored.contents())))
        verdict = self._find_verdict(feeds)
        if verdict.is_complete:
            cache.cached(key, lambda: Blob.of(json.dumps(dataclasses.asdict(verdict)).encode()))
        return verdict

    def model(self, feeds: Mapping[str, Sequence[Feed]] | None = None) -> Model:
        """Return the compiled model, once its graphs have been checked on these feeds, or else on their samples.

        It is the same object as the last time, unless nodes have moved.
        """
        feeds = {graph.name: graph.samples for graph in self._graphs if graph.samples} if feeds is None else feeds
        verdict = self._verdict(feeds) if feeds else _Verdict()
        compiled = self._compile(verdict.moved)
        for warning in (*compiled.warnings, *verdict.warnings):
            if warning not in self._warned:
                self._warned.add(warning)
                warn_user(warning)
        if not verdict.agreement:
            return compiled.model
        for name, outputs in verdict.agreement.items():
            logger.info("quantized, the graph %r agrees with its float model by %s", name, outputs)

        def plans(infos: Sequence[BinaryInfo]) -> list[GraphPlan]:
            return [
                dataclasses.replace(p, agreement=verdict.agreement.get(p.name)) for p in compiled.model.plans(infos)
            ]

        return dataclasses.replace(compiled.model, plans=plans)
