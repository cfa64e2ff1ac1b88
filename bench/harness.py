"""Interleaved measurement. A sampler is a function that measures once and returns the figure."""

import contextlib
import dataclasses
import multiprocessing
import random
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Sampler = Callable[[], Any]
QUICK = False


@dataclasses.dataclass
class Row:
    work: str
    peer: str
    ours: list[float]
    theirs: list[float]
    target: float | None = None  # the highest acceptable ratio
    unit: str = "s"

    @property
    def ratios(self) -> list[float]:
        """The quartiles of ours over theirs, taken round by round so that drift cancels."""
        return np.percentile(np.divide(self.ours, self.theirs), [25, 50, 75]).tolist()

    @property
    def is_met(self) -> bool | None:
        """None without a target, and in a quick run, whose one sample decides nothing."""
        return None if self.target is None or QUICK else self.ratios[1] <= self.target


def timed(statement: str, turns: int | None = None, /, **names: Any) -> Sampler:
    """Seconds for one execution, as the mean of a batch: by default one that takes 5 ms or more."""
    timer = timeit.Timer(statement, globals=names)
    timer.timeit(2)
    count = turns or 1
    while not turns and timer.timeit(count) < 0.005:
        count *= 2
    return lambda: timer.timeit(count) / count


def interleave(samplers: dict[str, Sampler], rounds: int = 101) -> dict[str, list[Any]]:
    """Each round samples everyone once, in a new order."""
    samples: dict[str, list[Any]] = {name: [] for name in samplers}
    order = random.Random(0)
    for _ in range(1 if QUICK else rounds):
        for name in order.sample(list(samplers), len(samplers)):
            samples[name].append(samplers[name]())
    return samples


def pair(work: str, peer: str, ours: Sampler, theirs: Sampler, target: float | None, rounds: int = 101) -> Row:
    samples = interleave({"ours": ours, "theirs": theirs}, rounds)
    return Row(work, peer, samples["ours"], samples["theirs"], target)


def fastest(samples: dict[str, list[float]], names: list[str]) -> str:
    return min(names, key=lambda name: np.median(samples[name]))


@contextlib.contextmanager
def child(target: Callable[..., None], *arguments: Any) -> Iterator[Any]:
    """A new process that runs `target(connection, *arguments)`, and our end of the connection."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=target, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def ask(connection: Any, message: Any = None) -> Any:
    connection.send(message)
    return connection.recv()
