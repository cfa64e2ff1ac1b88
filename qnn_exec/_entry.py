"""The functions that load, compile and check models."""

import contextlib
import dataclasses
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ._compiler import programs
from ._compiler.request import Request
from ._formats import table
from ._formats.program import open_program
from ._model.builder import Definition
from ._model.init_context import InitContext
from ._model.onnx_model import OnnxModel
from ._model.options import CompileOptions
from ._model.plan import Model, chosen_graphs
from ._model.program import GraphSource, Program, definitions_in
from ._qnn import abi
from ._qnn.errors import QnnError
from ._qnn.system import read_info
from ._run.context import Context, open_context
from ._storage.atomic import PathLike
from ._storage.blob import Blob

Source = PathLike | bytes | bytearray | memoryview | Program


@dataclasses.dataclass(frozen=True)
class NodeSupport:
    """The backend's verdict on one node, as `check` returns it.

    Attributes:
        graph: The name of the node's graph.
        name: The name of its first result.
        op: Its op type.
        supported: Whether the backend takes it.
        reason: Why not, or "".
        rewritten: The known fault of QNN that the node is compiled in another form to avoid, or "".
        warning: The known fault that it meets and that no rewrite avoids, or "". `compile` warns of it too.
    """

    graph: str
    name: str
    op: str
    supported: bool
    reason: str
    rewritten: str = ""
    warning: str = ""


def _checked(init: InitContext | None) -> InitContext:
    if not isinstance(init, InitContext | None):
        raise TypeError(f"init must be a qe.InitContext, not a {type(init).__name__}")
    return init or InitContext()


def open_source(source: Source | Blob, request: Request) -> Model:
    if isinstance(source, Program):
        return open_program(source, request)
    if not isinstance(source, Blob | str | os.PathLike | bytes | bytearray | memoryview):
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
    """Load a model file, compiling what it does not hold ready.

    Args:
        source: A `Program`, or the path or bytes of a context binary, an EPContext model, a program, a DLC, a .pte or
            a .tflite file.
        backend: "htp", "sim", "cpu", "gpu" or a library's path.
        init: The allocator, tracer, graph and named data to use.
        soc: As for `compile`. It has no effect on a file that is compiled already.
        cache: As for `compile`.
    """
    request = Request(backend, _checked(init), soc, CompileOptions(cache=cache))
    return open_context(request.backend, open_source(source, request), request.init)


