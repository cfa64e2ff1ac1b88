import asyncio
import concurrent.futures
import inspect
import json
import os
import pickle
import re
import shutil
import tracemalloc

import numpy as np
import pytest
from graphs import noise
from support import SAMPLES, run

import qnn_exec as qe
import sharedmem as sm
from sharedmem._profiling import totals
from sharedmem.runtime import events

HOSTILE = "</script><img src=x onerror=\"document.title='ran'\">\x1b[2J"


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def test_one_ordinary_array_among_shared_ones_is_named(sim, counts):
    graph, shared, ordinary = sim.graph(), noise(64), np.ones(64, "float32")
    with sm.profile() as profile:
        for _ in range(3):
            line = next_line()
            graph.run({"a": shared, "b": ordinary})
    (copy,) = profile.copies
    assert (copy.tensor, copy.nbytes, copy.count, copy.reason, copy.filename, copy.lineno) == (
        "b",
        768,
        3,
        "ordinary memory",
        __file__,
        line,
    )
    assert (profile.copied_bytes, profile.by_address_bytes, profile.registered_bytes) == (0, counts.copied_bytes, 1536)
    assert (profile.runs, profile.registrations) == (counts.executions, counts.registrations)
    table = str(profile)
    assert table.index("a device would copy") < table.index(f"test_profile.py:{line}") < table.index(copy.fix)
    assert "simulation" in table.splitlines()[0]


def test_copies_outside_runs_are_seen_and_can_be_banned():
    tensor = sm.Tensor(10, "int8")
    copying = {
        "asarray": lambda: sm.asarray(bytes(10)),
        "pickle": lambda: pickle.dumps(tensor),
        "__dlpack__": lambda: np.from_dlpack(tensor, copy=True),
    }
    for name, action in copying.items():
        with sm.profile() as profile:
            action()
        assert [(copy.tensor, copy.nbytes, copy.filename) for copy in profile.copies] == [(name, 10, __file__)]
        with sm.no_copies(), pytest.raises(sm.CopyError, match=name):
            action()


def test_no_copies(graph):
    shared, ordinary = noise(64), np.ones(64, "float32")
    step = graph.bind({"a": ordinary})
    with sm.no_copies(), concurrent.futures.ThreadPoolExecutor() as threads:
        graph.run({"a": shared, "b": shared})
        threads.submit(step.run).result()
        for action in (
            step.run,
            lambda: graph.bind({"a": ordinary}),
            lambda: graph.run({"a": shared, "b": shared[::-1]}),
        ):
            with pytest.raises(sm.CopyError, match="Fix: "):
                action()
    step.run()


def test_profiles_nest_and_see_other_threads_and_tasks(sim):
    step = sim.graph().bind()
    with sm.profile() as outer:
        step.run()
        with sm.profile() as inner, concurrent.futures.ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: step.run(), range(40)))
        line = next_line()
        asyncio.run(step.run_async())
    step.run()
    assert (outer.runs, inner.runs, inner.registered_bytes) == (42, 40, 40 * 768)
    assert (outer.events[-1].filename, outer.events[-1].lineno) == (__file__, line)


def test_qnns_own_events_join_on_request(sim):
    for wanted in (True, False):
        with sm.profile(qnn=wanted) as profile:
            sim.graph().bind().run()
        assert any("execute" in event["name"] for event in json.loads(profile.to_json())["qnn_events"]) == wanted


def test_memory_is_bounded_over_a_million_runs():
    """The runs are reported directly: a million real ones take minutes."""

    def feed(numbers):
        for number in numbers:
            events.emit_run(number * 10, 4, "graph", "", (), None)
            if number % 10 == 0:
                copy = sm.Event("tensor", number, 0, 8, "script.py", number, tensor="x", route="copied", reason="dtype")
                events.emit(copy)

    with sm.profile() as profile:
        feed(range(960_000))
        tracemalloc.start()
        feed(range(960_000, 980_000))
        settled = tracemalloc.get_traced_memory()[0]
        feed(range(980_000, 1_000_000))
        grown = tracemalloc.get_traced_memory()[0] - settled
        tracemalloc.stop()
    report = json.loads(profile.to_json())
    assert (
        grown < 200_000 and len(profile.copies) == totals.MOST_LINES + 1 and len(profile.events) == totals.MOST_EVENTS
    )
    assert len(report["memory"]) <= totals.MOST_SAMPLES
    assert profile.runs == 1_000_000 and profile.copied_bytes == sum(copy.nbytes for copy in profile.copies) == 800_000
    assert (report["totals"]["run_seconds"], report["totals"]["between_runs_seconds"]) == (4e6 / 1e9, 999_999 * 6 / 1e9)


def test_profiles_their_subclasses_and_tracers_hear_the_same():
    heard, overheard, tracing = [], [], sm.Profile()
    rows = (("x", 8, "by address", "ordinary memory"), ("y", 4, "registered", ""), ("x", 8, events.ADVICE, "dtype"))

    class Subclass(sm.Profile):
        def __call__(self, event):
            overheard.append(event)
            super().__call__(event)

    with sm.profile() as profile, Subclass() as subclass:
        for tracer in (heard.append, tracing, profile):
            line = next_line()
            events.emit_run(5, 7, "graph", "sim", rows, tracer)
    assert heard == [
        sm.Event("run", 5, 7, 0, __file__, line, "graph", backend="sim"),
        sm.Event("tensor", 5, 0, 8, __file__, line, "graph", "x", "by address", "ordinary memory"),
        sm.Event("tensor", 5, 0, 4, __file__, line, "graph", "y", "registered"),
    ]
    assert tracing.events == heard and profile.events == subclass.events == overheard == heard * 3
    assert (profile.by_address_bytes, subclass.by_address_bytes, tracing.by_address_bytes) == (24, 24, 8)
    assert all(str(each).count(events.FIXES["dtype"]) == 1 for each in (profile, tracing))


