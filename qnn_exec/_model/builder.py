"""Builds a graph of QNN ops, with no backend involved. A program file is read by replaying it through these checks."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from sharedmem import runtime
from sharedmem.runtime import as_numpy

from .._storage.digests import sha256
from .quantization import Quantization, quantize_into
from .specs import (
    PLAIN_TYPES,
    QUANTIZED_TYPES,
    TensorSpec,
    is_float,
    is_number,
    make_spec,
)

Shape = int | Sequence[int]
DEFAULT_PACKAGE = "qti.aisw"
_HIGHEST_RANK = 8

# Python integers become uint32, as nearly all of QNN's parameters are. These are the exceptions.
_SIGNED_PARAMETERS = {("Gather", "axis"), ("StridedSlice", "ranges")}


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph that is being built. `GraphBuilder`'s methods return these, and take them as operands.

    Attributes:
        spec: Its `TensorSpec`.
    """

    spec: TensorSpec
    _index: int = dataclasses.field(repr=False)
    _is_input: bool = dataclasses.field(default=False, repr=False)
    # A constant has its bytes and their SHA-256, or else the key that named data holds it under.
    _data: NDArray[np.uint8] | None = dataclasses.field(default=None, repr=False)
    _digest: str = dataclasses.field(default="", repr=False)
    _key: str = dataclasses.field(default="", repr=False)

    @property
    def name(self) -> str:
        """The tensor's name, which is unique in its graph."""
        return self.spec.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape."""
        return self.spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The tensor's numpy dtype."""
        return self.spec.dtype

    @property
    def _is_computed(self) -> bool:
        return not (self._is_input or self._digest or self._key)


@dataclasses.dataclass(frozen=True)
class Node:
    op: str
    package: str
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    parameters: Mapping[str, NDArray[Any]]  # A scalar has no dimensions.


@dataclasses.dataclass(frozen=True)
class Definition:
    """A finished graph. Nodes and outputs refer to values by position."""

    name: str
    values: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]


