"""The `qnn-exec` command. Each module here adds its own arguments and runs its own command."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from sharedmem import __version__
from sharedmem._text import printable

from . import compare, demo, doctor, models, profile, run, verify


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="qnn-exec", description="Run QNN graphs on shared memory, and find the copies that remain.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("-v", "--verbose", action="store_true", help="show QNN's log, and tracebacks")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, add_arguments, command in (
        ("demo", demo.add_arguments, demo.demo),
        ("doctor", doctor.add_arguments, doctor.doctor),
        ("inspect", models.add_inspect_arguments, models.inspect),
        ("compile", models.add_compile_arguments, models.compile),
        ("estimate", models.add_estimate_arguments, models.estimate),
        ("run", run.add_arguments, run.run),
        ("verify", verify.add_arguments, verify.verify),
        ("compare", compare.add_arguments, compare.compare),
        ("profile", profile.add_arguments, profile.profile),
    ):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        add_arguments(subparser)
        subparser.set_defaults(command=command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    # argparse leaves over the input files that come after an option.
    arguments, left_over = parser.parse_known_args(argv)
    if left_over:
        if "inputs" not in arguments or any(word.startswith("-") for word in left_over):
            parser.error(f"unrecognized arguments: {' '.join(left_over)}")
        arguments.inputs = [*arguments.inputs, *left_over]
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.encoding.lower().startswith("utf"):
        sys.stdout.reconfigure(errors="backslashreplace")  # An accented name must not cost the whole report.
    if arguments.verbose:
        logging.basicConfig(level=logging.DEBUG, format="%(name)s: %(message)s")
    try:
        return int(arguments.command(arguments))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, TypeError, RuntimeError, MemoryError, ImportError) as error:
        if arguments.verbose:
            raise
        line = "; ".join(part.strip() for part in str(error).splitlines())
        print(f"qnn-exec: error: {printable(line)}", file=sys.stderr)
        return 1
