"""What watching costs."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import qnn_exec as qe
import sharedmem as sm

from .harness import Row, Sampler, interleave, pair, timed


def _inside(block: Callable[[], Any], sampler: Sampler) -> Sampler:
    def sample() -> Any:
        with block():
            return sampler()

    return sample


def _runs() -> Iterator[Row]:
    builder = qe.GraphBuilder()
    builder.output(builder.op("Relu", [builder.input("x", (1, 64), "float32")], (1, 64), name="y"))
    with qe.compile([builder], backend="htp") as context:
        # Long enough that each sample includes the profile's adding up.
        run = timed("run(inputs)", 512, run=context.graph().run, inputs={"x": sm.zeros((1, 64), "float32")})
        blocks = {"neither": contextlib.nullcontext, "with a profile open": sm.profile, "under no_copies": sm.no_copies}
        samples = interleave({name: _inside(block, run) for name, block in blocks.items()}, 61)
    for name, target in (("with a profile open", 1.1), ("under no_copies", 1.02)):
        yield Row(f"Graph.run {name}, 64 elements, htp", "with neither", samples[name], samples["neither"], target)


def _camera_loop() -> Row:
    import cv2  # noqa: F401  With it loaded, each numpy array's native caller is looked up.

    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    from camera import frames
    from copies_before import prepare

    loop = timed("prepare(frame)", 2, prepare=prepare, frame=next(frames()))
    watched = _inside(lambda: sm.profile(libraries=True), loop)
    return pair("the naive camera loop with libraries=True", "with no profile", watched, loop, 1.2, 31)


def profiling() -> Iterator[Row]:
    yield from _runs()
    yield _camera_loop()
