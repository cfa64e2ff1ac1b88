"""Reads .npy, .npz and raw files straight into shared memory."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

import sharedmem as sm

from .._model.specs import TensorSpec
from .common import layout_of


def _read_array(file: IO[bytes], shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    array = sm.empty(shape, dtype)
    if file.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:  # type: ignore[attr-defined]
        raise ValueError(f"it is truncated: {array.dtype}{list(shape)} takes {array.nbytes} bytes")
    return array


def _read_npy(file: IO[bytes], spec: TensorSpec) -> NDArray[Any]:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if math.prod(shape) != math.prod(spec.shape):
        raise ValueError(f"it has shape {shape}, and the input is {layout_of(spec)}")
    if spec.dtype.name == "bfloat16" and dtype == "V2":  # .npy has no name for it.
        dtype = spec.dtype
    return _read_array(file, shape[::-1], dtype).T if is_fortran else _read_array(file, shape, dtype)


def _read_npz(path: Path, spec: TensorSpec, is_only_input: bool) -> NDArray[Any]:
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
        member = members[0] if len(members) == 1 and is_only_input else f"{spec.name}.npy"
        if member not in members:
            raise ValueError(f"it has no array of that name, only {[name.removesuffix('.npy') for name in members]}")
        with archive.open(member) as file:
            return _read_npy(file, spec)


def _read_raw(path: Path, spec: TensorSpec, raw_format: str | None) -> NDArray[Any]:
    size, as_floats = path.stat().st_size, 4 * math.prod(spec.shape)
    if raw_format is None and size == spec.nbytes == as_floats and spec.dtype != np.float32:
        raise ValueError(
            f"its {size} bytes could be {spec.dtype} or float32: say which with --raw native or --raw float32"
        )
    is_native = raw_format == "native" or (raw_format is None and size == spec.nbytes)
    if size != (spec.nbytes if is_native else as_floats):
        raise ValueError(f"it has {size} bytes, but {layout_of(spec)} takes {spec.nbytes}, or {as_floats} as float32")
    with path.open("rb") as file:
        array = _read_array(file, spec.shape, spec.dtype if is_native else np.float32)
    if is_native or spec.quantization or spec.dtype.kind not in "biu":
        return array
    # qnn-net-run's files hold even integers as float32.
    if not np.all(np.abs(array) < 2**63) or not np.array_equal(array, np.rint(array)):
        raise ValueError(f"its float32 values are not all whole numbers, and the input is {spec.dtype}")
    return sm.asarray(array, np.int64)


def read(path: Path, spec: TensorSpec, raw_format: str | None, is_only_input: bool) -> NDArray[Any]:
    try:
        if path.suffix.lower() == ".npz":
            return _read_npz(path, spec, is_only_input)
        with path.open("rb") as file:
            if path.suffix.lower() == ".npy" or file.peek(6).startswith(np.lib.format.MAGIC_PREFIX):
                return _read_npy(file, spec)
        return _read_raw(path, spec, raw_format)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        raise ValueError(f"cannot read {path} as input {spec.name!r}: {error}") from None


def read_samples(paths: Iterable[Path], model: str) -> Iterator[dict[str, Any]]:
    """Yield a feed for each .npz or .npy file, one at a time. A folder stands for those in it."""
    from .._onnx import files, interface

    names = list(interface.inputs(files.read_source(model)))
    for given in paths:
        found = sorted(given.glob("[!.]*.[nN][pP][yYzZ]")) if given.is_dir() else [given]
        if not found:
            raise ValueError(f"{given} has no .npz or .npy file")
        for path in found:
            try:
                with path.open("rb") as file:
                    loaded = np.load(file)
                    feed = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError):
                raise ValueError(f"{path} is not an .npz or .npy file of numbers, or is damaged") from None
            if len(feed) == len(names) == 1:
                feed = {names[0]: feed.popitem()[1]}
            if feed.keys() != set(names):
                raise ValueError(f"{path} must be an .npz with the arrays {names}")
            yield feed