def load_group(
    sources: Iterable[Source],
    backend: PathLike = "htp",
    *,
    init: InitContext | None = None,
    soc: str | int | None = None,
) -> list[Context]:
    """Load several models over one spill-fill buffer, of the largest size among them. They run one at a time.

    Args:
        sources: The models, each as for `load`.
        backend: As for `load`.
        init: As for `load`.
        soc: As for `load`.
    """
    if isinstance(sources, str | bytes | os.PathLike):
        raise TypeError("load_group takes a list of models")
    request = Request(backend, _checked(init), soc)
    library, models = request.backend, [open_source(source, request) for source in sources]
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

    Args:
        graphs: One of those, or an iterable of them.
        soc: The SoC to compile for, by name or by QNN's number. By default the device's own, and SM8650 on a host.
        backend: As for `load`.
        init: As for `load`.
        vtcm_mb: The on-chip memory to use. By default 4, or all that a smaller SoC has. More than the SoC has gives a
            warning, or an error where QNN knows that too.
        optimization: The compiler's effort, from 1 to 3. By default QNN's choice, which is 2.
        io_handles: Mark inputs and outputs as registered memory, so that a device reserves no staging for them.
        weight_sharing: Store equal weights once. By default on from HTP v73, when graphs have 64 KiB in common.
        dump: The names of intermediate tensors to return as further outputs, or True for all.
        cache: Whether to use the cache of compiled binaries on disk.
    """
    request = Request(backend, _checked(init), soc, CompileOptions().updated(locals()))
    return open_context(request.backend, model_of_graphs(graphs, request), request.init)


def model_of_graphs(graphs: Any, request: Request) -> Model:
    """Compile what `compile` takes, without loading it."""
    sources = list(_graphs_in(graphs))
    built = [source for source in sources if not isinstance(source, OnnxModel)]
    if len(built) == len(sources):
        program = Program(built)
        chosen_graphs(program.graph_names, request.init.method_name)
        return programs.compile_program(program, request)

    from ._compiler import onnx_models
    from ._verify.self_check import CheckedCompile

    from_onnx = onnx_models.read_graphs(
        [source for source in sources if isinstance(source, OnnxModel)], request.options
    )
    in_turn = iter(from_onnx)
    names = [(next(in_turn) if isinstance(source, OnnxModel) else source).name for source in sources]
    if repeated := [name for position, name in enumerate(names) if name in names[:position]]:
        raise ValueError(f"two graphs are named {repeated[0]!r}: give each OnnxModel its own name")
    chosen_graphs(names, request.init.method_name)
    return CheckedCompile(from_onnx, Program(built) if built else None, names, request).model()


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
    cpu_nodes: Iterable[str] = (),
    samples: Iterable[Mapping[str, Any]] | None = None,
    channels_last: Iterable[str] = (),
    half_io: bool = False,
    quantize: str | None = None,
    cache: bool = True,
) -> Context:
    """Compile an ONNX model into one graph with the same inputs and outputs.

    Args:
        path: The model, as a path, bytes or a `ModelProto`.
        soc: As for `compile`.
        shapes: Fixes dynamic inputs, by inputs' names with shapes and by dimensions' names with sizes.
        backend: As for `load`.
        init: As for `load`.
        vtcm_mb: As for `compile`.
        optimization: As for `compile`.
        io_handles: As for `compile`.
        cpu_fallback: Run the nodes that QNN cannot on onnxruntime's CPU provider, in place of refusing the model.
        quantized_io: Give a quantized model's float inputs and outputs their stored type.
        cpu_nodes: Nodes to run on the CPU, even without `cpu_fallback`. Each is given by its name, or by its first
            output's if it has none.
        samples: Real inputs, each a dict of arrays as for `Graph.run`, on which the compiled model is checked against
            onnxruntime's CPU provider. With `cpu_fallback`, a node that is wrong moves to the CPU. Either way a
            `RuntimeWarning` names it and the cause. Their shapes fix the dynamic ones.
        channels_last: Inputs and outputs whose channels move from the second axis to the last, as from NCHW to NHWC,
            which spares the NPU a transpose. `shapes` keeps the model's own layout, and `samples` have the new one.
        half_io: Make the float32 inputs and outputs float16, which spares the NPU a cast.
        quantize: "w8a16" or "w8a8": quantize a float model's weights to 8 bits, and its activations to 16 or 8. That
            needs `samples` to calibrate on, which may then be a generator. A few are kept out of the calibration, to
            measure `Graph.agreement` on.
        cache: As for `compile`.
    """
    request = Request(backend, _checked(init), soc, CompileOptions().updated(locals()))
    return compile_checked(path, request, samples)


def onnx_request(soc: str | int | None, backend: PathLike, **options: Any) -> Request:
    """Return what `compile_onnx` would make of these keywords. One that it lacks is a TypeError."""
    inspect.signature(compile_onnx).bind(None, **options)
    return Request(backend, _checked(options.get("init")), soc, CompileOptions().updated(options))


def compile_checked(
    source: Any, request: Request, samples: Iterable[Mapping[str, Any]] | None, names_cpu_nodes: bool = False
) -> Context:
    from ._compiler.onnx_models import OnnxGraph
    from ._onnx import files
    from ._verify.self_check import CheckedCompile

    graph = OnnxGraph.of(files.read_source(source), request.options, samples)
    compiler = CheckedCompile(
        [dataclasses.replace(graph, names_cpu_nodes=names_cpu_nodes)], None, [graph.name], request
    )
    return open_context(request.backend, compiler.model(), request.init)


def check(
    graphs: GraphSource | Iterable[GraphSource], soc: str | int | None = None, backend: PathLike = "htp"
) -> list[NodeSupport]:
    """Ask the backend about each node, and look for QNN's known faults.

    A graph of supported nodes can still fail to finalize.

    Args:
        graphs: Builders, programs and program files, as for `compile`.
        soc: As for `compile`.
        backend: As for `load`.
    """
    rows = programs.check_graphs(list(definitions_in(graphs)), Request(backend, soc=soc))
    return [NodeSupport(graph, name, op, not reason, reason, *faults) for graph, name, op, reason, *faults in rows]
