"""The results as a Markdown table, JSON and a chart, and as the figures in the manual."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import statistics
from pathlib import Path

import sharedmem as sm
from sharedmem._text import format_size

from .harness import Row

HEADING = "| Work | Ours | Peer | Peer's | Ratio (quartiles) | Target |\n| --- | --- | --- | --- | --- | --- |"
_ROW_IN_A_PAGE = re.compile(r"(?m)^\| (?P<work>[^|]+) \| \d[^|]+ \| (?P<peer>[^|]+) \| [^|]+ \| \S+ \(\S+ to \S+\) \|$")


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in ("numpy", "torch", "pyarrow", "onnxruntime-qnn")
    )
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, Linux {platform.release()}, "
        f"provider {sm.stats().provider}, Python {platform.python_version()}, {versions}"
    )


def _figure(samples: list[float], unit: str) -> str:
    median = statistics.median(samples)
    if unit == "B":
        return format_size(median)
    scale, name = next((s for s in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if median >= s[0]), (1e-9, "ns"))
    return f"{median / scale:.3g} {name}"


def _line_without_target(row: Row) -> str:
    low, median, high = row.ratios
    cells = (
        row.work,
        _figure(row.ours, row.unit),
        row.peer,
        _figure(row.theirs, row.unit),
        f"{median:.3g} ({low:.3g} to {high:.3g})",
    )
    return f"| {' | '.join(cells)} |"


def line(row: Row) -> str:
    target = "" if row.is_met is None else f"{row.target:g}: {'met' if row.is_met else '**missed**'}"
    return f"{_line_without_target(row)} {target} |"


def update_page(page: Path, rows: list[Row]) -> list[str]:
    """Put the new figures into the page's tables, and return the work of each of its rows that was not measured."""
    missed = []

    def updated(old: re.Match[str]) -> str:
        same_work = [row for row in rows if row.work == old["work"]]
        # Where the peer is the fastest of several, it may be another one this time.
        found = same_work if len(same_work) == 1 else [row for row in same_work if row.peer == old["peer"]]
        if not found:
            missed.append(old["work"])
        return _line_without_target(found[0]) if found else old[0]

    text = _ROW_IN_A_PAGE.sub(updated, page.read_text("utf-8"))
    if not missed:
        text = re.sub(r"(?m)^Measured on: .*", lambda _: f"Measured on: {machine()}.", text)
    page.write_text(text, "utf-8")
    return missed


def _chart(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.ratios[0] > 0]
    figure = Figure(figsize=(11, 1 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for position, row in enumerate(rows):
        low, median, high = row.ratios
        colour = {True: "tab:green", False: "tab:red", None: "tab:gray"}[row.is_met]
        axes.errorbar(median, position, xerr=[[median - low], [high - median]], fmt="o", color=colour)
        if row.target:
            axes.plot(row.target, position, "k|", markersize=12)
    axes.set_yticks(range(len(rows)), [f"{row.work} / {row.peer}" for row in rows], fontsize=8)
    axes.set(xscale="log", xlabel="ours / peer: lower is better, and | is the target", ylim=(len(rows), -1))
    axes.axvline(1, color="lightgray", zorder=0)
    axes.grid(axis="y", alpha=0.3)
    figure.savefig(path)


def save(rows: list[Row], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.md").write_text("\n".join([HEADING, *map(line, rows), "", machine(), ""]), "utf-8")
    results = [{**dataclasses.asdict(row), "ratio_quartiles": row.ratios, "met": row.is_met} for row in rows]
    (folder / "results.json").write_text(json.dumps({"version": 1, "machine": machine(), "results": results}))
    _chart(rows, folder / "results.png")
