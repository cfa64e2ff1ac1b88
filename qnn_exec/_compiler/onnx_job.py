"""The job that converts ONNX models into one context, beside any built graphs."""

import contextlib
import dataclasses
import itertools
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from .._model.builder import Definition
from .._onnx import protobuf
from .._onnx.converter import Converter, Source
from .._qnn.errors import QnnError, complaints, forward_log
from .._storage.archives import Archive
from .._storage.blob import Blob
from . import compose, jobs
from .context_writer import ContextWriter
from .relay import Relay

# The result is an archive of this, and of an EPContext model for each source that names its graphs in it.
BINARY_MEMBER = "context.bin"


def model_member(position: int) -> str:
    return f"{position}.onnx"


def member_of(result: Blob, name: str, label: str = "the compiled model") -> Blob | None:
    """Return a member of the job's result. It has no binary if nothing runs on the NPU."""
    archive = Archive.open(result)
    data = archive.stored(name) if name in archive.members else None
    return data and data.span(0, data.nbytes, label)


class _SessionFailed(QnnError):
    """A session of the converter failed. A context cannot drop its graphs, and so is of no more use."""


def _convert_into(
    context: ContextWriter, converter: Converter, name: str, taken: set[str], folder: Path
) -> protobuf.Pieces:
    """Add a model's NPU parts to the context. The first has the model's name there, and the others are numbered."""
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
        context.check_vtcm()

    pieces = converter.convert(library, lambda given: relay.graphs[given].name)
    taken.update(graph.name for graph in relay.graphs.values())
    return pieces


def _write_archive(members: Mapping[str, protobuf.Pieces], path: Path) -> Path:
    with zipfile.ZipFile(path, "w") as archive:
        for name, pieces in members.items():
            with archive.open(name, "w", force_zip64=True) as member:
                member.writelines(protobuf.chunks(pieces))
    return path


@dataclasses.dataclass(frozen=True)
class CompileOnnx(jobs.Job[Path]):
    sources: dict[str, Source]  # by the name of the graph that each becomes
    built: list[Definition]

    def _convert_all(
        self, converters: Mapping[str, Converter], folder: jobs.JobFolder
    ) -> tuple[ContextWriter, list[protobuf.Pieces]]:
        context, taken = self.new_context(), {*self.sources, *(graph.name for graph in self.built)}
        try:
            compose.add_graphs(context, self.built, folder.report)
            return context, [
                _convert_into(context, each, name, taken, folder.path) for name, each in converters.items()
            ]
        except _SessionFailed:
            context.free()
            raise

    def run(self, folder: jobs.JobFolder) -> Path:
        converters = {
            name: Converter(folder.input(each.file), each, self.backend_path, self.soc, folder.report)
            for name, each in self.sources.items()
        }
        try:
            context, models = self._convert_all(converters, folder)
        except _SessionFailed as failure:
            try:
                for converter in converters.values():
                    converter.convert()  # On its own, it finds the nodes to blame, and leaves them out from then on.
            except QnnError as refusal:
                message = "\n  QNN: ".join([str(refusal), *failure.log[-4:]])
                raise QnnError(message, refusal.call, 0, failure.log) from None
            context, models = self._convert_all(converters, folder)

        members = {model_member(position): pieces for position, pieces in enumerate(models)}
        if context.has_graphs:
            members[BINARY_MEMBER] = [Blob.open(context.write(folder.path / BINARY_MEMBER, folder.report))]
        context.free()
        return _write_archive(members, folder.path / jobs.BINARY)
