"""From an ONNX model to a context binary."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from .._model import onnx_files
from .._model.init_context import InitContext
from .._qnn import libraries
from .._qnn.backend import Backend
from .._storage.blob import Blob
from . import jobs
from .caching import compiled
from .options import CompileOptions

# Beside the model's external data, whose names it must not take.
_SOURCE_NAME = "qnn-exec-source.onnx"


def onnx_binary(
    source: Blob,
    model: Any,
    backend: Backend,
    init: InitContext,
    soc: str | int | None = None,
    shapes: Mapping[str, Any] | None = None,
    *,
    vtcm_mb: int | None = None,
    optimization: int | None = None,
    io_handles: bool = False,
    cache: bool = True,
) -> Blob:
    """`model` is what `source` parses to."""
    import importlib.metadata

    if not backend.is_htp:
        raise ValueError(f"onnxruntime-qnn writes context binaries for htp and sim, not for {backend.name}")
    if io_handles:
        raise ValueError("--io-handles is for programs: the ONNX converter has no such option")
    options = CompileOptions(backend.target_soc(soc), vtcm_mb, optimization)
    fixed = onnx_files.fixed_shapes(model, shapes or {})
    try:
        converter = [importlib.metadata.version(name) for name in ("onnxruntime-qnn", "onnxruntime")]
    except importlib.metadata.PackageNotFoundError as error:
        raise ImportError("compiling ONNX needs `pip install onnxruntime-qnn` (the [qnn] extra)") from error
    files = {**onnx_files.external_files(model, source), _SOURCE_NAME: source}
    key = [{name: file.signature for name, file in files.items()}, fixed, converter, dataclasses.asdict(options)]
    # The converter drives the library itself, so it gets the one that sim wraps.
    library = libraries.find(libraries.HTP) if backend.name == "sim" else backend.path
    make = functools.partial(
        jobs.make, "onnx", library, options, files=files, model=_SOURCE_NAME, label=source.label, shapes=fixed
    )
    return compiled(make, key if cache else None, backend, init)
