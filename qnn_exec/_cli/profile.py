"""`qnn-exec profile`: runs a script under the profiler."""

import argparse
import contextlib
import json
import linecache
import os
import runpy
import sys
import traceback
from typing import Any

import sharedmem as sm
from sharedmem._diagnostics import compare_reports, comparison_table, read_report, report_format_of

from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="also write the report to a .html, .json, .trace.json or .txt file",
    )
    parser.add_argument("--compare", metavar="BEFORE.json", help="also show what changed since this stored profile")
    parser.add_argument(
        "--no-libraries", action="store_true", help="do not track the arrays of numpy, torch and OpenCV"
    )
    parser.add_argument("--native", action="store_true", help="also track what C libraries allocate; needs memray")
    parser.add_argument("--qnn", action="store_true", help="include QNN's own profile events")
    parser.add_argument("--json", action="store_true", help="print JSON; the script's prints go to standard error")
    parser.add_argument("--top", type=common.positive, default=10, help="how many lines to list (default: 10)")
    parser.add_argument("script", help="the Python script to run")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def _run_script(script: str, arguments: list[str]) -> int:
    """Run the script as `python script` would, and return its exit status."""
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def _report_text(recorded: sm.Profile, before: dict[str, Any] | None, arguments: argparse.Namespace) -> str:
    if before is None:
        return recorded.to_json() if arguments.json else f"\n{recorded.table(arguments.top)}"
    report = json.loads(recorded.to_json())
    comparison = compare_reports(before, report)
    if arguments.json:
        return json.dumps(report | {"comparison": comparison}, indent=1)
    changes = comparison_table(comparison, arguments.top)
    return f"\n{recorded.table(arguments.top)}\n\nsince {arguments.compare}:\n{changes}"


def profile(arguments: argparse.Namespace) -> int:
    """Run an unchanged script, and report each line's time and the copies that it causes."""
    # Resolved and checked first: the script may change folder, and may take long.
    outputs = {os.path.abspath(path): report_format_of(path) for path in arguments.output}
    for needed in (arguments.script, *map(os.path.dirname, outputs)):
        os.stat(needed)
    before = read_report(arguments.compare) if arguments.compare else None
    # The report quotes the script as it was run.
    linecache.getlines(arguments.script)
    pid = os.getpid()
    with (
        contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout),
        sm.profile(qnn=arguments.qnn, libraries=not arguments.no_libraries, native=arguments.native) as recorded,
    ):
        status = _run_script(arguments.script, arguments.arguments)
    if os.getpid() == pid:
        print(_report_text(recorded, before, arguments))
        for path, report_format in outputs.items():
            recorded.save(path, report_format)
    return status
