"""From ONNX models, and any built graphs beside them, to one context binary."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..._model import onnx_storage, onnx_types
from ..._model.init_context import InitContext
from ..._model.onnx_storage import OnnxFile
from ..._model.program import Program, with_named_data
from ..._qnn.backend import Backend
from ..._storage.archives import Archive
from ..._storage.blob import Blob
from .. import jobs
from ..options import CompileOptions
from ..sharing import Compilation, Weights, weights_of
from .job import BINARY_MEMBER, OnnxJob, converter_library, job_for, key_of, model_member

_SAMPLED_BYTES = 256


@dataclasses.dataclass(frozen=True)
class OnnxGraph:
    """A model that is to become the graph `name`. `file` is what `source` reads as."""

    name: str
    source: Blob
    file: OnnxFile
    shapes: Mapping[str, Any] | None = None
    cpu_fallback: bool = False
    quantized_io: bool = False

    @property
    def results(self) -> list[str]:
        nodes = (node for node in self.file.model.graph.node if node.op_type != "Constant")
        return [name for node in nodes for name in node.output if name]


def _weights_of(file: OnnxFile) -> Weights:
    """Each is known by its two ends. That is enough to decide whether QNN should compare them."""
    weights: Weights = set()
    for tensor in onnx_storage.stored_tensors(file.model.graph):
        if tensor.data_location == tensor.EXTERNAL:
            data = onnx_types.external_data(tensor, file.open)
        else:
            fields = ("raw_data", "float_data", "int32_data")
            data = Blob.of(type(tensor)(**{name: getattr(tensor, name) for name in fields}).SerializeToString())
        ends = data.read(0, _SAMPLED_BYTES) + data.read(max(data.nbytes - _SAMPLED_BYTES, 0), _SAMPLED_BYTES)
        weights.add((ends, data.nbytes))
    return weights


def _dumped(
    dump: bool | str | Iterable[str], graphs: Sequence[OnnxGraph], program: Program | None
) -> tuple[set[str], Program | None]:
    """The results of ONNX nodes that are to be outputs too, and the program with its own."""
    known = {name for graph in graphs for name in graph.results}
    if isinstance(dump, bool):
        return known if dump else set(), program and program._dumping(dump)
    wanted, built = {dump} if isinstance(dump, str) else set(dump), program._results if program else set()
    if unknown := wanted - known - built:
        raise ValueError(f"cannot dump {sorted(unknown)}: no node has such a result")
    return wanted, program and program._dumping(wanted & built)


def _jobs(graphs: Sequence[OnnxGraph], dump: set[str]) -> tuple[dict[str, OnnxJob], dict[str, Blob]]:
    """The worker gets one copy of a source, at however many shapes it is compiled."""
    folders: dict[Blob, str] = {}
    by_name, files = {}, {}
    for graph in graphs:
        folder = folders.setdefault(graph.source, str(len(folders)))
        shapes = {} if graph.shapes is None else graph.shapes
        try:
            job, needed = job_for(graph.source, graph.file, shapes, graph.cpu_fallback, graph.quantized_io, folder)
        except ValueError as error:
            raise ValueError(f"graph {graph.name!r}: {error}") if len(graphs) > 1 else error from None
        by_name[graph.name] = dataclasses.replace(job, dump=[name for name in graph.results if name in dump])
        files.update(needed)
    return by_name, files


def _member(result: Blob, name: str, label: str) -> Blob:
    data = Archive.open(result).stored(name)
    assert data is not None
    return data.span(0, data.nbytes, label)


def compile_together(
    graphs: Sequence[OnnxGraph],
    program: Program | None,
    backend: Backend,
    init: InitContext,
    soc: int,
    *,
    vtcm_mb: int | None = None,
    optimization: int | None = None,
    io_handles: bool = False,
    weight_sharing: bool | None = None,
    dump: bool | Iterable[str] = False,
    cache: bool = True,
) -> tuple[tuple[Blob, ...], list[OnnxFile]]:
    """The binary, unless nothing runs on the NPU, and for each model an EPContext model that names graphs in it."""
    library, options = converter_library(backend), CompileOptions(soc, vtcm_mb, optimization, bool(io_handles))
    dumped, program = _dumped(dump, graphs, program)
    built = with_named_data(program._graphs.values(), init.named_data) if program else []
    by_name, files = _jobs(graphs, dumped)
    models = {name: dataclasses.asdict(job) for name, job in by_name.items()}
    make = functools.partial(jobs.make, "onnx", library, graphs=built, files=files, models=models)

    weights = [*map(weights_of, built), *(_weights_of(g.file) for g in graphs if len(graphs) > 1)]
    compilation = Compilation(make, options, weight_sharing, weights, backend, init, cache)
    result = compilation.result([*key_of(by_name, files), built and Program(built).signature] if cache else [])
    converted = [
        onnx_storage.read(_member(result, model_member(position), graph.source.label), any_size=True)
        for position, graph in enumerate(graphs)
    ]
    if BINARY_MEMBER not in Archive.open(result).members:
        return (), converted
    binary_in = functools.partial(_member, name=BINARY_MEMBER, label="the compiled model")
    return (compilation.with_twin(binary_in(result), binary_in),), converted
