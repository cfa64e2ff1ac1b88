"""Tells the kinds of model file apart by their content, of which it reads little."""

import enum
import re

from .archives import member_names
from .blob import Blob


class Kind(enum.Enum):
    PROGRAM = "program"
    EXECUTORCH = "ExecuTorch program"
    LITERT = "LiteRT model"
    DLC = "DLC"
    FOREIGN = "foreign file"
    ONNX = "ONNX model"
    BINARY = "context binary"


_FROM_TORCH = "Load it with torch, and give the module to qe.compile_torch"
_TO_ONNX = "Export the model to ONNX, and use qe.compile_onnx"
_FROM_SOURCE = "Give the torch model that it was made from to qe.compile_torch"
_FROM_LIBRARY = "If it is a QNN model library, make a binary of it with qnn-context-binary-generator"
_UNPACK = "Unpack it, and load the model inside"
_DOWNLOAD = "Download the model itself"

# What the file opens with, what that makes it, and what to do.
_BY_START = (
    (rb"GGUF", "a GGUF file, which holds weights for llama.cpp and no graph", _FROM_SOURCE),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as an old torch checkpoint", _FROM_TORCH),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model", _TO_ONNX),
    (rb"\x93NUMPY", "a numpy array, and not a model", "Pass it as an input"),
    (rb"....ORTM", "a model in onnxruntime's own .ort format", "Give its .onnx source to qe.compile_onnx"),
    (rb"....FT\d\d", "an ExecuTorch .ptd file, which holds only weights", "Load the .pte file"),
    (rb"LITERTLM", "a LiteRT-LM bundle", "Load the precompiled .tflite files that it was made from"),
    (rb"\x7fELF", "native code, and not a QNN context binary", _FROM_LIBRARY),
    (rb"\x1f\x8b\x08|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar", "an archive", _UNPACK),
    (rb"version https://git-lfs", "a Git LFS pointer", f"{_DOWNLOAD} with `git lfs pull`"),
    (rb"(?i)\s*<(!doctype html|html)", "a web page", _DOWNLOAD),
    (rb"<\?xml.{0,80}<net\b", "an OpenVINO model", _TO_ONNX),
)  # fmt: skip
# The same for zip archives, by a member's name.
_BY_MEMBER = (
    (r"(.*/)?(archive_format|serialized_exported_program\.json)", "a torch.export archive", _FROM_TORCH),
    (r"(.*/)?data\.pkl", "a torch checkpoint or a TorchScript model", _FROM_TORCH),
    (r"model\.weights\.h5", "a Keras model", _TO_ONNX),
    (r".*\.npy", "a numpy archive, and not a model", "Pass it as the inputs"),
    (r".*", "a zip archive", _UNPACK),
)


def describe_foreign(file: Blob) -> str | None:
    """Say what a file is and what to do with it, if people take its kind for a model that we could run."""
    if names := member_names(file):
        rows = (row for row in _BY_MEMBER if any(re.fullmatch(row[0], name, re.DOTALL) for name in names))
        return next(f"{what}. {advice}" for _, what, advice in rows)
    start = file.read(0, 512)
    return next((f"{what}. {advice}" for mark, what, advice in _BY_START if re.match(mark, start, re.DOTALL)), None)


def starts_like_a_binary(file: Blob) -> bool:
    """Whether it opens with a small big-endian version, as the context binaries of every release so far do."""
    return 0 < int.from_bytes(file.read(0, 4), "big") < 256


def is_dlc(file: Blob) -> bool:
    return any(name.startswith(("dlc.metadata", "model.params")) for name in member_names(file))


def kind_of(file: Blob) -> Kind:
    """Return a file's kind. A context binary has no mark of its own, so any unknown file is taken for one."""
    if file.read(8, 2) == b'{"':  # safetensors: a length, then JSON
        return Kind.PROGRAM
    if re.fullmatch(rb"ET\d\d", file.read(4, 4)):
        return Kind.EXECUTORCH
    if file.read(4, 4) == b"TFL3":
        return Kind.LITERT
    if is_dlc(file):
        return Kind.DLC
    if describe_foreign(file):
        return Kind.FOREIGN
    # ONNX opens with protobuf's tag for its version. The name only decides what a damaged file is called.
    is_onnx = file.read(0, 1) == b"\x08" or (file.label.lower().endswith(".onnx") and not starts_like_a_binary(file))
    return Kind.ONNX if is_onnx else Kind.BINARY
