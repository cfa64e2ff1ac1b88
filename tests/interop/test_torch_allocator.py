import asyncio
import copy
import faulthandler
import gc
import io
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from child import in_child
from support import raises

import sharedmem as sm
from sharedmem._interop import torch_allocator as hook

pytestmark = pytest.mark.needs("torch allocator")


def test_results_are_shared_inside_the_block_and_outlive_it(live):
    x = torch.arange(12.0).reshape(3, 4)
    with sm.torch_allocator():
        made = [x + 1, x.T.contiguous(), x.half(), torch.cat([x, x]), torch.zeros(5 << 20), x @ x.T, copy.deepcopy(x)]
        assert not any(map(sm.is_shared, [x[1:], torch.from_numpy(np.ones(3)), np.ones(3)]))
        assert torch.empty(0).numel() == 0 and torch.empty(4, device="meta").is_meta
    assert all(map(sm.is_shared, made)) and not sm.is_shared(made[0] + 1) and live() == len(made)
    assert torch.equal(made[0], x + 1) and torch.equal(made[5], x @ x.T) and not made[4].any()
    del made
    assert live() == 0


def test_blocks_nest_end_on_an_error_and_decorate():
    with sm.torch_allocator():
        with pytest.raises(KeyError), sm.torch_allocator():
            raise KeyError
        assert sm.is_shared(torch.ones(3))
    assert not sm.is_shared(torch.ones(3))
    ones = sm.torch_allocator()(torch.ones)
    assert sm.is_shared(ones(3)) and sm.is_shared(ones(4)) and not sm.is_shared(torch.ones(3))


def test_the_block_belongs_to_its_thread_and_any_thread_may_free(live):
    with ThreadPoolExecutor(1) as other, sm.torch_allocator():
        assert not sm.is_shared(other.submit(torch.ones, 3).result())
        other.submit([torch.ones(3)].clear).result()
    assert live() == 0


def test_tasks_may_leave_their_blocks_in_any_order():
    async def work(turns):
        with sm.torch_allocator():
            for _ in range(turns):
                await asyncio.sleep(0)
            return torch.ones(3)

    async def both():
        return await asyncio.gather(work(1), work(3))

    assert all(map(sm.is_shared, asyncio.run(both()))) and not sm.is_shared(torch.ones(3))


def test_a_generator_that_another_thread_finishes_ends_the_right_block():
    def batches():
        with sm.torch_allocator():
            yield

    def close_inside_a_block_of_its_own():
        with sm.torch_allocator():
            started.close()
            return torch.ones(3)

    next(started := batches())
    with ThreadPoolExecutor(1) as other:
        assert sm.is_shared(other.submit(close_inside_a_block_of_its_own).result())
    assert not sm.is_shared(torch.ones(3))


def test_resizing_and_moving_keep_the_values_and_free_the_old_memory(live):
    earlier = torch.empty(0)
    with sm.torch_allocator():
        grown, moved, viewed = (torch.arange(4.0) for _ in range(3))
        assert sm.is_shared(torch.add(grown, 1, out=earlier)) and sm.is_shared(grown.resize_(1000))
    view = sm.asarray(viewed, copy=False)
    for tensor in (grown.resize_(2000), moved.share_memory_(), viewed.share_memory_()):
        assert not sm.is_shared(tensor) and tensor[:4].tolist() == [0, 1, 2, 3]
    assert live() == 2 and view.tolist() == [0, 1, 2, 3]
    del earlier, view, viewed, tensor
    gc.collect()
    assert live() == 0


def test_training_and_saving_give_the_same_numbers(live):
    """The convolution is large enough for mkldnn, which allocates and frees by bare pointers."""

    def train():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 4, 3))
        model(torch.randn(2, 8, 64, 64)).square().mean().backward()
        torch.save(model[0].weight.grad, saved := io.BytesIO())
        return model[0].weight.grad, torch.load(io.BytesIO(saved.getvalue()))

    expected = train()
    with sm.torch_allocator():
        found = train()
    assert all(map(torch.equal, found, expected)) and all(map(sm.is_shared, found))
    del found
    gc.collect()
    assert live() == 0


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no mkldnn")
def test_bare_pointers_of_either_kind_are_freed_on_either_side_of_the_block(live):
    ordinary = torch.ones(64, 64).to_mkldnn()
    with sm.torch_allocator():
        shared = (torch.ones(64, 64) * 2).to_mkldnn()
        del ordinary
    assert live() == 1 and shared.to_dense().eq(2).all()
    del shared
    assert live() == 0


