import concurrent.futures
import multiprocessing
import multiprocessing.resource_sharer
import os
import signal
import sys
import threading
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import psutil
import pytest
import workers
from child import in_child
from support import HELPERS, MIB, raises

import sharedmem as sm

FORK, FORKSERVER = (pytest.param(method, marks=pytest.mark.needs("fork")) for method in ("fork", "forkserver"))
WORKERS = {"PYTHONPATH": HELPERS}


@pytest.mark.parametrize("method", [FORK, "spawn", FORKSERVER])
@in_child(quiet=True, env=WORKERS)
def test_arguments_and_queues_share(method):
    processes = multiprocessing.get_context(method)
    arena = sm.Arena(dict.fromkeys("abc", (2, "int8")), shareable=True)
    buffer, pooled = sm.Buffer(1, shareable=True), sm.Tensor(2, "int8")
    pooled.numpy()[:] = [5, 6]
    requests, replies = processes.Queue(), processes.Queue()
    child = processes.Process(target=workers.echo, args=(arena, arena["b"], arena["c"], pooled, requests, replies))
    child.start()
    requests.put(buffer)
    reply = replies.get(timeout=60)
    requests.put("done")
    child.join()
    assert [tensor.numpy()[0] for tensor in arena.values()] == [1, 2, 3] and bytes(buffer) == b"\4"
    assert child.exitcode == 0 and reply.numpy().tolist() == [5, 6]


def test_the_message_does_not_grow_with_the_tensor():
    for shareable in (True, False):
        tensor = sm.Tensor(16 * MIB, "uint8", shareable=shareable)
        message = ForkingPickler.dumps(tensor)
        assert (len(message) < 1000) == shareable
        received = ForkingPickler.loads(message)
        tensor.numpy()[-1] = received.numpy()[-1] ^ 1
        assert (received.numpy()[-1] == tensor.numpy()[-1]) == received.buffer.shareable == shareable


@pytest.mark.needs("proc")
@in_child(quiet=True)
def test_a_reader_that_exits_or_is_killed_leaves_no_trace():
    # Other programs' semaphores come and go there.
    def segments():
        return {name for name in os.listdir("/dev/shm") if not name.startswith("sem.")}

    before = segments()
    tensor = sm.Tensor(4, "int8", shareable=True)
    tensor.numpy()[:] = 7
    for is_killed in (False, True):
        reader = multiprocessing.get_context("spawn").Process(target=workers.read, args=(tensor, is_killed))
        reader.start()
        reader.join()
        assert reader.exitcode == (-9 if is_killed else 0) and (tensor.numpy() == 7).all()
    assert segments() == before


@in_child
def test_a_sender_that_has_gone_is_a_clear_error():
    ours, theirs = multiprocessing.Pipe()
    sender = multiprocessing.Process(target=workers.send_and_exit, args=(theirs,))
    sender.start()
    sender.join()
    assert "must stay alive" in raises(ConnectionError, ours.recv)


@pytest.mark.needs("fork")
@in_child(timeout=40)
def test_forking_while_other_threads_allocate():
    stop = threading.Event()

    def churn():
        while not stop.is_set():
            sm.Arena({"a": (5 << 20, "uint8")}), sm.empty(10), sm.trim()

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        with sm.profile():
            for _ in range(30):
                if os.fork() == 0:
                    os._exit(int(sm.Arena({"a": (9, "int8")})["a"].numpy().any()))
                assert os.wait()[1] == 0
    finally:
        stop.set()


@in_child
def test_importing_leaves_out_what_few_programs_need():
    import sharedmem  # noqa: F401

    assert "sharedmem._profiling.reports" not in sys.modules
    import qnn_exec  # noqa: F401

    assert not {"numpy.random", "importlib.metadata", "zipfile", "difflib", "_hashlib"} & set(sys.modules)


@in_child
def test_importing_loads_no_vendor_library_and_no_torch():
    import qnn_exec  # noqa: F401

    assert not {"torch", "onnx", "onnxruntime", "multiprocessing", "asyncio"} & set(sys.modules)
    mapped = str(psutil.Process().memory_maps())
    assert "_core" in mapped and not any(name in mapped for name in ("Qnn", "cdsprpc", "memfd:sharedmem"))


@pytest.mark.parametrize("method", [FORK, "spawn"])
@in_child(quiet=True, env=WORKERS)
def test_a_worker_that_exits_after_one_task_still_delivers_its_tensor(method):
    processes = multiprocessing.get_context(method)
    with processes.Pool(2, maxtasksperchild=1) as pool:
        # The first callback keeps the pool from reading the other results until their workers are exiting.
        results = [pool.apply_async(workers.make_tensor, (1,), callback=lambda _: time.sleep(0.5))]
        results += [pool.apply_async(workers.make_tensor, (value,)) for value in (2, 3)]
        assert [result.get(60).numpy()[0] for result in results] == [1, 2, 3]
    if method == "spawn":
        with concurrent.futures.ProcessPoolExecutor(1, processes, max_tasks_per_child=1) as pool:
            assert pool.submit(workers.make_tensor, 4).result(60).numpy()[0] == 4


@pytest.mark.needs("signals")
@in_child
def test_objects_that_nobody_received_are_counted_and_can_be_released():
    sm.configure(limit="20M")
    queue = multiprocessing.SimpleQueue()
    receiver = multiprocessing.Process(target=signal.pause)
    receiver.start()
    for _ in range(2):
        queue.put(sm.Buffer(8 << 20, shareable=True))
    receiver.terminate()
    receiver.join()
    assert (sm.stats().live_buffers, sm.stats().reserved_bytes) == (2, 16 << 20)
    raises(MemoryError, sm.Buffer, 8 << 20)
    multiprocessing.resource_sharer.stop()
    assert sm.stats().reserved_bytes == 0 and "memfd:sharedmem" not in Path("/proc/self/maps").read_text()
