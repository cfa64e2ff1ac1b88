import ctypes
import os

import pytest
from child import run_child
from support import HOST_PROVIDER, IS_WINDOWS, raises, stand_in_rpcmem

import sharedmem as sm
from sharedmem import _core


def counter(name):
    return ctypes.c_longlong.in_dll(ctypes.CDLL(os.environ["SHAREDMEM_LIBCDSPRPC"]), name).value


@pytest.fixture
def faulty(tmp_path):
    def environment(fault="", *defines):
        return {"SHAREDMEM_LIBCDSPRPC": stand_in_rpcmem(tmp_path, *defines), "FAULT": fault}

    return environment


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (["null"], "cannot allocate"),
        (["minus_one"], "cannot allocate"),
        (["no_fd"], "gives no fd"),
        (["", "-DWITHOUT_TO_FD"], "has no rpcmem_to_fd"),
    ],
)
def test_a_library_that_loads_but_cannot_allocate(faulty, fault, said):
    def child():
        print(raises(MemoryError, sm.configure, provider="rpcmem"))
        assert sm.is_shared(sm.empty(3)) and sm.stats().provider != "rpcmem" and counter("live_count") == 0

    assert said in run_child(child, env=faulty(*fault)).stdout


def test_a_provider_asked_for_by_name_never_falls_back():
    def asks_for_rpcmem():
        print(raises(MemoryError, sm.empty, 3))

    def asks_for_no_provider():
        print(raises(ValueError, sm.empty, 3))

    result = run_child(asks_for_rpcmem, env={"SHAREDMEM_PROVIDER": "rpcmem"})
    tried = ["qcnspmcdm", "qcadsprpc"] if IS_WINDOWS else ["libcdsprpc.so.1", "libcdsprpc.so:"]
    assert all(name in result.stdout for name in tried)
    assert HOST_PROVIDER in run_child(asks_for_no_provider, env={"SHAREDMEM_PROVIDER": "ion"}).stdout


@pytest.mark.parametrize("defines", [[], ["-DWITHOUT_ALLOC2"]])
def test_two_gibibytes_are_refused_before_any_call(faulty, defines):
    def child():
        sm.configure(provider="rpcmem", limit="8G")
        assert not sm.zeros(1000).any() and not sm.zeros(1 << 20).any()
        calls = counter("calls")
        for size in (2**31, 2**31 - 1, 2**32 + 4096):
            assert "2 GiB" in raises(MemoryError, sm.Buffer, size)
        assert counter("calls") == calls

    run_child(child, env=faulty("", *defines))


def test_an_unaligned_base(faulty):
    def child():
        manager = sm.SharedBuffer.instance()
        for size, alignment in ((10, 1), (4096, 4096), (2 << 20, 256), (8 << 20, 256), (8 << 20, 1 << 20)):
            for shareable in (False, True):
                buffer = sm.Buffer(size, alignment, shareable=shareable)
                base = manager.get_unaligned_addr(buffer.address)
                assert base % 4096 == 24 and buffer.address % max(alignment, 256) == 0
                assert buffer.address - base == buffer.offset <= sm.locate(buffer).region_nbytes - size
                assert _core.is_valid()

    run_child(child, env=faulty("unaligned"))


def test_under_a_quota_the_provider_gets_back_exactly_its_pointers(faulty):
    def child():
        for turn in range(1000):
            buffer = sm.Buffer(1000 + 100 * turn, 1 << 16, shareable=turn % 2)
            assert buffer.address % (1 << 16) == 0
            buffer.close()
        assert "rpcmem refused" in raises(MemoryError, sm.Buffer, 2 << 20)
        sm.trim()
        assert (counter("live_count"), counter("strange_frees")) == (0, 0) and counter("calls") > 500

    run_child(child, env=faulty("quota"))


@pytest.mark.needs("fork")
def test_a_child_never_frees_the_parents_rpcmem(faulty):
    def child():
        array, _ = sm.empty(8 << 20, "uint8"), sm.empty(3)
        del _
        if os.fork() == 0:
            del array
            sm.trim()
            os._exit(counter("live_count"))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 2

    run_child(child, env=faulty())


def test_changing_the_provider_leaves_old_arrays_valid(faulty):
    def child():
        old = sm.zeros(10)
        sm.configure(provider=HOST_PROVIDER)
        assert sm.locate(sm.empty(10)).fd != sm.locate(old).fd and not old.any() and counter("live_count") == 1
        del old
        assert counter("live_count") == 0

    run_child(child, env=faulty())
