"""No thread waits while another maps or unmaps. The provider stalls until the test lets it go, so a wait is a hang."""

import contextlib
import ctypes
import functools
import os
import threading
import time

import numpy as np
import pytest
from child import in_child, run_child
from support import raises, stand_in_rpcmem

import sharedmem as sm
from sharedmem import _core, runtime

BIG = 16 << 20


@functools.cache
def provider_variable(name):
    return ctypes.c_longlong.in_dll(ctypes.CDLL(os.environ["SHAREDMEM_LIBCDSPRPC"]), name)


def stall(is_stalling):
    provider_variable("is_stalling").value = is_stalling


@contextlib.contextmanager
def stalled_in(work):
    stall(True)
    thread = threading.Thread(target=work)
    thread.start()
    while not provider_variable("stalled").value:
        assert thread.is_alive(), "it never called the provider"
        time.sleep(0.001)
    try:
        yield
    finally:
        stall(False)
        thread.join()


def dropping(*held):
    return list(held).clear


def shareable():
    return sm.Tensor(BIG, "uint8", shareable=True)


def with_an_idle_region(work):
    sm.empty(BIG, "uint8")
    return work


def numpy_array():
    with sm.numpy_allocator():
        return np.empty(200 << 20, "uint8")


def pinned():
    return runtime.Pin(runtime.block_around(shareable().numpy(), "it"))


def by_address():
    address = sm.SharedBuffer().alloc_mem(200 << 20)
    return lambda: sm.SharedBuffer().free_mem(address)


# Each makes a function that maps or unmaps a large region.
SLOW_WORK = {
    "allocating": lambda: lambda: sm.zeros(BIG, "uint8"),
    "allocating for numpy": lambda: numpy_array,
    "a deallocator": lambda: dropping(shareable()),
    "numpy's free": lambda: dropping(numpy_array()),
    "a DLPack deleter": lambda: dropping(np.from_dlpack(shareable())),
    "an unused capsule": lambda: dropping(shareable().__dlpack__()),
    "unpinning": lambda: dropping(pinned()),
    "free_mem": by_address,
    "trim": lambda: with_an_idle_region(sm.trim),
    "a lower limit": lambda: with_an_idle_region(lambda: sm.configure(limit="1M")),
    "a new provider": lambda: with_an_idle_region(lambda: sm.configure(provider="auto")),
}


@pytest.fixture(scope="module")
def stalling(tmp_path_factory):
    environment = {"SHAREDMEM_LIBCDSPRPC": stand_in_rpcmem(tmp_path_factory.mktemp("c"))}
    return lambda child: run_child(child, env=environment, timeout=120)


def test_the_pool_works_while_another_thread_is_inside_the_provider(stalling):
    def child():
        sm.configure(provider="rpcmem")
        for name, prepare in SLOW_WORK.items():
            print(name, flush=True)
            with stalled_in(prepare()):
                sm.configure(limit="auto", debug=False)
                with sm.numpy_allocator():
                    made = [np.ones(3), sm.zeros(8192, "uint8"), sm.Buffer(5 << 20), sm.Buffer.host(1)]
                assert sm.is_shared(made[0]) and sm.stats().live_buffers == 3 and _core.is_valid()
                del made
                sm.trim()
                assert provider_variable("stalled").value
            sm.trim()
            assert provider_variable("live_bytes").value == sm.stats().reserved_bytes == 0

    assert len(stalling(child).stdout.splitlines()) == 11


def test_the_budget_counts_what_is_being_mapped_or_unmapped(stalling):
    def child():
        sm.configure(provider="rpcmem")
        sm.configure(limit="20M")
        held = []
        with stalled_in(lambda: held.append(sm.Buffer(BIG, shareable=True))):
            assert "over the limit" in raises(MemoryError, sm.Buffer, 5 << 20)
        with stalled_in(held.clear):
            threading.Timer(0.2, stall, [False]).start()
            _fits_once_the_other_has_gone = sm.Buffer(5 << 20)
            assert provider_variable("live_bytes").value == 5 << 20

    stalling(child)


@pytest.mark.needs("fork")
def test_a_fork_waits_for_libcdsprpc_without_stopping_other_threads(stalling):
    def child():
        sm.configure(provider="rpcmem")
        with stalled_in(lambda: sm.Buffer(BIG)):
            threading.Timer(0.2, stall, [False]).start()
            if os.fork() == 0:
                os._exit(provider_variable("stalled").value + int(sm.zeros(BIG, "uint8").any()))
        assert os.wait()[1] == 0

    stalling(child)


@in_child
def test_a_refusal_first_waits_for_the_holders_of_retired_regions():
    sm.configure(limit="100M")
    _in_use, freed = sm.empty(8 << 20, "uint8"), sm.empty(60 << 20, "uint8")
    pins, calls = [runtime.Pin(runtime.block_around(freed, "it"))], []

    def busy_runtime(wait):
        calls.append((wait, runtime.retired_regions() == [pins[0].region_address]))
        if wait:
            pins.clear()

    runtime.on_retirement(busy_runtime)
    del freed
    assert sm.empty(70 << 20, "uint8").size and calls == [(False, True), (True, True)]
    assert runtime.retired_regions() == []
