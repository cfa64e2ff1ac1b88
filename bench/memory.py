"""Allocation and export."""

import functools
import mmap
import os
import random
from collections.abc import Iterator
from multiprocessing import shared_memory
from typing import Any

import numpy as np

import sharedmem as sm

from .harness import Row, Sampler, ask, child, fastest, interleave, pair, timed

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def _with_shared_memory() -> None:
    segment = shared_memory.SharedMemory(create=True, size=4 * KIB)
    np.ndarray(1024, np.float32, segment.buf)
    segment.close()
    segment.unlink()


def _with_a_memfd(nbytes: int = 4 * KIB) -> np.ndarray:
    fd = os.memfd_create("peer")
    os.ftruncate(fd, nbytes)
    array = np.frombuffer(mmap.mmap(fd, nbytes), np.uint8)
    os.close(fd)
    return array


def allocation() -> Iterator[Row]:
    import torch

    work, statement = "allocate and free 4 KiB", "empty(1024, dtype)"
    ours = timed(statement, empty=sm.empty, dtype=np.float32)
    yield pair(work, "np.empty", ours, timed(statement, empty=np.empty, dtype=np.float32), 1.25)
    peers = {
        "multiprocessing.shared_memory": timed("make()", make=_with_shared_memory),
        "torch share_memory_": timed("empty(1024).share_memory_()", empty=torch.empty),
        "one memfd per array": timed("make()", make=_with_a_memfd),
    }
    samples = interleave({"ours": ours, **peers})
    for name in peers:
        yield Row(work, name, samples["ours"], samples[name], 1 / 20)


def pages() -> Iterator[Row]:
    import pyarrow

    # Each makes a numpy array, since the pages are touched through one.
    makers = {
        "ours": "sm.empty(nbytes, np.uint8)",
        "np.empty": "np.empty(nbytes, np.uint8)",
        "pyarrow's pool": "np.frombuffer(pyarrow.allocate_buffer(nbytes), np.uint8)",
    }
    for nbytes in (MIB, 64 * MIB):
        names = {"sm": sm, "np": np, "pyarrow": pyarrow, "nbytes": nbytes, "fresh": _with_a_memfd}
        samples = interleave({name: timed(f"{make}[::4096] = 1", **names) for name, make in makers.items()}, 41)
        best = fastest(samples, list(makers)[1:])
        work = f"allocate, touch and free {nbytes // MIB} MiB"
        yield Row(f"{work}, warm", f"{best} (the faster)", samples["ours"], samples[best], 1.1)
        cold = timed(f"{makers['ours']}[::4096] = 1; sm.trim()", **names)
        yield pair(f"{work}, cold", "a new memfd", cold, timed("fresh(nbytes)[::4096] = 1", **names), None, 21)
        yield pair(f"{work}, cold", "np.empty", cold, timed(f"{makers['np.empty']}[::4096] = 1", **names), None, 21)


def dlpack() -> Iterator[Row]:
    import torch

    for name, take in (("np", np.from_dlpack), ("torch", torch.from_dlpack)):
        ours, theirs = (timed("take(x)", take=take, x=make((8, 64), "float32")) for make in (sm.Tensor, np.empty))
        yield pair(f"{name}.from_dlpack of a Tensor", "of an ndarray", ours, theirs, 1.2)


def _under_our_allocator(statement: str, **names: Any) -> Sampler:
    with sm.numpy_allocator():
        sampler = timed(statement, **names)

    def sample() -> Any:
        with sm.numpy_allocator():
            return sampler()

    return sample


def numpy_allocator() -> Iterator[Row]:
    statement = "np.ascontiguousarray(((image.astype(np.float32) / 255 - 0.45) / 0.22).transpose(2, 0, 1))"
    for side, other in ((4, 4), (224, 224), (1080, 1920)):
        names = {"np": np, "image": np.ones((side, other, 3), np.uint8)}
        ours, theirs = _under_our_allocator(statement, **names), timed(statement, **names)
        yield pair(f"preprocess {side}x{other} under numpy_allocator", "numpy's allocator", ours, theirs, 1.1, 61)


_AMONG_MANY = {
    "allocate, locate and free": ("sm.locate(sm.empty(600, np.uint8))", 2),
    "replace a random buffer": ("i = pick(count); live[i] = sm.empty(live[i].size, np.uint8)", None),
    "the same with np.empty": ("i = pick(count); plain[i] = np.empty(plain[i].size, np.uint8)", None),
}


def _churn_among(connection: Any, count: int) -> None:
    """Holds `count` buffers, with holes between them, and times work among them on request."""
    choose = random.Random(0)
    names = {"sm": sm, "np": np, "count": count, "pick": choose.randrange}
    for name, empty in (("live", sm.empty), ("plain", np.empty)):
        arrays = [empty(choose.randrange(1, 1024), np.uint8) for _ in range(count * 5 // 4)]
        names[name] = choose.sample(arrays, count)
    del arrays
    samplers = {work: timed(statement, **names) for work, (statement, _) in _AMONG_MANY.items()}
    while True:
        connection.send(samplers[connection.recv()]())


def scale() -> Iterator[Row]:
    with child(_churn_among, 1_000_000) as many, child(_churn_among, 1000) as few:
        for work, (_, target) in _AMONG_MANY.items():
            ours, theirs = (functools.partial(ask, connection, work) for connection in (many, few))
            ours(), theirs()  # Waits until both have filled up.
            yield pair(f"{work}, a million live", "a thousand live", ours, theirs, target)


def _replay(seed: int, largest: int) -> tuple[int, int]:
    """Sizes spread evenly over the powers of two, freed at random, in three waves that each reach 1 GiB."""
    choose, live, in_use, most_live, most_reserved = random.Random(seed), [], 0, 0, 0
    for ceiling in (GIB, GIB // 4) * 3:
        for _ in range(2500 * 64 * MIB // largest // 4 + 1500):
            nbytes = int(256 * (largest / 256) ** choose.random())
            while in_use + nbytes > ceiling:
                in_use -= live.pop(choose.randrange(len(live))).nbytes
            live.append(sm.Buffer(nbytes))
            in_use += nbytes
            most_live, most_reserved = max(most_live, in_use), max(most_reserved, sm.stats().reserved_bytes)
    return most_reserved, most_live


def _replay_alone(connection: Any, seed: int, largest: int) -> None:
    connection.send(_replay(seed, largest))


def trace() -> Iterator[Row]:
    for largest in (4 * MIB, 64 * MIB):
        seeds = iter(range(3))

        def sample(seeds: Iterator[int] = seeds, largest: int = largest) -> Any:
            with child(_replay_alone, next(seeds), largest) as connection:
                return connection.recv()

        reserved, live = zip(*interleave({"ours": sample}, 3)["ours"], strict=True)
        yield Row(
            f"reserved on a trace of 256 B to {largest // MIB} MiB", "peak live bytes", [*reserved], [*live], 1.25, "B"
        )
