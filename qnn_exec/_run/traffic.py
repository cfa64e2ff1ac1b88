"""What a profile is told of the bytes that a run moves inside the NPU."""

from collections.abc import Sequence

from sharedmem.runtime import events

from .._model.binary_info import BinaryInfo
from .._model.plan import GraphPlan, NpuPart
from .._qnn.costs import cost_of
from . import reasons


def traffic_rows(plan: GraphPlan, infos: Sequence[BinaryInfo], state_bytes: int) -> list[tuple[str, int, str, str]]:
    """Return a run's rows for its report. `state_bytes` is a binding's state, beside the model's own."""
    state_bytes += sum(spec.nbytes for spec in plan.intermediates if spec.name in plan.state)
    rows: list[tuple[str, int | None, str]]
    if (cost := cost_of(plan, infos)) and cost.spilled_bytes is not None:
        rows = [
            ("read", cost.read_bytes, ""),
            ("written", cost.written_bytes, ""),
            ("spilled", cost.spilled_bytes, reasons.SPILL),
        ]
    else:
        # Another tool's binary says only how much room its spills need.
        graphs = (infos[part.binary].graphs[part.graph] for part in plan.parts if isinstance(part, NpuPart))
        rows = [("or more spilled", sum(graph.spill_fill_size for graph in graphs), reasons.SPILL)]
    rows.append(("of state rewritten", state_bytes, reasons.REWRITTEN_STATE))
    return [(what, nbytes, events.INSIDE, reason) for what, nbytes, reason in rows if nbytes]
