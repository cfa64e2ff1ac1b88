"""sm.convert and quantization beside torch, numpy and OpenCV, with one thread each.

Wherever a peer can, it writes into the same array as we do, so that neither side pays for an allocation.
"""

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import qnn_exec as qe
import sharedmem as sm
from sharedmem import _convert

from .harness import Row, fastest, interleave, pair, timed

SIZES = {"224x224": (224, 224), "1080p": (1080, 1920)}
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# The scale and zero point that span a normalized frame.
QUANTIZATIONS = {"uint8": (0.0187, 114), "uint16": (7.28e-5, 29_000)}
ROUNDS = 21


@contextlib.contextmanager
def one_thread() -> Iterator[dict[str, Any]]:
    import cv2
    import torch

    before = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's quantized tensors are deprecated.
            yield {"cv2": cv2, "torch": torch, "np": np, "sm": sm, "c": _convert}
    finally:
        torch.set_num_threads(before[0])
        cv2.setNumThreads(before[1])


def against_fastest(
    ours: dict[str, str], peers: dict[str, str], target: float | None, names: dict[str, Any]
) -> Iterator[Row]:
    """A row for each of our statements. The slower peers drop out after three rounds."""
    samplers = {name: timed(statement, **names) for name, statement in peers.items()}
    peer = fastest(interleave(samplers, 3), list(peers))
    mine = {work: timed(statement, **names) for work, statement in ours.items()}
    samples = interleave({**mine, peer: samplers[peer]}, ROUNDS)
    for work in ours:
        yield Row(work, peer, samples[work], samples[peer], None if work.startswith("floor") else target)


def _operands(source: np.ndarray, out: np.ndarray, libraries: dict[str, Any]) -> dict[str, Any]:
    """Each array as numpy, torch and OpenCV take it."""
    names = {**libraries, "x": source, "out": out}
    for name, array in (("x", source), ("out", out)):
        names[f"{name}_t"], names[f"{name}_2d"] = (
            libraries["torch"].from_numpy(array),
            array.reshape(-1, array.shape[-1]),
        )
    return names


def _float16_rows(size: str, reals: np.ndarray, libraries: dict[str, Any]) -> Iterator[Row]:
    cv2, halves = libraries["cv2"], sm.asarray(reals, "float16")
    for source, out in ((reals, halves), (halves, sm.empty_like(reals))):
        peers = {"torch copy_": "out_t.copy_(x_t)", "np.copyto": "np.copyto(out, x)"}
        if int(cv2.__version__.partition(".")[0]) >= 5:  # Earlier releases do no arithmetic on float16.
            depth = cv2.CV_16F if out is halves else cv2.CV_32F
            peers["cv2.addWeighted"] = f"cv2.addWeighted(x_2d, 1, x_2d, 0, 0, out_2d, {depth})"
        ours = {f"convert {source.dtype} to {out.dtype}, {size}": "sm.convert(x, out)"}
        yield from against_fastest(ours, peers, 1.1, _operands(source, out, libraries))


def _quantized_rows(size: str, reals: np.ndarray, dtype: str, libraries: dict[str, Any]) -> Iterator[Row]:
    torch, cv2 = libraries["torch"], libraries["cv2"]
    scale, zero = QUANTIZATIONS[dtype]
    spec = qe.GraphBuilder().input("x", reals.shape, dtype, qe.Quantization(scale, zero)).spec
    stored, floats = spec.quantize(reals), sm.empty_like(reals)
    shared = {"spec": spec, "scale": scale, "zero": zero, "top": np.iinfo(dtype).max, "work": np.empty_like(reals)}
    shared["work_t"] = torch.from_numpy(shared["work"])

    ours = {
        f"convert float32 to {dtype}, {size}": "sm.convert(x, out, 1 / scale, zero)",
        f"quantize to {dtype}, {size}": "spec.quantize(x)",
        f"quantize to {dtype} with out=, which a NaN must leave untouched, {size}": "spec.quantize(x, out)",
        # The peers have less to do: they round some ties otherwise than division does, and let a NaN through.
        f"floor of quantize to {dtype}: the kernel alone, {size}": "c.run(c.QUANTIZE, x, out, scale, zero, 0)",
        f"floor of out= for {dtype}: the added search for NaN, {size}": "c.run(c.FIND_NAN, x, x, 1, 0, 0)",
    }
    peers = {
        "torch in place": "out_t.copy_(torch.mul(x_t, 1 / scale, out=work_t).round_().add_(zero).clamp_(0, top))",
        "numpy in place": "np.multiply(x, 1 / scale, out=work); np.rint(work, out=work); np.add(work, zero, out=work);"
        "np.clip(work, 0, top, out=out, casting='unsafe')",
        "cv2.addWeighted": "cv2.addWeighted(x_2d, 1 / scale, x_2d, 0, zero, out_2d, depth)",
    }
    if dtype == "uint8":
        peers["torch.quantize_per_tensor"] = "torch.quantize_per_tensor(x_t, scale, zero, torch.quint8)"
        # It mirrors negative results instead of saturating them, but these data have none.
        peers["cv2.convertScaleAbs"] = "cv2.convertScaleAbs(x_2d, out_2d, 1 / scale, zero)"
    names = {**_operands(reals, stored, libraries), **shared, "depth": cv2.CV_8U if dtype == "uint8" else cv2.CV_16U}
    yield from against_fastest(ours, peers, 1.1, names)

    ours = {
        f"convert {dtype} to float32, {size}": "sm.convert(x, out, scale, -zero * scale)",
        f"dequantize from {dtype}, {size}": "spec.dequantize(x, out)",
    }
    peers = {
        "torch in place": "out_t.copy_(x_t).sub_(zero).mul_(scale)",
        "numpy in place": "np.subtract(x, zero, out=out, dtype='float32'); np.multiply(out, scale, out=out)",
        "cv2.addWeighted": "cv2.addWeighted(x_2d, scale, x_2d, 0, -zero * scale, out_2d, cv2.CV_32F)",
    }
    names = {**_operands(stored, floats, libraries), **shared}
    if dtype == "uint8":
        names["quantized"] = torch.quantize_per_tensor(torch.from_numpy(reals), scale, zero, torch.quint8)
        peers["torch dequantize"] = "quantized.dequantize()"
    yield from against_fastest(ours, peers, 1.1, names)


