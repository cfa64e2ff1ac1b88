"""Debug mode: who allocated each live buffer, and reports of damaged guards."""

import atexit
import collections
import struct
import sys
import warnings
from typing import NamedTuple

from .. import _core
from .._text import format_size
from . import events

_UNKNOWN_SITE = ("<allocated with debug mode off>", 0)
_site_numbers = {_UNKNOWN_SITE: 0}
_enabled = False


class RegionMap(NamedTuple):
    fd: int
    nbytes: int
    blocks: list[tuple[int, int, int]]  # offset, bytes, site number


def regions() -> list[RegionMap]:
    """Return each region with its live blocks. The core gives a row with no offset for a region, then its blocks."""
    found: list[RegionMap] = []
    for fd, region_nbytes, offset, nbytes, site in struct.iter_unpack("5q", _core.walk()):
        if offset < 0:
            found.append(RegionMap(fd, region_nbytes, []))
        else:
            found[-1].blocks.append((offset, nbytes, site))
    return found


def enable(enabled: bool) -> None:
    global _enabled
    _enabled = enabled
    _core.set_debug(enabled)


def number_of_this_site() -> int:
    return _site_numbers.setdefault(events.user_line(), len(_site_numbers)) if _enabled else 0


def _site_names() -> list[str]:
    return [f"{filename}:{lineno}" if lineno else filename for filename, lineno in list(_site_numbers)]


def report_damage() -> None:
    while damage := _core.take_damage():
        nbytes, offset, site = damage
        warnings.warn(
            f"something wrote {'before the start' if offset < 0 else 'past the end'} of the shared buffer of "
            f"{nbytes} bytes allocated at {_site_names()[site]}: the guard byte at offset {offset} changed",
            RuntimeWarning,
            stacklevel=1,
        )


def debug_report() -> str:
    """Return a text that lists the live buffers by the line that allocated them, largest first.

    Lines are known only for buffers allocated in debug mode: see `configure`.
    """
    sizes = collections.defaultdict(list)
    for region in regions():
        for _, nbytes, site in region.blocks:
            sizes[site].append(nbytes)
    names = _site_names()
    lines = [f"{sum(map(len, sizes.values()))} live shared buffers"]
    for site, group in sorted(sizes.items(), key=lambda item: -sum(item[1])):
        lines.append(f"{format_size(sum(group)):>12} in {len(group)} from {names[site]}")
    return "\n".join(lines)


@atexit.register
def _report_at_exit() -> None:
    if _enabled:
        report_damage()
        if _core.counters()[0]:
            print("sharedmem at exit:", debug_report(), file=sys.stderr)
