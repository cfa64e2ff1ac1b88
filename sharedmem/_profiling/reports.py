"""A profile's totals as a table, JSON, a Chrome trace or a page."""

import json
import os
from typing import Any

from . import events, libraries, lines, run_advice, table
from .events import Event
from .sampling import LineTimer
from .totals import Temporary, Totals
from .turns import count_turns

FORMAT, VERSION = "sharedmem-profile", 1
_FORMATS_BY_SUFFIX = {
    ".trace.json": "trace",
    ".trace": "trace",
    ".json": "json",
    ".html": "html",
    ".htm": "html",
    ".txt": "table",
}
_MOST_EXCERPTS = 200
_LINES_AROUND = 2
# A loop's first turns register its few buffers. Registration that goes on is seen in more gaps between runs than this.
_WARM_UP_GAPS, _LARGEST_RING = 2, 64


def report_format_of(path: str | os.PathLike[str]) -> str:
    for suffix, name in _FORMATS_BY_SUFFIX.items():
        if os.fspath(path).lower().endswith(suffix):
            return name
    raise ValueError(
        f"cannot tell a report's format from {os.fspath(path)!r}: end it in .html, .json, .trace.json or .txt"
    )


def _overall(totals: Totals, temporaries: list[Temporary], assignments: list[Temporary]) -> dict[str, Any]:
    total = totals.of
    return {
        "copied_bytes": total(events.COPIED).nbytes,
        "by_address_bytes": total(events.BY_ADDRESS).nbytes,
        "registered_bytes": total(events.REGISTERED).nbytes,
        "copy_seconds": total(events.COPIED).nanoseconds / 1e9,
        "runs": total("run").calls,
        "turns": count_turns(totals.run_sites.values()),
        "run_seconds": total("run").nanoseconds / 1e9,
        "between_runs_seconds": totals.between_runs_ns / 1e9,
        "registrations": total("register").count,
        "register_calls": total("register").calls,
        "deregistrations": total("deregister").count,
        "registration_seconds": (total("register").nanoseconds + total("deregister").nanoseconds) / 1e9,
        "allocations": total("allocate").calls,
        "allocated_bytes": total("allocate").nbytes,
        "temporary_bytes": sum(row.nbytes for row in temporaries),
        "assigned_bytes": sum(row.nbytes for row in assignments),
        "native_bytes": sum(total.nbytes for total in totals.native.values()),
    }


def _array_rows(totals: Totals, kind: int, rows: list[Temporary]) -> list[dict[str, Any]]:
    known = (totals.recurrences.get((kind, (row.filename, row.lineno))) for row in rows)
    return [row._asdict() | {"spans_runs": not seen or seen.gaps > 1} for row, seen in zip(rows, known, strict=True)]


def _repeated_registrations(totals: Totals) -> list[dict[str, Any]]:
    """Return the lines that were still registering in the later half of the runs, or did so for long."""
    return [
        {"filename": line[0], "lineno": line[1], "count": total.count, "seconds": total.nanoseconds / 1e9}
        for line, total in list(totals.registrations.items())
        if (seen := totals.recurrences.get(("register", line)))
        and seen.gaps > (_WARM_UP_GAPS if 2 * seen.last_run >= totals.of("run").calls else _LARGEST_RING)
    ]


def _advice(totals: Totals) -> list[dict[str, Any]]:
    alike: dict[tuple[str, str], list[str]] = {}
    for graph, tensor, reason in totals.advice:
        alike.setdefault((graph, reason), []).append(tensor)
    fixes = {(graph, reason): run_advice.for_reason(reason, graph, names) for (graph, reason), names in alike.items()}
    return [
        {"graph": graph, "tensor": tensor, "reason": reason, "fix": fixes[graph, reason]}
        for graph, tensor, reason in totals.advice
    ]


