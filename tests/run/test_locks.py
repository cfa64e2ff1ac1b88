"""Contexts with locks of their own, as on a device.

The backend is the device's class over sim. Its calls meet as they would on a device, and only then take turns
in the emulator, which has one VTCM.
"""

import concurrent.futures
import sys
import threading

import pytest
from child import in_child
from graphs import assert_close, noise, wrapped_api
from support import MIB

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._qnn import backends, libraries
from qnn_exec._qnn.abi import ffi
from qnn_exec._qnn.backend import Backend


class Device:
    def __init__(self):
        self.sim, self.one_vtcm = backends.get("sim"), threading.Lock()
        self.inside_execute = lambda: None
        calls = dict.fromkeys(("contextFree", "graphRetrieve"), self.in_turn)
        api = wrapped_api(self.sim.api, graphExecute=self.execute, contextCreateFromBinary=self.load, **calls)
        self.backend = Backend(self.sim.path, api)
        self.backend._log, self.backend._handle = self.sim._log, self.sim._handle
        self.backend.device = lambda soc: self.sim.device(57)

    def in_turn(self, call, *arguments):
        with self.one_vtcm:
            return call(*arguments)

    def load(self, call, backend, device, options, *rest):
        return self.in_turn(call, backend, device, ffi.NULL, *rest)  # The emulator refuses a group's option.

    def execute(self, call, *arguments):
        self.inside_execute()
        return self.in_turn(call, *arguments)

    def runs_meet(self, contexts, patience):
        """Whether a run of each is inside QNN at one moment."""
        barrier, met = threading.Barrier(len(contexts)), []

        def meet():
            try:
                met.append(barrier.wait(patience))
            except threading.BrokenBarrierError:
                met.append(None)

        self.inside_execute = meet
        with concurrent.futures.ThreadPoolExecutor(len(contexts)) as threads:
            list(threads.map(adds, contexts))
        return None not in met


@pytest.fixture
def device(monkeypatch, live):
    made = Device()
    monkeypatch.setitem(backends._started, made.sim.path, made.backend)
    return made


def adds(context, seed=0):
    a, b = sm.Tensor(64, "float32", shareable=True).numpy(), noise(64, seed=seed)
    a[:] = seed
    assert_close(context.graph().run({"a": a, "b": b})["y"], a + b)


def test_contexts_run_at_once(device, adder_file):
    assert device.runs_meet([qe.load(adder_file, "sim") for _ in range(3)], patience=60)


def test_the_runs_of_one_context_take_turns(device, adder_file):
    assert not device.runs_meet([qe.load(adder_file, "sim")] * 2, patience=0.5)


def test_a_group_shares_a_lock_and_two_groups_do_not(device, adder_file, spilling):
    first, second = (qe.load_group([adder_file, adder_file, spilling], "sim") for _ in range(2))
    assert not device.runs_meet(first[:2], patience=0.5)
    assert device.runs_meet([first[0], second[1]], patience=60)


def test_threads_load_run_trim_and_close_contexts_of_their_own(device, adder_file, counts):
    def work(number):
        for turn in range(40):
            with qe.load(adder_file, "sim") as own:
                for context in (own, common[turn % 2], own):
                    adds(context, number + turn)
                    sm.trim()

    common = [qe.load(adder_file, "sim") for _ in range(2)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    common.clear()
    assert counts.live_contexts == counts.live_handles == 0


def test_memory_that_waits_for_a_run_to_end_is_waited_for(device, adder_file):
    context, running, may_finish = qe.load(adder_file, "sim"), threading.Event(), threading.Event()
    kept, dropped = sm.empty(8 * MIB, "uint8"), sm.empty(60 * MIB, "uint8")
    context.register(dropped)
    device.inside_execute = lambda: (running.set(), may_finish.wait(60))
    with concurrent.futures.ThreadPoolExecutor() as threads:
        run = threads.submit(adds, context)
        running.wait(60)
        del dropped
        sm.configure(limit=sm.stats().in_use_bytes + 92 * MIB)
        try:
            threading.Timer(0.3, may_finish.set).start()
            assert sm.empty(70 * MIB, "uint8").nbytes > kept.nbytes
        finally:
            sm.configure(limit="auto")
        run.result()


def test_a_context_dropped_during_anothers_run_goes_when_that_ends(adder_file, spy, counts):
    def execute(real, *arguments):
        others.clear()
        seen.append(counts.live_contexts)
        return real(*arguments)

    others, seen = [qe.load(adder_file, "sim").graph().bind()], []
    spy("sim", graphExecute=execute)
    context = qe.load(adder_file, "sim")
    adds(context)
    assert (seen, counts.live_contexts) == ([2], 1)


@in_child
def test_a_device_never_imports_the_emulators_quirks(adder_file):
    libraries.is_emulator = lambda path: False
    assert type(backends.get("sim")) is Backend
    Backend.device = lambda self, soc, device=Backend.device: device(self, 57)
    qe.load(adder_file, "sim").graph().bind().run()
    assert "qnn_exec._qnn.emulator" not in sys.modules
