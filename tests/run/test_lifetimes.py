import gc
import itertools
import logging
import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from child import in_child, run_child
from graphs import SimCounts, assert_close
from leaks import growth
from onnx_models import parsed
from support import raises

import qnn_exec as qe
import sharedmem as sm
from sharedmem import _core


@pytest.mark.parametrize("backend", ["sim", "htp"])
def test_dropped_in_every_order_or_alive_at_exit(adder_file, backend):
    def child(adder_file, backend):
        logging.basicConfig(level=logging.DEBUG)
        gc.disable()  # Nothing may wait for the collector.

        def make():
            context, buffer = qe.load(adder_file, backend), sm.Buffer(256, shareable=True)
            binding = context.graph().bind({"a": buffer})
            binding.run()
            return [context, binding, buffer, np.frombuffer(buffer, "float32")]

        for order, closing in itertools.product(itertools.permutations(range(4)), (False, True)):
            parts = make()
            for position in order:
                if closing and hasattr(parts[position], "close"):
                    parts[position].close()
                parts[position] = None
                sm.trim()
                assert parts[3] is None or not parts[3].any()
            assert sm.stats().live_buffers == sm.stats().regions == 0
        assert SimCounts()._read().handles_left_at_context_free == 0
        _alive, cycle = make(), make()
        cycle.append(cycle)

    assert "Exception" not in run_child(child, adder_file, backend, timeout=300).stderr


@in_child(timeout=300)
def test_exit_while_daemon_threads_run(adder_file):
    def spin(step):
        try:
            while True:
                step.run()
                started.set()
        except ValueError:
            pass

    def reload():
        try:
            while True:
                qe.load(adder_file).graph().bind().run()
        except (ValueError, RuntimeError):
            pass

    started = threading.Event()
    threading.Thread(target=reload, daemon=True).start()
    for _ in range(3):
        threading.Thread(target=spin, args=(qe.load(adder_file, "sim").graph().bind(),), daemon=True).start()
    started.wait()


@pytest.mark.needs("fork")
def test_a_forked_child_finds_its_contexts_inert(adder_file):
    def child(adder_file):
        context = qe.load(adder_file, "sim")
        graph = context.graph()
        step = graph.bind()
        step.inputs["a"][:] = 3
        step.run()
        counts = SimCounts()
        warnings.filterwarnings("ignore", ".*multi-threaded")  # Python 3.12 warns of QNN's threads.
        if os.fork() == 0:
            for use in (step.run, graph.bind, lambda: graph.run(dict(step.inputs)), lambda: qe.load(adder_file, "sim")):
                assert "spawn" in raises(RuntimeError, use)
            context.close()
            del context, graph, step, use
            gc.collect()
            sm.trim()
            assert counts.executions == counts.deregistrations == counts.live_handles == counts.register_calls == 0
            print("child done")
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        step.inputs["b"][:] = 4
        assert_close(step.run()["y"], 7)

    result = run_child(child, adder_file, timeout=300)
    assert (result.stdout, result.stderr) == ("child done\n", "")


@pytest.mark.needs("signals")
@in_child(timeout=300)
def test_closing_from_a_signal_handler_or_another_thread(adder_file):
    def run_until_closed(by_signal):
        context = qe.load(adder_file, "sim")
        graph, x = context.graph(), np.ones(64)
        signal.signal(signal.SIGALRM, lambda *_: context.close())
        signal.setitimer(signal.ITIMER_REAL, 0.003) if by_signal else threading.Timer(0.003, context.close).start()
        assert "closed" in raises(ValueError, lambda: [graph.run({"a": x, "b": x}) for _ in itertools.count()])
        return context

    for by_signal in (True, False) * 20:
        _kept = run_until_closed(by_signal)
    assert SimCounts()._read().live_handles == 0


@in_child(timeout=300)
def test_eight_threads_allocate_export_run_and_free(adder_file):
    sys.setswitchinterval(1e-5)
    contexts = [qe.load(adder_file, backend) for backend in ("sim", "sim", "htp")]

    def work(number):
        for turn in range(150):
            graph = contexts[(number + turn) % 3].graph() if turn % 50 else qe.load(adder_file, "sim").graph()
            tensor = sm.Tensor(64, "float32", shareable=turn % 5 == 0)
            np.from_dlpack(tensor)[:] = number
            other = np.full(64, turn, "float32" if turn % 3 else "float64")
            inputs = {"a": tensor, "b": other if turn % 4 else sm.asarray(other, "float32")}
            outputs = graph.run(inputs) if turn % 4 else graph.bind(inputs).run()
            assert_close(outputs["y"], number + turn)
            sm.trim()

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    for context in contexts:
        context.close()
    assert _core.is_valid() and sm.stats().live_buffers == SimCounts()._read().live_handles == 0


@in_child(timeout=300)
def test_a_million_allocation_cycles_stay_flat():
    def work(cycle):
        _array = sm.empty(1 + cycle * 7919 % 70_000, "uint8")
        if cycle % 20 == 0:
            np.from_dlpack(sm.Tensor(9, shareable=cycle % 1000 == 0)), sm.Arena({"a": (1, "int8")})

    assert not (grown := growth(work, 1_000_000)), grown


@in_child(timeout=300)
def test_a_thousand_load_bind_run_close_cycles_stay_flat(adder_file):
    def work(cycle):
        with qe.load(adder_file, "sim") as context:
            context.graph().bind({"a": sm.Tensor(64, "float32", shareable=True)}).run()

    assert not (grown := growth(work, 1000)), grown


@in_child(timeout=300)
def test_the_leak_check_catches_planted_leaks():
    planted = []
    assert set(growth(lambda _: planted.append(sm.Buffer(1, shareable=True)), 20)) == {"fds", "mappings", "buffers"}
    assert set(growth(lambda _: planted.append(sm.empty(1)), 20)) == {"buffers"}
    assert "rss" in growth(lambda cycle: planted.append(str(cycle)), 200_000)


@pytest.mark.parametrize("nodes", ["a = Add(x, x) y = Sinh(a)", "y = Sinh(x)"])
@in_child(quiet=True, timeout=300)
def test_parts_on_the_cpu_survive_a_fork_and_an_exit_during_a_run(nodes):
    warnings.simplefilter("ignore")
    context = qe.compile_onnx(parsed(f"g (float[64] x) => (float[64] y) {{ {nodes} }}"), cpu_fallback=True)
    step, started = context.graph().bind(), threading.Event()
    step.run()
    if hasattr(os, "fork"):
        if os.fork() == 0:
            signal.alarm(60)
            assert "spawn" in raises(RuntimeError, step.run)
            del context, step
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7

    def spin():
        raises(ValueError, lambda: all(step.run() and not started.set() for _ in itertools.count()))

    threading.Thread(target=spin, daemon=True).start()
    started.wait()
