"""One ONNX model to be compiled, as the caller's process describes it to the worker."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..._model import onnx_files
from ..._model.onnx_storage import OnnxFile
from ..._qnn import libraries
from ..._qnn.backend import Backend
from ..._storage.blob import Blob

# Beside the model's external data, whose names it must not take.
_SOURCE_NAME = "qnn-exec-source.onnx"
# The worker's result is an archive of these.
BINARY_MEMBER = "context.bin"


def model_member(position: int) -> str:
    return f"{position}.onnx"


@dataclasses.dataclass(frozen=True)
class OnnxJob:
    """All of it is JSON. `source` is the model's name among the job's files, or in the worker its path."""

    source: str
    label: str
    shapes: dict[str, list[int]]
    cpu_fallback: bool
    quantized_io: bool
    # Results of nodes that are to be outputs too.
    dump: list[str] = dataclasses.field(default_factory=list)

    @property
    def path(self) -> Path:
        return Path(self.source)

    def inside(self, folder: Path) -> "OnnxJob":
        return dataclasses.replace(self, source=str(folder / self.source))


def job_for(
    source: Blob, file: OnnxFile, shapes: Mapping[str, Any], cpu_fallback: bool, quantized_io: bool, folder: str
) -> tuple[OnnxJob, dict[str, Blob]]:
    """The job, and the files that the worker needs under `folder`. `file` is what `source` reads as."""
    files = {**file.external_files(), _SOURCE_NAME: source}
    fixed = onnx_files.fixed_shapes(file.model, shapes)
    job = OnnxJob(str(Path(folder, _SOURCE_NAME)), source.label, fixed, bool(cpu_fallback), bool(quantized_io))
    return job, {str(Path(folder, name)): blob for name, blob in files.items()}


def key_of(by_name: Mapping[str, OnnxJob], files: Mapping[str, Blob]) -> list[Any]:
    import importlib.metadata

    try:
        converter = [importlib.metadata.version(name) for name in ("onnxruntime-qnn", "onnxruntime", "onnx")]
    except importlib.metadata.PackageNotFoundError as error:
        raise ImportError("compiling ONNX needs `pip install onnxruntime-qnn` (the [qnn] extra)") from error
    signatures = {name: file.signature for name, file in files.items()}
    models = [[name, dataclasses.asdict(dataclasses.replace(job, label=""))] for name, job in by_name.items()]
    return [signatures, models, converter]


def converter_library(backend: Backend) -> str:
    if not backend.is_htp:
        raise ValueError(f"onnxruntime-qnn writes context binaries for htp and sim, not for {backend.name}")
    # The converter drives the library itself, so it gets the one that sim wraps.
    return libraries.find(libraries.HTP) if backend.name == "sim" else backend.path
