import gc
import multiprocessing
import os
import sys

import numpy as np
import pytest
from child import in_child

import sharedmem as sm
from sharedmem import _core

pytestmark = pytest.mark.needs("fork")


@in_child
def test_parent_and_child_never_hand_out_each_others_memory():
    kept, dropped, large = sm.zeros(1000, "uint8"), sm.zeros(1000, "uint8"), sm.zeros(5 << 20, "uint8")
    dropped_place = sm.locate(dropped)
    with sm.numpy_allocator():
        tiny = np.zeros(4) + 0
    parent_end, child_end = multiprocessing.Pipe()
    if os.fork() == 0:
        assert sm.stats().live_buffers == sm.stats().reserved_bytes == sm.stats().regions == 0
        assert sm.locate(sm.empty(1000, "uint8")).fd != sm.locate(kept).fd
        kept[:] = 7
        del kept
        _fresh = [sm.zeros(1000, "uint8") for _ in range(10)]
        child_end.recv()
        assert not (dropped.any() or large.any() or tiny.any()), "the parent reused what the child holds"
        sent = child_end.recv()
        sent.numpy()[:] = 9
        gc.collect()
        assert _core.is_valid()
        sys.exit(0)

    child_end.close()
    del dropped, large, tiny
    with sm.numpy_allocator():
        others = [np.empty(size, "uint8") for size in (32, 32, 32, 1000, 1000, 5 << 20)]
    for other in others:
        other[:] = 255
    parent_end.send("overwritten")
    tensor = sm.Tensor(4, "uint8", shareable=True)
    parent_end.send(tensor)
    assert os.wait()[1] == 0
    assert (kept == 7).all() and (tensor.numpy() == 9).all()

    sm.trim()
    assert sm.locate(sm.empty(1000, "uint8")) == dropped_place, "with the child gone, the place is free again"
    assert _core.is_valid()


@in_child
def test_only_what_a_live_child_inherited_is_held_back():
    def start_child(inherited):
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            os.read(reader, 1)
            os._exit(int(inherited.any()))
        return pid, writer

    def finish(pid, writer):
        os.write(writer, b"x")
        assert os.waitpid(pid, 0)[1] == 0, "the parent reused what a child holds"

    early = sm.zeros(4096, "uint8")
    long_lived, early_place = start_child(early), sm.locate(early)
    fds, kept = len(os.listdir("/proc/self/fd")), []
    for _ in range(40):
        _temporary = sm.zeros(1 << 20, "uint8")
        kept.append(sm.empty(4096, "uint8"))
        kept[-1][:] = 1
        if (pid := os.fork()) == 0:
            os._exit(0)
        # One that both children inherited must outlast the younger.
        early = _temporary = None
        os.waitpid(pid, 0)
    assert sm.stats().reserved_bytes <= 4 << 20 and len(os.listdir("/proc/self/fd")) <= fds + 2

    late = sm.zeros(4096, "uint8")
    younger = start_child(late)
    del late
    finish(*long_lived)
    sm.trim()
    others = [sm.empty(4096, "uint8") for _ in range(500)]
    for other in others:
        other[:] = 1
    assert early_place in map(sm.locate, others) and _core.is_valid()
    finish(*younger)
