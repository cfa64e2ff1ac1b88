"""What needs a new process: importing, loading a model, and handing memory over."""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import sharedmem as sm

from .harness import Row, ask, child, interleave, pair, timed

# Given to -c, since -m would import modules before the clock starts.
_MEASURE = Path(__file__).with_name("time_statement.py").read_text()


def _in_new_interpreter(statement: str, setup: str = "") -> tuple[float, float]:
    """The statement's seconds, and the process's peak RSS."""
    command = [sys.executable, "-c", _MEASURE, setup, statement]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seconds, kibibytes = printed.split("\nmeasured")[1].split()[:2]
    return float(seconds), int(kibibytes) * 1024


def importing() -> Iterator[Row]:
    def sampler(module: str) -> Any:
        return lambda: _in_new_interpreter(f"import {module}")[0]

    yield pair("import sharedmem", "import numpy", sampler("sharedmem"), sampler("numpy"), 1.3, 41)


def load() -> Iterator[Row]:
    from huggingface_hub import hf_hub_download

    from . import ort_peer

    model = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    with tempfile.TemporaryDirectory() as folder:
        compiled = Path(folder, "minilm.onnx")
        with child(ort_peer.compile_model, model, compiled, {"batch_size": 1, "sequence_length": 16}) as connection:
            binary = connection.recv()
        ours = functools.partial(
            _in_new_interpreter, f"kept = qe.load({str(binary)!r}).graph()", "import qnn_exec as qe"
        )
        theirs = functools.partial(
            _in_new_interpreter, f"kept = peer.session({str(compiled)!r})", "import bench.ort_peer as peer"
        )
        samples = interleave({"ours": ours, "theirs": theirs}, 15)
    for index, (what, unit) in enumerate((("time", "s"), ("peak RSS", "B"))):
        figures = ([sample[index] for sample in samples[side]] for side in ("ours", "theirs"))
        yield Row(f"load MiniLM's context binary, {what}", "onnxruntime-qnn", *figures, 1.0, unit)


def _read_last_byte(connection: Any) -> None:
    while True:
        connection.send(int(np.asarray(connection.recv())[-1]))


def handover() -> Iterator[Row]:
    payloads = {
        "ours": sm.Tensor(64 << 20, "uint8", shareable=True),
        "a 4 KiB tensor": sm.Tensor(4 << 10, "uint8", shareable=True),
        "a pickled ndarray": np.ones(64 << 20, np.uint8),
    }
    with child(_read_last_byte) as connection:
        samplers = {name: timed("ask(to, payload)", ask=ask, to=connection, payload=p) for name, p in payloads.items()}
        samples = interleave(samplers, 21)
    for peer, target in (("a 4 KiB tensor", 2), ("a pickled ndarray", 1 / 50)):
        yield Row("hand 64 MiB to another process", peer, samples["ours"], samples[peer], target)
