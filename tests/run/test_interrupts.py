"""Ctrl-C at any moment leaves the next call working, and nothing behind."""

import contextlib
import gc
import itertools

import numpy as np
import psutil
import pytest
from child import in_child, run_child
from graphs import SimCounts, adder, assert_close, noise
from storms import storm

import qnn_exec as qe
import sharedmem as sm

pytestmark = pytest.mark.needs("signals")

TURNS = itertools.count()


def fresh():
    tensor = sm.Tensor(64, "float32", shareable=True).numpy()
    tensor[:] = next(TURNS) % 50
    return tensor


def adds(context):
    a, b = fresh(), noise(64)
    assert np.allclose(context.graph().run({"a": a, "b": b})["y"], a + b, atol=0.05)


@contextlib.contextmanager
def nothing_is_left(model):
    adds(qe.load(model, "sim"))
    sm.trim()
    fds = psutil.Process().num_fds()
    yield
    adds(qe.load(model, "sim"))
    gc.collect()
    sm.trim()
    left = SimCounts()._read()
    assert (left.live_contexts, left.live_handles, left.mapped_fds, left.handles_left_at_context_free) == (0,) * 4
    assert (sm.stats().live_buffers, sm.stats().regions, psutil.Process().num_fds()) == (0, 0, fds)


@in_child(quiet=True)
def test_a_storm_of_interrupts_over_load(adder_file):
    with nothing_is_left(adder_file):
        storm(lambda: qe.load(adder_file, "sim"), 300)


@in_child(quiet=True)
def test_a_storm_of_interrupts_over_load_and_close(adder_file):
    with nothing_is_left(adder_file):

        def work():
            with qe.load(adder_file, "sim") as context:
                context.set_performance("burst")
                adds(context)

        storm(work, 400)


@in_child(quiet=True)
def test_a_storm_of_interrupts_over_register(adder_file):
    with nothing_is_left(adder_file):
        with qe.load(adder_file, "sim") as context:
            kept = sm.zeros((8, 64), "float32")

            def work():
                context.register([fresh(), fresh()])
                context.register(list(kept) if next(TURNS) % 2 else list(kept.reshape(8, 8, 8)))

            storm(work, 1500)
            assert_close(context.graph().run({"a": kept[0], "b": kept[1]})["y"], 0)
            adds(context)
        kept = None


@in_child(quiet=True)
def test_a_storm_of_interrupts_over_run(adder_file):
    with nothing_is_left(adder_file), qe.load(adder_file, "sim") as context:
        storm(lambda: adds(context), 1500)
        sm.trim()
        assert SimCounts()._read().live_handles == 0
        adds(context)


@in_child(quiet=True)
def test_a_storm_of_interrupts_over_bind(adder_file):
    with nothing_is_left(adder_file):
        with qe.load(adder_file, "sim") as context:
            old = context.graph().bind({"a": fresh()})

            def work():
                step = context.graph().bind({"a": fresh(), "b": fresh()})
                assert np.allclose(step.run()["y"], step.inputs["a"] + step.inputs["b"], atol=0.1)
                assert np.allclose(old.run()["y"], old.inputs["a"], atol=0.1)

            storm(work, 1500)
            work()
        old = None


@in_child(quiet=True)
def test_a_storm_of_interrupts_over_a_profiled_run(adder_file):
    with nothing_is_left(adder_file), qe.load(adder_file, "sim") as context, sm.profile(qnn=True):
        storm(lambda: adds(context), 500)
        adds(context)


@in_child(quiet=True)
def test_a_storm_of_interrupts_over_reloading_for_another_vtcm_size(adder_file):
    with nothing_is_left(adder_file):
        contexts = [qe.load(adder_file, "sim"), qe.compile(adder(), backend="sim", vtcm_mb=2)]
        storm(lambda: list(map(adds, contexts)), 200)
        list(map(adds, contexts))
        contexts.clear()


def test_the_check_notices_a_context_that_stays(adder_file):
    def child(model):
        with nothing_is_left(model):
            _kept = qe.load(model, "sim")

    assert "AssertionError" in run_child(child, adder_file, status=1).stderr
