"""Runs a model's trials, and finds out why an output is wrong."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from .._compiler import jobs
from .._compiler.onnx_models import Compiled, OnnxGraph
from .._compiler.request import Request
from .._onnx.checking import SourceGraph, SourceNode
from .._qnn.errors import QnnError
from .._storage.blob import Blob
from . import report
from .report import OutputReport
from .samples import Feed
from .trials import LARGEST_HALF, FindOverflows, Trial, UnusableSample, compiled_files

# These jump where rounding moves their input a little, so they are judged on inputs that half precision holds.
_JUMPING_OPS = {
    "ArgMax", "ArgMin", "Cast", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual",
    "Round", "Sign", "TopK",
}  # fmt: skip
# How often a search goes on past a node that is right alone.
_MOST_SEARCHES = 3
# An error that is this many times the tolerance at once did not creep up.
_SUDDEN = 5


@dataclasses.dataclass(frozen=True)
class Cause:
    """Why an output is wrong. `blamed` is wrong when run alone, and `nodes` are all those that share its fault."""

    text: str
    blamed: SourceNode | None = None
    nodes: tuple[str, ...] = ()


class Checker:
    """Checks one graph of a compiled context."""

    def __init__(self, compiled: Compiled, graph: OnnxGraph, request: Request, tolerance: float | None = None) -> None:
        self.graph = SourceGraph(graph.file)
        self._tolerance = report.tolerance_for(bool(self.graph.quantized), tolerance)
        self._compiled, self._name, self._backend = compiled, graph.name, request.backend
        self._source = compiled.job.sources[graph.name]

    def _target(self) -> dict[str, Any]:
        options = dataclasses.replace(self._compiled.job.options, weight_sharing=False)
        return {"backend_path": self._compiled.job.backend_path, "soc": self._compiled.job.soc, "options": options}

    def _trial(
        self, feeds: Sequence[Feed], outputs: Sequence[str], more_files: Mapping[str, Blob], **details: Any
    ) -> list[dict[str, OutputReport]]:
        trial = Trial(
            **self._target(),
            run_backend=self._backend.path,
            source=self._source,
            feeds=feeds,
            outputs=outputs,
            tolerance=self._tolerance,
            **details,
        )
        if isinstance(found := jobs.run(trial, {**self._compiled.inputs, **more_files}), str):
            raise UnusableSample(found)
        return found

    def run(self, feeds: Sequence[Feed], allows_drift: bool = False) -> list[dict[str, OutputReport]]:
        """Run the very binary that was compiled, and compare its outputs for each feed. A crash is a QnnError."""
        given = compiled_files(self._compiled, self._name, self._backend)
        outputs = self.graph.outputs
        return self._trial(feeds, outputs, given, allows_drift=allows_drift) if outputs else [{} for _ in feeds]

    def _errors(self, feed: Feed, outputs: Sequence[str], pinned: Sequence[str], **details: Any) -> dict[str, float]:
        """Compile and run a piece of the model. Return the error of each wrong output, infinite if QNN failed."""
        try:
            (found,) = self._trial([feed], outputs, {}, pinned=self.graph.cut_points(outputs, pinned), **details)
        except QnnError:
            return dict.fromkeys(outputs, float("inf"))
        return {name: max(output.errors) for name, output in found.items() if not output.ok}

    def _errors_alone(self, feed: Feed, outputs: Sequence[str], op: str) -> dict[str, float]:
        return self._errors(feed, outputs, self.graph.intermediates, rounds_inputs=op in _JUMPING_OPS)

    def _cause_in(self, node: SourceNode, value: str, error: float, feed: Feed) -> Cause:
        peaks = jobs.run(FindOverflows(**self._target(), source=self._source, feed=feed), self._compiled.inputs)
        if beyond := [name for name in reversed(node.tensors) if name in peaks]:
            text = f"{beyond[0]!r} reaches {peaks[beyond[0]]:.3g}, and the NPU's floats end at {LARGEST_HALF}"
            return Cause(text, node, tuple(each.name for each in self.graph.nodes_touching(peaks)))
        if error == float("inf"):
            return Cause("run alone on the right inputs, it fails or gives no finite result", node, (node.name,))
        # A model's layers repeat, so one more trial tests all the nodes of this op.
        alike = {
            name: each for name in self.graph.intermediates if (each := self.graph.node_of(name)) and each.op == node.op
        }
        wrong = self._errors_alone(feed, list(alike), node.op) if alike.keys() - {value} else {}
        others = (alike[name].name for name, its_error in wrong.items() if its_error < float("inf"))
        text = f"run alone on the right inputs, it is off by {error:.0%}"
        return Cause(text, node, tuple(dict.fromkeys([node.name, *others])))

    def diagnose(self, feed: Feed, output: str) -> Cause:
        """Find why an output is wrong for a feed. A node is blamed only if it is wrong on the reference's inputs."""
        pinned: list[str] = []
        errors: dict[str, float] = {}
        harmless = None

        def diverges(name: str) -> bool:
            errors.update(found := self._errors(feed, [name], pinned))
            return bool(found)

        for _ in range(_MOST_SEARCHES):
            value = self.graph.first_divergence(output, diverges, pinned)
            if not (node := self.graph.node_of(value)):
                break
            if error := self._errors_alone(feed, [value], node.op).get(value):
                return self._cause_in(node, value, error, feed)
            if value not in errors:
                diverges(value)
            if errors.get(value) == float("inf"):
                return Cause(
                    "QNN fails on it, or gives no finite result, after the nodes before it", node, (node.name,)
                )
            harmless = harmless or Cause(self._without_blame(node, errors.get(value, 0)))
            # A node further on may still be wrong, which shows once this error is taken away.
            pinned += {value, *self.graph.ancestors(value)}.intersection(self.graph.intermediates)
            if value == output or not diverges(output):
                break
        return harmless or Cause("no node computes that output")

    def _without_blame(self, node: SourceNode, error: float) -> str:
        where = f"{node.name!r} ({node.op})"
        if error <= _SUDDEN * self._tolerance:
            return f"this is drift: rounding adds up, and passes the tolerance at {where}, which is right alone"
        return (
            f"{where} is right alone, but after the nodes before it is off by {error:.0%}: it magnifies their "
            "rounding, or QNN fuses them wrongly. Try cpu_nodes with it and with those"
        )
