"""Reads a graph's cost from QNN's compiler, and adds up a plan's."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .._model.binary_info import BinaryInfo
from .._model.cost import Cost, PartCost, with_parts
from .._model.plan import CpuPart, GraphPlan, NpuPart
from . import socs
from .abi import ffi
from .errors import LogLine, check

# The types of the profile events of graphFinalize.
_READ, _SPILLED, _WRITTEN, _OPS_WITHOUT_COST = 2011, 2013, 2016, 2017
_MICROSECONDS = 2019, 2020, 2021
_LOGGED_TOTAL = re.compile(r"(\w+)_bytes=(\d+)")


def profile_events(api: Any, profile: Any, parent: int | None = None) -> Iterator[Any]:
    """Yield a profile handle's events, each before its own sub-events."""
    ids, count = ffi.new("uint64_t **"), ffi.new("uint32_t *")
    if parent is None:
        check(api.profileGetEvents(profile, ids, count), "profileGetEvents")
    else:
        check(api.profileGetSubEvents(parent, ids, count), "profileGetSubEvents")
    for event_id in [ids[0][i] for i in range(count[0])]:
        event = ffi.new("profile_event *")
        check(api.profileGetEventData(event_id, event), "profileGetEventData")
        yield event
        yield from profile_events(api, profile, event_id)


def reported_cost(events: Iterable[Any], log: Iterable[LogLine]) -> PartCost | None:
    """Return what a finalize reported: in its events for an SoC with an estimator, and else in its log."""
    values: dict[int, int] = {}
    for event in events:
        values[event.type] = values.get(event.type, 0) + event.value  # An NPU of several cores has some for each.
    if values.keys() >= {_READ, _WRITTEN, _SPILLED, *_MICROSECONDS}:
        estimate, lower, upper = (values[kind] for kind in _MICROSECONDS)
        traffic = values[_READ], values[_WRITTEN], values[_SPILLED]
        return PartCost(*traffic, (estimate, lower, upper), values.get(_OPS_WITHOUT_COST, 0))
    totals = {match[1]: int(match[2]) for _, text in log if (match := _LOGGED_TOTAL.fullmatch(text))}
    if not totals.keys() >= {"read_total", "fill", "write_total", "spill"}:
        return None
    return PartCost(totals["read_total"] - totals["fill"], totals["write_total"] - totals["spill"], totals["spill"])


def memory_of(plans: Iterable[GraphPlan], infos: Sequence[BinaryInfo]) -> int | None:
    """Return the bytes that these plans' graphs hold once they are loaded, if their binaries say."""
    parts = (part for plan in plans for part in plan.parts if isinstance(part, NpuPart))
    graphs = {(part.binary, part.graph): infos[part.binary].graphs[part.graph] for part in parts}
    if any(graph.own_bytes is None for graph in graphs.values()):
        return None
    shared = dict(sorted((binary, graph.shared_bytes) for (binary, _), graph in graphs.items()))  # each one's most
    return sum(graph.own_bytes or 0 for graph in graphs.values()) + sum(shared.values())


def cost_of(plan: GraphPlan, infos: Sequence[BinaryInfo]) -> Cost | None:
    """Return what a plan costs, or None if neither its compiler nor its binaries say anything of that."""
    parts = [part for part in plan.parts if isinstance(part, NpuPart)]
    memory = memory_of([plan], infos)
    cost = Cost(
        next((socs.name_of(info.soc) for info in infos if info.soc), None),
        memory_bytes=memory,
        cpu_nodes=tuple(name for part in plan.parts if isinstance(part, CpuPart) for name in part.nodes),
    )
    if len(reported := [part.cost for part in parts if part.cost]) < len(parts):
        return None if memory is None else cost
    return with_parts(cost, reported)
