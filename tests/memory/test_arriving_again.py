"""Foreign memory that arrives again keeps its address and its registrations, and nothing else is taken for it."""

import concurrent.futures
import ctypes
import multiprocessing
import os

import numpy as np
import pytest
from support import memfd

import sharedmem as sm
from sharedmem import _core


def doubled(graph, buffer):
    x = buffer.tensor(64, "float32").numpy()
    return graph.run({"a": x, "b": x})["y"][0]


def filled(value):
    return memfd(np.full(64, value, "float32").tobytes())


def open_fds():
    return len(os.listdir("/proc/self/fd"))


def test_tensors_that_come_through_a_queue_at_each_frame_are_registered_once(sim, counts):
    ring, queue = [sm.Tensor(64, "float32", shareable=True) for _ in range(2)], multiprocessing.SimpleQueue()
    graph, y = sim.graph(), sm.empty(64, "float32")
    for frame in range(30):
        ring[frame % 2].numpy()[:] = frame
        queue.put(ring[frame % 2])
        x = queue.get().numpy()
        graph.run({"a": x, "b": x}, {"y": y})
        assert y == pytest.approx(2 * frame, rel=1e-3)
        del x
    assert (counts.registrations, counts.copied_bytes) == (3, 0) and _core.is_valid()


def test_live_memory_is_mapped_once_and_only_for_the_same_access():
    owners = [sm.Buffer(4096, shareable=True) for _ in range(2)]
    first, other, again = (sm.Buffer.from_fd(owners[index].fd) for index in (0, 1, 0))
    readonly = sm.Buffer.from_fd(owners[0].fd, readonly=True)
    assert first.address == again.address and len({first.address, other.address, readonly.address}) == 3
    first.close()
    memoryview(again)[0] = 7
    assert memoryview(owners[0])[0] == memoryview(readonly)[0] == 7 and readonly.readonly and not again.readonly


@pytest.mark.needs("fds")
def test_a_recycled_fd_is_other_memory_and_few_are_kept(sim):
    graph = sim.graph()
    graph.bind().run()
    sm.trim()
    before, numbers = open_fds(), []
    for value in range(100):
        numbers.append(filled(value))
        assert doubled(graph, sm.Buffer.from_fd(numbers[-1])) == pytest.approx(2 * value, rel=1e-3)
        os.close(numbers[-1])
    assert len(set(numbers)) < 100
    assert sum(not region.blocks and region.nbytes == 256 for region in sm._profiling.debug_mode.regions()) == 64
    sm.trim()
    assert open_fds() == before and _core.is_valid()


@pytest.mark.needs("fds")
def test_closing_the_context_lets_go_of_it(sim):
    kept = (buffer := sm.Buffer.from_fd(filled(1))).fd
    doubled(sim.graph(), buffer)
    buffer.close()
    assert os.fstat(kept).st_size == 256
    sim.close()
    with pytest.raises(OSError, match="Bad file"):
        os.fstat(kept)


@pytest.mark.needs("fds")
def test_a_file_that_has_grown_is_mapped_anew():
    small = sm.Buffer.from_fd(fd := filled(1))
    os.ftruncate(fd, 8192)
    assert (small.nbytes, sm.Buffer.from_fd(fd).nbytes) == (256, 8192)


@pytest.mark.needs("fds")
def test_a_stray_write_to_read_only_memory_does_not_hide_the_next_frame(sim):
    first = sm.Buffer.from_fd(fd := filled(1), readonly=True)
    address = first.address
    doubled(sim.graph(), first)
    ctypes.memset(address, 9, 1)  # As torch would.
    os.pwrite(fd, b"\5", 0)
    assert memoryview(sm.Buffer.from_fd(fd, readonly=True))[0] == 5
    first.close()
    again = sm.Buffer.from_fd(fd, readonly=True)
    assert (again.address, memoryview(again)[0]) == (address, 5)


def test_threads_adopt_and_drop_the_same_memory():
    owners = [sm.Buffer(4096, shareable=True) for _ in range(3)]
    for number, owner in enumerate(owners):
        memoryview(owner)[0] = number
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        seen = list(threads.map(lambda turn: memoryview(sm.Buffer.from_fd(owners[turn % 3].fd))[0], range(900)))
    assert seen == [0, 1, 2] * 300 and _core.is_valid()
