"""`qnn-exec demo`: runs a small graph on shared, ordinary and converted inputs."""

import argparse

import numpy as np
from numpy.typing import NDArray

import qnn_exec as qe
import sharedmem as sm
from sharedmem._text import columns

from .._qnn import socs
from . import common

_WIDTH, _TOLERANCE = 64, 0.02
# The weights are multiples of this, so that eight bits hold them exactly.
_WEIGHT_STEP = 1 / 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_backend_argument(parser, None)
    parser.add_argument("--soc", help=common.SOC_HELP)
    common.add_json_argument(parser)


def _graph(weights: NDArray[np.float32], is_quantized: bool) -> qe.GraphBuilder:
    """Build y = relu(x @ w). Its input and output are floats, even if it computes in integers."""
    builder, shape = qe.GraphBuilder(), (1, _WIDTH)
    x = builder.input("x", shape, "float32")
    if not is_quantized:
        product = builder.op("MatMul", [x, builder.constant("w", weights)], shape)
        builder.output(builder.op("Relu", [product], shape, name="y"))
        return builder
    up_to_1, up_to_8 = qe.Quantization(1 / 32767, 32768), qe.Quantization(8 / 32767, 32768)
    w = builder.constant("w", weights, dtype="int8", quantization=qe.Quantization(_WEIGHT_STEP))
    stored = builder.op("Quantize", [x], shape, "uint16", quantization=up_to_1)
    product = builder.op("MatMul", [stored, w], shape, quantization=up_to_8)
    active = builder.op("Relu", [product], shape, quantization=up_to_8)
    builder.output(builder.op("Dequantize", [active], shape, "float32", name="y"))
    return builder


def demo(arguments: argparse.Namespace) -> int:
    """Run a small graph on shared memory, check it against numpy, and show which tensors were copied."""
    backend, random = common.backend_of(arguments), np.random.default_rng(0)
    weights, shape = (random.integers(-127, 128, (_WIDTH, _WIDTH)) * _WEIGHT_STEP).astype(np.float32), (1, _WIDTH)
    soc = backend.target_soc(arguments.soc)
    is_quantized = backend.is_htp and socs.lacks_floats(soc)

    values = random.uniform(-1, 1, shape)
    expected, runs = np.maximum(values @ weights, 0), []
    with qe.compile([_graph(weights, is_quantized)], soc, backend.path) as context:
        arena = sm.Arena({"x": (shape, "float32"), "y": (shape, "float32")})
        context.register(arena)
        arena["x"].numpy()[...] = values
        for given, x in (("shared", arena["x"]), ("ordinary", values.astype(np.float32)), ("float64", values)):
            arena["y"].numpy()[...] = 0
            with sm.profile() as profile:
                y = context.graph().run({"x": x}, out={"y": arena["y"]})["y"]
            routes = {row.tensor: row.route + (f" ({row.reason})" if row.reason else "") for row in profile.tensors}
            runs.append((given, routes, float(np.abs(y - expected).max())))

    is_right = all(error < _TOLERANCE for *_, error in runs)
    cells = [[given, routes["x"], routes["y"], f"{error:.1e}"] for given, routes, error in runs]
    lines = [
        f"backend   {backend.description}",
        f"provider  {sm.stats().provider}",
        "graph     y = relu(x @ w)" + (f", quantized because the {socs.name_of(soc)} runs no floats" * is_quantized),
        "",
        *columns([["x given as", "route of x", "route of y", "error against numpy"], *cells]),
        "",
        "The numbers match numpy." if is_right else "THE NUMBERS DO NOT MATCH NUMPY.",
    ]
    data = [{"input": given, "routes": routes, "error": error} for given, routes, error in runs]
    common.show(
        arguments,
        {"backend": backend.description, "provider": sm.stats().provider, "runs": data, "ok": is_right},
        lines,
    )
    return 0 if is_right else 1
