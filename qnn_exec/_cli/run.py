"""`qnn-exec run`: runs a model on input files, and writes its outputs."""

import argparse
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sharedmem as sm
from sharedmem._text import columns

from .._run.graph import Graph
from .._storage.digests import sha256
from . import common, input_files, input_list

# Under the 255 that file systems allow a name, with room for a digest and an extension.
_LONGEST_STEM_BYTES = 200


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="NAME=FILE, files in input order, or one .npz for all"
    )
    raw = parser.add_mutually_exclusive_group()
    raw.add_argument(
        "--raw", choices=("native", "float32"), help="what raw inputs hold (default: inferred from their size)"
    )
    raw.add_argument(
        "--use_native_input_files", dest="raw", action="store_const", const="native", help="the same as --raw native"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    add_input_arguments(parser)
    parser.add_argument(
        "--input_list", "--input-list", type=Path, metavar="FILE", help="a qnn-net-run input list, with one run a line"
    )
    parser.add_argument(
        "-o", "--output_dir", "--output-dir", type=Path, metavar="DIR", help="write DIR/Result_N/NAME.npy"
    )
    parser.add_argument("--output-format", choices=("npy", "raw"), default="npy", help="the outputs' file format")
    parser.add_argument(
        "--use_native_output_files", action="store_true", help="do not convert quantized and raw outputs to float32"
    )


def files_of(words: list[str], inputs: Iterable[str]) -> dict[str, Path]:
    """Match the command line's INPUT arguments to the model's inputs."""
    names = list(inputs)
    if names and not words:
        raise ValueError(f"no file is given for the inputs {names}: add NAME=FILE for each, or one .npz for all")
    if len(words) == 1 and words[0].lower().endswith(".npz") and Path(words[0]).is_file():
        return dict.fromkeys(names, Path(words[0]))
    if sys.getfilesystemencoding() == "ascii":  # Accented names of inputs then arrive undecoded.
        words = [os.fsencode(word).decode(errors="surrogateescape") for word in words]
    return input_list.assign(words, names, Path())


def read_inputs(files: dict[str, Path], graph: Graph, raw_format: str | None) -> dict[str, NDArray[Any]]:
    paths = list(files.values())
    return {
        name: input_files.read(path, graph.inputs[name], raw_format, paths.count(path) == 1)
        for name, path in files.items()
    }


def _file_names(names: Iterable[str]) -> dict[str, str]:
    """Give each tensor a safe and unique file name. Its own may hold a slash, or be too long."""
    chosen: dict[str, str] = {}
    taken: set[bytes] = set()
    for name in names:
        stem = re.sub(r"[^\w.-]|^\.", "_", name).encode()
        digest = sha256([name.encode()])[:8].encode()
        if len(stem) > _LONGEST_STEM_BYTES:
            half = _LONGEST_STEM_BYTES // 2
            stem = b"-".join([stem[:half], digest, stem[-half:]]).decode(errors="ignore").encode()
        # A memory card's file system ignores case.
        while stem.lower() in taken:
            stem += b"-" + digest
        taken.add(stem.lower())
        chosen[name] = os.fsdecode(stem)
    return chosen


def _write(array: NDArray[Any], run_number: int, stem: str, arguments: argparse.Namespace) -> str:
    path = Path(arguments.output_dir, f"Result_{run_number}", f"{stem}.{arguments.output_format}")
    path.parent.mkdir(parents=True, exist_ok=True)
    if arguments.output_format == "npy":
        np.save(path, array)
    else:
        (array if arguments.use_native_output_files else array.astype(np.float32, copy=False)).tofile(path)
    return str(path)


def _statistics(array: NDArray[Any]) -> dict[str, float | None]:
    statistics = {"min": float(array.min()), "mean": float(array.mean(dtype=np.float64)), "max": float(array.max())}
    return {name: value if np.isfinite(value) else None for name, value in statistics.items()}


def run(arguments: argparse.Namespace) -> int:
    """Run a model on .npy, .npz or raw files, which are read straight into shared memory."""
    if arguments.inputs and arguments.input_list:
        raise ValueError("give input files or --input_list, not both")
    results, rows = [], [["run", "output", "type", "min", "mean", "max", "file"]]
    with common.context_of(arguments) as context, sm.profile() as profile:
        graph = context.graph()
        if arguments.input_list:
            listed = input_list.read(arguments.input_list, list(graph.inputs), list(graph.outputs))
        else:
            listed = input_list.InputList([files_of(arguments.inputs, graph.inputs)], [])
        stems = _file_names(listed.outputs or graph.outputs)
        for number, files in enumerate(listed.runs):
            outputs, result = graph.run(read_inputs(files, graph, arguments.raw)), {}
            for name, stem in stems.items():
                array, spec = outputs[name], graph.outputs[name]
                if spec.quantization and not arguments.use_native_output_files:
                    array = spec.dequantize(array)
                statistics = _statistics(array)
                file = _write(array, number, stem, arguments) if arguments.output_dir else None
                result[name] = {"shape": array.shape, "dtype": array.dtype.name, **statistics, "file": file}
                shown = ["not finite" if value is None else f"{value:.5g}" for value in statistics.values()]
                rows.append([str(number), name, f"{array.dtype}{list(array.shape)}", *shown, file or "-"])
            results.append(result)
    backend = common.backend_of(arguments).description
    moved = {name: getattr(profile, name) for name in ("copied_bytes", "by_address_bytes", "registered_bytes")}
    summary = ", ".join(f"{name.replace('_', ' ')}: {nbytes}" for name, nbytes in moved.items())
    common.show(arguments, {"backend": backend, "runs": results, **moved}, [f"on {backend}", *columns(rows), summary])
    return 0
