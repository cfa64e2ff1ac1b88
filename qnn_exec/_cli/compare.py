"""`qnn-exec compare`: measures what zero-copy saves on a model."""

import argparse
import time

import numpy as np

import sharedmem as sm
from sharedmem._text import columns, format_seconds, format_size

from .._qnn import power
from .._run.arguments import Argument
from .._run.binding import Binding
from . import common, run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser, backend=None)
    run.add_input_arguments(parser)
    parser.add_argument("--runs", type=common.positive, default=30, help="timed runs of each kind (default: 30)")
    parser.add_argument(
        "--performance", choices=power.MODES, default="burst", help="the NPU's performance mode (default: burst)"
    )


def _interleaved(bindings: dict[str, Binding], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {kind: [] for kind in bindings}
    for number in range(rounds):
        for kind in sorted(bindings, reverse=bool(number % 2)):
            start = time.perf_counter()
            bindings[kind].run()
            times[kind].append(time.perf_counter() - start)
    return times


def _verdict(times: dict[str, list[float]], takes_handles: bool) -> str:
    if not takes_handles:
        return "This backend takes no memory handles, so both went by address."
    ordinary, registered = np.array(times["ordinary"]), np.array(times["registered"])
    # A sign test at 3.5 standard deviations, which takes 13 runs to pass.
    is_steady = abs(np.sign(ordinary - registered).sum()) > 3.5 * len(ordinary) ** 0.5
    lows, medians, highs = np.percentile([ordinary, registered], [25, 50, 75], axis=1)
    if not is_steady or lows.max() <= highs.min():
        return "The difference is within the noise."
    gain = medians[0] / medians[1] - 1
    return f"Ordinary arrays took {abs(gain):.1%} {'more' if gain > 0 else 'less'} time than registered ones."


def compare(arguments: argparse.Namespace) -> int:
    """Time ordinary arrays against registered ones, interleaved. Inputs are zeros unless given."""
    with common.context_of(arguments) as context:
        graph = context.graph()
        if common.backend_of(arguments).is_htp:
            context.set_performance(arguments.performance)
        registered = graph.bind()
        if arguments.inputs:
            files = run.files_of(arguments.inputs, graph.inputs)
            for name, array in run.read_inputs(files, graph, arguments.raw).items():
                Argument(graph.inputs[name], False, array).transfer(registered.inputs[name])
        ordinary = graph.bind(
            *({name: a.copy() for name, a in arrays.items()} for arrays in (registered.inputs, registered.outputs))
        )
        bindings, by_address = {"ordinary": ordinary, "registered": registered}, {}
        for kind, binding in bindings.items():
            with sm.profile() as warm_up:
                binding.run()
            by_address[kind] = warm_up.by_address_bytes
        times = _interleaved(bindings, arguments.runs)
        verdict = _verdict(times, context.takes_handles)

    backend = common.backend_of(arguments).description
    rows = [["arrays", "by address, each run", "median", "quartiles"]]
    results = {}
    for kind, samples in times.items():
        low, median, high = np.percentile(samples, [25, 50, 75]).tolist()
        results[kind] = {
            "by_address_bytes": by_address[kind],
            "median_seconds": median,
            "quartile_seconds": [low, high],
        }
        rows.append(
            [
                kind,
                format_size(by_address[kind]),
                format_seconds(median),
                f"{format_seconds(low)} to {format_seconds(high)}",
            ]
        )
    agree = all(ordinary.outputs[name].tobytes() == array.tobytes() for name, array in registered.outputs.items())
    data = {"backend": backend, "runs": arguments.runs, **results, "outputs_agree": agree, "verdict": verdict}
    common.show(
        arguments, data, [f"on {backend}", *columns(rows), verdict, *([] if agree else ["THE OUTPUTS DIFFER."])]
    )
    return 0 if agree else 1
