"""A report as text for a terminal."""

import os
from typing import Any

from .._text import columns, format_seconds, format_size, printable

_LONGEST_SOURCE = 80
_MOST_LINES_OUTSIDE = 5


def line_label(filename: str, lineno: int) -> str:
    short = filename.removeprefix(os.path.join(os.getcwd(), ""))
    return f"{short}:{lineno}" if lineno else short


def shortened(source: str) -> str:
    return source if len(source) <= _LONGEST_SOURCE else source[: _LONGEST_SOURCE - 3] + "..."


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _totals(report: dict[str, Any]) -> list[str]:
    totals = report["totals"]
    times = f"{format_seconds(totals['run_seconds'])} in them"
    if totals["runs"] > 1:
        times += f", {format_seconds(totals['between_runs_seconds'])} between them"
    if totals["turns"] != totals["runs"]:
        times += f", in {_counted(totals['turns'], 'turn')} of the loop"
    libraries = [
        ["temporaries", format_size(totals["temporary_bytes"]), "new arrays of numpy, torch and OpenCV"],
        ["assigned", format_size(totals["assigned_bytes"]), "copied into existing arrays by numpy and torch"],
    ]
    copy_time = format_seconds(totals["copy_seconds"])
    return columns(
        [
            *(libraries if report["libraries"] else ()),
            *(
                [["native", format_size(totals["native_bytes"]), "allocated by C libraries"]]
                if report["native"]
                else ()
            ),
            ["copied", format_size(totals["copied_bytes"]), f"by this library, measured: {copy_time}"],
            ["by address", format_size(totals["by_address_bytes"]), "not copied here; a device would copy these"],
            ["registered", format_size(totals["registered_bytes"]), "read and written in place"],
            ["runs", str(totals["runs"]), times],
            ["registrations", str(totals["registrations"]), format_seconds(totals["registration_seconds"])],
            ["allocations", str(totals["allocations"]), format_size(totals["allocated_bytes"])],
        ]
    )


def verdict(report: dict[str, Any]) -> str:
    """Return a sentence on the graph's copies, apart from those that the lines show."""
    runs = report["totals"]["runs"]
    if not runs:
        return "no run of a graph was seen, so nothing is known of its inputs and outputs"
    copies = [f"{format_size(row['nbytes_per_run'])} {row['what']}" for row in report["inside"] if row["reason"]]
    inside = f"inside the NPU a run has {' and '.join(copies)}" if copies else ""
    again = sum(row["count"] for row in report["repeated_registrations"])
    registering = f"the loop keeps registering new memory, {_counted(again, 'time')} so far" if again else ""
    costs = ", and ".join(filter(None, (registering, inside)))
    if report["totals"]["copied_bytes"] or report["totals"]["by_address_bytes"]:
        return costs
    if costs or any(line["causes"] for line in report["lines"]):
        return f"the graph read and wrote its tensors in place in {_counted(runs, 'run')}{costs and f', but {costs}'}"
    return f"no copies of the graph's inputs and outputs in {_counted(runs, 'run')}"


def _label(line: dict[str, Any]) -> list[str]:
    return [line_label(line["filename"], line["lineno"]), shortened(line["source"])]


def _cost(seconds: float, nbytes: float) -> list[str]:
    return [format_seconds(seconds) if seconds else "-", format_size(nbytes) if nbytes else "-"]


def _fix(fix: str) -> list[str]:
    sentence, *code = map(printable, fix.split("\n"))
    return [f"    fix: {sentence}", *(f"      {piece}" for piece in code)]


