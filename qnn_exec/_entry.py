"""The ways to a `Context`: load, compile and compile_onnx. And `check`, for when compiling would fail."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ._compiler import jobs
from ._compiler.options import CompileOptions
from ._compiler.programs import program_binary
from ._formats import onnx, table
from ._formats.format import Request
from ._formats.program import model_of, open_program
from ._model.builder import Definition
from ._model.init_context import InitContext
from ._model.onnx_model import OnnxModel
from ._model.plan import Model, chosen_graphs
from ._model.program import GraphSource, Program, definitions_in
from ._qnn import abi, backends
from ._qnn.errors import QnnError
from ._qnn.system import read_info
from ._run.context import Context, open_context
from ._storage.atomic import PathLike
from ._storage.blob import Blob

Source = PathLike | bytes | bytearray | memoryview | Program


@dataclasses.dataclass(frozen=True)
class NodeSupport:
    """The backend's verdict on one node, which is named after its first result."""

    graph: str
    name: str
    op: str
    supported: bool
    reason: str


def _checked(init: InitContext | None) -> InitContext:
    if not isinstance(init, InitContext | None):
        raise TypeError(f"init must be a qe.InitContext, not a {type(init).__name__}")
    return init or InitContext()


def _open(source: Source, request: Request) -> Model:
    if isinstance(source, Program):
        return open_program(source, request)
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise TypeError(f"load takes a path, bytes or a Program, not a {type(source).__name__}: see qe.compile")
    return table.open_model(Blob.of(source), request)


def load(
    source: Source,
    backend: PathLike = "htp",
    *,
    init: InitContext | None = None,
    soc: str | int | None = None,
    cache: bool = True,
) -> Context:
    """Load a context binary, an EPContext ONNX file, a program, a DLC, a .pte or a .tflite, from a path or bytes.

    What the file does not hold ready-made is compiled for `soc`, through the cache. `backend` is "htp", "sim",
    "cpu", "gpu" or a library's path.
    """
    request = Request(backend, _checked(init), soc, options={"cache": cache})
    return open_context(request.backend, _open(source, request), request.init)


def load_group(
    sources: Iterable[Source],
    backend: PathLike = "htp",
    *,
    init: InitContext | None = None,
    soc: str | int | None = None,
) -> list[Context]:
    """Load several models over one spill-fill buffer, of the largest size among them. They run one at a time."""
    if isinstance(sources, str | bytes | os.PathLike):
        raise TypeError("load_group takes a list of models")
    request = Request(backend, _checked(init), soc)
    library, models = request.backend, [_open(source, request) for source in sources]
    sizes = [read_info(binary, library.path).spill_fill_size for model in models for binary in model.binaries]
    largest = max(sizes, default=0)

    def load_all(spill_fill_size: int) -> list[Context]:
        group = library.new_group(spill_fill_size)
        with contextlib.ExitStack() as on_failure:
            contexts = [on_failure.enter_context(open_context(library, model, request.init, group)) for model in models]
            on_failure.pop_all()
        return contexts

    try:
        return load_all(largest)
    except QnnError as error:
        if not largest or error.code not in (abi.NOT_SUPPORTED, abi.BAD_CONTEXT_OPTION):
            raise
    message = f"{library.name} refused to share a spill-fill buffer, as it does on a host: each model has its own"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return load_all(0)


def _graphs_in(source: Any) -> Iterator[OnnxModel | Definition]:
    if isinstance(source, OnnxModel):
        yield source
    elif type(source).__name__ == "ModelProto":
        raise TypeError("compile takes an ONNX model as qe.OnnxModel(model)")
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes | bytearray | memoryview):
        for item in source:
            yield from _graphs_in(item)
    else:
        yield from definitions_in(source)


