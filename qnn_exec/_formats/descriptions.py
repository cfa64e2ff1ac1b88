"""Models as plain data, for `qnn-exec inspect`."""

from collections.abc import Iterable, Sequence
from typing import Any

from .._compiler.request import Request
from .._model.binary_info import BinaryInfo
from .._model.plan import GraphPlan, Model, NpuPart
from .._model.specs import describe_tensors
from .._qnn import libraries, socs
from .._qnn.system import read_info


def _describe_graph(plan: GraphPlan, infos: Sequence[BinaryInfo]) -> dict[str, Any]:
    first = next((infos[part.binary].graphs[part.graph] for part in plan.parts if isinstance(part, NpuPart)), None)
    return {
        "name": plan.name,
        "vtcm_mb": first and first.vtcm_mb,
        "optimization": first and first.optimization,
        "inputs": describe_tensors(plan.inputs),
        "outputs": describe_tensors(plan.outputs),
        "parts": [{"device": part.device, "nodes": list(part.nodes)} for part in plan.parts],
    }


def describe_graphs(plans: Iterable[GraphPlan], infos: Sequence[BinaryInfo]) -> list[dict[str, Any]]:
    return [_describe_graph(plan, infos) for plan in plans]


def describe_model(model: Model, request: Request) -> dict[str, Any]:
    """Describe a model whose binaries are compiled already."""
    backend_path = libraries.find_backend(request.backend_name)
    return describe_infos(model, [read_info(binary, backend_path) for binary in model.binaries])


def describe_infos(model: Model, infos: Sequence[BinaryInfo]) -> dict[str, Any]:
    return {
        "bytes": sum(binary.nbytes for binary in model.binaries),
        "signature": model.signature,
        "qnn": next((info.build_id for info in infos), None),
        "soc": next((socs.name_of(info.soc) for info in infos if info.soc), None),
        "spill_fill_bytes": max((info.spill_fill_size for info in infos), default=0),
        "shares_weights": any(info.shares_weights for info in infos),
        "graphs": describe_graphs(model.plans(infos), infos),
    }
