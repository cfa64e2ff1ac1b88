"""Compiles a causal model from transformers into the two graphs that `Decoder` runs."""

import dataclasses
import importlib.util
import operator
from collections.abc import Iterable
from typing import Any

from .._compiler import scratch
from .._entry import onnx_request
from .._model.init_context import InitContext
from .._model.onnx_model import Example
from .._model.options import CompileOptions
from .._qnn import backends
from .._run.context import Context, open_context
from .._storage.atomic import PathLike
from .._storage.blob import Blob
from .decoder import GRAPHS, TOKENS


def _checked_count(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return operator.index(value)


def compile_decoder(
    model: Any,
    max_length: int = 2048,
    chunk: int = 32,
    soc: str | int | None = None,
    backend: PathLike = "htp",
    *,
    check: bool = True,
    cpu_fallback: bool = True,
    cpu_nodes: Iterable[str] = (),
    init: InitContext | None = None,
    vtcm_mb: int | None = None,
    optimization: int | None = None,
    io_handles: bool = True,
    weight_sharing: bool | None = None,
    cache: bool = True,
) -> Context:
    """Compile a causal language model for `Decoder`. The model is left as it was.

    The result has the graphs "prefill" and "decode", which share their weights and read one float16 cache in place.

    Args:
        model: A Llama (which SmolLM2 is), Mistral, Qwen2, Qwen3 or GPT-2 from transformers' `AutoModelForCausalLM`.
        max_length: The tokens that the cache holds. Each run reads all of it, however few are in use.
        chunk: The tokens that "prefill" takes in one run. It is kept below `max_length`.
        soc: As for `compile`.
        backend: As for `load`.
        check: Check both graphs on seeded tokens at the end of a full cache, as `samples` does for `compile_onnx`.
        cpu_fallback: As for `compile_torch`.
        cpu_nodes: As for `compile_onnx`.
        init: As for `load`.
        vtcm_mb: As for `compile`.
        optimization: As for `compile`.
        io_handles: As for `compile`.
        weight_sharing: As for `compile`.
        cache: As for `compile`.

    Raises:
        ValueError: The model has another architecture, or a feature that these graphs lack. The message names it.
    """
    if not all(map(importlib.util.find_spec, ("torch", "onnxscript", "transformers"))):
        raise ImportError("compile_decoder needs `pip install torch onnxscript transformers`")
    # Before the export, which may take minutes.
    max_length, chunk = _checked_count("max_length", max_length, 2), _checked_count("chunk", chunk, 1)
    options = CompileOptions().updated(locals())
    request = dataclasses.replace(
        onnx_request(backends.get(backend).target_soc(soc), backend, init=init), options=options
    )
    from .._compiler.onnx_models import OnnxGraph
    from .._onnx import files
    from .._verify.self_check import CheckedCompile
    from .decoder_export import export, usable_length

    max_length = usable_length(model, max_length)
    counts = [min(chunk, max_length - 1), 1]
    with scratch.folder() as folder:
        feeds = export(model, max_length, counts, path := folder / "step.onnx")
        file, graphs = files.read_source(Blob.open(path, type(model).__name__)), []
        for name, count, feed in zip(GRAPHS, counts, feeds, strict=True):
            shaped, samples = options.updated({"shapes": {TOKENS: (count,)}}), [Example(feed)] if check else []
            graphs.append(OnnxGraph(name, file, shaped, samples, names_cpu_nodes=True))
        return open_context(request.backend, CheckedCompile(graphs, None, list(GRAPHS), request).model(), request.init)
