"""Says what a model would cost on an SoC, with no device and without loading it."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from .._compiler.request import Request
from .._entry import model_of_graphs, onnx_request
from .._formats import table
from .._log import warn_user
from .._model.cost import Cost
from .._model.onnx_model import OnnxModel
from .._model.plan import Model, chosen_graphs
from .._qnn import socs
from .._qnn.costs import cost_of
from .._qnn.system import read_info
from .._storage.blob import Blob
from .references import is_module
from .verify import is_loadable


def _model_of(source: Any, request: Request, asked: int, samples: Any) -> Model:
    """Compile for the SoC that stands in for the one asked about. It would take floats where that one has none."""
    options, for_asked = request.options, dataclasses.replace(request, soc=asked)
    if not is_loadable(source) if isinstance(source, Blob) else type(source).__name__ == "ModelProto":
        from .._compiler.onnx_models import cpu_work_of
        from .._onnx import files

        if socs.lacks_floats(asked):
            work = cpu_work_of(files.read_source(source), for_asked)
            options = dataclasses.replace(options, cpu_nodes=[*options.cpu_nodes, *work.nodes])
        return model_of_graphs(OnnxModel._with_options(source, options, samples), request)

    def build(request: Request) -> Model:
        if not isinstance(source, Blob):
            return model_of_graphs(source, request)
        # With any option, a DLC is compiled even if it holds a ready binary, which has no time.
        return table.open_model(source, request, warns_of_soc=False)

    if socs.lacks_floats(asked):
        build(for_asked)
    return build(request)


def _cost_of_one_graph(model: Model, request: Request) -> Cost:
    infos = [read_info(binary, request.backend.path) for binary in model.binaries]
    plans = {plan.name: plan for plan in model.plans(infos)}
    if len(names := chosen_graphs(list(plans), request.init.method_name)) != 1:
        raise ValueError(f"the model has several graphs: choose one of {names} with init.method_name (--graph)")
    return cost_of(plans[names[0]], infos) or Cost(None)


def estimate(
    source: Any, soc: str | int | None = None, shapes: Mapping[str, Any] | None = None, **options: Any
) -> Cost:
    """Compile a model, and return what QNN's compiler expects one run of it to cost.

    The compiler estimates times for only a few SoCs. For any other, this compiles for the nearest of those, which
    the result names. A file that is compiled already gives what it knows for its own SoC, which may be only its memory.

    Args:
        source: An ONNX model as a path, bytes or a `ModelProto`, any file that `load` opens, or what `compile` takes.
        soc: As for `compile`.
        shapes: As for `compile_onnx`.
        **options: The other options of `compile_onnx`. Here `cpu_fallback` is on by default. With several graphs,
            `init` must choose one.
    """
    if is_module(source):
        raise TypeError(
            "estimate needs a module's example inputs: use qe.compile_torch(module, examples, soc='QCS9075')"
            ".graph().cost, or export it to ONNX"
        )
    backend, samples = options.pop("backend", "htp"), options.pop("samples", None)
    request = onnx_request(soc, backend, shapes=shapes, **{"cpu_fallback": True, **options})
    if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        source = Blob.of(source)
    asked = request.target_soc
    # A device compiles only for its own SoC.
    nearest = asked if request.backend.own_soc() else socs.nearest_with_estimator(asked)
    # The SoC that stands in must spill what the other would.
    limited = request.options.updated({"vtcm_mb": request.options.vtcm_mb or socs.default_vtcm_mb(asked)})
    model = _model_of(source, dataclasses.replace(request, soc=nearest, options=limited), asked, samples)
    cost = _cost_of_one_graph(model, request)
    if not model.is_compiled_here:
        return cost
    if cost.seconds is None:
        warn_user("QNN's compiler gives no time here. Its build for Linux on x86-64 does, as of QNN 2.51")
    instead = socs.name_of(asked) if nearest != asked else None
    return dataclasses.replace(cost, soc=socs.name_of(nearest), stands_in_for=instead)