def test_reports_rank_lines_for_each_run_and_say_what_runs_where(sim):
    graph, shared = sim.graph(), noise(64)
    with sm.profile(libraries=True) as profile:
        for _ in range(4):
            wide = shared.astype("float64")
            graph.run({"a": shared, "b": wide})
            events.emit(sm.Event("part", 0, 1000, 0, __file__, 1, "graph", "1 cpu: TopK"))
    report, table = json.loads(profile.to_json()), str(profile)
    moved = {line["source"]: line["nbytes_per_run"] for line in report["lines"] if line["causes"]}
    assert moved == {'wide = shared.astype("float64")': 512, 'graph.run({"a": shared, "b": wide})': 256}
    assert report["parts"] == [{"graph": "graph", "part": "1 cpu: TopK", "runs": 4, "seconds": 4e-6}]
    assert re.search(r"in them, .* between them.*512 B.*sm\.convert.*1 cpu: TopK.*not watched", table, re.DOTALL)


def test_no_copies_is_said_only_of_runs_that_were_seen(sim):
    step = sim.graph().bind()
    with sm.profile() as profile:
        at_first = str(profile)
        step.run()
    assert "no copies" not in at_first and "no run" in at_first
    assert "no copies of the graph's inputs and outputs in 1 run\n" in str(profile)
    assert "not watched: the arrays and copies of numpy" in str(profile)


def test_the_memory_chart_and_map_keep_a_brief_peak():
    with sm.profile() as profile:
        before = sm.stats().in_use_bytes
        for turn in range(5000):
            sm.empty(64 << 20 if turn == 1234 else 1, "uint8")
    report = json.loads(profile.to_json())
    assert max(sample["in_use_bytes"] for sample in report["memory"]) == before + (64 << 20)
    assert [0, 64 << 20] in [block for region in report["regions"] for block in region["blocks"]]


@pytest.fixture
def recorded(sim):
    with sm.profile(qnn=True, libraries=True) as profile:
        kept = sim.graph().run({"a": np.ones(64), "b": np.ones(64, "float32")})
        profile(
            sm.Event(
                "tensor", profile._totals.start_ns, 1, 1, HOSTILE, 1, tensor=HOSTILE, route="copied", reason="dtype"
            )
        )
    assert sm.is_shared(kept["y"])
    return profile


def test_json_keeps_the_fields_of_format_1(recorded, tmp_path):
    recorded.save(tmp_path / "p.json")
    report, sample = (json.loads(path.read_text()) for path in (tmp_path / "p.json", SAMPLES / "profile-v1.json"))
    assert (
        report["version"] == 1 and report.keys() >= sample.keys() and report["totals"].keys() >= sample["totals"].keys()
    )
    assert all(
        report[part][0].keys() >= sample[part][0].keys() for part in ("tensors", "memory", "regions", "qnn_events")
    )
    assert report["totals"]["copied_bytes"] == 257 and HOSTILE in [row["tensor"] for row in report["tensors"]]
    assert report["totals"]["registration_seconds"] > 0 and report["totals"]["run_seconds"] > 0
    assert "\x1b" not in str(recorded)
    with pytest.raises(ValueError, match="format"):
        recorded.save(tmp_path / "p.xml")


def test_the_trace_has_well_nested_slices_and_counters(recorded, tmp_path):
    recorded.save(tmp_path / "p.trace.json")
    events = json.loads((tmp_path / "p.trace.json").read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"X", "i", "C", "M"}
    slices = [(event["tid"], event["ts"], event["ts"] + event["dur"]) for event in events if event["ph"] == "X"]
    assert not any(a[0] == b[0] and a[1] < b[1] < a[2] - 1e-3 < b[2] for a in slices for b in slices)


@pytest.mark.needs("chromium")
def test_the_page_renders_in_chromium_and_names_stay_text(recorded, tmp_path):
    recorded.save(tmp_path / "p.html")
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += [
        "--disable-sync",
        "--disable-quic",
        f"--user-data-dir={tmp_path}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    page = run(browser, *flags, "--dump-dom", (tmp_path / "p.html").as_uri()).stdout
    assert "<title>Copy profile</title>" in page and "<img" not in page and "&lt;/script&gt;&lt;img" in page
    for chart, shape in (("timeline", "<rect"), ("memory", "<path"), ("regions", "<rect")):
        assert shape in page.split(f'<svg id="{chart}"')[1].split("</svg>")[0]
    assert ">temporaries<" in page.split('<svg id="memory"')[1].split("</svg>")[0]
    source = page.split('<div id="source"')[1].split("</div>")[0]
    assert re.search(r">1\.3 KiB</td><td[^>]*>\d+</td><td> +kept = sim\.graph", source)
    # Memory is sampled at the end of a run, so on one axis the two meet.
    runs = re.findall(r'<rect x="([\d.]+)"[^>]*width="([\d.]+)"[^>]*><title>run ', page)
    steps = [float(x) for x in re.findall(r"H([\d.]+)V", page.split('<svg id="memory"')[1].split("</svg>")[0])]
    assert any(abs(float(x) + float(width) - step) < 1.6 for x, width in runs for step in steps)


def test_a_dropped_context_reports_its_deregistrations(adder_file):
    heard, x = [], sm.zeros(64, "float32")
    context = qe.load(adder_file, backend="sim", init=qe.InitContext(tracer=heard.append))
    context.graph().run({"a": x, "b": x})
    with sm.profile() as profile:
        del context
    for told in (heard, profile.events):
        assert [(event.count, event.nbytes) for event in told if event.kind == "deregister"] == [(2, 512)]
