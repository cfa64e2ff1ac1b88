"""The user's lines, ranked by the bytes that they move, each with its source and its fixes."""

import linecache
import re
from typing import Any

from . import events

LIBRARY_NAMES = {"numpy": "numpy", "torch": "torch", "opencv": "OpenCV"}

_CONVERT = "cast, scale and transpose in one pass with sm.convert(source, out, scale, bias), into a shared array"
# The first pattern that the line's text matches gives the fix. It is a guess from the text, and changes no figure.
_FIXES_BY_TEXT = (
    (r"astype|\.(float|half|to|type)\(|contiguous|blobFromImage|(/|/=)\s*255|\b(mean|std)\b(?!\()", _CONVERT),
    (r"\.(copy|clone)\(|deepcopy", "use the array itself or a view of it, if nothing writes to it meanwhile"),
    (r"\b(stack|cat|concatenate|pad)\(", "allocate the whole once with sm.empty, and produce each piece in its slice"),
    (r"\b(empty|zeros|ones|full)(_like)?\(", "allocate it once, outside the loop, with sm.empty or sm.zeros"),
)
_FIXES_BY_LIBRARY = {
    "numpy": "write into a reused array with out=; if the graph reads it, make it under sm.numpy_allocator()",
    "torch": "use out= or an in-place op; if the graph reads it, make it under sm.torch_allocator()",
    "opencv": "pass dst= an array from sm.empty",
}
_SET_UP_FIX = "none is needed for the loop, since this was made only once"
_ASSIGNMENT_FIX = "produce the values in the target itself, with out=, dst= or sm.convert"


def source_of(filename: str, lineno: int) -> str:
    try:
        return linecache.getline(filename, lineno).rstrip()
    except (ValueError, SyntaxError):
        return ""  # No file can have this name, or it is not Python's text.


def _fix_for_temporary(library: str, source: str) -> str:
    fixes = (fix for pattern, fix in _FIXES_BY_TEXT if re.search(pattern, source))
    if library == "opencv" and "blobFromImage" not in source:
        return _FIXES_BY_LIBRARY[library]
    return next(fixes, _FIXES_BY_LIBRARY[library])


def rank(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Group a report's `tensors`, `temporaries` and `assignments` by line, most bytes first."""
    runs = report["totals"]["runs"]
    lines: dict[tuple[str, int], dict[str, Any]] = {}

    def line_of(row: dict[str, Any]) -> dict[str, Any]:
        filename, lineno = key = row["filename"], row["lineno"]
        if key not in lines:
            lines[key] = {"filename": filename, "lineno": lineno, "source": source_of(*key).strip(), "causes": []}
        return lines[key]

    def add(row: dict[str, Any], kind: str, what: str, fix: str) -> None:
        cause = {"kind": kind, "what": what, "count": row["count"], "nbytes": row["nbytes"], "fix": fix}
        line_of(row)["causes"].append(cause | {"seconds": row.get("seconds", 0.0)})

    for row in report["tensors"]:
        if row["route"] != events.REGISTERED:
            add(row, row["route"], f"{row['tensor']}: {row['route']} ({row['reason']})", row["fix"])
    for row in report.get("temporaries", ()):
        is_set_up = row["count"] == 1 < runs
        fix = _SET_UP_FIX if is_set_up else _fix_for_temporary(row["library"], line_of(row)["source"])
        add(row, "temporary", f"new {LIBRARY_NAMES[row['library']]} array", fix)
    for row in report.get("assignments", ()):
        add(row, "assignment", f"copy into a {LIBRARY_NAMES[row['library']]} array", _ASSIGNMENT_FIX)

    for line in lines.values():
        line["causes"].sort(key=lambda cause: -cause["nbytes"])
        line["nbytes"] = sum(cause["nbytes"] for cause in line["causes"])
        line["nbytes_per_run"] = line["nbytes"] / runs if runs else None
    return sorted(lines.values(), key=lambda line: -line["nbytes"])
