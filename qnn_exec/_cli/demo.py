"""`qnn-exec demo`."""

import argparse

import numpy as np

import qnn_exec as qe
import sharedmem as sm
from sharedmem.runtime import columns

from . import common

_WIDTH, _TOLERANCE = 64, 0.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_backend_argument(parser, None)
    common.add_json_argument(parser)


def demo(arguments: argparse.Namespace) -> int:
    """Run a small graph on shared memory, check it against numpy, and show each tensor's route."""
    backend, random = common.backend_of(arguments), np.random.default_rng(0)
    weights = random.uniform(-0.5, 0.5, (_WIDTH, _WIDTH)).astype(np.float32)
    builder, shape = qe.GraphBuilder(), (1, _WIDTH)
    product = builder.op("MatMul", [builder.input("x", shape, "float32"), builder.constant("w", weights)], shape)
    builder.output(builder.op("Relu", [product], shape, name="y"))

    values = random.uniform(-1, 1, shape)
    expected, runs = np.maximum(values @ weights, 0), []
    with qe.compile([builder], backend=backend.path) as context:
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
        "graph     y = relu(x @ w)",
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
