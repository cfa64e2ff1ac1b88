"""The ways to a `Context`: load, compile and compile_onnx. And `check`, for when compiling would fail."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from . import _abi, _backend, _onnx_files
from ._backend import Backend
from ._binary import Binary, read_info
from ._compiler import binaries, jobs
from ._compiler.options import CompileOptions
from ._context import Context, chosen_graphs
from ._errors import QnnError
from ._files import PathLike
from ._init_context import InitContext
from ._program import GraphSource, Program, definitions_in

Source = PathLike | bytes | bytearray | memoryview | Program

PROGRAM, ONNX, CONTEXT_BINARY = "program", "ONNX model", "context binary"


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


def kind_of(file: Binary) -> str:
    head = file.read(0, 10)
    if head[8:] == b'{"':  # safetensors: a length, then JSON
        return PROGRAM
    # An ONNX file opens with protobuf's tag for its version.
    return ONNX if head[:1] == b"\x08" or file.label.lower().endswith(".onnx") else CONTEXT_BINARY


def binary_of(source: Source, backend: Backend, init: InitContext, **options: Any) -> Binary:
    if not isinstance(source, Program):
        if isinstance(source, str | os.PathLike):
            file, folder = Binary.open(source), Path(source).parent
        elif isinstance(source, bytes | bytearray | memoryview):
            file, folder = Binary("the given data", bytes(source)), None
        else:
            raise TypeError(f"load takes a path, bytes or a Program, not a {type(source).__name__}: see qe.compile")
        kind = kind_of(file)
        if kind != PROGRAM:
            return (
                file
                if kind == CONTEXT_BINARY
                else _onnx_files.context_binary(_onnx_files.parse(file), file.label, folder)
            )
        source = Program(source)
    return binaries.program_binary(
        source._only(chosen_graphs(source.graph_names, init.method_name)), backend, init, **options
    )


def _context(binary: Binary, backend: Backend, init: InitContext) -> Context:
    return Context(backend, binary, read_info(binary, backend.path), init)


def load(
    source: Source,
    backend: PathLike = "htp",
    *,
    init: InitContext | None = None,
    soc: str | int | None = None,
    cache: bool = True,
) -> Context:
    """Load a context binary, an EPContext ONNX file or a program, from a path or bytes.

    A program is verified and compiled for `soc`, through the cache. `backend` is "htp", "sim", "cpu", "gpu"
    or a library's path.
    """
    init, library = _checked(init), _backend.get(backend)
    return _context(binary_of(source, library, init, soc=soc, cache=cache), library, init)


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
    init, library = _checked(init), _backend.get(backend)
    models = [binary_of(source, library, init, soc=soc) for source in sources]
    infos = [read_info(binary, library.path) for binary in models]
    largest = max((info.spill_fill_size for info in infos), default=0)

    def load_all(spill_fill_size: int) -> list[Context]:
        group: list[Context] = []
        with contextlib.ExitStack() as on_failure:
            for binary, info in zip(models, infos, strict=True):
                leader = group[0]._session if group else None
                group.append(on_failure.enter_context(Context(library, binary, info, init, leader, spill_fill_size)))
            on_failure.pop_all()
        return group

    try:
        return load_all(largest)
    except QnnError as error:
        if not largest or error.code not in (_abi.NOT_SUPPORTED, _abi.BAD_CONTEXT_OPTION):
            raise
    message = f"{library.name} refused to share a spill-fill buffer, as it does on a host: each model has its own"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return load_all(0)


def compile(
    graphs: GraphSource | Iterable[GraphSource],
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
    """Compile builders, programs or program files into one context.

    soc: a name or QNN's number; by default the device's own, and SM8650 on a host.
    vtcm_mb, optimization: the on-chip memory to use, and the effort from 1 to 3; by default QNN's choice.
    io_handles: mark inputs and outputs as registered memory, so that a device reserves no staging for them.
    weight_sharing: store equal weights once; by default on when graphs have 64 KiB or more in common.
    dump: names of intermediate tensors to return as further outputs, or True for all.
    """
    program, init, library = Program(graphs), _checked(init), _backend.get(backend)
    chosen_graphs(program.graph_names, init.method_name)
    binary = binaries.program_binary(
        program,
        library,
        init,
        soc,
        vtcm_mb=vtcm_mb,
        optimization=optimization,
        io_handles=io_handles,
        weight_sharing=weight_sharing,
        dump=dump,
        cache=cache,
    )
    return _context(binary, library, init)


def compile_onnx(
    path: PathLike,
    soc: str | int | None = None,
    shapes: Mapping[str, Any] | None = None,
    backend: PathLike = "htp",
    *,
    init: InitContext | None = None,
    vtcm_mb: int | None = None,
    optimization: int | None = None,
    cache: bool = True,
) -> Context:
    """Compile an ONNX file into one graph with onnxruntime-qnn's converter. `shapes` fixes dynamic inputs."""
    init, library = _checked(init), _backend.get(backend)
    binary = binaries.onnx_binary(
        path, library, init, soc, shapes, vtcm_mb=vtcm_mb, optimization=optimization, cache=cache
    )
    return _context(binary, library, init)


def check(
    graphs: GraphSource | Iterable[GraphSource], soc: str | int | None = None, backend: PathLike = "htp"
) -> list[NodeSupport]:
    """Ask the backend about each node. A graph of supported nodes can still fail to finalize."""
    definitions, library = list(definitions_in(graphs)), _backend.get(backend)
    options = CompileOptions(library.target_soc(soc))
    rows = jobs.run("check", library.path, options, definitions) if definitions else []
    return [NodeSupport(graph, name, op, not reason, reason) for graph, name, op, reason in rows]
