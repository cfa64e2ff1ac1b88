"""What a profile is told of the bytes that a run moves inside the NPU."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from sharedmem.runtime import events

from .._model.binary_info import BinaryInfo
from .._model.cost import Cost
from .._model.plan import GraphPlan, NpuPart
from .._model.specs import TensorSpec
from .._qnn.costs import cost_of
from . import reasons

# What each option takes off the estimate for one element of an input: a low figure for a first convolution.
_SAVED_SECONDS = {"channels_last": 0.4e-9, "half_io": 0.13e-9}
_REASONS = {"channels_last": reasons.TRANSPOSED_EDGE, "half_io": reasons.CAST_EDGE}
_LEAST_GAIN, _LEAST_SECONDS_SAVED = 0.01, 5e-6
# For an SoC with no estimator: about the rate at which the estimates for the others move a model's traffic.
_BYTES_A_SECOND = 15e9


def _costly_edges(plan: GraphPlan, cost: Cost | None) -> Iterator[tuple[TensorSpec, str]]:
    """Yield the inputs for which an option would lower the estimated time by a share worth saying."""
    if cost is None or cost.read_bytes is None:
        return
    seconds = cost.seconds or (cost.read_bytes + (cost.written_bytes or 0)) / _BYTES_A_SECOND
    # QNN is slow to write a float16 output of four axes.
    has_maps = any(spec.dtype == np.float32 and len(spec.shape) > 3 for spec in plan.outputs)
    for option, per_element in _SAVED_SECONDS.items():
        specs = [spec for spec in plan.inputs if spec.name in plan.edge_options.get(option, ())]
        if option == "half_io" and has_maps:
            continue
        saved = per_element * sum(math.prod(spec.shape) for spec in specs)
        if saved >= max(_LEAST_GAIN * seconds, _LEAST_SECONDS_SAVED):
            yield from ((spec, _REASONS[option]) for spec in specs)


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
    inside = [(what, nbytes, events.INSIDE, reason) for what, nbytes, reason in rows if nbytes]
    return [*inside, *((spec.name, spec.nbytes, events.ADVICE, why) for spec, why in _costly_edges(plan, cost))]
