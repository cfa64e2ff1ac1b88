"""Counting the turns of a program's loop, which may run several graphs in each."""

import dataclasses
from collections.abc import Iterable


@dataclasses.dataclass(slots=True)
class RunSite:
    """The runs of one graph at one line. Graphs often share a name, so a model is also known by its tensors' names."""

    model: tuple[str, ...]
    first_ns: int
    last_ns: int
    runs: int = 0


def _loops(sites: Iterable[RunSite]) -> list[list[RunSite]]:
    """Group the sites whose runs are interleaved, in order of their first run."""
    loops: list[list[RunSite]] = []
    end_ns = 0
    for site in sorted(sites, key=lambda site: site.first_ns):
        if not loops or site.first_ns > end_ns:
            loops.append([])
        loops[-1].append(site)
        end_ns = max(end_ns, site.last_ns)
    return loops


def _turns_of(loop: list[RunSite]) -> tuple[int, tuple[str, ...]]:
    """Count by the graph that a turn starts with: a later one may run for each of its results, or for none."""
    leader = next((site for site in loop if site.runs > 2), loop[0])
    runs = [site.runs for site in loop if site.model == leader.model]
    # Sites that keep in step are in the same turn. Others are alternatives, such as a model's several shapes.
    return leader.runs if max(runs) - min(runs) <= 1 else sum(runs), leader.model


def count_turns(sites: Iterable[RunSite]) -> int:
    """Return the turns of all loops. A run outside any counts only if it is of the main loop's graph."""
    counts = [_turns_of(loop) for loop in _loops(sites)]
    _, main = max(counts, key=lambda count: count[0], default=(0, ()))
    return sum(turns for turns, model in counts if turns > 1 or model == main)
