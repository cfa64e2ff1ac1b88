"""An ONNX model's inputs, and the shapes that a caller fixes for them."""

import operator
from collections.abc import Mapping
from typing import Any

from sharedmem import runtime

from .onnx_notes import Notes
from .onnx_storage import EP_CONTEXT


def is_compiled(model: Any) -> bool:
    """One that we compiled may have no part for the NPU."""
    return any(node.op_type == EP_CONTEXT for node in model.graph.node) or Notes.are_in(model)


def inputs_of(graph: Any) -> list[Any]:
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def declared_shape(tensor_type: Any) -> list[int | str]:
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor_type.shape.dim
    ]


def _size(name: str, given: Any) -> int:
    # The command line cannot tell a size from a shape of one extent.
    size = given[0] if isinstance(given, tuple | list) and len(given) == 1 else given
    if not hasattr(size, "__index__") or operator.index(size) < 0:
        raise ValueError(f"{name!r} names a dimension, so it takes a size and not {given!r}")
    return operator.index(size)


def fixed_shapes(model: Any, shapes: Mapping[str, Any]) -> dict[str, list[int]]:
    """The shape of every input that is a tensor. `shapes` has inputs with shapes, and dimensions with sizes.

    A named dimension that one input's shape fixes is fixed for those that are given none.
    """
    if not isinstance(shapes, Mapping):
        raise TypeError(f"shapes maps inputs to shapes and dimensions to sizes, and is not a {type(shapes).__name__}")
    values = inputs_of(model.graph)
    inputs = {value.name: value.type.tensor_type for value in values if value.type.HasField("tensor_type")}
    dimensions = list(
        dict.fromkeys(dim.dim_param for kind in inputs.values() for dim in kind.shape.dim if dim.dim_param)
    )
    if unknown := [name for name in shapes if name not in inputs and name not in dimensions]:
        raise ValueError(
            f"shapes names {unknown}, but the model's inputs are {list(inputs)} and its dimensions {dimensions}"
        )

    named = [name for name in shapes if name not in inputs or (name in dimensions and isinstance(shapes[name], int))]
    sizes: dict[int | str, int] = {name: _size(name, shapes[name]) for name in named}
    fixed = {name: list(runtime.layout(shape, "uint8")[0]) for name, shape in shapes.items() if name not in sizes}
    implied: dict[int | str, int] = {}
    for name, shape in fixed.items():
        declared = declared_shape(inputs[name]) if inputs[name].HasField("shape") else shape
        wanted = [sizes.get(dim, dim) for dim in declared]
        # Some exporters write an unknown extent as 0.
        is_off = any(isinstance(dim, int) and dim not in (0, size) for dim, size in zip(wanted, shape, strict=False))
        if len(wanted) != len(shape) or is_off:
            raise ValueError(f"input {name!r} has shape {wanted}, which {shape} does not fit")
        implied.update(pair for pair in zip(wanted, shape, strict=True) if isinstance(pair[0], str) and pair[0] != "?")
    for name in [name for name in inputs if name not in fixed]:
        extents = [(implied | sizes).get(dim, dim) for dim in declared_shape(inputs[name])]
        fixed[name] = [extent for extent in extents if isinstance(extent, int)]
        if fixed[name] != extents or not inputs[name].HasField("shape"):
            left = {extent: ... for extent in extents if isinstance(extent, str)}
            by_dimension = f" or shapes={left}".replace("Ellipsis", "...") if left and "?" not in left else ""
            raise ValueError(
                f"input {name!r} has the dynamic shape {extents}: fix it with shapes={{{name!r}: (...)}}{by_dimension}"
            )
    return fixed
