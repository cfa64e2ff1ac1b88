"""onnxruntime-qnn as a peer, on the same libQnnHtp as ours."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import onnxruntime
import onnxruntime_qnn


@functools.cache
def _devices() -> list[Any]:
    onnxruntime.set_default_logger_severity(4)
    onnxruntime.register_execution_provider_library(onnxruntime_qnn.EP_NAME, onnxruntime_qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == onnxruntime_qnn.EP_NAME]


def session(
    model: Path,
    compile_to: Path | None = None,
    falls_back: bool = False,
    settings: dict[str, str] | None = None,
    **dimensions: int,
) -> Any:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "0" if falls_back else "1")
    if compile_to:
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", str(compile_to))
    for name, size in dimensions.items():
        options.add_free_dimension_override_by_name(name, size)
    options.add_provider_for_devices(
        _devices(), {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "soc_model": "57", **(settings or {})}
    )
    return onnxruntime.InferenceSession(model, options)


def compile_model(connection: Any, model: Path, target: Path, dimensions: dict[str, int]) -> None:
    """For a child process: the compiler prints, and leaves state behind."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    session(model, target, **dimensions)
    connection.send(next(target.parent.glob(f"{target.stem}*.bin")))


def estimate(connection: Any, model: Path, table: Path, soc: int, dimensions: dict[str, int]) -> None:
    """For a child process: send the sum of the times that the compiler estimates for the NPU's parts."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    settings = {"soc_model": str(soc), "profiling_level": "basic", "profiling_file_path": str(table)}
    session(model, None, True, settings, **dimensions)
    # Each part writes the rows of the earlier ones again.
    parts = set(table.read_text().rstrip().split("\n0,FINALIZE,")[1:])
    times = (re.search(r"(\d+),US,.*Simulated \(Accelerator exec time us\)", rows) for rows in parts)
    connection.send(sum(int(time[1]) for time in times) / 1e6)
