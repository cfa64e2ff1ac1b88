"""A snapshot of a profile as a table, JSON, a Chrome trace or a page."""

import json
import os
import sys
from typing import Any, NamedTuple

from . import events, lines, table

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


class Snapshot(NamedTuple):
    """A profile at one moment. Every report is drawn from this alone."""

    summary: dict[str, Any]  # as stored in JSON
    timeline: list[tuple[events.Event, int]]  # each with its thread
    start_ns: int


def report_format_of(path: str | os.PathLike[str]) -> str:
    for suffix, name in _FORMATS_BY_SUFFIX.items():
        if os.fspath(path).lower().endswith(suffix):
            return name
    raise ValueError(
        f"cannot tell a report's format from {os.fspath(path)!r}: end it in .html, .json, .trace.json or .txt"
    )


def _trace_events(snapshot: Snapshot) -> list[dict[str, Any]]:
    pid, slices = os.getpid(), []
    # QNN gives durations without start times, so each of its events gets a track of its own.
    tracks: dict[str, int] = {}
    for event, thread in snapshot.timeline:
        details = {"bytes": event.nbytes, "line": table.place(event.filename, event.lineno)}
        details |= {field: getattr(event, field) for field in ("route", "reason", "count") if getattr(event, field)}
        slices.append(
            {
                "name": event.tensor or f"{event.kind} {event.name}".strip(),
                "cat": event.route or event.kind,
                "ts": (event.start_ns - snapshot.start_ns) / 1e3,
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


def _trace(snapshot: Snapshot) -> str:
    counters = [
        {
            "name": "shared memory",
            "ph": "C",
            "ts": sample["seconds"] * 1e6,
            "pid": os.getpid(),
            "args": {field: sample[field] for field in ("in_use_bytes", "reserved_bytes")},
        }
        for sample in snapshot.summary["memory"]
    ]
    about = {field: snapshot.summary[field] for field in ("format", "version", "backends", "unseen")}
    return json.dumps({"traceEvents": _trace_events(snapshot) + counters, "otherData": about})


def _excerpts(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Each file's worst lines and their neighbours."""
    numbers: dict[str, set[int]] = {}
    for line in report["lines"][:_MOST_EXCERPTS]:
        if line["source"]:
            around = range(max(1, line["lineno"] - _LINES_AROUND), line["lineno"] + _LINES_AROUND + 1)
            numbers.setdefault(line["filename"], set()).update(around)
    return [
        {"filename": filename, "lines": [[lineno, lines.source_of(filename, lineno)] for lineno in sorted(shown)]}
        for filename, shown in numbers.items()
    ]


def _page(snapshot: Snapshot) -> str:
    report = snapshot.summary
    extras = {"timeline": _trace_events(snapshot), "excerpts": _excerpts(report), "verdict": table.verdict(report)}
    # With no "<" in it, no name can end the script element. The page only ever sets text.
    data = json.dumps(report | extras).replace("<", "\\u003c")
    with open(os.path.join(os.path.dirname(__file__), "report.html"), encoding="utf-8") as template:
        return template.read().replace("PROFILE_DATA", data, 1)


def render(snapshot: Snapshot, format: str) -> str:
    if format == "table":
        return table.table(snapshot.summary, top=sys.maxsize) + "\n"
    if format == "json":
        return json.dumps(snapshot.summary, indent=1)
    if format == "trace":
        return _trace(snapshot)
    if format == "html":
        return _page(snapshot)
    raise ValueError(f"unknown report format {format!r}: choose table, json, trace or html")
