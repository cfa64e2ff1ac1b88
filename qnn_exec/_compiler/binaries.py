"""From a program or an ONNX model to a context binary, through the cache."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from sharedmem.runtime import events

from .. import _libraries, _onnx_files
from .._backend import Backend
from .._binary import Binary, read_info
from .._builder import Definition
from .._errors import QnnError, logger
from .._files import PathLike
from .._init_context import InitContext
from .._program import Program, with_named_data
from . import jobs
from .cache import cached, look_up
from .options import CompileOptions

# A binary with shared weights only loads on a device, so a small saving is not worth it.
_LEAST_WORTH_SHARING = 64 << 10


def _key(backend: Backend, *parts: Any) -> list[Any]:
    return [*parts, backend.api.backend_id, backend.version]


def _compiled(make: Callable[[], Binary], key: list[Any] | None, backend: Backend, init: InitContext) -> Binary:
    def compile_binary() -> Binary:
        start, binary = events.now(), make()
        event = events.Event("compile", start, events.now() - start, binary.nbytes, *events.user_line())
        events.emit(dataclasses.replace(event, backend=backend.description), init.tracer)
        return binary

    return compile_binary() if key is None else cached(key, compile_binary)


def _repeated_bytes(graphs: list[Definition]) -> int:
    weights = ({(value._digest, value.spec.nbytes) for value in graph.values if value._digest} for graph in graphs)
    uses = collections.Counter(weight for graph in weights for weight in graph)
    return sum(nbytes * (count - 1) for (_, nbytes), count in uses.items())


def _twin_key(binary: Binary, backend: Backend) -> list[Any]:
    return _key(backend, "twin", binary.signature)


def twin_of(binary: Binary, backend: Backend) -> Binary:
    """What a host runs in place of a binary with shared weights: the same graphs, compiled without sharing.

    QNN's x86 builds write such binaries but cannot load them, and some crash when they try.
    """
    if twin := binary.twin or look_up(_twin_key(binary, backend)):
        return twin
    raise QnnError(
        f"{binary.label} shares weights between its graphs, which QNN can only load on a device. "
        "On this host, load its program instead, or compile it with weight_sharing=False",
        "contextCreateFromBinary",
    )


def program_binary(
    program: Program,
    backend: Backend,
    init: InitContext,
    soc: str | int | None = None,
    *,
    vtcm_mb: int | None = None,
    optimization: int | None = None,
    io_handles: bool = False,
    weight_sharing: bool | None = None,
    dump: bool | Iterable[str] = False,
    cache: bool = True,
) -> Binary:
    plain = CompileOptions(backend.target_soc(soc), vtcm_mb, optimization, bool(io_handles))
    graphs = with_named_data(program._dumping(dump)._graphs.values(), init.named_data)
    is_worth_sharing = _repeated_bytes(graphs) >= _LEAST_WORTH_SHARING if weight_sharing is None else weight_sharing
    options = dataclasses.replace(plain, weight_sharing=bool(is_worth_sharing and backend.is_htp))
    make_plain = functools.partial(jobs.run, "compile", backend.path, plain, graphs)

    def make() -> Any:
        try:
            return jobs.run("compile", backend.path, options, graphs)
        except QnnError as error:
            if weight_sharing or not options.weight_sharing:
                raise
            logger.warning("compiling again without weight sharing, after: %s", error)
        return make_plain()

    key = _key(backend, Program(graphs).signature, dataclasses.asdict(options))
    binary = _compiled(make, key if cache else None, backend, init)
    if options.weight_sharing and backend.is_emulated and read_info(binary, backend.path).shares_weights:
        binary.twin = _compiled(make_plain, _twin_key(binary, backend) if cache else None, backend, init)
    return binary


def onnx_binary(
    path: PathLike,
    backend: Backend,
    init: InitContext,
    soc: str | int | None = None,
    shapes: Mapping[str, Any] | None = None,
    *,
    vtcm_mb: int | None = None,
    optimization: int | None = None,
    cache: bool = True,
) -> Binary:
    import importlib.metadata

    if not backend.is_htp:
        raise ValueError(f"onnxruntime-qnn writes context binaries for htp and sim, not for {backend.name}")
    options = CompileOptions(backend.target_soc(soc), vtcm_mb, optimization)
    path = Path(path).absolute()
    source = Binary.open(path)
    model = _onnx_files.parse(source)
    if _onnx_files.is_compiled(model):
        raise ValueError(f"{path} is compiled already: use qe.load")
    fixed = _onnx_files.fixed_shapes(model, shapes or {})
    try:
        converter = [importlib.metadata.version(name) for name in ("onnxruntime-qnn", "onnxruntime")]
    except importlib.metadata.PackageNotFoundError as error:
        raise ImportError("compiling ONNX needs `pip install onnxruntime-qnn` (the [qnn] extra)") from error
    key = _key(
        backend, _onnx_files.signature(model, source, path.parent), fixed, converter, dataclasses.asdict(options)
    )
    # The converter drives the library itself, so it gets the one that sim wraps.
    library = _libraries.find(_libraries.HTP) if backend.name == "sim" else backend.path
    make = functools.partial(jobs.run, "onnx", library, options, model=str(path), shapes=fixed)
    return _compiled(make, key if cache else None, backend, init)
