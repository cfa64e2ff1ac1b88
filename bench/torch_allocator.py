"""What sm.torch_allocator costs torch, inside its block and outside it, with one thread."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import sharedmem as sm
from sharedmem._interop import torch_allocator as hook

from .conversion import one_thread
from .harness import Row, Sampler, interleave, timed

PREPROCESS = "((image.float() / 255 - 0.45) / 0.22).permute(2, 0, 1).contiguous()"


@contextlib.contextmanager
def _unhooked() -> Iterator[None]:
    """torch as it was. Two processes would differ by more than the 2% that is being measured."""
    symbols = hook._find_symbols()
    table = ctypes.c_size_t.from_address(ctypes.CFUNCTYPE(ctypes.c_size_t)(symbols["get_allocator"])())
    hooked, table.value = table.value, symbols["default_table"] + hook._TABLE_HEAD * hook._WORD
    try:
        yield
    finally:
        table.value = hooked


def _under(context: Any, sampler: Sampler) -> Sampler:
    def sample() -> float:
        with context():
            return sampler()

    return sample


def torch_allocator() -> Iterator[Row]:
    with one_thread() as libraries:
        torch = libraries["torch"]
        hook.install()
        works = {"add 16 numbers": ("x + x", {"x": torch.ones(16)})}
        for height, width in ((224, 224), (1080, 1920)):
            works[f"preprocess {height}x{width}"] = PREPROCESS, {"image": torch.ones(height, width, 3).byte()}
        convolution = {"convolve": torch.nn.Conv2d(16, 16, 3).requires_grad_(False), "x": torch.ones(2, 16, 56, 56)}
        works["a convolution"] = "convolve(x)", convolution
        for work, (statement, names) in works.items():
            sampler = timed(statement, **names)
            contexts = {"before": _unhooked, "outside": contextlib.nullcontext, "inside": sm.torch_allocator}
            samples = interleave({name: _under(context, sampler) for name, context in contexts.items()}, 61)
            for side, target in (("outside", 1.02), ("inside", 1.1)):
                yield Row(
                    f"{work} {side} torch_allocator", "torch, never hooked", samples[side], samples["before"], target
                )
