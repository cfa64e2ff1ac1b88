import concurrent.futures

import pytest
from child import run_child
from graphs import adder
from support import SAMPLES

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._qnn import backends
from qnn_exec._storage import cache


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("QNN_EXEC_CACHE", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache").glob("*.qnncache"))


def compiles(name="main", **options):
    with sm.profile() as profile:
        qe.compile(adder(name), **options).graph().bind().run()
    return any(event.kind == "compile" for event in profile.events)


def test_the_key_is_signature_options_and_version(monkeypatch, entries):
    assert compiles() and not compiles() and not compiles(backend="sim", soc=57)
    assert compiles("other") and compiles(optimization=1) and compiles(cache=False)
    monkeypatch.setattr(backends.get("htp"), "version", "v9")
    assert compiles() and len(entries()) == 4


def test_a_damaged_entry_is_rebuilt(entries):
    compiles()
    (entry,) = entries()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-1], whole[:9000] + bytes([whole[9000] ^ 1]) + whole[9001:]):
        entry.write_bytes(damaged)
        assert compiles() and not compiles()


def test_the_least_recently_used_entry_goes_first(entries, monkeypatch):
    compiles("a")
    monkeypatch.setenv("QNN_EXEC_CACHE_LIMIT", str(int(2.5 * entries()[0].stat().st_size)))
    assert [compiles(name) for name in "bacab"] == [True, False, True, False, True] and len(entries()) == 2


def test_a_cache_that_cannot_be_written_is_only_logged(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    assert compiles() and "cannot write to the cache" in caplog.text


def test_concurrent_processes_compile_once(entries):
    def child():
        qe.compile(adder(), init=qe.InitContext(tracer=lambda event: print(event.kind))).graph().bind().run()

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        printed = "".join(result.stdout for result in threads.map(run_child, [child] * 4))
    assert (printed.count("compile"), printed.count("run"), len(entries())) == (1, 4, 1)


def test_entries_of_format_1_open(tmp_path):
    (tmp_path / "entry").write_bytes((SAMPLES / "entry-v1.qnncache").read_bytes())
    assert b"".join(cache.read_entry(tmp_path / "entry").chunks()) == b"stands for a context binary"
