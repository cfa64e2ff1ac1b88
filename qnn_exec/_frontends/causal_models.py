"""Compiles a causal model from transformers into the two graphs that `Decoder` runs."""

import importlib.util
import inspect
import operator
from typing import Any

from .._compiler import scratch
from .._entry import compile
from .._model.onnx_model import Example, OnnxModel
from .._model.options import CompileOptions
from .._qnn import backends
from .._run.context import Context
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
    **options: Any,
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
        **options: The other options of `compile`. Here `io_handles` is on by default.

    Raises:
        ValueError: The model has another architecture, or a feature that these graphs lack. The message names it.
    """
    if not all(map(importlib.util.find_spec, ("torch", "onnxscript", "transformers"))):
        raise ImportError("compile_decoder needs `pip install torch onnxscript transformers`")
    # Before the export, which may take minutes.
    max_length, chunk = _checked_count("max_length", max_length, 2), _checked_count("chunk", chunk, 1)
    soc, options = backends.get(backend).target_soc(soc), {"io_handles": True, **options}
    CompileOptions().updated(inspect.signature(compile).bind(None, **options).arguments)
    from .decoder_export import export, usable_length

    max_length = usable_length(model, max_length)
    counts = [min(chunk, max_length - 1), 1]
    with scratch.folder() as folder:
        feeds = export(model, max_length, counts, path := folder / "step.onnx")
        source = Blob.open(path, type(model).__name__)
        graphs = [
            OnnxModel(source, name, {TOKENS: (count,)}, cpu_fallback=True, samples=[Example(feed)] if check else None)
            for name, count, feed in zip(GRAPHS, counts, feeds, strict=True)
        ]
        return compile(graphs, soc, backend, **options)
