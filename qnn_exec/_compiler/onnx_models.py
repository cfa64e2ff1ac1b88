"""Compiles ONNX models, and any built graphs beside them, into one context binary."""

import dataclasses
import difflib
import importlib.metadata
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from .._log import listed
from .._model import layouts
from .._model.binary_info import BinaryInfo
from .._model.onnx_model import Example, OnnxModel, feeds_in
from .._model.options import CompileOptions
from .._model.plan import GraphPlan, Model
from .._model.program import Program, with_named_data
from .._onnx import ep_context_reader, files, interface
from .._onnx.converter import Source
from .._onnx.files import OnnxFile
from .._onnx.graphs import is_quantized
from .._onnx.metadata import Metadata
from .._onnx.work import CpuWork
from .._qnn import libraries, socs
from .._qnn.backend import Backend
from .._qnn.errors import QnnError
from .._storage.blob import Blob
from . import jobs, results
from .compilation import Compilation, weights_of
from .crashes import compile_around_crashes
from .onnx_job import CompileOnnx, FindCpuWork, cpu_work_member, model_member
from .programs import program_plans
from .request import Request

# Beside the model's external data, whose names it must not take.
_SOURCE_NAME = "qnn-exec-source.onnx"
_MOST_NODES_NAMED = 32


@dataclasses.dataclass(frozen=True)
class OnnxGraph:
    """A model that is to become the graph `name`. With `names_cpu_nodes`, any that fall back are warned of."""

    name: str
    file: OnnxFile
    options: CompileOptions
    samples: Sequence[Mapping[str, Any]] = ()
    names_cpu_nodes: bool = False
    # With `quantize`, all samples but the first, which are read only as they are needed.
    further_samples: Iterable[Mapping[str, Any]] = ()

    @classmethod
    def of(
        cls, file: OnnxFile, options: CompileOptions, given: Iterable[Mapping[str, Any]] | None = None, name: str = ""
    ) -> Self:
        """Make a graph, by default of the model's own name. The first sample fixes the shapes that are left open."""
        feeds = feeds_in(given)
        samples = tuple(itertools.islice(feeds, 1 if options.quantize else None))
        if samples and isinstance(options.shapes, Mapping | None):
            first = layouts.channels_first(samples[0], () if isinstance(samples[0], Example) else options.channels_last)
            options = dataclasses.replace(
                options, shapes={**interface.shapes_of(file, first), **(options.shapes or {})}
            )
        return cls(name or interface.graph_name(file), file, options, samples, further_samples=feeds)

    def with_cpu_nodes(self, names: Iterable[str]) -> Self:
        return dataclasses.replace(
            self, options=dataclasses.replace(self.options, cpu_nodes=[*self.options.cpu_nodes, *names])
        )


def read_graphs(models: Sequence[OnnxModel], options: CompileOptions) -> list[OnnxGraph]:
    """Read each source once, so that all of its shapes come from the same bytes."""
    sources: dict[str | int, OnnxFile] = {}
    graphs = []
    for model in models:
        path = os.path.abspath(os.fsdecode(model.source)) if isinstance(model.source, str | os.PathLike) else None
        if (key := path or id(model.source)) not in sources:
            sources[key] = files.read_source(model.source)
        name = model.name or (Path(path).stem if path and path.isprintable() else "")
        graphs.append(OnnxGraph.of(sources[key], options.updated(vars(model)), model.samples, name))
    return graphs


def _dumped(
    dump: bool | Iterable[str], graphs: Sequence[OnnxGraph], program: Program | None
) -> tuple[set[str], Program | None]:
    """Return the results of ONNX nodes that are to be outputs too, and the program with its own."""
    known = {name for graph in graphs for name in interface.node_results(graph.file)}
    if isinstance(dump, bool):
        return known if dump else set(), program and program._dumping(dump)
    wanted, built = set(dump), program._results if program else set()
    if unknown := wanted - known - built:
        raise ValueError(f"cannot dump {sorted(unknown)}: no node has such a result")
    return wanted, program and program._dumping(wanted & built)


def _check_cpu_nodes(graph: OnnxGraph) -> None:
    known = interface.node_names(graph.file) if graph.options.cpu_nodes else {}
    for name in set(graph.options.cpu_nodes) - {*known, *known.values()}:
        similar = difflib.get_close_matches(name, known) or list(known)
        raise ValueError(f"cpu_nodes names {name!r}, which {graph.file.label} does not have: it has {listed(similar)}")


def sources_of(graphs: Sequence[OnnxGraph], dump: set[str]) -> tuple[dict[str, Source], dict[str, Blob]]:
    """Return the job's sources and files. The worker gets one copy of a model, at however many shapes."""
    folders: dict[OnnxFile, str] = {}
    sources, needed = {}, dict[str, Blob]()
    for graph in graphs:
        file, folder = graph.file, folders.setdefault(graph.file, str(len(folders)))
        try:
            needed |= {str(Path(folder, name)): file.open(name) for name in sorted(file.data_files)}
            shapes = interface.fixed_shapes(file, {} if graph.options.shapes is None else graph.options.shapes)
            _check_cpu_nodes(graph)
        except ValueError as error:
            raise ValueError(f"graph {graph.name!r}: {error}") if len(graphs) > 1 else error from None
        needed[name := str(Path(folder, _SOURCE_NAME))] = file.source
        own_dump = dump.intersection(interface.node_results(file))
        sources[graph.name] = Source(name, file.label, dataclasses.replace(graph.options, shapes=shapes, dump=own_dump))
    return sources, needed


