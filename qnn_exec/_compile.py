"""From a program or an ONNX model to a context binary, through the cache."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from sharedmem import _events

from . import _cache, _jobs, _libraries, _onnx_files
from ._backend import Backend
from ._binary import Binary
from ._files import PathLike
from ._init_context import InitContext
from ._options import CompileOptions
from ._program import Program, with_named_data


def _through_cache(
    key: list[Any],
    backend: Backend,
    options: CompileOptions,
    init: InitContext,
    cache: bool,
    make: Callable[[], Binary],
) -> Binary:
    def compile_binary() -> Binary:
        start, binary = _events.now(), make()
        event = _events.Event("compile", start, _events.now() - start, binary.nbytes, *_events.user_line())
        _events.emit(event._replace(backend=backend.description), init.tracer)
        return binary

    key = [*key, dataclasses.asdict(options), backend.api.backend_id, backend.version]
    return _cache.cached(key, compile_binary) if cache else compile_binary()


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
    if weight_sharing is None:
        weight_sharing = len(program.graph_names) > 1
    options = CompileOptions(backend.target_soc(soc), vtcm_mb, optimization, bool(io_handles), bool(weight_sharing))
    graphs = with_named_data(program._dumping(dump)._graphs.values(), init.named_data)
    key = [Program(graphs).signature]
    return _through_cache(
        key, backend, options, init, cache, lambda: _jobs.run("compile", backend.path, options, graphs)
    )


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
    key = [_onnx_files.signature(model, source, path.parent), fixed, converter]
    # The converter drives the library itself, so it gets the one that sim wraps.
    library = _libraries.find(_libraries.HTP) if backend.name == "sim" else backend.path
    return _through_cache(
        key, backend, options, init, cache, lambda: _jobs.run("onnx", library, options, model=str(path), shapes=fixed)
    )
