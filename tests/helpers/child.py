"""Runs a function's body as the script of a new interpreter, for tests of imports, exit, fork, signals and crashes.

The child does not import the test's module, which would bring pytest and perhaps torch with it. It runs only the
imports, constants and helpers of that file that the body names, and then the body. An import whose moment matters
goes inside the body. As in any script, the body's variables are still alive at exit, and it cannot `return`.
"""

import ast
import functools
import os
import symtable
import sys
from pathlib import Path

from support import HELPERS, run


def in_child(test=None, *, quiet=False, **options):
    """Decorates a test whose whole body runs in a child. With `quiet`, the child must leave stderr empty."""
    if test is None:
        return functools.partial(in_child, quiet=quiet, **options)

    @functools.wraps(test)
    def parent(**arguments):
        stderr = run_child(test, *(arguments[name] for name in _parameters(test)), **options).stderr
        assert not (quiet and stderr), stderr

    return parent


def run_child(function, *arguments, **options):
    """Runs the function in a child, and returns the finished process. The options are those of `support.run`."""
    return run(*child_command(function, *arguments), **options)


def child_command(function, *arguments):
    """The command that runs the function in a child. Arguments are literals, or paths, which arrive as strings."""
    code, filename = function.__code__, function.__globals__["__file__"]
    assert not code.co_freevars, f"pass {code.co_freevars} to the child as arguments"
    sources = _sources(filename, code.co_firstlineno)
    values = [os.fspath(value) if isinstance(value, Path) else value for value in arguments]
    steps = [f"__import__('sys').path.insert(0, {str(HELPERS)!r})"]
    steps += [f"{name} = {value!r}" for name, value in zip(_parameters(function), values, strict=True)]
    steps += [f"exec(compile({source!r}, {filename!r}, 'exec'))" for source in sources]
    return [sys.executable, "-c", "\n".join(steps)]


def _parameters(function):
    return function.__code__.co_varnames[: function.__code__.co_argcount]


def _sources(filename, first_line):
    """What the function at this line needs of its file, and its body. Lines keep their numbers, for tracebacks."""
    lines, module = _parsed(filename)
    functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    function = next(node for node in functions if _span(node).start + 1 == first_line)

    # The decorators are the parent's business, so only the scope inside the function counts.
    wanted = _globals_read(_scope(function).lookup(function.name).get_namespace())
    needed, unused = ["\n"] * len(lines), list(module.body)
    while found := [statement for statement in unused if _names_bound(statement) & wanted]:
        for statement in found:
            unused.remove(statement)
            needed[_span(statement)] = lines[_span(statement)]
            wanted |= _globals_read(_scope(statement))

    start = _span(function.body[0]).start
    return "".join(needed), "\n" * (start - 1) + "if True:\n" + "".join(lines[start : function.end_lineno])


@functools.cache
def _parsed(filename):
    text = Path(filename).read_text("utf-8")
    return text.splitlines(keepends=True), ast.parse(text)


def _span(statement):
    first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
    return slice(first - 1, statement.end_lineno)


@functools.cache
def _scope(statement):
    return symtable.symtable(ast.unparse(statement), "<statement>", "exec")


def _names_bound(statement):
    return {name.get_name() for name in _scope(statement).get_symbols() if name.is_assigned() or name.is_imported()}


def _globals_read(scope):
    names = {name.get_name() for name in scope.get_symbols() if name.is_global() and name.is_referenced()}
    return names.union(*map(_globals_read, scope.get_children()))
