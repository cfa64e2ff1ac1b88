"""Arguments that share memory. The HTP may write part of an output before it has read all of an input."""

import bisect
import itertools
import warnings
from collections.abc import Sequence

import numpy as np

from sharedmem.runtime import events

from .arguments import Argument


def check_outputs_apart(arguments: Sequence[Argument]) -> None:
    outputs = sorted((a for a in arguments if a.is_output and a.spec.nbytes), key=lambda a: a.address)
    strided = [a for a in outputs if not a.given.flags.c_contiguous]
    dense = [a for a in outputs if a.given.flags.c_contiguous]
    for first, second in itertools.chain(itertools.pairwise(dense), itertools.product(strided, outputs)):
        if first is not second and np.shares_memory(first.given, second.given):
            raise ValueError(f"{first} and {second} overlap: give each its own memory")


def _further(first: Argument, second: Argument) -> Argument:
    return first if first.end > second.end else second


def outputs_in_inputs(arguments: Sequence[Argument]) -> list[tuple[Argument, Argument]]:
    """Each output that would be written in place over an input that is read in place, with that input."""
    in_place = [a for a in arguments if not a.reason and a.spec.nbytes]
    inputs = sorted((a for a in in_place if not a.is_output), key=lambda a: a.address)
    starts = [a.address for a in inputs]
    furthest = list(itertools.accumulate(inputs, _further))
    before = ((a, bisect.bisect_left(starts, a.end)) for a in in_place if a.is_output)
    return [(a, furthest[count - 1]) for a, count in before if count and furthest[count - 1].end > a.address]


def _without_a_handle(arguments: Sequence[Argument]) -> list[tuple[Argument, Argument]]:
    """Each argument that starts where a larger one of another form does, with that one."""
    holders: dict[int, Argument] = {}
    shared = sorted((a for a in arguments if a.is_shared and a.spec.nbytes), key=lambda a: -a.spec.nbytes)
    pairs = [(a, holders.setdefault(a.address, a)) for a in shared]
    return [(a, holder) for a, holder in pairs if a.form != holder.form]


class Cautions:
    """Warnings for a program that asked for a run in place. A graph gives each once for each way of asking."""

    def __init__(self, takes_handles: bool) -> None:
        self._takes_handles = takes_handles
        self._given: set[tuple[str, bool]] = set()

    def warn(
        self, how: str, overlaps: Sequence[tuple[Argument, Argument]], must_not_copy: Sequence[Argument] = ()
    ) -> None:
        found = {}
        if overlaps:
            found[how, True] = (
                f"{overlaps[0][0]} lies inside {overlaps[0][1]}, and stays in place because of {how}. The NPU may then "
                "overwrite part of the input before reading it, and give wrong numbers. Pass overlap=True if the graph "
                "is done with those bytes before it writes them; else give the output memory of its own."
            )
        for argument, holder in _without_a_handle(must_not_copy)[:1] if self._takes_handles else ():
            found[how, False] = (
                f"{argument} starts where {holder} does, and one place has one registered shape. So its "
                f"{argument.spec.nbytes} bytes go by address in spite of {how}, and a device may copy them. "
                "Start it at another offset."
            )
        if new := [text for key, text in found.items() if key not in self._given]:
            warnings.warn_explicit(" ".join(new), RuntimeWarning, *events.user_line())
            self._given.update(found)
