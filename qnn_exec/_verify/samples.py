"""The inputs of a check: those that the user gave, and seeded ones that a model is likely to accept."""

import pickle
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sharedmem.runtime import as_numpy

from .._model import layouts
from .._model.onnx_model import Example
from .._model.options import CompileOptions
from .._model.specs import TensorSpec, converted, is_float, make_spec
from .._storage.digests import sha256

if TYPE_CHECKING:
    from .._onnx.files import OnnxFile

Feed = Mapping[str, Any]

_FEW = 4
# Faults in rotary angles show only at late positions.
_LATEST_POSITION = 2048


def signature(feed: Feed) -> str:
    if isinstance(feed, Example):
        return "example"
    return sha256([pickle.dumps([(name, _plain(value)) for name, value in sorted(feed.items())])])


def _plain(value: Any) -> Any:
    """Return a value in a form that equal values share."""
    if isinstance(value, list | tuple | dict | str | None) or getattr(value, "dtype", None) == np.dtype(object):
        return value.tolist() if isinstance(value, np.ndarray) else value
    array = as_numpy(value)
    return array.dtype.name, array.shape, array.tobytes()


def as_reals(value: Any, spec: TensorSpec) -> Any:
    """Dequantize an input that is given as its stored integers."""
    is_stored = spec.quantization and as_numpy(value).dtype.kind in "iu"
    return spec.dequantize(value, np.empty(spec.shape, np.float32)) if is_stored else value


def as_fed(feed: Feed, source: "OnnxFile", compiled: "OnnxFile", options: CompileOptions) -> Feed:
    """Check a sample for the compiled model, and convert it for the source, whose inputs may be real numbers."""
    from .._onnx import interface
    from .._onnx.metadata import Metadata

    if isinstance(feed, Example):
        feed = layouts.channels_last(feed, options.channels_last)
    declared, fixed, shapes = interface.inputs(source), interface.inputs(compiled), interface.shapes_of(source, feed)
    if missing := [name for name in declared if name not in feed]:
        raise ValueError(f"a sample lacks the inputs {missing}")
    for name, shape in shapes.items():
        if list(shape) != fixed[name].shape:
            raise ValueError(
                f"a sample has {name!r} as {list(shape)}, but the model is compiled for {fixed[name].shape}"
            )
    reals = dict(feed)
    for name, quantization in Metadata.of(compiled.model).quantization.items():
        if name in feed:
            reals[name] = as_reals(feed[name], make_spec(name, shapes[name], fixed[name].dtype, quantization))
    reals = layouts.channels_first(reals, options.channels_last)
    return {name: converted(value, name, declared[name].dtype) for name, value in reals.items()}


def _padding_mask(shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Return a mask whose first row is full and each later one shorter, to show a fault that mixes rows."""
    lengths = np.linspace(shape[-1], 1, shape[0], endpoint=False).round().reshape(-1, *[1] * (len(shape) - 1))
    return np.broadcast_to(np.arange(shape[-1]) < lengths, shape)


def _sample(spec: TensorSpec, table_size: int | None, random: "np.random.Generator") -> NDArray[Any]:
    if "mask" in spec.name.lower() and len(spec.shape) > 1:
        return _padding_mask(spec.shape)
    if is_float(spec.dtype):
        return random.standard_normal(spec.shape)
    if spec.dtype.kind == "b":
        return random.integers(2, size=spec.shape)
    if spec.dtype.kind not in "iu" or -1 in spec.shape:
        raise ValueError(f"cannot make up a value for {spec.name!r}, which is not a tensor of numbers: give one")
    if table_size:
        return random.integers(table_size, size=spec.shape)
    limits = np.iinfo(spec.dtype)
    if "position" in spec.name.lower() and spec.shape and limits.max >= _LATEST_POSITION >= spec.shape[-1]:
        return np.broadcast_to(np.arange(_LATEST_POSITION - spec.shape[-1], _LATEST_POSITION), spec.shape)
    low, high = (limits.min, limits.max) if spec.dtype.itemsize == 1 or spec.quantization else (1, _FEW)
    return random.integers(low, high, spec.shape, endpoint=True)


def seeded(
    specs: Mapping[str, TensorSpec], table_size: Callable[[str], int | None], seed: int
) -> dict[str, NDArray[Any]]:
    """Make up these inputs. `table_size` gives the length of the table that an input indexes, if any."""
    random = np.random.default_rng(seed)
    return {
        name: np.array(_sample(spec, table_size(name), random), spec.dtype, order="C") for name, spec in specs.items()
    }