def checked_name(name: Any, what: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, not {name!r}")
    if not name or not name.isprintable():
        raise ValueError(f"{what} must be printable and not empty, unlike {name!r}")
    return name


def _checked_spec(name: str, shape: Any, dtype: Any, quantization: Any) -> TensorSpec:
    if shape is None or dtype is None:
        raise TypeError(f"tensor {name!r} needs a shape and a dtype")
    shape, dtype, nbytes = runtime.layout(shape, dtype)
    if dtype.name not in PLAIN_TYPES or not dtype.isnative:
        raise TypeError(f"tensor {name!r} has dtype {dtype}, and QNN has only {', '.join(PLAIN_TYPES)}")
    if not 0 < nbytes < 2**32 or len(shape) > _HIGHEST_RANK:
        raise ValueError(
            f"tensor {name!r} of shape {shape} must be non-empty, under 4 GiB and of rank {_HIGHEST_RANK} or less"
        )
    if quantization is not None:
        if not isinstance(quantization, Quantization) or dtype.name not in QUANTIZED_TYPES:
            raise TypeError(
                f"quantized tensor {name!r} needs a qe.Quantization and one of {', '.join(QUANTIZED_TYPES)}"
            )
        axis = quantization.axis
        if axis is not None and (not -len(shape) <= axis < len(shape) or shape[axis] != len(quantization.scale)):
            raise ValueError(f"tensor {name!r} of shape {shape} has {len(quantization.scale)} scales for axis {axis}")
    return make_spec(name, shape, dtype, quantization)


def with_data(value: Value, contents: NDArray[Any]) -> Value:
    """Give a constant a private copy of these contents, converted to its type where that loses nothing."""
    spec = value.spec
    if contents.shape != spec.shape:
        raise ValueError(f"constant {spec.name!r} has shape {spec.shape}, but its data has {contents.shape}")
    stored = np.empty(spec.shape, spec.dtype)
    if spec.quantization and is_float(contents.dtype):
        quantize_into(stored, contents, spec.quantization, spec.name)
    else:
        if is_number(contents.dtype):
            with np.errstate(invalid="ignore"):
                np.copyto(stored, contents, casting="unsafe")
        if not is_number(contents.dtype) or not (is_float(spec.dtype) or np.array_equal(stored, contents)):
            raise ValueError(f"constant {spec.name!r} is {spec.dtype}, which cannot hold its {contents.dtype} data")
    data = stored.reshape(-1).view(np.uint8)
    return dataclasses.replace(value, _data=data, _digest=sha256([data.data]), _key="")


def make_parameter(op: str, name: str, given: Any) -> NDArray[Any]:
    array = np.array(given)
    if not isinstance(given, np.ndarray | np.generic) and array.size:
        if array.dtype.kind == "f":
            array = array.astype(np.float32)
        elif array.dtype.kind in "iu":
            narrow = array.astype(np.int32 if (op, name) in _SIGNED_PARAMETERS or array.min() < 0 else np.uint32)
            if not np.array_equal(narrow, array):
                raise ValueError(f"parameter {name!r} of {op} does not fit in 32 bits: pass a numpy value")
            array = narrow
    _checked_spec(f"{op}.{checked_name(name, 'a parameter name')}", array.shape, array.dtype, None)
    return array.copy(order="C")


class GraphBuilder:
    """Builds a graph of QNN ops, for `compile`, `check` or `Program`. A call that raises leaves it as it was.

    Args:
        name: The graph's name.

    Attributes:
        name: The graph's name, by which `Context.graph` finds it.
    """

    def __init__(self, name: str = "main") -> None:
        self.name = checked_name(name, "a graph's name")
        self._values: list[Value] = []
        self._names: set[str] = set()
        self._nodes: list[Node] = []
        self._outputs: dict[int, None] = {}

    def input(self, name: str, shape: Shape, dtype: Any, quantization: Quantization | None = None) -> Value:
        """Add an input to the graph.

        Args:
            name: The input's name.
            shape: Its shape, of rank 8 or less. A scalar has `()`.
            dtype: Its dtype. With a `quantization`, this is the integer type that stores it.
            quantization: How its integers map to real numbers, if it is quantized.
        """
        value = Value(_checked_spec(name, shape, dtype, quantization), len(self._values), _is_input=True)
        return self._add([value])[0]

    def constant(
        self,
        name: str,
        value: Any = None,
        *,
        shape: Shape | None = None,
        dtype: Any = None,
        quantization: Quantization | None = None,
        key: str | None = None,
    ) -> Value:
        """Add a constant to the graph.

        Args:
            name: The constant's name.
            value: Its data, which is copied. Without one, it is looked up in `InitContext.named_data` at compile time.
            shape: Its shape. Needed only without a `value`.
            dtype: Its dtype. By default that of `value`, with float32 and int32 for Python's numbers.
            quantization: How its integers map to real numbers. A `value` of floats is quantized with it.
            key: Its key in the named data, if that differs from `name`.
        """
        if value is None:
            key = checked_name(name if key is None else key, "a constant's key")
            return self._add([Value(_checked_spec(name, shape, dtype, quantization), len(self._values), _key=key)])[0]
        if key is not None:
            raise ValueError(f"constant {name!r} has both a value and a key: give one")
        contents = as_numpy(value)
        if dtype is None:
            is_plain_python = isinstance(value, int | float | list | tuple) and not isinstance(value, np.generic)
            narrow = {"f": "float32", "i": "int32"}.get(contents.dtype.kind) if is_plain_python else None
            dtype = narrow or contents.dtype
        spec = _checked_spec(name, contents.shape if shape is None else shape, dtype, quantization)
        return self._add([with_data(Value(spec, len(self._values)), contents)])[0]

    @overload
    def op(
        self,
        op: str,
        inputs: Sequence[Value | None],
        shape: Shape,
        dtype: Any = None,
        name: str | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        quantization: Quantization | None = None,
        package: str = ...,
    ) -> Value: ...

    @overload
    def op(
        self,
        op: str,
        inputs: Sequence[Value | None],
        *,
        outputs: Sequence[Mapping[str, Any]],
        params: Mapping[str, Any] | None = None,
        package: str = ...,
    ) -> list[Value]: ...

    def op(
        self,
        op: str,
        inputs: Sequence[Value | None],
        shape: Shape | None = None,
        dtype: Any = None,
        name: str | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        quantization: Quantization | None = None,
        outputs: Sequence[Mapping[str, Any]] | None = None,
        package: str = DEFAULT_PACKAGE,
    ) -> Value | list[Value]:
        """Add a QNN op by name, and return its result, or a list of results if `outputs` is given.

        Args:
            op: The op's name in its package, such as "MatMul".
            inputs: Values of this builder. None leaves out an optional input.
            shape: The result's shape.
            dtype: The result's dtype. By default the first input's.
            name: The result's name. By default one is generated.
            params: The op's parameters, as scalars or arrays. A numpy value keeps its type. Python floats become
                float32, and integers uint32, or int32 if negative and for Gather's axis and StridedSlice's ranges.
            quantization: The result's quantization, if any.
            outputs: For an op with several results, a dict for each with its "shape", and optionally its "dtype",
                "name" and "quantization". It takes the place of those arguments.
            package: The op package.
        """
        op, package = checked_name(op, "an op's name"), checked_name(package, "a package's name")
        if not isinstance(inputs, Sequence) or not isinstance(params, Mapping | None):
            raise TypeError(f"{op} takes a list of inputs and a mapping of params")
        positions = tuple(None if value is None else self._position_of(value) for value in inputs)
        parameters = {key: make_parameter(op, key, given) for key, given in (params or {}).items()}
        single = {"shape": shape, "dtype": dtype, "name": name, "quantization": quantization}
        if outputs is not None and (not outputs or any(field is not None for field in single.values())):
            raise ValueError(f"{op} takes either a shape or a non-empty list of outputs")

        results = []
        for index, wanted in enumerate([single] if outputs is None else outputs, len(self._values)):
            if not isinstance(wanted, Mapping) or not wanted.keys() <= single.keys():
                raise TypeError(f"each output of {op} is a dict with keys among {list(single)}, unlike {wanted!r}")
            label, kind = wanted.get("name"), wanted.get("dtype")
            if kind is None:
                kind = next((value.dtype for value in inputs if value is not None), None)
            label = self._unused_name(f"{op}_{index}") if label is None else label
            results.append(Value(_checked_spec(label, wanted.get("shape"), kind, wanted.get("quantization")), index))
        self._add(results)
        self._nodes.append(Node(op, package, positions, tuple(value._index for value in results), parameters))
        return results[0] if outputs is None else results

    def output(self, *values: Value) -> None:
        """Mark these results of ops as outputs of the graph."""
        positions = [self._position_of(value) for value in values]
        for value in values:
            if not value._is_computed:
                raise ValueError(f"{value.name!r} is an input or constant: pass it through an op, such as Reshape")
        self._outputs.update(dict.fromkeys(positions))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Older pickles hold the outputs as a list.
        vars(self).update(state, _outputs=dict.fromkeys(state["_outputs"]))

    def _unused_name(self, name: str) -> str:
        while name in self._names:
            name += "_"
        return name

    def _position_of(self, value: Any) -> int:
        if not isinstance(value, Value):
            raise TypeError(f"expected a value from this builder, not a {type(value).__name__}: wrap it in constant()")
        if value._index >= len(self._values) or self._values[value._index] is not value:
            raise ValueError(f"{value.name!r} belongs to another builder than {self.name!r}")
        return value._index

    def _add(self, values: list[Value]) -> list[Value]:
        names = [checked_name(value.name, "a tensor's name") for value in values]
        for name, count in collections.Counter(names).items():
            if name in self._names or count > 1:
                raise ValueError(f"graph {self.name!r} already has a tensor named {name!r}")
        self._names.update(names)
        self._values += values
        return values

    def _definition(self) -> Definition:
        name = checked_name(self.name, "a graph's name")
        return Definition(name, tuple(self._values), tuple(self._nodes), tuple(self._outputs))
