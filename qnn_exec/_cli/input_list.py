"""Reads qnn-net-run's input lists: one run a line, with `name:=file` pairs, or files in the order of the inputs."""

import codecs
import contextlib
import os
import re
import shlex
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_TYPOGRAPHIC_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")
# A quote counts only around a whole path, so that John's/cat.raw needs none.
_WORD = re.compile(r"""(\S*?=|)["\u201c](.*?)["\u201d](?!\S)|(\S*?=|)['\u2018](.*?)['\u2019](?!\S)|(\S+)""")


class InputList(NamedTuple):
    runs: list[dict[str, Path]]
    outputs: list[str]  # Empty for all of them.


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data[:2]:
        return data.decode("utf-16-le" if data[0] else "utf-16-be")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")


def _tidied(line: str) -> str:
    return re.sub(r" #(?: .*)?$", "", re.sub(r"\s*:=\s*", ":=", re.sub(r"\s", " ", line)))


def _shell_words(line: str) -> list[str]:
    lexer = shlex.shlex(line.translate(_TYPOGRAPHIC_QUOTES), posix=True)
    # A backslash separates folders on Windows, and # may be part of a name.
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    return list(lexer)


def _spellings(file: str) -> Iterator[str]:
    """Yield the ways in which this path may be spelled on disk: in another encoding, or with accents decomposed."""
    for text in (file, file.replace("\\", "/")):
        for form in (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)):
            yield form
            for encoding in ("utf-8", "cp1252"):
                with contextlib.suppress(UnicodeError):
                    yield os.fsdecode(form.encode(encoding, "surrogateescape"))


def _find(file: str, folder: Path) -> Path | None:
    """Look for a file in the working folder, as qnn-net-run does, and then in the list's own folder."""
    paths = (base / os.path.expanduser(text) for base in (Path(), folder) for text in _spellings(file))
    return next(filter(os.path.isfile, paths), None)


def assign(words: Sequence[str], names: Sequence[str], folder: Path) -> dict[str, Path]:
    """Find each input's file, from words that are all `name:=file`, or all bare files."""
    pairs = []
    for word in words:
        name, separator, file = word.partition(":=")
        if not separator:
            name = next((known for known in names if word.startswith(f"{known}=")), "")
            file = word.removeprefix(f"{name}=") if name else word
        pairs.append((name, file))
    if not any(name for name, _ in pairs):
        if len(pairs) != len(names):
            raise ValueError(f"{len(pairs)} files for the {len(names)} inputs {list(names)}: quote a path with spaces")
        pairs = [(name, file) for name, (_, file) in zip(names, pairs, strict=True)]

    files: dict[str, Path] = {}
    for name, file in pairs:
        if not name:
            raise ValueError(
                f"{file!r} has no input name, while others do: write name:=file, and quote a path with spaces"
            )
        if name not in names or name in files:
            raise ValueError(
                f"input {name!r} is {'given twice' if name in files else 'unknown'}: the inputs are {list(names)}"
            )
        if (path := _find(file, folder)) is None:
            raise ValueError(f"there is no file {file!r} for input {name!r}")
        files[name] = path
    if missing := [name for name in names if name not in files]:
        raise ValueError(f"no file is given for the inputs {missing}")
    return files


def _run_of(line: str, inputs: Sequence[str], folder: Path) -> dict[str, Path]:
    if len(inputs) == 1 and (path := _find(line.removeprefix(f"{inputs[0]}:="), folder)):
        return {inputs[0]: path}  # A lone path needs no quotes around its spaces.
    line = _tidied(line)
    words = ["".join(pieces) for pieces in _WORD.findall(line)]
    try:
        return assign(words, inputs, folder)
    except ValueError:
        if not any(re.search(r"""["\u201c]|^['\u2018]|'.*'""", word) for word in words):
            raise
    # Quotes may also cover only a part of a word, as in a shell.
    return assign(_shell_words(line), inputs, folder)


def read(path: Path, inputs: Sequence[str], outputs: Sequence[str]) -> InputList:
    try:
        text = _decode(path.read_bytes())
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not a text file: {error}") from None
    runs: list[dict[str, Path]] = []
    wanted: list[str] = []
    for number, untrimmed in enumerate(text.splitlines(), 1):
        line = untrimmed.strip("\ufeff\x1a\u200b").strip()
        try:
            if line.startswith(("#", "%")):
                # Before the first run, % names outputs. So does #, unless it reads as a comment.
                named = line[1:].split()
                if not runs and set(named) <= set(outputs):
                    wanted += named
                elif line[0] == "%":
                    raise ValueError(f"a % line comes first and names outputs, which are {list(outputs)}")
            elif line:
                runs.append(_run_of(line, inputs, path.parent))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not runs:
        raise ValueError(f"{path} lists no inputs")
    return InputList(runs, list(dict.fromkeys(wanted)))
