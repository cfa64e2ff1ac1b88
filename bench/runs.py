"""The cost of a run, over QNN's execute call. Everyone runs the same binary, in one process."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import qnn_exec as qe
from qnn_exec._qnn import abi

from .harness import Row, Sampler, child, interleave, pair, timed

ROUNDS = 301


def _doubling_model(path: Path, count: int) -> None:
    import onnx
    from onnx import helper

    inputs, outputs = (
        [helper.make_tensor_value_info(f"{side}{i}", onnx.TensorProto.FLOAT, [64]) for i in range(count)]
        for side in "xy"
    )
    nodes = [helper.make_node("Add", [x.name, x.name], [y.name]) for x, y in zip(inputs, outputs, strict=True)]
    graph = helper.make_graph(nodes, "doubling", inputs, outputs)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


def _c_loop(library: Path, binding: qe.Binding, turns: int) -> Sampler:
    loop = ctypes.CDLL(str(library)).execute_loop
    ((call, (binary, _)),) = binding._runners[0].on_npu.items()
    pointers = (binary.backend.api.graphExecute, binary.graph_handle(next(iter(binary.info.graphs)))[0], call.tensors)
    arguments = [*(ctypes.c_void_p(abi.address(p)) for p in pointers), len(binding.inputs), len(binding.outputs)]

    def sample() -> float:
        start = time.perf_counter()
        if loop(*arguments, turns):
            raise RuntimeError("the C loop's run failed")
        return (time.perf_counter() - start) / turns

    return sample


def _onnxruntime_samplers(session: Any, inputs: dict[str, np.ndarray], turns: int) -> dict[str, Sampler]:
    bound, outputs = (
        session.io_binding(),
        {output.name: np.empty(output.shape, np.float32) for output in session.get_outputs()},
    )
    for name, array in inputs.items():
        bound.bind_cpu_input(name, array)
    for name, array in outputs.items():
        bound.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    return {
        "IOBinding": timed("run(bound)", turns, run=session.run_with_iobinding, bound=bound, keep=outputs),
        "run": timed("run(names, inputs)", turns, run=session.run, names=list(outputs), inputs=inputs),
    }


def runs() -> Iterator[Row]:
    from . import ort_peer

    with tempfile.TemporaryDirectory() as name:
        folder, source = Path(name), Path(__file__).with_name("execute_loop.c")
        subprocess.run(
            ["cc", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-o", folder / "loop.so", source], check=True
        )
        for count, turns, graph_name in ((1, 64, "64 elements"), (64, 4, "64 inputs and 64 outputs")):
            model, compiled = folder / f"{count}.onnx", folder / f"{count}_compiled.onnx"
            _doubling_model(model, count)
            with child(ort_peer.compile_model, model, compiled, {}) as connection:
                connection.recv()
            for backend in ("htp", "sim"):
                with qe.load(compiled, backend) as context:
                    binding = context.graph().bind()
                    inputs = dict(binding.inputs)
                    samplers = {
                        "C": _c_loop(folder / "loop.so", binding, turns),
                        "Binding.run": timed("run()", turns, run=binding.run),
                        "Graph.run": timed("run(inputs)", turns, run=context.graph().run, inputs=inputs),
                    }
                    comparisons = [("Binding.run", "C", "a C loop", 1.05), ("Graph.run", "C", "a C loop", 1.2)]
                    if backend == "htp":
                        samplers |= _onnxruntime_samplers(ort_peer.session(compiled), inputs, turns)
                        comparisons += [
                            ("Binding.run", "IOBinding", "onnxruntime-qnn, IOBinding", 0.9),
                            ("Graph.run", "run", "onnxruntime-qnn, run", 0.9),
                            ("C", "IOBinding", "onnxruntime-qnn, IOBinding", None),
                            ("C", "run", "onnxruntime-qnn, run", None),
                        ]
                    samples = interleave(samplers, ROUNDS)
                    del samplers
                for ours, theirs, peer, target in comparisons:
                    work = "the floor (a C loop)" if ours == "C" else ours
                    yield Row(f"{work}, {graph_name}, {backend}", peer, samples[ours], samples[theirs], target)


def split_runs() -> Iterator[Row]:
    import onnx.parser

    from . import ort_peer

    for count, turns in ((64, 16), (1024, 2)):
        text = f"""<ir_version: 9, opset_import: ["": 17]> split (float[{count}] x) => (float[{count}] y) {{
            a = Add(x, x)  c = Sinh(a)  d = Add(c, x)  e = Sinh(d)  y = Add(e, c) }}"""
        with (
            tempfile.TemporaryDirectory() as folder,
            qe.compile_onnx(onnx.parser.parse_model(text), cpu_fallback=True) as context,
        ):
            context.save(compiled := Path(folder, "split.onnx"))
            binding, parts = context.graph().bind(), len(context.graph().parts)
            peer = _onnxruntime_samplers(ort_peer.session(compiled, falls_back=True), dict(binding.inputs), turns)
            work, ours = (
                f"Binding.run, {parts} parts of {count:,} elements, htp",
                timed("run()", turns, run=binding.run),
            )
            yield pair(work, "onnxruntime-qnn, IOBinding", ours, peer.pop("IOBinding"), 1.0, 3 * ROUNDS)
            del peer
