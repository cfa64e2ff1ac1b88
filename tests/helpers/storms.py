"""Real signals that raise KeyboardInterrupt at seeded moments, as Ctrl-C does. For a child process."""

import gc
import random
import signal
import sys
import time
import timeit


def storm(work, interrupts, seed=0):
    """Cuts `work` short this many times, at moments spread over the time that it takes."""
    lost, choose = [], random.Random(seed)
    sys.unraisablehook = lambda unraisable: lost.append(repr(unraisable.object))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    span = min(timeit.repeat(work, setup=gc.enable, number=1, repeat=8))
    for _ in range(interrupts):
        deadline = time.monotonic() + 20 + 2 * span
        try:
            signal.setitimer(signal.ITIMER_REAL, choose.uniform(1e-6, 2 * span))
            while not lost and time.monotonic() < deadline:
                work()
        except KeyboardInterrupt:
            continue
        raise AssertionError(f"an interrupt was swallowed: {lost}")
