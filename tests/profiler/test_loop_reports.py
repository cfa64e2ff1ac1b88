"""What a report makes of a loop: its turns, its set-up, its registrations, its parts and its memory."""

import json
import re
import time

import numpy as np
import pytest
from graphs import noise

import sharedmem as sm
from sharedmem import runtime
from sharedmem.runtime import events


def report_of(profile):
    return json.loads(profile.to_json())


def run(graph, nbytes=8):
    events.emit_run(events.now(), 1, graph, "", (("x", nbytes, events.REGISTERED, ""),), None)


@pytest.mark.parametrize(
    ("order", "turns"),
    [
        ("a" * 12, 12),
        ("ab" * 12, 12),
        ("abbb" * 6 + "a" * 6, 12),  # A detector, and a classifier for each of its results.
        ("abaaa" * 3, 12),  # A second model at every fourth frame.
        ("aA" * 12, 12),  # Two models of one name, and of different sizes.
        ("aAAA" * 3, 12),  # One model in two shapes.
        ("c" + "ab" * 12, 12),
        ("a" * 5 + "b" * 7, 12),
        ("ab", 1),
    ],
)
def test_figures_are_for_a_turn_of_the_loop_however_many_graphs_run_in_it(order, turns):
    with sm.profile(libraries=True) as profile:
        for letter in order:
            run(letter.lower(), 16 if letter.isupper() else 8)
        np.empty(1200, "uint8")
    report = report_of(profile)
    assert (report["totals"]["runs"], report["totals"]["turns"]) == (len(order), turns)
    assert [line["nbytes_per_run"] for line in report["lines"] if line["causes"]] == [1200 / turns]
    assert runtime.compare_reports(report, report)["totals"]["temporary_bytes"]["after"] == 1200 / turns


def test_two_real_graphs_of_one_name_share_a_turn(sim):
    first, second = sim.graph().bind(), sim.graph().bind()
    with sm.profile(libraries=True) as profile:
        for _ in range(5):
            np.empty(1024, "uint8")
            first.run()
            second.run()
    assert re.search(r"in 5 turns of the loop.*bytes per turn.* 1\.0 KiB +\S+ +np\.empty", str(profile), re.DOTALL)


@pytest.mark.parametrize("runs", [0, 1, 6])
def test_what_is_made_before_the_loop_is_not_told_to_leave_it(runs):
    with sm.profile(libraries=True) as profile:
        pair = np.empty(100), np.empty(100)
        ring = [np.zeros(100) for _ in range(4 if runs > 1 else 1)]
        for turn in range(6):
            fresh = np.empty(100)
            if turn < runs:
                run("a")
    fixes = {line.source.split()[0]: line.fixes[0] for line in profile.lines if line.fixes}
    assert fixes["pair"] == fixes["ring"] and "none is needed" in fixes["pair"] and "once" in fixes["fresh"]
    del pair, ring, fresh


def test_slow_work_outside_the_loop_is_listed_apart():
    def wait_for_samples():
        for _ in range(100):
            time.sleep(0.05)
            if any(line.source.startswith("time.") for line in profile.lines):
                break

    with sm.profile(libraries=True) as profile:
        wait_for_samples()
        for _ in range(3):
            np.empty(100)
            run("a")
    table = profile.table(100)
    assert table.index("np.empty") < table.index("outside the loop") < table.index("time.sleep")


def test_a_loop_that_keeps_registering_is_never_said_to_have_no_copies(sim):
    graph, ring = sim.graph(), [sm.Tensor(64, "float32", shareable=True) for _ in range(4)]
    with sm.profile() as fresh:
        for _ in range(30):
            x = sm.Tensor(64, "float32", shareable=True).numpy()
            graph.run({"a": x, "b": x})
    with sm.profile() as reused:
        for turn in range(30):
            x = ring[turn % 4].numpy()
            graph.run({"a": x, "b": x})
    assert "no copies" not in str(fresh) and f"keeps registering new memory, {fresh.registrations} times" in str(fresh)
    assert [line.source[:9] for line in fresh.lines if line.fixes] == ["graph.run"]
    assert "no copies" in str(reused)


def test_many_parts_have_a_total_for_each_device():
    with sm.profile() as profile:
        for part in [*range(52)] * 2:
            label = f"{part} {'cpu: TopK' if part % 2 else 'npu'}"
            events.emit(sm.Event("part", 0, 1000 * (part + 1), 0, __file__, 1, "model", label))
    devices = [(row["device"], row["parts"], row["seconds"]) for row in report_of(profile)["devices"]]
    assert devices == [("npu", 26, pytest.approx(2 * 26 * 26e-6)), ("cpu", 26, pytest.approx(2 * 26 * 27e-6))]
    rows = [" ".join(row.split()) for row in profile.table(3).splitlines() if row.startswith(("model", "and 49"))]
    assert rows[:3] == ["model npu in all: 26 parts 1.35 ms", "model cpu in all: 26 parts 1.40 ms", rows[2]]
    assert rows[2].startswith("model 51 cpu") and rows[5:] == ["and 49 faster parts"]


def test_the_memory_chart_follows_the_temporaries():
    shared = noise(64)
    with sm.profile(libraries=True) as profile:
        for _ in range(3000):
            shared * 2
    made = [sample["made_bytes"] for sample in report_of(profile)["temporary_memory"]]
    assert made == sorted(made) and made[-1] == 3000 * 256 and 2 < len(made) <= 1001
