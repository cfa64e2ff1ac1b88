"""How far a result is from its reference, row by row."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharedmem._text import columns, printable

from .._log import listed
from .._model.specs import TensorSpec, is_float, is_number

# Shares of a row's largest value. Half precision keeps 3 digits and a deep model loses one; 8 bits keep 2.
FLOAT_TOLERANCE, QUANTIZED_TOLERANCE = 0.03, 0.1
# Below this, half precision's own steps are as large as the values.
_SMALLEST_SCALE = 1e-3
# A sigmoid's steepest slope. A probability may be off by what the tolerance, as an error of its logit, can make.
_SMALLEST_PROBABILITY = 0.25
CPU_PROVIDER = "onnxruntime's CPU provider"
_ROWS_SHOWN = 8
# Deep models drift: a few elements may be this many times the tolerance off, where the whole is well within it.
_WORST_DRIFT = 10


@dataclasses.dataclass(frozen=True)
class OutputReport:
    """How far one output is from the reference, for each row of the batch.

    Attributes:
        name: The output's name.
        differences: Each row's largest difference.
        errors: Each row's largest difference over its largest value. For what must be exact, such as indices, the
            share of its elements that differ.
        tolerance: The error that is allowed, which is 0 for what must be exact.
    """

    name: str
    differences: tuple[float, ...]
    errors: tuple[float, ...]
    tolerance: float

    @property
    def ok(self) -> bool:
        """Whether every row is within the tolerance."""
        return all(error <= self.tolerance for error in self.errors)

    def _rows(self) -> Iterator[list[str]]:
        worst = sorted(range(len(self.errors)), key=lambda row: -self.errors[row])[:_ROWS_SHOWN]
        for row in sorted(worst):
            verdict = "ok" if self.errors[row] <= self.tolerance else "MISMATCH"
            figures = f"{self.differences[row]:.3g}", f"{self.errors[row]:.2%}", f"{self.tolerance:.2%}"
            yield [self.name, f"row {row}", *figures, verdict]
        if hidden := len(self.errors) - len(worst):
            yield [self.name, f"{hidden} more", "", "no worse", "", ""]


@dataclasses.dataclass(frozen=True)
class VerifyReport:
    """What `verify` found. It is true if every output agrees, and prints as a table.

    Attributes:
        model: The model's file name.
        backend: The backend and the SoC that it ran on.
        outputs: Each output's report, by name.
        cpu_nodes: The nodes that ran on the CPU.
        node: The node to blame for a mismatch, if one is wrong when run alone on the reference's inputs.
        op: That node's op type.
        hint: The cause of a mismatch, such as an overflow or drift.
        made_up: The inputs that were not given, and were made up.
        reference: What the outputs were compared with.
    """

    model: str
    backend: str
    outputs: dict[str, OutputReport]
    cpu_nodes: tuple[str, ...]
    node: str | None = None
    op: str | None = None
    hint: str = ""
    made_up: tuple[str, ...] = ()
    reference: str = CPU_PROVIDER

    @property
    def ok(self) -> bool:
        """Whether every output agrees."""
        return all(output.ok for output in self.outputs.values())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        heading = ["output", "", "difference", "error", "tolerance", ""]
        lines = [f"{self.model} on {self.backend}, against {self.reference}"]
        lines += columns([heading, *(row for output in self.outputs.values() for row in output._rows())])
        if self.cpu_nodes:
            lines.append(f"These nodes ran on the CPU, and need cpu_fallback=True: {listed(self.cpu_nodes)}")
        if self.made_up:
            lines.append(f"These inputs were made up, and real ones may show more: {listed(self.made_up)}")
        lines.append("Every output agrees." if self.ok else "The outputs do not agree.")
        if self.node is not None:
            lines.append(f"The first node that diverges is {self.node!r} ({self.op}). {self.hint}")
        elif self.hint:
            lines.append(self.hint)
        return "\n".join(printable(line.rstrip()) for line in lines)


def _is_same(ours: Any, theirs: Any) -> bool:
    return bool(np.array_equal(np.asarray(ours, object), np.asarray(theirs, object)))


def _by_rows(array: NDArray[Any], batch: int | None) -> NDArray[np.float64]:
    has_rows = array.size and (array.ndim > 1 or array.shape == (batch,))
    return array.astype(np.float64).reshape(len(array) if has_rows else 1, array.size // len(array) if has_rows else -1)


def compare(name: str, ours: Any, theirs: Any, tolerance: float, batch: int | None, is_stored: bool) -> OutputReport:
    """Compare an output with its reference. With `is_stored`, integers are quantized reals and need not be exact."""
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        items = [compare(name, *pair, tolerance, None, False) for pair in zip(ours, theirs, strict=True)]
        differences, errors = (tuple(max(getattr(item, key)) for item in items) for key in ("differences", "errors"))
        return OutputReport(name, differences, errors, min((item.tolerance for item in items), default=0))
    if not all(isinstance(value, np.ndarray) and is_number(value.dtype) for value in (ours, theirs)):
        error = float(not _is_same(ours, theirs))
        return OutputReport(name, (error,), (error,), 0)
    if ours.shape != theirs.shape:
        return OutputReport(name, (np.inf,), (np.inf,), tolerance)

    found, wanted = _by_rows(ours, batch), _by_rows(theirs, batch)
    with np.errstate(invalid="ignore"):
        is_equal = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
        difference = np.nan_to_num(np.where(is_equal, 0, np.abs(found - wanted)), nan=np.inf, posinf=np.inf)
    largest = difference.max(axis=1, initial=0)
    if not is_float(theirs.dtype) and not is_stored:
        shares = _by_rows(ours != theirs, batch).sum(axis=1) / max(wanted.shape[1], 1)
        return OutputReport(name, tuple(largest.tolist()), tuple(shares.tolist()), 0)
    sizes = np.abs(np.where(np.isfinite(wanted), wanted, 0))
    # A row that happens to lie near zero is judged by the size of a typical row.
    peaks = sizes.max(axis=1, initial=0)
    scales = np.maximum(peaks, max(float(np.median(peaks)), _SMALLEST_SCALE))
    return OutputReport(name, tuple(largest.tolist()), tuple((largest / scales).tolist()), tolerance)


def as_probabilities(report: OutputReport) -> OutputReport:
    """Judge small probabilities by their differences, since a sigmoid's tail makes a large share of any rounding."""
    errors = np.minimum(report.errors, np.divide(report.differences, _SMALLEST_PROBABILITY))
    return dataclasses.replace(report, errors=tuple(errors.tolist())) if report.tolerance else report


