"""The job that converts ONNX models into one context, beside any built graphs."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .._model.builder import Definition
from .._onnx import protobuf
from .._onnx.converter import Converted, Converter, CutAnew, Source
from .._onnx.work import CpuWork
from .._qnn.errors import QnnError, complaints, forward_log
from . import compose, jobs, results
from .context_writer import ContextWriter
from .relay import Relay, RelayedGraph


# For each source, the result also holds an EPContext model that names its graphs, and its `CpuWork`.
def model_member(position: int) -> str:
    return f"{position}.onnx"


def cpu_work_member(position: int) -> str:
    return f"{position}.json"


class _SessionFailed(QnnError):
    """QNN failed on a converted model. A context cannot drop its graphs, and so is of no more use."""


def _convert_into(
    context: ContextWriter, converter: Converter, name: str, taken: set[str], folder: Path
) -> tuple[Converted, list[RelayedGraph]]:
    """Compose a model's NPU parts in the context. The first has the model's name there, and the others are numbered."""
    numbered = (f"{name}.{number}" for number in itertools.count(1))
    names = itertools.chain([name], (other for other in numbered if other not in taken))
    relay = Relay(context, lambda given: next(names))

    @contextlib.contextmanager
    def library() -> Iterator[str]:
        forward_log()
        try:
            yield relay.as_library(folder)
        except Exception as failure:
            relay.raise_own_error()
            log = complaints(forward_log())
            raise _SessionFailed(
                f"onnxruntime-qnn cannot convert {name!r}: {failure}", "onnxruntime-qnn", 0, log
            ) from None
        context.check_vtcm(forward_log())

    converted = converter.convert(library, lambda given: relay.graphs[given].name)
    taken.update(graph.name for graph in relay.graphs.values())
    return converted, list(relay.graphs.values())


def _finalize(context: ContextWriter, parts: Sequence[RelayedGraph], label: str, folder: jobs.JobFolder) -> None:
    for position, part in enumerate(parts, 1):
        folder.report(f"finalizing {label}" + f", part {position} of {len(parts)}" * (len(parts) > 1))
        try:
            context.finalize(part.handle, part.name)
        except QnnError as error:
            raise _SessionFailed(str(error), error.call, error.code, error.log) from None


@dataclasses.dataclass(frozen=True)
class _OnnxJob(jobs.Job[jobs.Result]):
    sources: dict[str, Source]  # by the name of the graph that each becomes
    built: list[Definition]

    def _try_to_convert(
        self, converters: Mapping[str, Converter], folder: jobs.JobFolder, finalizes: bool
    ) -> tuple[ContextWriter, list[Converted]]:
        while True:
            context, taken, models = self.new_context(), {*self.sources, *(graph.name for graph in self.built)}, []
            try:
                compose.add_graphs(context, self.built, folder.report)
                for name, converter in converters.items():
                    model, parts = _convert_into(context, converter, name, taken, folder.path)
                    _finalize(context, parts if finalizes else (), self.sources[name].label, folder)
                    models.append(model)
                return context, models
            except CutAnew:
                context.free()
            except _SessionFailed:
                context.free()
                raise

    def _convert(self, folder: jobs.JobFolder, finalizes: bool) -> tuple[ContextWriter, list[Converted]]:
        converters = {
            name: Converter(folder.input(each.file), each, self.backend_path, self.soc, folder.report)
            for name, each in self.sources.items()
        }
        try:
            return self._try_to_convert(converters, folder, finalizes)
        except _SessionFailed as failure:
            try:
                for converter in converters.values():
                    converter.find_failing_nodes()
            except QnnError as refusal:
                message = "\n  QNN: ".join([str(refusal), *failure.log[-4:]])
                raise QnnError(message, refusal.call, 0, failure.log) from None
        return self._try_to_convert(converters, folder, finalizes)


class CompileOnnx(_OnnxJob[Path]):
    def run(self, folder: jobs.JobFolder) -> Path:
        context, converted = self._convert(folder, finalizes=True)
        members: dict[str, results.Chunks] = {}
        for position, each in enumerate(converted):
            members[model_member(position)] = protobuf.chunks(each.model)
            members[cpu_work_member(position)] = [json.dumps(dataclasses.asdict(each.cpu_work)).encode()]
        return results.write(context, folder, members)


class FindCpuWork(_OnnxJob[list[CpuWork]]):
    """Finds what each model would leave to the CPU. Nothing is finalized, which is what takes a compile's time."""

    def run(self, folder: jobs.JobFolder) -> list[CpuWork]:
        return [each.cpu_work for each in self._convert(folder, finalizes=False)[1]]
