"""`python -m bench [GROUP ...]`: ours beside each peer, interleaved in one run."""

import argparse
import compileall
from pathlib import Path

from . import (
    conversion,
    copies,
    decoding,
    estimates,
    frames,
    growth,
    harness,
    memory,
    processes,
    profiling,
    report,
    runs,
    torch_allocator,
)

PROJECT = Path(__file__).parent.parent
PAGES = ("README.md", "docs/internals/performance.md")
GROUPS = {
    "allocation": memory.allocation,
    "pages": memory.pages,
    "dlpack": memory.dlpack,
    "numpy": memory.numpy_allocator,
    "torch": torch_allocator.torch_allocator,
    "scale": memory.scale,
    "trace": memory.trace,
    "growth": growth.growth,
    "runs": runs.runs,
    "profiling": profiling.profiling,
    "split": runs.split_runs,
    "decoding": decoding.decoding,
    "load": processes.load,
    "handover": processes.handover,
    "import": processes.importing,
    "copies": copies.copies,
    "conversion": conversion.conversion,
    "estimates": estimates.estimates,
    "frames": frames.frames,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"some of {', '.join(GROUPS)} (default: all)")
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="folder for the table, JSON and chart")
    purpose = parser.add_mutually_exclusive_group()
    purpose.add_argument("--quick", action="store_true", help="few rounds: shows that it runs, not how fast")
    purpose.add_argument("--update-docs", action="store_true", help=f"put the figures into {' and '.join(PAGES)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"unknown groups {sorted(unknown)}")
    harness.QUICK = arguments.quick
    # An installed package has its bytecode, as the peers do. A checkout may not.
    for package in ("sharedmem", "qnn_exec"):
        compileall.compile_dir(PROJECT / package, quiet=1)
    rows = []
    print(report.HEADING)
    for name in arguments.groups or GROUPS:
        for row in GROUPS[name]():
            print(report.line(row), flush=True)
            rows.append(row)
    report.save(rows, arguments.output)
    print(f"\n{report.machine()}\nwritten to {arguments.output}")
    if arguments.update_docs:
        for page in PAGES:
            for work in report.update_page(PROJECT / page, rows):
                print(f"{page} keeps its old figures for: {work}")


if __name__ == "__main__":
    main()
