"""A run on another thread, to be awaited."""

import contextvars
import threading
from collections.abc import Callable
from typing import TypeVar

from sharedmem.runtime import events

Result = TypeVar("Result")


async def in_thread(work: Callable[[], Result], line: tuple[str, int]) -> Result:
    """Call `work` on another thread, with its events attributed to the user's `line`.

    A run cannot be stopped, and uses its arrays until it ends. So however this is cancelled, and however often, it
    returns only when the run has ended or will never begin.
    """
    import asyncio

    variables, running, is_wanted = contextvars.copy_context(), threading.RLock(), True
    variables.run(events.handed_over_from.set, line)

    def run_if_wanted() -> Result:
        with running:
            if not is_wanted:
                raise asyncio.CancelledError
            return variables.run(work)

    cancellation: asyncio.CancelledError | None = None
    try:
        future = asyncio.get_running_loop().run_in_executor(None, run_if_wanted)
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                is_wanted = False
                # anyio swallows the cancellations that bear its message, so the task's own must win.
                if cancellation is None or not error.args:
                    cancellation = error
    finally:
        # A coroutine that is closed, as when its loop has gone, can only block.
        is_wanted = False
        with running:
            pass
    if cancellation is not None:
        raise cancellation
    return future.result()
