"""Converts ONNX models into one context, beside any built graphs. Runs in the worker process."""

import contextlib
import itertools
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..._model.builder import Definition
from ..._model.onnx_storage import EP_CONTEXT, OnnxFile, attributes_of
from ..._qnn.backend import Backend
from ..._qnn.errors import QnnError, complaints, forward_log
from ..._storage.blob import Blob
from .. import compose, jobs
from ..context_writer import ContextWriter
from ..options import CompileOptions
from ..relay import Relay
from .convert import Converter
from .job import BINARY_MEMBER, OnnxJob, model_member


class _SessionFailed(QnnError):
    """A context cannot drop the graphs of a session that failed, so it is of no more use."""


def _convert_into(context: ContextWriter, converter: Converter, name: str, taken: set[str], folder: Path) -> OnnxFile:
    """Its first part has the model's name in the binary, and the others are numbered."""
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

    file = converter.convert(library)
    taken.update(graph.name for graph in relay.graphs.values())
    for node in (node for node in file.model.graph.node if node.op_type == EP_CONTEXT):
        partition = attributes_of(node)["partition_name"]
        partition.s = relay.graphs[partition.s.decode()].name.encode()
    return file


def _write_archive(members: Mapping[str, list[bytes | Blob]], path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, pieces in members.items():
            with archive.open(name, "w", force_zip64=True) as member:
                for piece in pieces:
                    member.writelines(piece.chunks() if isinstance(piece, Blob) else [piece])


def compile_models(
    models: Mapping[str, dict[str, Any]],
    graphs: list[Definition],
    backend: Backend,
    options: CompileOptions,
    folder: Path,
    report: Callable[[str], None],
) -> None:
    """Writes an archive of the binary, and for each model an EPContext model that names its graphs in it."""
    converters = {
        name: Converter(OnnxJob(**fields).inside(folder / jobs.INPUTS), backend.path, options, report)
        for name, fields in models.items()
    }

    def convert_all() -> tuple[ContextWriter, list[OnnxFile]]:
        context, taken = ContextWriter(backend, options), {*models, *(graph.name for graph in graphs)}
        try:
            compose.add_graphs(context, graphs, report)
            return context, [_convert_into(context, each, name, taken, folder) for name, each in converters.items()]
        except _SessionFailed:
            context.free()
            raise

    try:
        context, files = convert_all()
    except _SessionFailed as failure:
        try:
            for converter in converters.values():
                converter.convert()  # On its own, it finds the nodes to blame, and leaves them out from then on.
        except QnnError as refusal:
            raise QnnError("\n  QNN: ".join([str(refusal), *failure.log[-4:]]), refusal.call, 0, failure.log) from None
        context, files = convert_all()

    members = {model_member(position): file.whole() for position, file in enumerate(files)}
    if context.has_graphs:
        context.write(folder / BINARY_MEMBER, report)
        members[BINARY_MEMBER] = [Blob.open(folder / BINARY_MEMBER)]
    context.free()
    _write_archive(members, folder / jobs.BINARY)
