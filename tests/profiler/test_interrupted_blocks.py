"""Seeded storms of real signals."""

import builtins
import contextlib
import os
import random
import signal
import socket
import sys

import numpy as np
import pytest
from child import in_child
from support import memfd

import sharedmem as sm
from sharedmem import _core, runtime
from sharedmem.runtime import events

pytestmark = pytest.mark.needs("signals")


def storm(work, check=lambda: None, count=1500, longest=150e-6, kind="KeyboardInterrupt"):
    """Each signal must surface as its own exception: a lost one leaves the loop spinning."""
    interrupt = getattr(builtins, kind)

    def handler(*_):
        raise interrupt

    sys.unraisablehook = lambda lost: print("lost:", repr(lost.exc_value), lost.object, file=sys.stderr)
    signal.signal(signal.SIGALRM, handler)
    choose = random.Random(0)
    work()
    for _ in range(count):
        with contextlib.suppress(interrupt):
            signal.setitimer(signal.ITIMER_REAL, choose.uniform(1e-6, longest))
            for _ in range(10_000_000):
                work()
            raise AssertionError("the interrupt was lost")
        check()
    assert sm.stats().live_buffers == 0 and _core.is_valid()


@pytest.mark.parametrize("kind", ["KeyboardInterrupt", "TimeoutError"])
@in_child(quiet=True, timeout=60)
def test_no_block_leaves_anything_installed(kind):
    buffer, profile = sm.Buffer.host(1), sm.profile(libraries=True)
    finders = list(sys.meta_path)

    def check():
        assert not (events.watchers or events.listeners or events.copies_are_banned() or sm.is_shared(np.ones(1)))
        assert sys.meta_path == finders

    for make in (sm.no_copies, sm.numpy_allocator, lambda: profile, buffer.cpu_access):

        def work(make=make):
            with make():
                pass

        storm(work, check, kind=kind)


@pytest.mark.parametrize("kind", ["KeyboardInterrupt", "TimeoutError"])
@in_child(quiet=True, timeout=60)
def test_under_numpy_allocator_an_interrupt_is_no_memory_error(kind):
    def work():
        with sm.numpy_allocator():
            np.empty(10)
            sm.trim()

    storm(work, count=300, longest=2e-3, kind=kind)
    with sm.profile(libraries=True):
        storm(lambda: np.ones(10).__setitem__(..., np.ones(10)), count=500, longest=1e-3, kind=kind)
    sm.configure(debug=True)
    with sm.numpy_allocator():
        storm(lambda: np.zeros(10) * 2, kind=kind)


@in_child(quiet=True, timeout=60)
def test_an_interrupt_in_a_deallocator_is_raised_later_and_the_work_is_done():
    pins = []

    def drop_retired(wait):
        sum(number for number in range(200))
        pins[:] = [pin for pin in pins if not pin.retired]

    def work():
        array = sm.Tensor(1, shareable=True).numpy()
        pins.append(runtime.Pin(runtime.block_around(array, "it")))

    def check():
        assert not pins and not runtime.retired_regions()

    runtime.on_retirement(drop_retired)
    storm(work, check)


@in_child(quiet=True, timeout=60)
def test_no_block_or_fd_leaks():
    fd, manager, addresses = memfd(b"x"), sm.SharedBuffer(), []

    def allocate():
        addresses[:] += [manager.alloc_mem(1)]

    def free():
        while addresses:
            manager.free_mem(addresses.pop())

    storm(allocate, free, longest=30e-6)

    adopted, pair = sm.Buffer.from_fd(fd, shareable=True), list(socket.socketpair())
    sm.trim()
    fds = len(os.listdir("/proc/self/fd"))

    def reconnect():
        for end in pair:
            end.close()
        pair[:] = socket.socketpair()
        assert len(os.listdir("/proc/self/fd")) == fds

    storm(lambda: sm.Buffer.from_fd(fd), reconnect)
    sm.send(pair[0], adopted)
    storm(lambda: (sm.recv(pair[1]), sm.send(pair[0], adopted)), lambda: (reconnect(), sm.send(pair[0], adopted)))


@in_child(timeout=120)
def test_an_interrupt_leaves_memray_stopped():
    profile = sm.profile(native=True)

    def work():
        with profile:
            pass

    def check():
        assert not events.listeners and sys.getprofile() is None

    storm(work, check, count=60, longest=10e-3)
    with profile:
        bytearray(1 << 20)
    assert profile.native_allocations[0].nbytes > 1 << 20
