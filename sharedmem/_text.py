"""Sizes, times and tables, as people write and read them."""

import re

from . import _core

_SIZE = r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(?:i?B)?|B)?\s*"


def parse_size(size: int | str, what: str) -> int:
    """Return the bytes in a number or a text such as '512M' or '1.5 GiB'. Units are powers of 1024."""
    if isinstance(size, str):
        match = re.fullmatch(_SIZE, size, re.IGNORECASE)
        if not match:
            raise ValueError(f"{what} must be a size such as 536870912, '512M' or '2GiB', not {size!r}")
        size = int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))
    return _core.checked_size(size, what)


def format_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1023.95 or unit == "GiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"


def printable(text: str) -> str:
    """Escape control characters, since names come from model files and must not drive a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def columns(rows: list[list[str]]) -> list[str]:
    """Return one line for each row, with the cells aligned."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
