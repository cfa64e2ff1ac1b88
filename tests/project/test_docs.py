"""The manual's snippets and commands run, its reference is current, and what it names exists."""

import inspect
import re
import runpy

import manual
import pytest
from manual import run_page
from support import PROJECT, SAMPLES, TESTS

import qnn_exec as qe
import sharedmem as sm

PAGES = {page: page.read_text("utf-8") for page in sorted([*PROJECT.glob("*.md"), *PROJECT.glob("docs/*/*.md")])}
NEEDS = {
    "memory.md": [pytest.mark.needs("torch allocator"), pytest.mark.needs("fds")],
    "npu-cost.md": [pytest.mark.needs("estimator")],
}
# These need more than `make test` has, so the tests in the folder run them.
RUN_ELSEWHERE = {"deploying.md": "platforms", "cameras.md": "platforms/vm", "video.md": "media", "gpus.md": "media"}
FOLDERS = ("sharedmem", "qnn_exec", "tests", "tools", "bench", "examples", "docs")
FILES = [*PROJECT.glob("*"), *(path for folder in FOLDERS for path in (PROJECT / folder).rglob("*"))]


def prose(text):
    return manual.BLOCK.sub("", text)


def anchors(text):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page, text):
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", prose(text)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text("utf-8"))):
            yield link


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=NEEDS.get(page.name, ()))
        for page in PAGES
        if list(manual.steps(page)) and page.name not in RUN_ELSEWHERE
    ],
)
def test_the_snippets_and_commands_run(page, tmp_path):
    assert run_page(page, tmp_path).stderr == ""


def test_the_other_pages_are_run_elsewhere():
    for name, folder in RUN_ELSEWHERE.items():
        assert any(f"docs/guide/{name}" in path.read_text("utf-8") for path in (TESTS / folder).glob("*.py")), name


@pytest.mark.parametrize(
    ("command", "said"),
    [("qnn-exec inspect missing.bin", "missing.bin"), ("cat model.bin", "a command that no test runs")],
)
def test_a_planted_command_fails_its_page(command, said, tmp_path):
    (tmp_path / "page.md").write_text(f"```sh\npip install nothing\n{command}\n```\n")
    assert said in run_page(tmp_path / "page.md", tmp_path, status=1).stderr


def test_the_reference_is_current():
    made = runpy.run_path(str(PROJECT / "tools/make_reference.py"))["pages"]()
    assert [path.name for path, text in made.items() if path.read_text("utf-8") != text] == [], "run `make docs`"


def test_the_reference_names_everything_public():
    words = set(re.findall(r"\w+", PAGES[PROJECT / "docs/reference/api.md"]))
    for package in (sm, qe):
        classes = [value for name in package.__all__ if inspect.isclass(value := getattr(package, name))]
        members = {name for kind in classes for name in vars(kind) if not name.startswith("_")}
        assert {*package.__all__, *members} - words == set()


def test_links_and_their_anchors_exist():
    assert [(page.name, link) for page, text in PAGES.items() for link in broken_links(page, text)] == []
    planted = "[a](gone.md) [b](#gone) [c](CONTRIBUTING.md#gone) [d](#limits)"
    assert list(broken_links(PROJECT / "README.md", planted)) == ["gone.md", "#gone", "CONTRIBUTING.md#gone"]


def test_the_files_and_tests_that_pages_name_exist():
    sources = "".join(path.read_text("utf-8") for path in TESTS.rglob("test_*.py"))
    paths = [path.as_posix() for path in FILES]
    for page, text in PAGES.items():
        assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in sources] == []
        if page.name != "socs.md":  # It cites the files of other projects.
            named = re.findall(r"`([\w/]+(?:/|\.py|\.c|\.h|\.sh))`", text)
            endings = {f"/{name.rstrip('/')}" for name in named} - {"/dist"}
            assert [end for end in endings if not any(path.endswith(end) for path in paths)] == [], page.name


def test_the_pages_that_the_code_names_exist():
    sources = [path for path in FILES if path.suffix in (".py", ".c", ".h", ".sh") and SAMPLES not in path.parents]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert named and [name for name in named if not (PROJECT / name).exists()] == []


@pytest.mark.needs("proc")
def test_the_bench_updates_the_figures_of_a_page(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PROJECT)
    from bench import harness, report

    page = tmp_path / "page.md"
    page.write_text("| a | 1 s | slow | 1 s | 1 (1 to 1) |\n| b | 1 s | slow | 1 s | 1 (1 to 1) |\n")
    assert report.update_page(page, [harness.Row("a", "fast", [0.001], [0.004])]) == ["b"]
    assert (
        page.read_text() == "| a | 1 ms | fast | 4 ms | 0.25 (0.25 to 0.25) |\n| b | 1 s | slow | 1 s | 1 (1 to 1) |\n"
    )
