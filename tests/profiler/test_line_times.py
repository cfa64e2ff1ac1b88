"""Each line's time. A planted line lasts until a deadline, and is compared with its own time in the same run."""

import collections
import json
import os
import signal
import sys
import threading
import time
from time import perf_counter as now

import numpy as np
import pytest
from child import in_child

import sharedmem as sm
from sharedmem import _core
from sharedmem._profiling import sampling

LONG_ENOUGH = 0.25


def seconds_by_source(profile):
    found = collections.Counter()
    for line in profile.lines:
        found[line.source.partition("  #")[0]] += line.seconds
    return found


def wait_until_seen(profile, source, work):
    """Repeats the work until its line has most of the time, so that no load can make a test fail."""
    for _ in range(2000):
        work()
        if profile.lines and profile.lines[0].source.startswith(source):
            return
    raise AssertionError(str(profile))


def nap():
    time.sleep(0.02)


def planted(numbers, array, spent):
    """Each comes many times, and a call or a jump follows it, where a sampler that needed the GIL would land."""
    start = now()
    while now() - start < LONG_ENOUGH:
        found = -1 in numbers
    spent["found = -1 in numbers"] += now() - start
    start = now()
    while now() - start < LONG_ENOUGH:
        array = array**0.99
    spent["array = array**0.99"] += now() - start
    start = now()
    while now() - start < LONG_ENOUGH:
        json.dumps(numbers[:5000], indent=1)
    spent["json.dumps(numbers[:5000], indent=1)"] += now() - start
    start = now()
    time.sleep(LONG_ENOUGH)
    spent["time.sleep(LONG_ENOUGH)"] += now() - start
    return found


@pytest.mark.parametrize("thread", ["main", "other"])
def test_each_line_gets_its_own_time_whether_or_not_it_holds_the_gil(thread):
    spent, arguments = collections.Counter(), (list(range(300_000)), np.full(200_000, 2.0))
    with sm.profile() as profile:
        # The error shrinks with each round, and a line that is charged to another never comes right.
        for _ in range(100):
            worker = threading.Thread(target=planted, args=(*arguments, spent))
            worker.run() if thread == "main" else (worker.start(), worker.join())
            found = seconds_by_source(profile)
            if (measured := {source: found[source] for source in spent}) == pytest.approx(spent, rel=0.2):
                break
    assert measured == pytest.approx(spent, rel=0.2) and len(spent) == 4
    assert [line.seconds for line in profile.lines] == sorted((line.seconds for line in profile.lines), reverse=True)


def test_time_outranks_bytes_in_every_report(tmp_path):
    with sm.profile(libraries=True) as profile:
        np.empty(2**20)
        wait_until_seen(profile, "time.sleep(0.02)", lambda: [nap() for _ in range(10)])
    lines = [line for line in profile.lines if line.source in ("time.sleep(0.02)", "np.empty(2**20)")]
    assert [(line.filename, line.nbytes) for line in lines] == [(__file__, 0), (__file__, 8 << 20)]
    assert lines[0].lineno == nap.__code__.co_firstlineno + 1
    profile.save(tmp_path / "p.html")
    stored = json.dumps(json.loads(profile.to_json())["lines"])
    for text in (profile.table(100), stored, (tmp_path / "p.html").read_text("utf-8").partition('"lines": [{')[2]):
        assert text.index("time.sleep(0.02)") < text.index("np.empty(2**20)")


def test_the_clock_runs_only_while_a_profile_is_open_and_profiles_nest():
    start = now()
    with sm.profile() as outer:
        with sm.profile() as inner:
            wait_until_seen(inner, "time.sleep(0.02)", nap)
        open_for = now() - start
        wait_until_seen(outer, "time.sleep(0.03)", lambda: (
            time.sleep(0.03)
        ))  # fmt: skip
    assert "time.sleep(0.03)" not in seconds_by_source(inner) and inner.lines[0].seconds <= open_for
    with inner:
        wait_until_seen(inner, "time.sleep(0.04)", lambda: (
            time.sleep(0.04)
        ))  # fmt: skip
    assert "time.sleep(0.02)" in seconds_by_source(inner) and "time.sleep(0.04)" not in seconds_by_source(outer)


