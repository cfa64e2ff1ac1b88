"""Ctrl-C at any moment leaves the next call working, and nothing behind."""

import pytest
from support import python

pytestmark = pytest.mark.needs("signals")

PRELUDE = """
        import gc, itertools, psutil, qnn_exec as qe
        from graphs import SimCounts, assert_close, noise
        from storms import storm
        model, turns = sys.argv[1], itertools.count()
        def fresh():
            tensor = sm.Tensor(64, "float32", shareable=True).numpy()
            tensor[:] = next(turns) % 50
            return tensor
        def adds(context):
            a, b = fresh(), noise(64)
            assert np.allclose(context.graph().run({"a": a, "b": b})["y"], a + b, atol=0.05)
        adds(qe.load(model, "sim"))
        sm.trim()
        fds = psutil.Process().num_fds()
"""
NOTHING_IS_LEFT = """
        adds(qe.load(model, "sim"))
        gc.collect()
        sm.trim()
        left = SimCounts()._read()
        assert (left.live_contexts, left.live_handles, left.mapped_fds, left.handles_left_at_context_free) == (0,) * 4
        assert (sm.stats().live_buffers, sm.stats().regions, psutil.Process().num_fds()) == (0, 0, fds)
"""
STORMS = {
    "load": """
        storm(lambda: qe.load(model, "sim"), 300)
    """,
    "load and close": """
        def work():
            with qe.load(model, "sim") as context:
                context.set_performance("burst")
                adds(context)
        storm(work, 400)
    """,
    "register": """
        with qe.load(model, "sim") as context:
            kept = sm.zeros((8, 64), "float32")
            def work():
                context.register([fresh(), fresh()])
                context.register(list(kept) if next(turns) % 2 else list(kept.reshape(8, 8, 8)))
            storm(work, 1500)
            assert_close(context.graph().run({"a": kept[0], "b": kept[1]})["y"], 0)
            adds(context)
        del kept
    """,
    "run": """
        with qe.load(model, "sim") as context:
            storm(lambda: adds(context), 1500)
            sm.trim()
            assert SimCounts()._read().live_handles == 0
            adds(context)
    """,
    "bind": """
        with qe.load(model, "sim") as context:
            old = context.graph().bind({"a": fresh()})
            def work():
                step = context.graph().bind({"a": fresh(), "b": fresh()})
                assert np.allclose(step.run()["y"], step.inputs["a"] + step.inputs["b"], atol=0.1)
                assert np.allclose(old.run()["y"], old.inputs["a"], atol=0.1)
            storm(work, 1500)
            work()
        del old
    """,
    "profiled": """
        with qe.load(model, "sim") as context, sm.profile(qnn=True):
            storm(lambda: adds(context), 500)
            adds(context)
    """,
    "reloading for another VTCM size": """
        from graphs import adder
        contexts = [qe.load(model, "sim"), qe.compile(adder(), backend="sim", vtcm_mb=2)]
        storm(lambda: list(map(adds, contexts)), 200)
        list(map(adds, contexts))
        del contexts
    """,
}


@pytest.mark.parametrize("name", STORMS)
def test_a_storm_of_interrupts_over(name, adder_file):
    assert python(PRELUDE + STORMS[name].rstrip() + NOTHING_IS_LEFT, adder_file).stderr == ""


def test_the_check_notices_a_context_that_stays(adder_file):
    result = python(PRELUDE + '        kept = qe.load(model, "sim")' + NOTHING_IS_LEFT, adder_file, status=1)
    assert "AssertionError" in result.stderr
