"""The helper that runs tests in a child process. If it ran nothing, they would all pass."""

import ast
import sys
import textwrap
import weakref

import pytest
from child import in_child, run_child
from support import PROJECT, SAMPLES, TESTS

GREETING = "hello"


def greet(name):
    print(GREETING, name, file=sys.stderr)


def test_a_child_gets_its_arguments_and_only_what_it_names(tmp_path):
    def child(path):
        greet(path)
        print("pytest" in sys.modules, "numpy" in sys.modules)

    result = run_child(child, tmp_path)
    assert (result.stdout, result.stderr) == ("False False\n", f"hello {tmp_path}\n")


def test_a_childs_variables_are_alive_at_exit():
    def child():
        kept = set()
        weakref.finalize(kept, print, "freed before exit").atexit = False

    assert run_child(child).stdout == ""


def test_a_failure_in_a_child_fails_the_test_and_shows_its_line():
    @in_child
    def fails(number):
        assert number == 1

    @in_child(quiet=True)
    def talks():
        greet("there")

    fails(number=1)
    with pytest.raises(AssertionError, match=r"test_child.py.*\n +assert number == 1"):
        fails(number=2)
    with pytest.raises(AssertionError, match="hello there"):
        talks()


def programs_in_strings(source):
    """The lines at which a string holds several lines of Python."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant | ast.JoinedStr):
            parts = getattr(node, "values", [node])
            text = "".join(str(part.value) if isinstance(part, ast.Constant) else "field" for part in parts)
            try:
                statements = ast.walk(ast.parse(textwrap.dedent(text))) if "\n" in text.strip() else []
            except (SyntaxError, ValueError):
                continue
            if any(isinstance(part, ast.Call | ast.Import | ast.ImportFrom | ast.Assert) for part in statements):
                yield node.lineno


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
def test_no_program_hides_from_ruff_in_a_string():
    assert list(programs_in_strings("code = " + repr("import os" + "\n" + "os.fork()"))) == [1]
    paths = [path for folder in (TESTS, PROJECT / "bench") for path in folder.rglob("*.py")]
    texts = {path: path.read_text("utf-8") for path in paths if SAMPLES not in path.parents}
    assert [f"{path}:{line}" for path, text in texts.items() for line in programs_in_strings(text)] == []