def _converter_library(backend: Backend) -> str:
    if not backend.is_htp:
        raise ValueError(f"onnxruntime-qnn writes context binaries for htp and sim, not for {backend.name}")
    # The converter drives the library itself, so it gets the one that sim wraps.
    return libraries.find(libraries.HTP) if backend.name == "sim" else backend.path


def tool_versions() -> list[str]:
    try:
        return [importlib.metadata.version(name) for name in ("onnxruntime-qnn", "onnxruntime", "onnx", "onnx-ir")]
    except importlib.metadata.PackageNotFoundError as error:
        raise ImportError("compiling ONNX needs `pip install onnxruntime-qnn` (the [qnn] extra)") from error


def _key_of(job: CompileOnnx) -> list[object]:
    sources = [[name, source.file, source.options.key] for name, source in job.sources.items()]
    return [sources, job.built and Program(job.built).signature, tool_versions()]


def _cpu_warning(graph: OnnxGraph, has_npu_part: bool, work: CpuWork) -> str:
    label, nodes = graph.file.label, work.nodes
    if not has_npu_part and not graph.options.cpu_nodes:
        where = (
            f"the CPU runs {listed(nodes)}, above all {work.reason}" if nodes else "its outputs are constants or inputs"
        )
        return f"no part of {label} runs on the NPU: {where}"
    if work.share > 1 / 2:
        return f"about {work.share:.0%} of the work of {label} runs on the CPU, above all {work.reason}"
    if nodes and graph.names_cpu_nodes:
        return f"The CPU runs {len(nodes)} of {label}'s nodes in place of the NPU: {listed(nodes, _MOST_NODES_NAMED)}"
    return ""


def _surprises(graph: OnnxGraph, compiled: OnnxFile, work: CpuWork, soc: int) -> Iterator[str]:
    if graph.options.quantized_io and not Metadata.of(compiled.model).quantization:
        yield f"quantized_io changes nothing: {graph.file.label} quantizes no input and dequantizes no output"
    if warning := _cpu_warning(graph, compiled.has_npu_part, work):
        lacks_floats = work.nodes and socs.lacks_floats(soc) and not is_quantized(graph.file.model)
        yield f"{warning}. {socs.quantized_model_advice(soc, is_onnx=True)}" if lacks_floats else warning


@dataclasses.dataclass(frozen=True)
class Compiled:
    """A compiled context, with each ONNX graph's EPContext model, what to warn of, and how it was made."""

    model: Model
    files: dict[str, OnnxFile]
    warnings: list[str]
    job: CompileOnnx
    inputs: Mapping[str, Blob]


def _refuse_floats(graph: OnnxGraph, soc: int) -> None:
    """Say at once that a float model needs quantizing. The converter would take minutes to refuse a large one."""
    if socs.lacks_floats(soc) and not graph.options.cpu_fallback and (layers := interface.float_layers(graph.file)):
        named = {*graph.options.cpu_nodes}
        if mentions := [mention for names, mention in layers if not names & named]:
            raise QnnError(
                f"{graph.file.label} computes in floats, as in {listed(mentions, 3)}. "
                f"{socs.quantized_model_advice(soc, is_onnx=True)}. With cpu_fallback=True its floats run on the CPU"
            )


def compilation_of(graphs: Sequence[OnnxGraph], program: Program | None, request: Request) -> Compilation:
    soc, library = request.target_soc, _converter_library(request.backend)
    for graph in graphs:
        _refuse_floats(graph, soc)
    dump, dumping = _dumped(request.options.dump, graphs, program)
    built = with_named_data(dumping._graphs.values(), request.init.named_data) if dumping else []
    sources, needed = sources_of(graphs, dump)
    job = CompileOnnx(library, soc, dataclasses.replace(request.options, shapes=None), sources, built)
    weights = [*map(weights_of, built), *(files.weight_samples(graph.file) for graph in graphs if len(graphs) > 1)]
    return Compilation(request, job, lambda: _key_of(job), needed, weights, compile_around_crashes)


def compile_graphs(
    graphs: Sequence[OnnxGraph], program: Program | None, names: list[str], request: Request
) -> Compiled:
    """Compile these models and the program's graphs into one context, in the order of `names`."""
    compilation = compilation_of(graphs, program, request)
    result = compilation.result()
    binaries = (compilation.loadable(result),) if results.has_binary(result) else ()
    compiled = {
        graph.name: files.read(results.member_of(result, model_member(position), graph.file.label), any_size=True)
        for position, graph in enumerate(graphs)
    }

    def plans(infos: Sequence[BinaryInfo]) -> list[GraphPlan]:
        by_name = {plan.name: plan for plan in program_plans(program, infos)} if program else {}
        for name, file in compiled.items():
            by_name[name] = dataclasses.replace(ep_context_reader.plan_of(file, infos), name=name)
        return [by_name[name] for name in names]

    job = compilation.job
    assert isinstance(job, CompileOnnx)
    warnings: list[str] = []
    for position, graph in enumerate(graphs):
        work = CpuWork(**results.json_of(result, cpu_work_member(position)))
        warnings += _surprises(graph, compiled[graph.name], work, job.soc)
    model = Model(binaries, plans, is_compiled_here=True).with_costs([results.costs_of(result)])
    return Compiled(model, compiled, warnings, job, compilation.files)


def cpu_work_of(file: OnnxFile, request: Request) -> CpuWork:
    """Return what a model would leave to the CPU, at a fraction of a compile's cost."""
    graph = OnnxGraph.of(file, dataclasses.replace(request.options, cpu_fallback=True))
    sources, needed = sources_of([graph], set())
    job = FindCpuWork(_converter_library(request.backend), request.target_soc, graph.options, sources, [])
    return jobs.run(job, needed)[0]
