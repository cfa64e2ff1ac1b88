"""Each line's time, from a thread in C that reads the other threads' frames (_native/python/sampler.c).

No published sampler fits a `with` block. py-spy and Austin work from another process, which needs leave to ptrace.
pyinstrument takes the interpreter's profile hook, and Scalene is a program that runs the script itself. A sampler
that waits for the GIL, or for a signal's handler, charges an operator that holds the GIL to some later line.
"""

import functools
import itertools
import struct
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import _core
from . import events, libraries
from .totals import OTHER

# The offsets of the running frame in a thread's state and, before Python 3.13, in the struct that lies between.
_RUNNING_FRAMES = [(56, 8), (56, 0), *((offset, -1) for offset in range(64, 128, 8))]
# Those of a frame's code, caller and instruction.
_FRAME_FIELDS = [(32, 48, 56), (0, 8, 56), (0, 8, 64)]
# Where a str's flags have its kind. A free-threaded Python gives the flag before that a whole byte.
_KIND_BITS = (2, 8)
_PROBE_FILE, _PROBE_LINE = "<probe \N{GREEK SMALL LETTER MU}>", 54_321


class LineTime(NamedTuple):
    seconds: float
    samples: int
    gaps: int  # in how many of the gaps before, between and after the runs it was seen
    is_between_runs: bool

    def is_in_loop(self, turns: int) -> bool:
        """Few samples may miss most turns, but many that miss them are of work done once, such as a late compile."""
        return turns <= 1 or (self.is_between_runs and not (self.gaps <= 2 < turns and self.samples >= 20))


def _layouts(code: types.CodeType) -> Iterator[tuple[int, ...]]:
    """Yield the layouts that this Python may have, in the order of `stack_layout` in C."""
    bytecode = types.CodeType.__basicsize__
    if (raw := _core.code_bytes(code, bytecode)) is None:
        raise LookupError("this system does not let a process copy its own memory")
    fields = (("P", id(code.co_filename)), ("P", id(code.co_linetable)), ("i", code.co_firstlineno))
    in_code = [raw.find(struct.pack(*field)) for field in fields]
    # Each ends in a zero. The strings are new, so that they have no cached encoding.
    in_data = [sys.getsizeof(b"") - 1, *(sys.getsizeof(chr(letter) * 2) - 3 for letter in (0x61, 0xE9))]
    for kind_bit, running, in_frame in itertools.product(_KIND_BITS, _RUNNING_FRAMES, _FRAME_FIELDS):
        yield *running, *in_frame, *in_code, bytecode, *in_data, kind_bit


def _prefixes(ours: tuple[str, ...], installed: tuple[str, ...]) -> str:
    """Return the text of a `file_owners` in C."""
    return "".join(f"{prefix}\0{chr(owner)}" for owner, group in enumerate((ours, installed)) for prefix in group)


@functools.cache
def _layout() -> tuple[int, ...]:
    """Return the layout with which a known line is found, past a frame of ours. Reading by a wrong one does no harm."""
    probe = compile("\n\nfound = ask()", _PROBE_FILE, "exec").replace(co_firstlineno=_PROBE_LINE)
    for layout in _layouts(probe):
        sampler = _core.Sampler(layout, _prefixes((_layouts.__code__.co_filename,), ()), types.CodeType)
        names: dict[str, Any] = {"ask": lambda sampler=sampler: sampler.own_line()}
        exec(probe, names)
        if names["found"] == (_PROBE_FILE, _PROBE_LINE + 2):
            return layout
    raise LookupError("this Python's frames have a layout that is not known")


class LineTimer:
    """One profile's sampler. Starting and stopping are safe to repeat after an interrupt."""

    def __init__(self, is_detailed: bool) -> None:
        # A sample a millisecond takes 3% of a core, which is too much for a profile that may stay open in production.
        self._pause_ns = 1_000_000 if is_detailed else 4_000_000
        self._sampler: _core.Sampler | None = None
        self.problem = ""

    def start(self) -> None:
        try:
            if self._sampler is None:
                # Python 3.12 puts a shim wherever C calls Python. A dataclass's methods are compiled from a string.
                generated = () if sys.argv[:1] == ["-c"] else ("<string>",)
                owners = _prefixes((*events.NOT_THE_USERS, "<shim>"), (*libraries.installed_folders(), *generated))
                self._sampler = _core.Sampler(_layout(), owners, types.CodeType)
        except LookupError as error:
            self.problem = f"the time of each line, since {error}"
            return
        if not self._sampler.start(self._pause_ns):
            self.problem = "the time of each line, since no thread could be started"

    def stop(self) -> None:
        if self._sampler is not None:
            self._sampler.stop()

    def times(self) -> dict[events.Line, LineTime]:
        rows = self._sampler.lines() if self._sampler is not None else []
        return {(row[0] or OTHER, row[1]): LineTime(row[2] / 1e9, *row[3:]) for row in rows}
