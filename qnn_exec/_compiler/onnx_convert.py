"""Drives onnxruntime-qnn's converter. Runs in the worker process."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import onnxruntime_qnn

from .._model import onnx_files
from .._qnn.errors import QnnError
from .._storage.blob import Blob
from . import jobs
from .options import CompileOptions

_PROVIDER = "QNNExecutionProvider"
_CALL = "onnxruntime-qnn"


def _with_shapes(model: Any, shapes: dict[str, list[int]]) -> bytes:
    for value in (value for value in model.graph.input if value.name in shapes):
        dims = value.type.tensor_type.shape.dim
        del dims[:]
        for size in shapes[value.name]:
            dims.add().dim_value = size
    # A weight that is also listed as an input could be overridden, and so would not count as constant.
    for value in [value for value in model.graph.input if value.name not in shapes and model.ir_version > 3]:
        model.graph.input.remove(value)
    return bytes(model.SerializeToString())


def _session_options(backend: str, options: CompileOptions, data_folder: Path, output: Path) -> Any:
    # Left to itself, the converter gives a graph's first and last quantization steps to the CPU.
    settings = {"backend_path": backend, "soc_model": str(options.soc), "offload_graph_io_quantization": "0"}
    if options.vtcm_mb is not None:
        settings["vtcm_mb"] = str(options.vtcm_mb)
    if options.optimization is not None:
        settings["htp_graph_finalization_optimization_mode"] = str(options.optimization)
    session = onnxruntime.SessionOptions()
    session.add_session_config_entry("ep.context_enable", "1")
    session.add_session_config_entry("ep.context_embed_mode", "0")
    session.add_session_config_entry("ep.context_file_path", str(output))
    session.add_session_config_entry("session.model_external_initializers_file_folder_path", str(data_folder))
    onnxruntime.register_execution_provider_library(_PROVIDER, onnxruntime_qnn.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == _PROVIDER]
    session.add_provider_for_devices(devices[:1], settings)
    return session


def convert(
    path: Path,
    label: str,
    shapes: dict[str, list[int]],
    backend: str,
    options: CompileOptions,
    folder: Path,
    report: Callable[[str], None],
) -> None:
    report(f"converting {Path(label).name}")
    source, output = onnx_files.parse(Blob.open(path)), folder / "converted.onnx"
    try:
        session = _session_options(backend, options, path.parent, output)
        onnxruntime.InferenceSession(_with_shapes(source, shapes), session, enable_fallback=False)
    except Exception as error:  # onnxruntime's exceptions have no base of their own.
        raise QnnError(f"onnxruntime-qnn cannot convert {label}: {error}", _CALL) from None

    converted = onnx_files.parse(Blob.open(output)) if output.exists() else source
    if refused := [node for node in converted.graph.node if node.op_type != onnx_files.EP_CONTEXT]:
        raise QnnError(
            f"QNN does not support {len(refused)} nodes of {label}: {onnx_files.name_nodes(refused)}. "
            "Replace them or cut them off the model, or try another soc",
            _CALL,
        )
    onnx_files.context_binary(converted, label, folder).save(folder / jobs.BINARY)
