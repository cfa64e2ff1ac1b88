"""Compiles a torch module by way of ONNX."""

import importlib.util
from collections.abc import Iterable, Mapping
from typing import Any

from .._compiler import scratch
from .._entry import compile_checked, onnx_request
from .._log import warn_user
from .._model.onnx_model import Example, feeds_in
from .._qnn import backends, socs
from .._qnn.errors import QnnError
from .._run.context import Context
from .._storage.atomic import PathLike
from .._storage.blob import Blob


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
        samples: Further inputs to check the graph on, as for `compile_onnx`. With `quantize`, these alone are
            calibrated and checked on.
        check: Check the graph on the examples too. Real inputs make better examples than random ones.
        **options: The other options of `compile_onnx`.
    """
    if not all(map(importlib.util.find_spec, ("torch", "onnxscript"))):
        raise ImportError("compile_torch needs `pip install torch onnxscript` (the [torch] extra)")
    from .torch_export import export, feed_of, has_float_weights

    # Before the export, which may take minutes.
    request = onnx_request(backends.get(backend).target_soc(soc), backend, cpu_fallback=cpu_fallback, **options)
    kind, is_quantized = type(module).__name__, request.options.quantize
    feeds = feeds_in(samples) if is_quantized else list(feeds_in(samples))
    if is_quantized and samples is None:
        raise ValueError("quantize needs samples to calibrate on: real inputs, a few dozen or more")
    if not is_quantized and socs.lacks_floats(target := request.target_soc) and has_float_weights(module):
        advice = f"{kind} computes in floats. {socs.quantized_model_advice(target, is_onnx=True)}"
        if not cpu_fallback:
            raise QnnError(advice)
        warn_user(advice)
    with scratch.folder() as folder:
        left_out = export(module, example_inputs, path := folder / "module.onnx")
        if check and not is_quantized:
            feeds = [Example(feed_of(module, example_inputs)), *feeds]
        context = compile_checked(Blob.open(path, kind), request, feeds, names_cpu_nodes=True)
    if left_out:
        warn_user(f"{kind}.forward also returns {', '.join(left_out)}: only tensors become outputs")
    return context