def _devices(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add up each graph's parts by where they run. A part's label is like "3 cpu: TopK"."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for part in parts:
        graph, device = key = part["graph"], part["part"].partition(":")[0].rpartition(" ")[2]
        row = found.setdefault(key, {"graph": graph, "device": device, "parts": 0, "seconds": 0.0})
        row["parts"] += 1
        row["seconds"] += part["seconds"]
    return list(found.values())


def _times(timer: LineTimer, turns: int) -> list[dict[str, Any]]:
    return [
        {"filename": filename, "lineno": lineno, "seconds": time.seconds, "in_loop": time.is_in_loop(turns)}
        for (filename, lineno), time in timer.times().items()
    ]


def summary(totals: Totals, timer: LineTimer) -> dict[str, Any]:
    """Return what the JSON format stores."""
    with events.capture._lock:
        temporaries, assignments = (
            totals.array_rows(totals.arrays[kind]) for kind in (events.ARRAY, events.ASSIGNMENT)
        )
        report: dict[str, Any] = {
            "format": FORMAT,
            "version": VERSION,
            "backends": list(totals.backends),
            "libraries": totals.has_watched_libraries,
            "native": totals.counts_native,
            "unseen": [
                *filter(None, [timer.problem]),
                *libraries.unseen(totals.has_watched_libraries, totals.counts_native),
            ],
            "totals": _overall(totals, temporaries, assignments),
            "tensors": [{**vars(row), "fix": row.fix} for row in totals.tensor_rows()],
            "temporaries": _array_rows(totals, events.ARRAY, temporaries),
            "assignments": _array_rows(totals, events.ASSIGNMENT, assignments),
            "native_allocations": [row._asdict() for row in totals.array_rows(totals.native)],
            "repeated_registrations": _repeated_registrations(totals),
            "advice": _advice(totals),
            "inside": [
                {"graph": graph, "what": what, "runs": sums.calls, "nbytes_per_run": sums.nbytes // sums.calls}
                | {"reason": reason, "fix": run_advice.for_reason(reason, graph)}
                for (graph, what, reason), sums in list(totals.inside.items())
            ],
            "parts": [
                {"graph": graph, "part": part, "runs": sums.calls, "seconds": sums.nanoseconds / 1e9}
                for (graph, part), sums in list(totals.parts.items())
            ],
            "qnn_events": [
                {"name": name, "runs": sums.calls, "value": sums.count, "seconds": sums.nanoseconds / 1e9}
                for name, sums in list(totals.backend_events.items())
            ],
            "memory": [
                {"seconds": (time - totals.start_ns) / 1e9, "in_use_bytes": in_use, "reserved_bytes": reserved}
                for time, in_use, reserved in totals.memory.in_order()
            ],
            "temporary_memory": [
                {"seconds": (time - totals.start_ns) / 1e9, "made_bytes": made}
                for time, made, _ in totals.temporary_memory.in_order()
            ],
            "regions": totals.regions,
        }
    times = _times(timer, report["totals"]["turns"])
    return report | {"devices": _devices(report["parts"]), "lines": lines.rank(report, times)}


def _trace_events(totals: Totals) -> list[dict[str, Any]]:
    with events.capture._lock:
        arrays = list(totals.array_timeline)
    timeline = totals.latest_events() + [
        (Event("temporary" if kind == events.ARRAY else "assignment", start, 0, nbytes, *line, library), thread)
        for kind, start, _, line, thread, (library, nbytes), _, _ in arrays
    ]
    pid, slices = os.getpid(), []
    # QNN gives durations without start times, so each of its events gets a track of its own.
    tracks: dict[str, int] = {}
    for event, thread in timeline:
        details = {"bytes": event.nbytes, "line": table.line_label(event.filename, event.lineno)}
        details |= {field: getattr(event, field) for field in ("route", "reason", "count") if getattr(event, field)}
        slices.append(
            {
                "name": event.tensor or f"{event.kind} {event.name}".strip(),
                "cat": event.route or event.kind,
                "ts": (event.start_ns - totals.start_ns) / 1e3,
                "pid": pid,
                "tid": tracks.setdefault(event.name, 2**30 + len(tracks)) if event.kind == "qnn" else thread,
                "args": details,
                **({"ph": "X", "dur": event.duration_ns / 1e3} if event.duration_ns else {"ph": "i", "s": "t"}),
            }
        )
    names = [
        {"name": "thread_name", "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}}
        for name, tid in tracks.items()
    ]
    return names + slices


def _trace(report: dict[str, Any], timeline: list[dict[str, Any]]) -> str:
    counters = [
        {
            "name": "shared memory",
            "ph": "C",
            "ts": sample["seconds"] * 1e6,
            "pid": os.getpid(),
            "args": {field: sample[field] for field in ("in_use_bytes", "reserved_bytes")},
        }
        for sample in report["memory"]
    ]
    about = {field: report[field] for field in ("format", "version", "backends", "unseen")}
    return json.dumps({"traceEvents": timeline + counters, "otherData": about})


def _excerpts(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each file's worst lines and their neighbours."""
    numbers: dict[str, set[int]] = {}
    for line in report["lines"][:_MOST_EXCERPTS]:
        if line["source"]:
            around = range(max(1, line["lineno"] - _LINES_AROUND), line["lineno"] + _LINES_AROUND + 1)
            numbers.setdefault(line["filename"], set()).update(around)
    return [
        {"filename": filename, "lines": [[lineno, lines.source_of(filename, lineno)] for lineno in sorted(shown)]}
        for filename, shown in numbers.items()
    ]


def _page(report: dict[str, Any], timeline: list[dict[str, Any]]) -> str:
    extras = {"timeline": timeline, "excerpts": _excerpts(report), "verdict": table.verdict(report)}
    # With no "<" in it, no name can end the script element. The page only ever sets text.
    data = json.dumps(report | extras).replace("<", "\\u003c")
    with open(os.path.join(os.path.dirname(__file__), "report.html"), encoding="utf-8") as template:
        return template.read().replace("PROFILE_DATA", data, 1)


def render(totals: Totals, timer: LineTimer, format: str, top: int) -> str:
    report = summary(totals, timer)
    if format == "table":
        return table.table(report, top)
    if format == "json":
        return json.dumps(report, indent=1)
    if format == "trace":
        return _trace(report, _trace_events(totals))
    if format == "html":
        return _page(report, _trace_events(totals))
    raise ValueError(f"unknown report format {format!r}: choose table, json, trace or html")
