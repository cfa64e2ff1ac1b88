"""Arguments that share memory. The HTP may write part of an output before it has read all of an input."""

import bisect
import itertools
from collections.abc import Sequence

from .._log import warn_user
from .arguments import Argument

Warned = set[tuple[str, bool]]  # what a graph has warned of


def _further(first: Argument, second: Argument) -> Argument:
    return first if first.end > second.end else second


def outputs_in_inputs(arguments: Sequence[Argument]) -> list[tuple[Argument, Argument]]:
    """Pair each output that would be written in place over an input that is read in place with that input."""
    in_place = [a for a in arguments if not a.reason and a.spec.nbytes]
    inputs = sorted((a for a in in_place if not a.is_output), key=lambda a: a.address)
    starts = [a.address for a in inputs]
    furthest = list(itertools.accumulate(inputs, _further))
    before = ((a, bisect.bisect_left(starts, a.end)) for a in in_place if a.is_output)
    return [(a, furthest[count - 1]) for a, count in before if count and furthest[count - 1].end > a.address]


def _without_a_handle(arguments: Sequence[Argument]) -> list[tuple[Argument, Argument]]:
    """Pair each argument that starts where a larger one of another type does with that one."""
    holders: dict[int, Argument] = {}
    shared = sorted((a for a in arguments if a.is_shared and a.spec.nbytes), key=lambda a: -a.spec.nbytes)
    pairs = [(a, holders.setdefault(a.address, a)) for a in shared]
    return [(a, holder) for a, holder in pairs if a.tensor_type != holder.tensor_type]


def warn_once(
    warned: Warned, cause: str, overlaps: Sequence[tuple[Argument, Argument]], must_register: Sequence[Argument] = ()
) -> None:
    """Warn of outputs that `cause` keeps inside inputs, and of arguments that get no handle in spite of it."""
    found = {}
    if overlaps:
        found[cause, True] = (
            f"{overlaps[0][0]} lies inside {overlaps[0][1]}, and stays in place because of {cause}. The NPU may then "
            "overwrite part of the input before reading it, and give wrong numbers. Pass overlap=True if the graph "
            "is done with those bytes before it writes them; else give the output memory of its own."
        )
    for argument, holder in _without_a_handle(must_register)[:1]:
        found[cause, False] = (
            f"{argument} starts where {holder} does, and an address has one registered shape. So its "
            f"{argument.spec.nbytes} bytes go by address in spite of {cause}, and a device may copy them. "
            "Start it at another offset."
        )
    if new := [text for key, text in found.items() if key not in warned]:
        warn_user(" ".join(new))
        warned.update(found)