@pytest.mark.parametrize("filename", ["plain.py", "caf\xe9.py", "\u76f8\u673a.py", "\U0001f4f7.py"])
def test_every_line_of_a_long_function_is_decoded_as_python_does(filename):
    steps = ["ask()", *[""] * 300, "ask()", "for _ in 'ab': ask()", "max(0,", "", "ask(),", "0)"]
    steps += ["[ask() for _ in 'a']", "try: 1 / 0", "except Exception: ask()", "x = 0;" * 40 + "ask()"]
    timer, seen = sampling.LineTimer(True), []
    timer.start(), timer.stop()

    def ask():
        seen.append((sys._getframe(1).f_lineno, timer._sampler.own_line()))
        return 0

    ask.__code__ = ask.__code__.replace(co_filename="<frozen by this test>")
    exec(compile("\n".join(steps * 30), filename, "exec"), {"ask": ask})
    assert len(seen) == 240 and [found for _, found in seen] == [(filename, lineno) for lineno, _ in seen]


def test_a_debuggers_and_a_profilers_hooks_are_left_alone():
    heard, before = set(), (sys.gettrace(), sys.getprofile())

    def hook(frame, event, _):
        heard.add((frame.f_code.co_name, event))
        return hook if frame.f_code is nap.__code__ else None

    sys.settrace(hook), sys.setprofile(hook)
    try:
        with sm.profile() as profile:
            wait_until_seen(profile, "time.sleep(0.02)", lambda: [nap() for _ in range(10)])
            assert sys.gettrace() is sys.getprofile() is hook
    finally:
        sys.settrace(before[0]), sys.setprofile(before[1])
    assert {("nap", "line"), ("nap", "c_call")} <= heard


@pytest.mark.parametrize("lack", ["reading", "layout"])
def test_where_frames_cannot_be_read_the_report_says_so_and_ranks_by_bytes(monkeypatch, lack):
    if lack == "reading":
        monkeypatch.setattr(_core, "code_bytes", lambda *_: None)
    else:
        monkeypatch.setattr(sampling, "_FRAME_FIELDS", [(16, 24, 40)])
    monkeypatch.setattr(sampling, "_layout", sampling._layout.__wrapped__)
    with sm.profile(libraries=True) as profile:
        np.empty(100)
        np.empty(1000)
    assert [(line.seconds, line.nbytes) for line in profile.lines] == [(0, 8000), (0, 800)]
    assert "not watched: the time of each line, since this" in str(profile)


@in_child(timeout=120)
def test_threads_frames_and_code_may_die_under_the_sampler_and_python_may_exit():
    def dive(depth):
        return sum(dive(depth - 1) for _ in "a") if depth else 0

    def churn():
        for number in range(20):
            exec(compile("dive(150)", f"gone {number}", "exec"), {"dive": dive})

    profiles = [sm.profile().__enter__() for _ in range(4)]
    while len(profiles[0].lines) < 3:
        for _ in range(15):
            threads = [threading.Thread(target=churn) for _ in range(3)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
    threading.Thread(target=lambda: [dive(50) for _ in iter(int, 1)], daemon=True).start()


@pytest.mark.needs("fork")
@in_child(timeout=120)
def test_a_forked_child_can_close_the_profile_and_time_its_own():
    with sm.profile() as inherited:
        child = os.fork()
    if not child:
        with inherited:
            wait_until_seen(inherited, "time.sleep(0.02)", nap)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.needs("signals")
@in_child(timeout=120)
def test_ctrl_c_never_goes_to_the_sampler_and_its_thread_ends():
    def blocks_ctrl_c(thread):
        with open(f"/proc/self/task/{thread}/status") as status:
            return int(status.read().partition("SigBlk:")[2].split()[0], 16) >> (signal.SIGINT - 1) & 1

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
    before = set(os.listdir("/proc/self/task"))
    try:
        with sm.profile():
            (sampler,) = set(os.listdir("/proc/self/task")) - before
            assert blocks_ctrl_c(sampler) and not blocks_ctrl_c(os.getpid())
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(600)
    except KeyboardInterrupt:
        while sampler in os.listdir("/proc/self/task"):
            nap()
