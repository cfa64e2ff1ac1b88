import inspect
import re

import pytest
from support import PROJECT, TESTS, python

import qnn_exec as qe
import sharedmem as sm

PAGES = {page: page.read_text("utf-8") for page in [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]}
NEEDS = {"allocating.md": [pytest.mark.needs("torch allocator")], "processes.md": [pytest.mark.needs("fds")]}
WITH_SNIPPETS = [page for page, text in PAGES.items() if "```python" in text]


@pytest.mark.parametrize("page", [pytest.param(p, id=p.name, marks=NEEDS.get(p.name, ())) for p in WITH_SNIPPETS])
def test_the_snippets_run(page, tmp_path):
    snippets = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    # torch's exporter talks of its own affairs.
    quiet = {"TORCH_LOGS": "-all", "PYTHONWARNINGS": "ignore::FutureWarning"} if "onnx.export" in PAGES[page] else {}
    assert python("\n".join(snippets), cwd=tmp_path, env=quiet).stderr == ""


def test_the_reference_names_everything_public():
    words = set(re.findall(r"\w+", PAGES[PROJECT / "docs/api.md"]))
    for package in (sm, qe):
        classes = [value for name in package.__all__ if inspect.isclass(value := getattr(package, name))]
        members = {name for kind in classes for name in vars(kind) if not name.startswith("_")}
        assert {*package.__all__, *members} - words == set()


def test_links_and_named_tests_exist():
    sources = "".join(path.read_text("utf-8") for path in TESTS.rglob("test_*.py"))
    for page, text in PAGES.items():
        assert [link for link in re.findall(r"\]\(([\w./-]+)[#)]", text) if not (page.parent / link).exists()] == []
        assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in sources] == []
