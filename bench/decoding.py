"""One token of SmolLM2-135M: QNN's estimate of its time on the NPU, and our own time around it."""

import contextlib
import ctypes
import runpy
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import qnn_exec as qe
from qnn_exec._qnn import backends
from qnn_exec._qnn.abi import ffi

from . import harness
from .harness import Row, Sampler, child, pair

MODEL, SOC, LONG, SHORT = "HuggingFaceTB/SmolLM2-135M-Instruct", 77, 2048, 16
FORMER_EXAMPLE = Path(__file__).parent.parent / "tests/samples/release-0.2/chat.py"


@contextlib.contextmanager
def _without_execute(folder: Path) -> Iterator[None]:
    """Contexts that are loaded inside call an execute that returns at once, so a run is all our own time."""
    command = ["cc", "-shared", "-fPIC", "-o", folder / "idle.so", "-x", "c", "-"]
    subprocess.run(command, input=b"long long execute(void) { return 0; }", check=True)
    idle = ctypes.cast(ctypes.CDLL(str(folder / "idle.so")).execute, ctypes.c_void_p).value
    backend = backends.get("sim")
    api = ffi.new("backend_interface *", backend.api[0])
    api.graphExecute = ffi.cast(ffi.typeof(api.graphExecute), idle)
    with mock.patch.object(backend, "api", api):
        yield


def _time_for_a_token(decoder: qe.Decoder) -> Sampler:
    """Each sample fills the cache as often as it takes to feed 2,048 tokens, so it writes to every position."""

    def sample() -> float:
        start = time.perf_counter()
        for _ in range(LONG // decoder.max_length):
            decoder.truncate(0)
            for _ in range(decoder.max_length):
                decoder.feed(1)
        return (time.perf_counter() - start) / LONG

    return sample


def _former_example(model: Any, folder: Path) -> tuple[qe.Cost, float]:
    """Its cost with today's rules, and its seconds on onnxruntime-qnn. Like release 0.2, that has no rule for speed."""
    from . import ort_peer

    runpy.run_path(str(FORMER_EXAMPLE))["export"](model, LONG, path := folder / "former.onnx")
    with child(ort_peer.estimate, path, folder / "profile.csv", SOC, {"S": 1}) as connection:
        seconds = connection.recv()
    return qe.estimate(path, SOC, {"S": 1}, io_handles=True), seconds


def decoding() -> Iterator[Row]:
    import torch
    from transformers import AutoModelForCausalLM

    layers = {"num_hidden_layers": 2} if harness.QUICK else {}
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager", **layers)
    work = f"SmolLM2-135M{' cut to 2 layers' * harness.QUICK}, one token at {LONG:,} positions"
    with tempfile.TemporaryDirectory() as name:
        with _without_execute(Path(name)), contextlib.ExitStack() as stack:
            # With shared weights, a host would compile each twice.
            options = {"soc": SOC, "backend": "sim", "check": False, "weight_sharing": False}
            contexts = [stack.enter_context(qe.compile_decoder(model, length, **options)) for length in (LONG, SHORT)]
            long, short = (context.graph("decode").cost for context in contexts)
            samplers = [_time_for_a_token(qe.Decoder(context)) for context in contexts]
            yield pair(f"{work}, outside QNN's execute", f"{SHORT} positions", *samplers, 1.2, 51)
        former, unchanged_seconds = _former_example(model, Path(name))
    if any(cost.cpu_nodes for cost in (long, short, former)):
        raise RuntimeError("an estimate leaves out nodes that run on the CPU")
    for peer, seconds, target in (
        ("release 0.2's chat.py on onnxruntime-qnn", unchanged_seconds, 0.1),
        ("release 0.2's chat.py with today's rules", former.seconds, None),
        (f"{SHORT} positions", short.seconds, 1.4),
    ):
        yield Row(f"estimate for SoC {SOC}: {work}", peer, [long.seconds], [seconds], target)
    yield Row(f"{work}, spilled", "all that it reads", [long.spilled_bytes], [long.read_bytes], 0, "B")
