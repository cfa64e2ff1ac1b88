"""What a graph costs inside the NPU, as QNN's compiler reckons it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from sharedmem._text import columns, format_seconds, format_size, printable

from .._log import listed


@dataclasses.dataclass(frozen=True)
class PartCost:
    """What the compiler reported for one graph of a binary. `microseconds` has the estimate and its two bounds."""

    read_bytes: int
    written_bytes: int
    spilled_bytes: int
    microseconds: tuple[int, int, int] | None = None
    ops_without_cost: int = 0

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        times = fields.get("microseconds")
        if times is not None:
            estimate, lower, upper = map(int, times)
            times = estimate, lower, upper
        read, written, spilled = (int(fields[f"{kind}_bytes"]) for kind in ("read", "written", "spilled"))
        return cls(read, written, spilled, times, int(fields.get("ops_without_cost", 0)))


@dataclasses.dataclass(frozen=True)
class Cost:
    """What one run of a graph costs on the NPU, summed over its parts. It prints as a table.

    The figures are QNN's compiler's, and none is a measurement. One that the compiler did not report is None.

    Attributes:
        soc: The SoC that the figures are for.
        read_bytes: The inputs and weights that the NPU reads from DDR.
        written_bytes: The outputs that it writes to DDR.
        spilled_bytes: The intermediates that do not fit its VTCM, and so go to DDR and come back.
        memory_bytes: What the graph holds once it is loaded: weights, ops, inputs, outputs and room for spills.
        seconds: The estimated time. The compiler gives one for only a few SoCs: see `estimate`.
        seconds_bounds: The lower and the upper bound of that estimate, which can be far apart.
        ops_without_cost: How many of QNN's ops the estimate leaves out, since it has no figure for them.
        cpu_nodes: The nodes that run on the CPU. No figure covers them.
        stands_in_for: The SoC that `estimate` was asked about, if that has no estimator.
    """

    soc: str | None
    read_bytes: int | None = None
    written_bytes: int | None = None
    spilled_bytes: int | None = None
    memory_bytes: int | None = None
    seconds: float | None = None
    seconds_bounds: tuple[float, float] | None = None
    ops_without_cost: int = 0
    cpu_nodes: tuple[str, ...] = ()
    stands_in_for: str | None = None

    def _time(self) -> str:
        if self.seconds is None or self.seconds_bounds is None:
            return "unknown"
        lower, upper = map(format_seconds, self.seconds_bounds)
        left_out = f", not counting {self.ops_without_cost} ops that have no cost" * bool(self.ops_without_cost)
        return f"{format_seconds(self.seconds)} ({lower} to {upper}){left_out}"

    def _rows(self) -> Iterator[list[str]]:
        yield ["estimated time", self._time()]
        for label, nbytes in (
            ("read from DDR", self.read_bytes),
            ("written to DDR", self.written_bytes),
            ("spilled to DDR", self.spilled_bytes),
            ("memory", self.memory_bytes),
        ):
            yield [label, "unknown" if nbytes is None else format_size(nbytes)]
        yield ["on the CPU", f"{listed(self.cpu_nodes)}, which no figure covers" if self.cpu_nodes else "nothing"]

    def __str__(self) -> str:
        instead = f", in place of the {self.stands_in_for}, which has no estimator" if self.stands_in_for else ""
        heading = f"One run on the {self.soc or 'NPU'}{instead}. These are QNN's estimates, and not measurements."
        return "\n".join([printable(heading), *columns(list(self._rows()))])


def with_parts(cost: Cost, parts: Sequence[PartCost]) -> Cost:
    """Return a cost with the sums of what the compiler reported for each part."""
    cost = dataclasses.replace(
        cost,
        read_bytes=sum(part.read_bytes for part in parts),
        written_bytes=sum(part.written_bytes for part in parts),
        spilled_bytes=sum(part.spilled_bytes for part in parts),
    )
    if len(times := [part.microseconds for part in parts if part.microseconds]) < len(parts):
        return cost
    seconds, lower, upper = (sum(each[position] for each in times) / 1e6 for position in range(3))
    left_out = sum(part.ops_without_cost for part in parts)
    return dataclasses.replace(cost, seconds=seconds, seconds_bounds=(lower, upper), ops_without_cost=left_out)
