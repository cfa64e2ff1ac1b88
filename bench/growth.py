"""Work that must grow no faster than its input: the cost of one item among many, over its cost among few."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import qnn_exec as qe
import sharedmem as sm

from .harness import Row, pair, timed


def _outputs(count: int, path: Path | None) -> float:
    start, builder = time.perf_counter(), qe.GraphBuilder()
    x = builder.input("x", 4, "float32")
    for _ in range(count):
        builder.output(builder.op("Relu", [x], 4))
    if path:
        qe.Program(builder).save(path)
        qe.Program(path)
    return (time.perf_counter() - start) / count


def _context() -> qe.Context:
    builder = qe.GraphBuilder()
    builder.output(builder.op("Relu", [builder.input("x", 64, "float32")], 64))
    return qe.compile(builder, backend="sim")


def _describing(count: int) -> float:
    block, manager = sm.Buffer(256 * count), sm.SharedBuffer.instance()
    with _context() as context:
        start = time.perf_counter()
        for at in range(0, block.nbytes, 256):
            info = sm.CustomMemTensorInfo(block.address, block.address + at, at, 256, (64,), "float32")
            manager.add_custom_mem_tensor_info(info)
            context.graph().bind()
        return (time.perf_counter() - start) / count


def _freeing(count: int) -> float:
    with _context() as context:
        context.register(kept := list(sm.empty((count, 64), "float32")))
        statement = "context.register(Tensor(64, 'float32', shareable=True))"
        return timed(statement, 200, context=context, Tensor=sm.Tensor, kept=kept)()


def growth() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        cases: list[tuple[str, Callable[[int], float], int]] = [
            ("add an output to a builder", functools.partial(_outputs, path=None), 20_000),
            ("the same, then save and read the program", functools.partial(_outputs, path=Path(folder, "p")), 20_000),
            ("describe a tensor and bind", _describing, 5_000),
            ("register and free a region", _freeing, 60_000),
        ]
        for work, cost, many in cases:
            samplers = (functools.partial(cost, count) for count in (many, many // 20))
            yield pair(f"{work}, among {many:,}", f"among {many // 20:,}", *samplers, 2, 3)