def _frame_rows(size: str, frame: np.ndarray, dtype: str, libraries: dict[str, Any]) -> Iterator[Row]:
    torch = libraries["torch"]
    step, zero = QUANTIZATIONS.get(dtype, (1, 0))
    out = sm.empty((3, *frame.shape[:2]), dtype)
    work = out if dtype == "float32" else np.empty(out.shape, np.float32)
    arrays = {"work": work, "scale": 1 / (255 * DEVIATION * step), "bias": zero - MEAN / (DEVIATION * step)}
    names = _operands(frame, out, libraries)
    for name, array in arrays.items():
        names[name] = array if name == "work" else array.reshape(3, 1, 1)
        names[f"{name}_t"] = torch.from_numpy(names[name])
    # blobFromImage has one scale for all channels, so it does a little less than the others.
    names.update(factor=float(arrays["scale"][0]), mean=tuple((-arrays["bias"] / arrays["scale"]).tolist()))
    in_torch = "work_t.copy_(x_t.permute(2, 0, 1)).mul_(scale_t).add_(bias_t)"
    in_numpy = "np.multiply(x.transpose(2, 0, 1), scale, out=work); np.add(work, bias, out=work)"
    in_opencv = "cv2.dnn.blobFromImage(x, factor, mean=mean)"
    if dtype in QUANTIZATIONS:
        top = np.iinfo(dtype).max
        in_torch = f"out_t.copy_({in_torch}.round_().clamp_(0, {top}))"
        in_numpy += f"; np.clip(np.rint(work, out=work), 0, {top}, out=out, casting='unsafe')"
        in_opencv = f"out_t.copy_(torch.from_numpy({in_opencv}[0]).round_().clamp_(0, {top}))"
    elif dtype == "float16":
        in_torch, in_opencv = f"out_t.copy_({in_torch})", f"out_t.copy_(torch.from_numpy({in_opencv}[0]))"
        in_numpy += "; np.copyto(out, work)"
    ours = {f"uint8 HWC to normalized CHW {dtype}, {size}": "sm.convert(x.transpose(2, 0, 1), out, scale, bias)"}
    peers = {"torch in place": in_torch, "numpy in place": in_numpy, "cv2.dnn.blobFromImage": in_opencv}
    yield from against_fastest(ours, peers, 0.3, names)


def _camera_rows() -> Iterator[Row]:
    """The before and after examples, from the camera's frame to the graph's input."""
    folder = str(Path(__file__).parent.parent / "examples")
    sys.path.insert(0, folder)
    try:
        camera, before, after = map(importlib.import_module, ("camera", "copies_before", "copies_after"))
    finally:
        sys.path.remove(folder)
    frame = next(camera.frames())
    pixels = sm.empty((1, 3, *frame.shape[:2]), "float16")
    ours, theirs = functools.partial(after.prepare, frame, pixels), functools.partial(before.prepare, frame)
    work, peer = "the camera loop up to the graph's input, 1080p", "copies_before.py"
    yield pair(work, peer, timed("prepare()", prepare=ours), timed("prepare()", prepare=theirs), 0.1, ROUNDS)


def conversion() -> Iterator[Row]:
    random = np.random.default_rng(0)
    with one_thread() as libraries:
        for size, (height, width) in SIZES.items():
            reals = random.uniform(-2, 2, (3, height, width)).astype(np.float32)
            frame = random.integers(0, 256, (height, width, 3), np.uint8)
            yield from _float16_rows(size, reals, libraries)
            for dtype in QUANTIZATIONS:
                yield from _quantized_rows(size, reals, dtype, libraries)
            for dtype in ("float16", "float32", *QUANTIZATIONS):
                yield from _frame_rows(size, frame, dtype, libraries)
        yield from _camera_rows()
