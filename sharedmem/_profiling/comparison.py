"""What changed between a stored profile and a new one."""

import collections
import json
import math
import os
from typing import Any

from .._text import columns, format_seconds, format_size
from . import lines, reports
from .table import line_label, shortened

_TOTALS = {
    "temporary_bytes": "temporaries",
    "assigned_bytes": "assigned",
    "native_bytes": "native",
    "copied_bytes": "copied",
    "by_address_bytes": "by address",
    "run_seconds": "time in a run",
    "between_runs_seconds": "time between runs",
}
# The field of a report that says whether it watched for a total, or for a kind of cause.
_WATCHED_WITH = dict.fromkeys(("temporary_bytes", "assigned_bytes", "temporary", "assignment"), "libraries")
_WATCHED_WITH |= dict.fromkeys(("native_bytes", "native"), "native")


def read_report(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a profile that was saved as JSON, by this release or an earlier one."""
    name = os.fspath(path)
    with open(path, "rb") as file:
        text = file.read()
    try:
        report: dict[str, Any] = json.loads(text)
        version = report["version"] if report["format"] == reports.FORMAT else None
    except (ValueError, LookupError, TypeError, RecursionError):
        version = None
    if version is None:
        raise ValueError(f"{name} is not a profile's JSON: write one with `qnn-exec profile -o FILE.json`")
    if version != reports.VERSION:
        raise ValueError(f"{name} has profile format {version}, and this release reads {reports.VERSION}: upgrade")
    try:
        if "lines" not in report:
            # The files may have changed since, so their text today says nothing of these lines.
            report["lines"] = [line | {"source": ""} for line in lines.rank(report)]
        comparison_table(compare_reports(report, report), 0)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{name} is a damaged profile: {error!r}") from error
    return report


def _watched(what: str, *profiles: dict[str, Any]) -> bool:
    return what not in _WATCHED_WITH or all(report.get(_WATCHED_WITH[what]) for report in profiles)


def _total(report: dict[str, Any], field: str, per_run: bool) -> float | None:
    totals = report["totals"]
    if field not in totals or not _watched(field, report):
        return None
    # There is one gap fewer than there are turns.
    times = lines.turns_in(report) - (field == "between_runs_seconds") if per_run or "seconds" in field else 1
    return float(totals[field] / times) if times > 0 else None


def _by_line(report: dict[str, Any], both: tuple[dict[str, Any], ...], per_run: bool) -> dict[Any, dict[str, Any]]:
    """Sum the bytes of each line. A line is known by its text, which outlasts a change of its number or its file."""
    by_text = all("libraries" in each for each in both)
    found: dict[Any, dict[str, Any]] = {}
    for line in report["lines"]:
        nbytes = sum(cause["nbytes"] for cause in line["causes"] if _watched(cause["kind"], *both))
        key = (by_text and line["source"]) or (os.path.basename(line["filename"]), line["lineno"])
        entry = found.setdefault(key, {name: line[name] for name in ("filename", "lineno", "source")} | {"nbytes": 0})
        entry["nbytes"] += nbytes / lines.turns_in(report) if per_run else nbytes
    return found


def compare_reports(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Return the totals and the changed lines, per run if both saw runs. Lines count only what both watched."""
    both = (before, after)
    per_run = all(report["totals"]["runs"] for report in both)
    changes: dict[Any, dict[str, Any]] = collections.defaultdict(lambda: {"before": 0.0, "after": 0.0})
    for when, report in zip(("before", "after"), both, strict=True):
        for key, entry in _by_line(report, both, per_run).items():
            changes[key].update({when: float(entry.pop("nbytes"))}, **entry)
    changed = [line for line in changes.values() if not math.isclose(line["before"], line["after"])]
    return {
        "per_run": per_run,
        "totals": {
            field: {"before": _total(before, field, per_run), "after": _total(after, field, per_run)}
            for field in _TOTALS
            if field != "native_bytes" or any(report.get("native") for report in both)
        },
        "lines": sorted(changed, key=lambda line: -abs(line["after"] - line["before"])),
    }


def _figure(field: str, value: float | None) -> str:
    if value is None:
        return "not watched" if "bytes" in field else "-"
    return format_size(value) if "bytes" in field else format_seconds(value)


def _change(line: dict[str, Any]) -> str:
    if not line["after"] or not line["before"]:
        return "added" if line["after"] else "removed"
    return "more" if line["after"] > line["before"] else "less"


def comparison_table(comparison: dict[str, Any], top: int) -> str:
    totals = [
        [_TOTALS[field], _figure(field, values["before"]), _figure(field, values["after"])]
        for field, values in comparison["totals"].items()
    ]
    rows = [
        [
            _change(line),
            format_size(line["before"]),
            format_size(line["after"]),
            line_label(line["filename"], line["lineno"]),
            shortened(line["source"]),
        ]
        for line in comparison["lines"]
    ]
    text = [*columns([["per run" if comparison["per_run"] else "in all", "before", "after"], *totals]), ""]
    text += columns([["", "before", "after", "line", ""], *rows[:top]]) if rows else ["no line changed"]
    if len(rows) > top:
        text.append(f"and {len(rows) - top} more")
    return "\n".join(text)
