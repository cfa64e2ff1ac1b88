"""The user's lines, ranked by their time, each with its source, the bytes that it moves and its fixes."""

import functools
import linecache
import re
from collections.abc import Iterator
from typing import Any

from . import advice, events, run_advice

_LIBRARY_NAMES = {"numpy": "numpy", "torch": "torch", "opencv": "OpenCV"}
_ALLOCATORS = {"native": "a C library", "backend": "the backend"}
_MOST_FRAME_STEPS = 100

Row = dict[str, Any]


def source_of(filename: str, lineno: int) -> str:
    try:
        return linecache.getline(filename, lineno).rstrip()
    except (ValueError, SyntaxError):
        return ""  # No file can have this name, or it is not Python's text.


def turns_in(report: Row) -> int:
    return int(report["totals"].get("turns", report["totals"]["runs"]))


def _is_set_up(kind: str, row: Row, source: str, turns: int) -> bool:
    """Return whether these arrays were made outside the loop, if there was one."""
    if kind == "native":
        return turns > 1 and row["count"] < turns
    is_once = row["count"] <= max(1, source.count("("))
    is_allocation = bool(re.search(advice.ALLOCATION, source))
    if turns <= 1:
        return is_once and is_allocation
    return not row.get("spans_runs") and (is_once or is_allocation)


def _copies(report: Row) -> Iterator[Row]:
    """Yield the tensors that were not used in place, with code in their fixes."""
    by_line: dict[events.Line, list[Row]] = {}
    for row in report["tensors"]:
        if row["route"] != events.REGISTERED:
            by_line.setdefault((row["filename"], row["lineno"]), []).append(row)
    for (filename, lineno), rows in by_line.items():
        fixes = run_advice.for_tensors(rows, functools.partial(source_of, filename), lineno)
        yield from (row | {"fix": fix or row["fix"]} for row, fix in zip(rows, fixes, strict=True))


def _causes(report: Row) -> Iterator[tuple[Row, str, str]]:
    """Yield each row that costs its line something, with its kind and a description."""
    for row in _copies(report):
        yield row, row["route"], f"{row['tensor']}: {row['route']} ({row['reason']})"
    for row in report.get("temporaries", ()):
        yield row, "temporary", f"new {_LIBRARY_NAMES[row['library']]} array"
    for row in report.get("assignments", ()):
        yield row, "assignment", f"copy into a {_LIBRARY_NAMES[row['library']]} array"
    for row in report.get("native_allocations", ()):
        yield row, "native", f"allocation by {_ALLOCATORS[row['library']]}"
    for row in report.get("repeated_registrations", ()):
        yield row | {"nbytes": 0, "fix": advice.REGISTERED_AGAIN}, "register", "registration of new memory"


def _advise(ranked: list[Row], graph_reads_ordinary: bool) -> None:
    """Give a fix to each cause that has none yet."""
    wanting = [line for line in ranked if any(not cause["fix"] for cause in line["causes"])]
    sources = {(line["filename"], line["lineno"]): line["source"] for line in wanting[:_MOST_FRAME_STEPS]}
    of_frames = advice.for_frames(sources, source_of)
    for line in wanting:
        source, lineno = line["source"], line["lineno"]
        for cause in (cause for cause in line["causes"] if not cause["fix"]):
            if cause["library"] != "backend" and (line["filename"], lineno) in of_frames:
                cause["fix"] = of_frames[line["filename"], lineno]
            elif cause["kind"] == "native":
                cause["fix"] = advice.for_native(cause["library"], source)
            elif cause["kind"] == "assignment":
                cause["fix"] = advice.for_assignment(cause["library"], source, lineno)
            else:
                cause["fix"] = advice.for_temporary(cause["library"], source, lineno, graph_reads_ordinary)


def rank(report: Row, times: list[Row] | None = None) -> list[Row]:
    """Group a report's rows, and the sampled times, by line. Most time comes first, and then most bytes."""
    turns = turns_in(report)
    lines: dict[events.Line, Row] = {}

    def line_of(row: Row) -> Row:
        filename, lineno = key = row["filename"], row["lineno"]
        if key not in lines:
            source = source_of(*key).strip()
            lines[key] = {"filename": filename, "lineno": lineno, "source": source, "seconds": 0.0}
            lines[key] |= {"in_loop": False, "causes": []}
        return lines[key]

    for row in times or ():
        line_of(row).update(row)
    for row, kind, what in _causes(report):
        line = line_of(row)
        is_set_up = "fix" not in row and _is_set_up(kind, row, line["source"], turns)
        # Importing or compiling allocates many times, and memray does not say when.
        is_set_up |= kind == "native" and line["seconds"] > 0 and not line["in_loop"]
        line["in_loop"] |= not is_set_up or turns <= 1
        cause = {"kind": kind, "what": what, "library": row.get("library", ""), "count": row["count"]}
        cause |= {"nbytes": row["nbytes"], "seconds": row.get("seconds", 0.0)}
        line["causes"].append(cause | {"fix": advice.SET_UP if is_set_up else row.get("fix", "")})

    for line in lines.values():
        line["causes"].sort(key=lambda cause: -cause["nbytes"])
        # A copy is timed exactly, and samples may have missed a short one.
        line["seconds"] = line["seconds"] or sum(cause["seconds"] for cause in line["causes"])
        line["nbytes"] = sum(cause["nbytes"] for cause in line["causes"])
        line["nbytes_per_run"] = line["nbytes"] / turns if turns else None
        line["seconds_per_run"] = line["seconds"] / turns if turns else None
    ranked = sorted(lines.values(), key=lambda line: (-line["seconds"], -line["nbytes"]))
    _advise(ranked, any(row["reason"] == events.ORDINARY for row in report["tensors"]))
    return ranked