def _lines(report: dict[str, Any], top: int) -> list[str]:
    lines, totals = [line for line in report["lines"] if line["in_loop"]], report["totals"]
    shown, unit = lines[:top], "per run" if totals["turns"] == totals["runs"] else "per turn"
    if totals["turns"]:
        headings = [f"time {unit}", f"bytes {unit}"]
        cells = [[*_cost(line["seconds_per_run"], line["nbytes_per_run"]), *_label(line)] for line in shown]
    else:
        headings = ["time", "bytes"]
        cells = [[*_cost(line["seconds"], line["nbytes"]), *_label(line)] for line in shown]
    heading, *rendered = columns([[*headings, "line", ""], *cells])
    text = [heading] if shown else []
    first_given: dict[str, dict[str, Any]] = {}
    for row, line in zip(rendered, shown, strict=True):
        text.append(row)
        by_fix: dict[str, list[dict[str, Any]]] = {}
        for cause in line["causes"][:top]:
            by_fix.setdefault(cause["fix"], []).append(cause)
        for fix, causes in by_fix.items():
            first = first_given.setdefault(fix, line) if "\n" in fix else line
            text += [*map(_cause, causes), *_fix(fix if first is line else f"as for {_label(first)[0]}")]
        if len(line["causes"]) > top:
            text.append(f"    and {len(line['causes']) - top} more")
    if len(lines) > top:
        text.append(f"and {_counted(len(lines) - top, 'more line')}")
    return text


def _lines_outside(report: dict[str, Any], top: int) -> list[str]:
    """Importing and compiling take longer than a short loop, and would crowd out its lines."""
    lines = [line for line in report["lines"] if not line["in_loop"]][: min(top, _MOST_LINES_OUTSIDE)]
    cells = [[*_cost(line["seconds"], line["nbytes"]), *_label(line)] for line in lines]
    return _section(["time", "bytes", "outside the loop, or only once", ""], cells)


def _cause(cause: dict[str, Any]) -> str:
    time = f" in {format_seconds(cause['seconds'])}" if cause["seconds"] else ""
    return f"    {printable(cause['what'])}, {_counted(cause['count'], 'time')}, {format_size(cause['nbytes'])}{time}"


def _advice(report: dict[str, Any]) -> list[str]:
    by_fix: dict[tuple[str, str], dict[str, None]] = {}
    for row in report["advice"]:
        by_fix.setdefault((row["reason"], row["fix"]), {})[row["tensor"]] = None
    text = []
    for (reason, fix), tensors in by_fix.items():
        text += [printable(f"{', '.join(tensors)}: {reason}"), *_fix(fix)]
    return text


def _inside(report: dict[str, Any]) -> list[str]:
    rows = report["inside"]
    cells = [[row["graph"], format_size(row["nbytes_per_run"]), row["what"]] for row in rows]
    heading, *rendered = columns([["graph", "per run", "inside the NPU, by its compiler's estimate"], *cells])
    text = [heading] if rows else []
    for line, row in zip(rendered, rows, strict=True):
        text += [line, *_fix(row["fix"])] if row["fix"] else [line]
    return text


def _section(headings: list[str], rows: list[list[str]]) -> list[str]:
    return columns([headings, *rows]) if rows else []


def _parts(report: dict[str, Any], top: int) -> list[str]:
    """Return each device's total, and then the parts in their order, or the slowest if they are too many."""
    parts = report["parts"]
    shown = parts if len(parts) <= top else sorted(parts, key=lambda row: -row["seconds"])[:top]
    rows = [
        [row["graph"], f"{row['device']} in all: {_counted(row['parts'], 'part')}", "", format_seconds(row["seconds"])]
        for row in report["devices"]
    ]
    rows += [[row["graph"], row["part"], str(row["runs"]), format_seconds(row["seconds"])] for row in shown]
    others = [f"and {_counted(len(parts) - top, 'faster part')}"] if len(parts) > top else []
    return [*_section(["graph", "what runs where", "runs", "time"], rows), *others]


def table(report: dict[str, Any], top: int) -> str:
    backend_events = [
        [row["name"], format_seconds(row["seconds"]) if row["seconds"] else str(row["value"])]
        for row in report["qnn_events"]
    ]
    sections = [
        [*(f"on {backend}" for backend in report["backends"]), *_totals(report)],
        _lines(report, top),
        _lines_outside(report, top),
        _inside(report),
        [text] if (text := verdict(report)) else [],
        _advice(report),
        _parts(report, top),
        _section(["QNN's own events", "total"], backend_events),
        [f"not watched: {printable(what)}" for what in report["unseen"]],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)
