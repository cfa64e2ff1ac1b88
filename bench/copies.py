"""Copy elimination on sim. It is a simulation: the bytes are those that a device would copy, the times are not."""

import functools
import time
from collections.abc import Iterator

import qnn_exec as qe
import sharedmem as sm

from .harness import Row, interleave


def _relu(nbytes: int) -> qe.GraphBuilder:
    builder, pixels = qe.GraphBuilder(), nbytes // 64
    side = 1 << (pixels.bit_length() // 2)
    x = builder.input("x", (1, pixels // side, side, 32), "float16")
    builder.output(builder.op("Relu", [x], x.shape))
    return builder


def _cache_reader() -> qe.GraphBuilder:
    """Takes a KV cache the size of distilgpt2's at 1024 positions, and writes one slot of each tensor."""
    builder = qe.GraphBuilder()
    position = builder.input("position", (1,), "int32")
    for index in range(12):
        cache = builder.input(f"cache{index}", (1024, 768), "float16")
        builder.output(builder.op("Gather", [cache, position], (1, 768), params={"axis": 0}))
    return builder


def _one_run(binding: qe.Binding) -> float:
    start = time.perf_counter()
    binding.run()
    return time.perf_counter() - start


def copies() -> Iterator[Row]:
    graphs = {
        name: _relu(nbytes)
        for name, nbytes in (("4 KiB", 4 << 10), ("256 KiB", 256 << 10), ("4 MiB", 4 << 20), ("64 MiB", 64 << 20))
    }
    for name, builder in {**graphs, "an 18 MiB KV cache": _cache_reader()}.items():
        with qe.compile(builder, backend="sim") as context:
            registered = context.graph().bind()
            sides = (
                {key: array.copy() for key, array in side.items()} for side in (registered.inputs, registered.outputs)
            )
            bindings, moved = {"registered": registered, "ordinary": context.graph().bind(*sides)}, []
            for binding in bindings.values():
                with sm.profile() as profile:
                    binding.run()
                moved.append([profile.by_address_bytes + profile.copied_bytes])
            samples = interleave({kind: functools.partial(_one_run, binding) for kind, binding in bindings.items()}, 9)
        yield Row(f"simulation, {name} registered: bytes copied", "ordinary arrays", *moved, unit="B")
        yield Row(f"simulation, {name} registered: time", "ordinary arrays", samples["registered"], samples["ordinary"])