def test_threads_allocate_and_free_at_once(live):
    def work(number):
        with sm.torch_allocator():
            for size in range(1, 300):
                kept[number] = torch.full((size * size,), number)
                results.append(sm.is_shared(kept[number]) and bool(kept[number].eq(number).all()))

    kept, results = {}, []
    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert results == [True] * 4 * 299 and live() == 4


def test_a_refusal_is_an_error_that_gives_the_pools_reason():
    @sm.torch_allocator()
    def refused():
        with pytest.raises(RuntimeError, match="cannot allocate 1073741824 bytes.*over the limit"):
            torch.empty(1 << 28)
        with pytest.raises(RuntimeError, match="cannot allocate"):
            torch.empty(1 << 62, dtype=torch.uint8)
        assert sm.is_shared(torch.ones(3))

    sm.configure(limit=sm.stats().reserved_bytes + (8 << 20))
    try:
        refused()
        with ThreadPoolExecutor(1) as other:
            other.submit(refused).result()
    finally:
        sm.configure(limit="auto")


@in_child
def test_a_torch_that_differs_is_refused_untouched_then_interrupts_locks_forks_and_exit():
    """One child for all of these, since importing torch takes seconds."""
    assert "torch" not in sys.modules
    import torch

    def enter():
        with sm.torch_allocator():
            return torch.ones(3) + 1

    for change, words in [
        (mock.patch.dict(hook._SYMBOLS, throw_error="absent"), "its library is not as expected"),
        (mock.patch.dict(hook._SYMBOLS, base_table="_ZTVN3c105ErrorE"), "number of virtual functions"),
        (mock.patch.dict(hook._SYMBOLS, is_simple="_ZN3c109Allocator5cloneEPKvm"), "other virtual functions"),
        (mock.patch.dict(hook._SYMBOLS, default_table="_ZTVN3c109AllocatorE"), "not the default one"),
        (mock.patch.object(hook, "_CPU_DEVICE", 1), "DataPtr has another layout"),
    ]:
        with change:
            message = raises(RuntimeError, enter)
        assert words in message and torch.__version__ in message and not sm._core.is_torch_hooked(), message
    kept = enter()

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    random.seed(0)
    for turn in range(1500):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 2e-4))
            for _ in range(10**6):
                enter()
                if turn % 10 == 0:
                    sm.trim()
                    with sm.torch_allocator():
                        torch.empty(1 << 20)
            raise AssertionError("the interrupt was lost")
        except KeyboardInterrupt:
            assert not sm.is_shared(torch.ones(3))
    assert sm.stats().live_buffers == 1

    with sm.profile() as profile:
        enter()
    assert [event.nbytes for event in profile.events if event.kind == "allocate"].count(12) == 2

    # multinomial allocates under the generator's lock, for which manual_seed waits with the GIL held.
    def reseed():
        while not done.is_set():
            generator.manual_seed(1)

    faulthandler.dump_traceback_later(120, exit=True)
    done, generator, weights = threading.Event(), torch.Generator(), torch.ones(1 << 20)
    (reseeding := threading.Thread(target=reseed)).start()
    with sm.profile(), sm.torch_allocator():
        for _ in range(10):
            sm.trim()
            assert sm.is_shared(torch.multinomial(weights, 5, True, generator=generator))
    done.set()
    reseeding.join()

    with sm.torch_allocator():
        if not (child := os.fork()):
            del kept
            os._exit(0 if all(sm.is_shared(torch.zeros(3)) for _ in range(99)) else 1)
        assert os.waitpid(child, 0)[1] == 0 and kept.tolist() == [2, 2, 2]

    sm.torch_allocator().__enter__()
    torch.kept_until_exit = torch.ones(1 << 21), torch.nn.Conv2d(8, 8, 3)(torch.ones(2, 8, 64, 64))
