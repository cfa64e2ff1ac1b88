"""What watching costs, how right its times are, and what its advice gains."""

import contextlib
import linecache
import re
import sys
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import qnn_exec as qe
import sharedmem as sm

from . import harness
from .conversion import one_thread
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
    return pair("the naive camera loop with libraries=True", "with no profile", watched, loop, 1.1, 31)


PLANTED = {
    "numpy, releasing the GIL": "x = frame / 255",
    "numpy, holding the GIL": "x = objects * 3",
    "OpenCV": "x = cv2.GaussianBlur(frame, (9, 9), 0)",
    "torch": "x = square @ square",
    "a sleep": "time.sleep(0.002)",
    "a graph's run": "step.run()",
    "plain Python": "x = sum([number * number for number in range(20_000)])",
}
DETECTOR = [
    "image = frame.copy()",
    "rgb = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)",
    "small = cv2.resize(rgb, (640, 360))",
    "boxed = cv2.copyMakeBorder(small, 140, 140, 0, 0, cv2.BORDER_CONSTANT, value=(114, 114, 114))",
    "scaled = boxed.astype(np.float32) / 255",
    "pixels = np.ascontiguousarray(scaled.transpose(2, 0, 1))[None]",
    "scores = output[4:].max(axis=0)",
    "boxes = output[:4, scores > 0.9999]",
]
TUNED_SET_UP = [
    "source, best = sm.Frame(frame, 'bgr'), np.empty(8400, 'float32')",
    "pixels = sm.empty(spec.shape, spec.dtype)",
]
TUNED = [
    "sm.convert_frame(source, pixels, 1 / 255, fit='letterbox', fill=114)",
    "boxes = output[:4, np.flatnonzero(np.maximum.reduce(output[4:], out=best) > 0.9999)]",
]


def _program(lines: list[str], filename: str) -> Any:
    """Compiles lines as if from a file, since the profiler advises by their text."""
    linecache.cache[filename] = (0, None, [f"{line}\n" for line in lines], filename)
    return compile("\n".join(lines), filename, "exec")


def _planted_lines() -> Iterator[Row]:
    """Each line is in a helper function, between two readings of the clock."""
    import cv2
    import torch

    builder, shape = qe.GraphBuilder(), (1, 8, 16, 8)
    builder.output(builder.op("Relu", [builder.input("x", shape, "float32")], shape, name="y"))
    lines = ["def helper(own):"]
    for position, line in enumerate(PLANTED.values()):
        lines += [
            "    start = time.perf_counter()",
            f"    {line}",
            f"    own[{position}] += time.perf_counter() - start",
        ]
    names: dict[str, Any] = {"cv2": cv2, "time": time, "frame": np.ones((540, 960, 3), "uint8")}
    names |= {"objects": np.arange(50_000).astype(object), "square": torch.ones(384, 384)}
    exec(_program(lines, "planted.py"), names)
    rounds = []
    with qe.compile([builder], backend="htp") as context:
        names["step"] = context.graph().bind()
        for _ in range(1 if harness.QUICK else 5):
            own = [0.0] * len(PLANTED)
            with sm.profile(libraries=True) as profile:
                for _ in range(2 if harness.QUICK else 100):
                    names["helper"](own)
            sampled = {line.source: line.seconds for line in profile.lines}
            # A quick run may not sample a line at all.
            rounds.append(
                [sorted((sampled.get(line) or 1e-6, true)) for line, true in zip(PLANTED.values(), own, strict=True)]
            )
    for kind, (smaller, larger) in zip(PLANTED, np.transpose(rounds, (1, 2, 0)).tolist(), strict=True):
        yield Row(f"a line's sampled and clocked times, the larger: {kind}", "the smaller", larger, smaller, 1.2)


def _following_the_advice(names: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Returns the detector's set-up and loop, with each fix's code in place of the lines that it was given for."""
    code = _program(DETECTOR, "detector.py")
    with sm.profile(libraries=True) as profile:
        for _ in range(3):
            exec(code, names)
    set_up, loop, followed = [], dict(enumerate(DETECTOR, 1)), set()
    for line in sorted(profile.lines, key=lambda line: line.lineno):
        for fix in (fix for fix in line.fixes if "\n" in fix and line.filename == "detector.py"):
            before, (inside,) = (re.findall(f"\n{where} the loop: +(.*)", fix) for where in ("before", "in"))
            loop[line.lineno] = "pass" if fix in followed else inside
            set_up += [] if fix in followed else before
            followed.add(fix)
    return set_up, list(loop.values())


def _detector() -> Iterator[Row]:
    """From a 1080p frame to the graph's input, and from its output to the boxes. The run itself is left out."""
    import cv2

    random = np.random.default_rng(0)
    frame = cv2.resize(random.integers(0, 256, (27, 48, 3), "uint8"), (1920, 1080))
    given = {"np": np, "cv2": cv2, "sm": sm, "frame": frame, "output": random.random((84, 8400), "float32")}
    given["spec"] = types.SimpleNamespace(shape=(1, 3, 640, 640), dtype="float32")
    loops = {"plain": ([], DETECTOR), "advised": _following_the_advice(dict(given)), "tuned": (TUNED_SET_UP, TUNED)}
    samplers, results = {}, []
    for name, (set_up, loop) in loops.items():
        exec("\n".join([*set_up, *loop]), names := dict(given))
        results.append((names["pixels"], names["boxes"]))
        samplers[name] = timed("exec(code, names)", code=compile("\n".join(loop), name, "exec"), names=names)
    for pixels, boxes in results[1:]:
        assert np.allclose(pixels, results[0][0], atol=2 / 255) and np.array_equal(boxes, results[0][1])
    samples = interleave(samplers, 31)
    work = "a detector's loop after following all the advice"
    yield Row(work, "tuned by hand", samples["advised"], samples["tuned"], 1.2)
    yield Row(work, "as first written", samples["advised"], samples["plain"])


def profiling() -> Iterator[Row]:
    yield from _runs()
    yield _camera_loop()
    with one_thread():
        yield from _planted_lines()
        yield from _detector()
