"""Compiles a torch module by way of ONNX."""

import importlib.util
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from .._compiler import scratch
from .._entry import compile_onnx
from .._log import listed
from .._model.onnx_model import feeds_in
from .._qnn import backends, socs
from .._run.context import Context
from .._storage.atomic import PathLike
from .._storage.blob import Blob
from .._verify.samples import Example

_MOST_NODES_NAMED = 32
_UNNAMED = ("one that the converter added",)


def _cpu_warning(context: Context, kind: str, soc: int) -> str:
    parts = context.graph().parts
    nodes = list(dict.fromkeys(node for part in parts if part.device == "cpu" for node in part.nodes or _UNNAMED))
    # `compile_onnx` has warned already of a model with no part on the NPU.
    if not nodes or all(part.device == "cpu" for part in parts):
        return ""
    named = listed(nodes, _MOST_NODES_NAMED)
    advice = socs.quantized_model_advice(soc, is_onnx=True) if socs.lacks_floats(soc) else "graph.parts lists them"
    return f"The CPU runs {len(nodes)} of {kind}'s nodes in place of the NPU: {named}. {advice}"


def compile_torch(
    module: Any,
    example_inputs: Any,
    soc: str | int | None = None,
    backend: PathLike = "htp",
    *,
    cpu_fallback: bool = True,
    samples: Iterable[Mapping[str, Any]] | None = None,
    check: bool = True,
    **options: Any,
) -> Context:
    """Compile a torch module, as it computes in eval mode, for the shapes and dtypes of these inputs.

    The result is a `Context` with one graph. Later changes to the module's weights are not seen.

    Args:
        module: A `torch.nn.Module` that `torch.export` can trace.
        example_inputs: A tuple, or a dict by argument name. Its tensors become inputs, named as in `forward`. Other
            arguments keep the value given here.
        soc: As for `compile`.
        backend: As for `load`.
        cpu_fallback: Run the nodes that QNN refuses on the CPU, with a warning that names them.
        samples: Further inputs to check the graph on, as for `compile_onnx`.
        check: Check the graph on the examples too. Real inputs make better examples than random ones.
        **options: The other options of `compile_onnx`.
    """
    if not all(map(importlib.util.find_spec, ("torch", "onnxscript"))):
        raise ImportError("compile_torch needs `pip install torch onnxscript` (the [torch] extra)")
    from .torch_export import export, feed_of

    # Before the export, which may take minutes.
    target, kind = backends.get(backend).target_soc(soc), type(module).__name__
    with scratch.folder() as folder:
        path = folder / "module.onnx"
        left_out = export(module, example_inputs, path)
        feeds = [*([Example(feed_of(module, example_inputs))] if check else ()), *feeds_in(samples)]
        context = compile_onnx(
            Blob.open(path, kind), target, backend=backend, cpu_fallback=cpu_fallback, samples=feeds, **options
        )
    if left_out:
        message = f"{kind}.forward also returns {', '.join(left_out)}: only tensors become outputs"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if message := _cpu_warning(context, kind, target):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return context
