"""However `run_async` is cancelled, control comes back only when the run has ended."""

import asyncio
import concurrent.futures
import threading

import anyio
import pytest

import qnn_exec as qe


@pytest.fixture(params=["graph", "binding"])
def slow(request, adder_file, spy):
    """Starts a run that takes a while, and lists what has happened to it."""
    history = []

    def execute(real, *arguments):
        history.append("began")
        threading.Event().wait(0.25)
        status = real(*arguments)
        history.append("ended")
        return status

    spy("sim", graphExecute=execute)
    graph = qe.load(adder_file, "sim").graph()
    step = graph.bind()
    return step.run_async if request.param == "binding" else lambda: graph.run_async(step.inputs, step.outputs), history


async def begun(history):
    while not history:
        await asyncio.sleep(0.001)


@pytest.mark.parametrize("times", [1, 2, 5])
def test_cancelled(slow, times):
    start, history = slow

    async def main():
        task = asyncio.ensure_future(start())
        await begun(history)
        for _ in range(times):
            task.cancel()
            await asyncio.sleep(0.002)
        await asyncio.wait([task])
        assert task.cancelled() and history == ["began", "ended"]

    asyncio.run(main())


def test_inside_anyios_scope(slow):
    start, history = slow

    async def main():
        with anyio.move_on_after(0.1) as scope:
            await start()
        assert scope.cancelled_caught and history in ([], ["began", "ended"])

    anyio.run(main)


def test_closed(slow):
    start, history = slow

    async def main():
        running = start()
        running.send(None)
        await begun(history)
        running.close()
        assert history == ["began", "ended"]

    asyncio.run(main())


def test_a_run_that_has_not_begun_never_does(slow):
    start, history = slow

    async def main():
        loop, busy = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(1))
        loop.run_in_executor(None, busy.wait)
        task = asyncio.ensure_future(start())
        await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.sleep(0.01)
        busy.set()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    assert history == []
