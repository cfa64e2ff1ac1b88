"""Writes a compiled model: as an EPContext model under a name that ends in .onnx, and else as a bare binary."""

import os
from collections.abc import Iterator, Sequence

from .._log import warn_user
from .._model.binary_info import BinaryInfo
from .._model.plan import GraphPlan, Model, NpuPart, plan_of
from .._storage.atomic import PathLike
from . import bare_costs

_ADVICE = "save it under a name that ends in .onnx"


def _losses(plan: GraphPlan, info: BinaryInfo) -> Iterator[str]:
    """Yield how the binary's own graph differs from the plan that consists of it."""
    part = next(part for part in plan.parts if isinstance(part, NpuPart))
    bare = plan_of(info.graphs[part.graph])
    for kind, ours, theirs in (("inputs", plan.inputs, bare.inputs), ("outputs", plan.outputs, bare.outputs)):
        wanted, found = ([f"{spec.name} {list(spec.shape)}" for spec in specs] for specs in (ours, theirs))
        if wanted != found:
            yield f"its {kind} will be {', '.join(found)}, and not {', '.join(wanted)}"


def save(model: Model, plans: Sequence[GraphPlan], infos: Sequence[BinaryInfo], path: PathLike) -> None:
    if os.fsdecode(path).lower().endswith(".onnx"):
        from .._onnx import ep_context_writer

        ep_context_writer.save(model.binaries, plans, infos, path)
        return
    if len(model.binaries) > 1:
        raise ValueError(f"the model has {len(model.binaries)} context binaries, and a file holds one: {_ADVICE}")
    for plan in plans:
        if [part.device for part in plan.parts] != ["npu"]:
            devices = ", ".join(part.device for part in plan.parts) or "none"
            raise ValueError(f"a bare context binary cannot hold the parts of {plan.name!r} ({devices}): {_ADVICE}")
    if losses := [loss for plan in plans for loss in _losses(plan, infos[0])]:
        warn_user(
            f"a bare context binary cannot hold this model's interface: {'; '.join(losses)}. To keep it, {_ADVICE}"
        )
    model.binaries[0].save(path)
    bare_costs.remember(model.binaries[0], infos[0], plans)