def allowing_drift(report: OutputReport, ours: Any, theirs: Any) -> OutputReport:
    """Widen a failed report's tolerance if each row is right on the whole, by the root mean square of its errors."""
    if report.ok or not report.tolerance or not isinstance(theirs, np.ndarray) or not np.isfinite(report.errors).all():
        return report
    found, wanted = (
        np.nan_to_num(side.astype(np.float64), posinf=0, neginf=0).reshape(len(report.errors), -1)
        for side in (ours, theirs)
    )
    is_close = np.linalg.norm(found - wanted, axis=1) <= report.tolerance * np.linalg.norm(wanted, axis=1)
    passes = is_close | (np.array(report.errors) <= report.tolerance)
    return dataclasses.replace(report, tolerance=_WORST_DRIFT * report.tolerance) if passes.all() else report


def tolerance_for(is_quantized: bool, chosen: float | None = None) -> float:
    return (QUANTIZED_TOLERANCE if is_quantized else FLOAT_TOLERANCE) if chosen is None else chosen


def batch_of(feed: Mapping[str, Any]) -> int | None:
    return next((len(value) for value in feed.values() if getattr(value, "ndim", 0) > 1), None)


def as_reals(ours: Mapping[str, Any], specs: Mapping[str, TensorSpec], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Dequantize the outputs that the reference has as real numbers."""
    quantized = (name for name in theirs if specs[name].quantization and is_float(theirs[name].dtype))
    return {**ours, **{name: specs[name].dequantize(ours[name]) for name in quantized}}
