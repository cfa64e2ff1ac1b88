"""A profile as a table, JSON, a Chrome trace or a page."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from .._text import columns, format_seconds, format_size
from . import events

FORMAT, VERSION = "sharedmem-profile", 1
_FORMATS_BY_SUFFIX = {
    ".trace.json": "trace",
    ".trace": "trace",
    ".json": "json",
    ".html": "html",
    ".htm": "html",
    ".txt": "table",
}


class Snapshot(NamedTuple):
    """A profile at one moment. Every report is drawn from this alone."""

    summary: dict[str, Any]  # as stored in JSON
    timeline: list[tuple[events.Event, int]]  # each with its thread
    start_ns: int


def format_of(path: str | os.PathLike[str]) -> str:
    for suffix, name in _FORMATS_BY_SUFFIX.items():
        if os.fspath(path).lower().endswith(suffix):
            return name
    raise ValueError(
        f"cannot tell a report's format from {os.fspath(path)!r}: end it in .html, .json, .trace.json or .txt"
    )


def _place(filename: str, lineno: int) -> str:
    here = os.path.join(os.getcwd(), "")
    return f"{filename.removeprefix(here)}:{lineno}"


def table(report: dict[str, Any], top: int) -> str:
    totals = report["totals"]
    lines = [f"on {backend}" for backend in report["backends"]]
    lines += columns(
        [
            [
                "copied",
                format_size(totals["copied_bytes"]),
                f"by this library, measured: {format_seconds(totals['copy_seconds'])}",
            ],
            ["by address", format_size(totals["by_address_bytes"]), "not copied here; a device would copy these"],
            ["registered", format_size(totals["registered_bytes"]), "read and written in place"],
            ["runs", str(totals["runs"]), format_seconds(totals["run_seconds"])],
            ["registrations", str(totals["registrations"]), format_seconds(totals["registration_seconds"])],
            ["allocations", str(totals["allocations"]), format_size(totals["allocated_bytes"])],
        ]
    )
    copies = [row for row in report["tensors"] if row["route"] != events.REGISTERED]
    cells = [
        [
            format_size(row["nbytes"]),
            str(row["count"]),
            format_seconds(row["seconds"]) if row["route"] == events.COPIED else "-",
            *(row[field] for field in ("tensor", "route", "reason")),
            _place(row["filename"], row["lineno"]),
        ]
        for row in copies[:top]
    ]
    heading, *rendered = columns([["bytes", "times", "time", "tensor", "route", "reason", "line"], *cells])
    lines += ["", heading if copies else "no copies"]
    for text, row in zip(rendered, copies, strict=False):
        lines += [text, f"    fix: {row['fix']}"]
    if len(copies) > top:
        lines.append(f"and {len(copies) - top} more")
    if report["qnn_events"]:
        cells = [
            [e["name"], format_seconds(e["seconds"]) if e["seconds"] else str(e["value"])] for e in report["qnn_events"]
        ]
        lines += ["", *columns([["QNN's own events", "total"], *cells])]
    return "\n".join(lines)


def _trace_events(profile: Snapshot) -> list[dict[str, Any]]:
    pid, slices = os.getpid(), []
    # QNN gives durations without start times, so each of its events gets a track of its own.
    tracks: dict[str, int] = {}
    for event, thread in profile.timeline:
        details = {"bytes": event.nbytes, "line": _place(event.filename, event.lineno)}
        details |= {field: getattr(event, field) for field in ("route", "reason", "count") if getattr(event, field)}
        slices.append(
            {
                "name": event.tensor or f"{event.kind} {event.name}".strip(),
                "cat": event.route or event.kind,
                "ts": (event.start_ns - profile.start_ns) / 1e3,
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


def render(profile: Snapshot, format: str) -> str:
    report = profile.summary
    if format == "table":
        return table(report, top=len(report["tensors"])) + "\n"
    if format == "json":
        return json.dumps(report, indent=1)
    if format == "trace":
        counters = [
            {"name": "shared memory", "ph": "C", "ts": sample.pop("seconds") * 1e6, "pid": os.getpid(), "args": sample}
            for sample in report["memory"]
        ]
        about = {field: report[field] for field in ("format", "version", "backends")}
        return json.dumps({"traceEvents": _trace_events(profile) + counters, "otherData": about})
    if format == "html":
        # With no "<" in it, no name can end the script element. The page only ever sets text.
        data = json.dumps({**report, "timeline": _trace_events(profile)}).replace("<", "\\u003c")
        return Path(__file__).with_name("report.html").read_text("utf-8").replace("PROFILE_DATA", data, 1)
    raise ValueError(f"unknown report format {format!r}: choose table, json, trace or html")
