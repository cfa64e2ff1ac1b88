"""Writes the API reference from the docstrings, and the command line's from its argparse parser: `make docs`."""

import argparse
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import griffe

import qnn_exec
import sharedmem
from qnn_exec._cli import _parser

FOLDER = Path(__file__).parent.parent / "docs" / "reference"
PACKAGES = (sharedmem, qnn_exec)
PUBLIC_DUNDERS = ("__dlpack__", "__dlpack_device__")
SECTION_TITLES = {"parameters": "Argument", "other parameters": "Argument", "attributes": "Attribute"}

API_INTRODUCTION = """\
# API reference

<!-- Made by `make docs` from the docstrings. Edit those. -->

These names are stable, and `help()` shows the same text. Names that start with one underscore are private."""

COMMANDS_INTRODUCTION = """\
# The command line

<!-- Made by `make docs` from the argparse parser. Edit that. -->

`python -m qnn_exec` is the same as `qnn-exec`. An error is one line on standard error, with status 1, or 2 for bad
usage. The guide describes [input and output files](../guide/running.md#from-the-command-line)."""


def table(headings: tuple[str, str], rows: Iterable[tuple[str, str]]) -> str:
    lines = [headings, ("---", "---"), *rows]
    return "\n".join("| " + " | ".join(one_line(cell).replace("|", r"\|") for cell in line) + " |" for line in lines)


def one_line(text: str) -> str:
    return " ".join(text.split())


def docstring_blocks(member: object) -> Iterator[str]:
    """A Google-style docstring as Markdown."""
    docstring = griffe.Docstring(inspect.getdoc(member) or "")
    for section in docstring.parse("google", warnings=False, returns_multiple_items=False, returns_named_value=False):
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind in SECTION_TITLES:
            yield table((SECTION_TITLES[kind], "Meaning"), ((f"`{i.name}`", i.description) for i in section.value))
        elif kind in ("raises", "warns"):
            yield table((kind.title(), "When"), ((f"`{i.annotation}`", i.description) for i in section.value))
        elif kind in ("returns", "yields"):
            yield f"**{kind.title()}:** {one_line(section.value[0].description)}"
        elif kind == "admonition":
            yield f"**{section.title}:** {section.value.description}"
        else:
            raise ValueError(f"the docstring of {member} has a section that the reference cannot show: {kind}")


def call_form(name: str, function: object) -> str:
    """`name(arguments)`, without annotations or `self`."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def fields_of(kind: type) -> list[str]:
    """Those of a named tuple or a dataclass."""
    return [*getattr(kind, "_fields", ()), *getattr(kind, "__dataclass_fields__", ())]


def members_of(kind: type) -> dict[str, object]:
    """The public methods and properties that our own classes give it. Its docstring describes plain attributes."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith(tuple(p.__name__ for p in PACKAGES))]
    names = [name for base in ours for name in vars(base) if not name.startswith("_") or name in PUBLIC_DUNDERS]
    members = {name: getattr(kind, name) for name in names if name not in fields_of(kind)}
    return {name: member for name, member in members.items() if not inspect.ismemberdescriptor(member)}


def has_public_constructor(kind: type) -> bool:
    """Whether its docstring describes arguments, or it is a record whose fields are all public."""
    fields = fields_of(kind)
    is_public_record = bool(fields) and not any(name.startswith("_") for name in fields)
    return is_public_record or "Args:" in (inspect.getdoc(kind) or "")


def class_blocks(name: str, kind: type) -> Iterator[str]:
    if has_public_constructor(kind):
        yield f"`{call_form(name, kind)}`"
    yield from docstring_blocks(kind)
    if issubclass(kind, Exception):
        yield f"It is a subclass of {' and '.join(f'`{base.__name__}`' for base in kind.__bases__)}."
    members = members_of(kind)
    properties = [(f"`{key}`", inspect.getdoc(value) or "") for key, value in members.items() if not callable(value)]
    if properties:
        yield table(("Property", "Meaning"), properties)
    for key, method in members.items():
        if callable(method):
            yield f"#### `{call_form(f'{name}.{key}', method)}`"
            yield from docstring_blocks(method)


def package_blocks(package: ModuleType) -> Iterator[str]:
    public = {name: getattr(package, name) for name in package.__all__ if not name.startswith("_")}
    names = sorted(public, key=lambda name: (inspect.isclass(public[name]), name))
    yield f"## {package.__name__}"
    yield from docstring_blocks(package)
    titles = {name: f"class {name}" if inspect.isclass(public[name]) else name for name in names}
    yield ", ".join(f"[`{name}`](#{title.lower().replace(' ', '-')})" for name, title in titles.items())
    for name, title in titles.items():
        yield f"### {title}"
        if inspect.isclass(public[name]):
            yield from class_blocks(name, public[name])
        else:
            yield f"`{call_form(name, public[name])}`"
            yield from docstring_blocks(public[name])


def argument_rows(parser: argparse.ArgumentParser) -> Iterator[tuple[str, str]]:
    for action in parser._actions:
        if action.dest == "help" or action.help == argparse.SUPPRESS or action.nargs == argparse.PARSER:
            continue
        value = action.metavar or action.dest.upper()
        if action.choices and not action.metavar:
            value = "{" + ",".join(map(str, action.choices)) + "}"
        words = [", ".join(action.option_strings), "" if action.nargs == 0 else value]
        is_required = action.required and action.option_strings
        yield (
            f"`{' '.join(words).strip()}`",
            (action.help or "") % vars(action) + (" (required)" if is_required else ""),
        )


def command_blocks(parser: argparse.ArgumentParser) -> Iterator[str]:
    yield f"## {parser.prog}"
    yield inspect.cleandoc(parser.description or "")
    yield table(("Argument", "Meaning"), argument_rows(parser))
    yield inspect.cleandoc(parser.epilog or "")
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for command in action.choices.values():
                yield from command_blocks(command)


def pages() -> dict[Path, str]:
    blocks = {
        "api.md": [API_INTRODUCTION, *(block for package in PACKAGES for block in package_blocks(package))],
        "command-line.md": [COMMANDS_INTRODUCTION, *command_blocks(_parser())],
    }
    return {FOLDER / name: "\n\n".join(filter(None, page)) + "\n" for name, page in blocks.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8", newline="\n")
