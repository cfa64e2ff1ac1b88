"""No thread waits while another maps or unmaps. The provider stalls until the test lets it go, so a wait is a hang."""

import textwrap

import pytest
from support import python, stand_in_rpcmem

PRELUDE = """
    import contextlib, ctypes, threading, time
    from sharedmem import _core, runtime
    library = ctypes.CDLL(os.environ["SHAREDMEM_LIBCDSPRPC"])
    is_stalling, stalled, live_bytes = (
        ctypes.c_longlong.in_dll(library, name) for name in ("is_stalling", "stalled", "live_bytes")
    )
    sm.configure(provider="rpcmem")
    BIG = 16 << 20

    @contextlib.contextmanager
    def stalled_in(work):
        is_stalling.value = 1
        thread = threading.Thread(target=work)
        thread.start()
        while not stalled.value:
            assert thread.is_alive(), "it never called the provider"
            time.sleep(0.001)
        try:
            yield
        finally:
            is_stalling.value = 0
            thread.join()
"""

# Each makes a function that maps or unmaps a large region.
SLOW_WORK = """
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

    CASES = {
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
"""


@pytest.fixture(scope="module")
def stalling(tmp_path_factory):
    environment = {"SHAREDMEM_LIBCDSPRPC": stand_in_rpcmem(tmp_path_factory.mktemp("c"))}
    return lambda *parts: python("".join(map(textwrap.dedent, (PRELUDE, *parts))), env=environment, timeout=120)


def test_the_pool_works_while_another_thread_is_inside_the_provider(stalling):
    code = """
        for name, prepare in CASES.items():
            print(name, flush=True)
            with stalled_in(prepare()):
                sm.configure(limit="auto", debug=False)
                with sm.numpy_allocator():
                    made = [np.ones(3), sm.zeros(8192, "uint8"), sm.Buffer(5 << 20), sm.Buffer.host(1)]
                assert sm.is_shared(made[0]) and sm.stats().live_buffers == 3 and _core.is_valid()
                del made
                sm.trim()
                assert stalled.value
            sm.trim()
            assert live_bytes.value == sm.stats().reserved_bytes == 0
    """
    assert len(stalling(SLOW_WORK, code).stdout.splitlines()) == 11


def test_the_budget_counts_what_is_being_mapped_or_unmapped(stalling):
    stalling("""
        sm.configure(limit="20M")
        held = []
        with stalled_in(lambda: held.append(sm.Buffer(BIG, shareable=True))):
            assert "over the limit" in raises(MemoryError, sm.Buffer, 5 << 20)
        with stalled_in(held.clear):
            threading.Timer(0.2, setattr, (is_stalling, "value", 0)).start()
            fits_once_the_other_has_gone = sm.Buffer(5 << 20)
            assert live_bytes.value == 5 << 20
    """)


@pytest.mark.needs("fork")
def test_a_fork_waits_for_libcdsprpc_without_stopping_other_threads(stalling):
    stalling("""
        with stalled_in(lambda: sm.Buffer(BIG)):
            threading.Timer(0.2, setattr, (is_stalling, "value", 0)).start()
            if os.fork() == 0:
                os._exit(stalled.value + int(sm.zeros(BIG, "uint8").any()))
        assert os.wait()[1] == 0
    """)


def test_a_refusal_first_waits_for_the_holders_of_retired_regions():
    python("""
        from sharedmem import runtime
        sm.configure(limit="100M")
        in_use, freed = sm.empty(8 << 20, "uint8"), sm.empty(60 << 20, "uint8")
        pins, calls = [runtime.Pin(runtime.block_around(freed, "it"))], []

        def busy_runtime(wait):
            calls.append((wait, runtime.retired_regions() == [pins[0].region_address]))
            if wait:
                pins.clear()

        runtime.on_retirement(busy_runtime)
        del freed
        assert sm.empty(70 << 20, "uint8").size and calls == [(False, True), (True, True)]
        assert runtime.retired_regions() == []
    """)