def compile(
    graphs: GraphSource | OnnxModel | Iterable[GraphSource | OnnxModel],
    soc: str | int | None = None,
    backend: PathLike = "htp",
    *,
    init: InitContext | None = None,
    vtcm_mb: int | None = None,
    optimization: int | None = None,
    io_handles: bool = False,
    weight_sharing: bool | None = None,
    dump: bool | Iterable[str] = False,
    cache: bool = True,
) -> Context:
    """Compile builders, programs, program files and `OnnxModel`s, in any mix, into one context.

    soc: a name or QNN's number; by default the device's own, and SM8650 on a host.
    vtcm_mb, optimization: the on-chip memory to use, and the effort from 1 to 3; by default QNN's choice.
    io_handles: mark inputs and outputs as registered memory, so that a device reserves no staging for them.
    weight_sharing: store equal weights once; by default on from HTP v73, when graphs have 64 KiB in common.
    dump: names of intermediate tensors to return as further outputs, or True for all.
    """
    options = {
        "vtcm_mb": vtcm_mb,
        "optimization": optimization,
        "io_handles": io_handles,
        "weight_sharing": weight_sharing,
        "dump": dump,
        "cache": cache,
    }
    sources, request = list(_graphs_in(graphs)), Request(backend, _checked(init), soc, options=options)
    built = [source for source in sources if not isinstance(source, OnnxModel)]
    if len(built) == len(sources):
        program = Program(built)
        chosen_graphs(program.graph_names, request.init.method_name)
        model = model_of(program, program_binary(program, request.backend, request.init, soc, **request.options))
        return open_context(request.backend, model, request.init)

    from_onnx = onnx.read_graphs([source for source in sources if isinstance(source, OnnxModel)])
    in_turn = iter(from_onnx)
    names = [(next(in_turn) if isinstance(source, OnnxModel) else source).name for source in sources]
    if repeated := [name for position, name in enumerate(names) if name in names[:position]]:
        raise ValueError(f"two graphs are named {repeated[0]!r}: give each OnnxModel its own name")
    chosen_graphs(names, request.init.method_name)
    model = onnx.compile_graphs(from_onnx, Program(built) if built else None, names, request)
    return open_context(request.backend, model, request.init)


def compile_onnx(
    path: Any,
    soc: str | int | None = None,
    shapes: Mapping[str, Any] | None = None,
    backend: PathLike = "htp",
    *,
    init: InitContext | None = None,
    vtcm_mb: int | None = None,
    optimization: int | None = None,
    io_handles: bool = False,
    cpu_fallback: bool = False,
    quantized_io: bool = False,
    cache: bool = True,
) -> Context:
    """Compile an ONNX model, given as a path, bytes or a `ModelProto`, into one graph with the same interface.

    shapes: fixes dynamic inputs, by inputs' names with shapes and by dimensions' names with sizes.
    cpu_fallback: run the nodes that QNN cannot on onnxruntime's CPU provider, in place of refusing the model.
    quantized_io: give a quantized model's float inputs and outputs their stored type.
    The other options are those of `compile`.
    """
    options = {
        "vtcm_mb": vtcm_mb,
        "optimization": optimization,
        "io_handles": io_handles,
        "cpu_fallback": cpu_fallback,
        "quantized_io": quantized_io,
        "cache": cache,
    }
    request, source = Request(backend, _checked(init), soc, shapes, options), onnx.blob_of(path)
    return open_context(request.backend, onnx.compile_model(source, onnx.read_source(source), request), request.init)


def check(
    graphs: GraphSource | Iterable[GraphSource], soc: str | int | None = None, backend: PathLike = "htp"
) -> list[NodeSupport]:
    """Ask the backend about each node. A graph of supported nodes can still fail to finalize."""
    definitions, library = list(definitions_in(graphs)), backends.get(backend)
    options = CompileOptions(library.target_soc(soc))
    rows = jobs.run("check", library.path, options, definitions) if definitions else []
    return [NodeSupport(graph, name, op, not reason, reason) for graph, name, op, reason in rows]
