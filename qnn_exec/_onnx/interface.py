"""A model's inputs and outputs as it declares them, and the shapes that a caller fixes for them."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from sharedmem import runtime

from . import graphs, serde
from .files import OnnxFile
from .graphs import LAYERS, name_of

# A size, a symbolic name, or None if it is unknown.
Dimension = int | str | None


@dataclasses.dataclass(frozen=True)
class Declared:
    """An input or output. `dtype` is None unless it is a tensor, and `shape` unless its rank is known too."""

    name: str
    type: str  # in ONNX's notation, such as "tensor(float)"
    dtype: np.dtype[Any] | None
    shape: list[Dimension] | None

    @property
    def shown_shape(self) -> list[int | str]:
        return ["?" if dimension is None else dimension for dimension in self.shape or ()]


def _type_name(kind: onnx.TypeProto) -> str:
    def element(code: int) -> str:
        return ir.DataType(code).name.lower()

    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_type_name(kind.map_type.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element(kind.sparse_tensor_type.elem_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"


def _dimension(given: int | ir.SymbolicDim) -> Dimension:
    if isinstance(given, int):
        return given if given >= 0 else None
    return given.value or None


def _declared(name: str, value: ir.Value) -> Declared:
    is_tensor = isinstance(value.type, ir.TensorType)
    shape = list(map(_dimension, value.shape)) if is_tensor and value.shape is not None else None
    return Declared(name, _type_name(serde.serialize_type(value)), graphs.dtype_of(value) if is_tensor else None, shape)


def inputs(file: OnnxFile) -> dict[str, Declared]:
    return {name_of(value): _declared(name_of(value), value) for value in graphs.fed_inputs(file.model.graph)}


def outputs(file: OnnxFile) -> dict[str, Declared]:
    """Return the outputs, with what ONNX's inference can add to the types and shapes that they declare."""
    values = {name_of(value): value for value in file.model.graph.outputs}
    if any(graphs.shape_of(value) is None for value in values.values()):
        values |= {name: value for name, value in graphs.infer_types(file.model).items() if name in values}
    found = {name: _declared(name, value) for name, value in values.items()}
    for shape in filter(None, (output.shape for output in found.values())):
        # Inference makes up a name for each size that it cannot tell.
        shape[:] = [None if str(dimension).startswith("unk__") else dimension for dimension in shape]
    return found


def graph_name(file: OnnxFile) -> str:
    name = str(file.model.graph.name or "")
    return name if name and name.isprintable() else "main"


def node_results(file: OnnxFile) -> list[str]:
    """Return the names of the values that the main graph's nodes compute."""
    nodes = (node for node in file.model.graph if node.op_type != "Constant")
    return [name_of(value) for node in nodes for value in graphs.outputs_of(node)]


def node_names(file: OnnxFile) -> dict[str, str]:
    """Return each node's label by its short name, once the model's own functions are inlined."""
    graphs.inline_functions(file.model)
    return {graphs.short_name(node): graphs.label(node) for node in file.model.graph}


def float_layers(file: OnnxFile) -> list[tuple[set[str], str]]:
    """Return the names and a mention of each product of a float model's inputs with its weights."""
    graph = file.model.graph
    if graphs.is_quantized(file.model):
        return []
    layers = (node for node in graph if node.op_type in LAYERS)
    return [
        ({graphs.short_name(node), graphs.label(node)}, graphs.mention(node))
        for node in layers
        if (weight := node.inputs[1:2])
        and weight[0]
        and weight[0].is_initializer()
        and graphs.dtype_of(weight[0]).kind == "f"
        and node.inputs[0]
        and not node.inputs[0].is_initializer()
    ]


def describe(file: OnnxFile) -> dict[str, Any]:
    """Return the graph as `qnn-exec inspect` shows it."""

    def rows(values: Sequence[ir.Value]) -> list[dict[str, Any]]:
        found = (_declared(name_of(value), value) for value in values)
        return [{"name": v.name, "shape": v.shown_shape, "dtype": getattr(v.dtype, "name", "?")} for v in found]

    graph = file.model.graph
    sides = {"inputs": rows(graphs.fed_inputs(graph)), "outputs": rows(graph.outputs)}
    return {"name": graph.name or "", "nodes": len(graph), **sides}


def shapes_of(file: OnnxFile, feed: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a feed's tensors. A name that the model lacks is a ValueError."""
    declared = inputs(file)
    if unknown := [name for name in feed if name not in declared]:
        raise ValueError(f"unknown inputs {unknown}: the model has {list(declared)}")
    return {name: tuple(np.shape(value)) for name, value in feed.items() if declared[name].dtype is not None}


def _size(name: str, given: Any) -> int:
    # The command line cannot tell a size from a shape of one extent.
    size = given[0] if isinstance(given, tuple | list) and len(given) == 1 else given
    if not hasattr(size, "__index__") or operator.index(size) < 0:
        raise ValueError(f"{name!r} names a dimension, so it takes a size and not {given!r}")
    return operator.index(size)


def fixed_shapes(file: OnnxFile, shapes: Mapping[str, Any]) -> dict[str, list[int]]:
    """Return the shape of every input that is a tensor. `shapes` has inputs with shapes, and dimensions with sizes.

    A named dimension that one input's shape fixes is fixed for those that are given none.
    """
    if not isinstance(shapes, Mapping):
        raise TypeError(f"shapes maps inputs to shapes and dimensions to sizes, and is not a {type(shapes).__name__}")
    tensors = {name: value for name, value in inputs(file).items() if value.dtype is not None}
    dimensions = list(dict.fromkeys(dim for v in tensors.values() for dim in v.shape or () if isinstance(dim, str)))
    if unknown := [name for name in shapes if name not in tensors and name not in dimensions]:
        raise ValueError(
            f"shapes names {unknown}, but the model's inputs are {list(tensors)} and its dimensions {dimensions}"
        )

    named = [name for name in shapes if name not in tensors or (name in dimensions and isinstance(shapes[name], int))]
    sizes: dict[int | str, int] = {name: _size(name, shapes[name]) for name in named}
    fixed = {name: list(runtime.layout(shape, "uint8")[0]) for name, shape in shapes.items() if name not in sizes}
    implied: dict[int | str, int] = {}
    for name, shape in fixed.items():
        declared = shape if tensors[name].shape is None else tensors[name].shown_shape
        wanted = [sizes.get(dim, dim) for dim in declared]
        # Some exporters write an unknown extent as 0.
        is_off = any(isinstance(dim, int) and dim not in (0, size) for dim, size in zip(wanted, shape, strict=False))
        if len(wanted) != len(shape) or is_off:
            raise ValueError(f"input {name!r} has shape {wanted}, which {shape} does not fit")
        implied.update(pair for pair in zip(wanted, shape, strict=True) if isinstance(pair[0], str) and pair[0] != "?")
    for name in [name for name in tensors if name not in fixed]:
        extents = [(implied | sizes).get(dim, dim) for dim in tensors[name].shown_shape]
        fixed[name] = [extent for extent in extents if isinstance(extent, int)]
        if fixed[name] != extents or tensors[name].shape is None:
            left = {extent: ... for extent in extents if isinstance(extent, str)}
            by_dimension = f" or shapes={left}".replace("Ellipsis", "...") if left and "?" not in left else ""
            raise ValueError(
                f"input {name!r} has the dynamic shape {extents}: fix it with shapes={{{name!r}: (...)}}{by_dimension}"
            )
    return fixed
