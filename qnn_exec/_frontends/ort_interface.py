"""A model's inputs, outputs and metadata, described as onnxruntime describes them."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sharedmem.runtime import as_numpy

from .._run.graph import Part
from .._storage.blob import Blob
from .ort_options import CPU, QNN

if TYPE_CHECKING:
    from .._onnx.files import OnnxFile

Dimension = int | str | None
# The shape of each input, in the model's order.
Shapes = tuple[tuple[int, ...], ...]
Arrays = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class NodeArg:
    """An input or output of an `InferenceSession`, as onnxruntime describes it.

    Attributes:
        name: Its name in the model.
        type: Its type in ONNX's notation, such as "tensor(float)".
        shape: For each dimension a size, a symbolic name, or None if it is unknown.
    """

    name: str
    type: str
    shape: list[Dimension]


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    """What an ONNX model says about itself, as `InferenceSession.get_modelmeta` returns it.

    Attributes:
        producer_name: The tool that wrote the model.
        graph_name: The main graph's name.
        graph_description: The main graph's doc string.
        domain: The model's namespace.
        description: The model's doc string.
        version: The model's own version number.
        custom_metadata_map: The model's metadata properties.
    """

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclasses.dataclass(frozen=True)
class AssignedNode:
    name: str
    op_type: str
    domain: str


@dataclasses.dataclass(frozen=True)
class AssignedSubgraph:
    ep_name: str
    nodes: tuple[AssignedNode, ...]

    def get_nodes(self) -> list[AssignedNode]:
        return list(self.nodes)


def assigned_subgraphs(parts: Sequence[Part], source: Blob) -> list[AssignedSubgraph]:
    """Describe parts by the source's nodes. A node that the source lacks, as an EPContext model may, has no op type."""
    from .._onnx import files, graphs

    graphs.inline_functions(model := files.read(source).model)
    known = {graphs.label(node): AssignedNode(node.name or "", node.op_type, node.domain) for node in model.graph}

    def described(part: Part) -> AssignedSubgraph:
        is_whole_model = len(parts) == 1 and not part.nodes
        nodes = (known.get(label, AssignedNode(label, "", "")) for label in (known if is_whole_model else part.nodes))
        return AssignedSubgraph(QNN if part.device == "npu" else CPU, tuple(nodes))

    return list(map(described, parts))


def cpu_memory_infos(count: int) -> list[Any]:
    import onnxruntime

    allocator, memory = onnxruntime.OrtAllocatorType.ORT_DEVICE_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    return [onnxruntime.OrtMemoryInfo("Cpu", allocator, 0, memory) for _ in range(count)]


class _Borrowed:
    """Keeps an OrtValue alive behind an array. Its own `numpy()` lets go of the array that it was made from."""

    def __init__(self, value: Any) -> None:
        self._owners = (value, array := value.numpy())
        self.__array_interface__ = array.__array_interface__


def _is_ort_value(value: object) -> bool:
    return "onnxruntime" in sys.modules and isinstance(value, sys.modules["onnxruntime"].OrtValue)


def view_of_ort_value(value: Any) -> NDArray[Any]:
    return np.asarray(_Borrowed(value))


def ort_value(result: Any) -> Any:
    import onnxruntime

    if not isinstance(result, np.ndarray) or result.dtype.hasobject:
        raise TypeError("only a tensor of numbers can be returned as an OrtValue: use run")
    # Through DLPack the memory lives as long as any view that the value gives.
    return onnxruntime.OrtValue.from_dlpack(result)


class Interface:
    """A session's inputs and outputs, and the checks of what a caller gives for them."""

    def __init__(self, file: "OnnxFile") -> None:
        from .._onnx import interface

        inputs, outputs, model = interface.inputs(file), interface.outputs(file), file.model
        self.inputs, self.outputs = (
            {name: NodeArg(name, value.type, value.shape or []) for name, value in side.items()}
            for side in (inputs, outputs)
        )
        # None for strings, sequences and maps.
        self.dtypes = {
            name: None if value.dtype is None or value.dtype.hasobject else value.dtype
            for name, value in (inputs | outputs).items()
        }
        self.ranked = {name for name, value in inputs.items() if value.shape is not None}
        self.metadata = ModelMetadata(
            model.producer_name or "",
            model.graph.name or "",
            model.graph.doc_string or "",
            model.domain or "",
            model.doc_string or "",
            model.model_version or 0,
            dict(model.metadata_props),
        )

    def fixed_shapes(self) -> dict[str, tuple[Any, ...]] | None:
        """The inputs' shapes, unless some are dynamic."""
        shapes = {name: tuple(argument.shape) for name, argument in self.inputs.items()}
        is_fixed = all(isinstance(size, int) for shape in shapes.values() for size in shape)
        return shapes if is_fixed and self.ranked == shapes.keys() else None

    def check_names(self, names: Any, side: Mapping[str, NodeArg]) -> None:
        what = "input" if side is self.inputs else "output"
        if isinstance(names, str):
            raise TypeError(f"expected a list of {what} names, not the string {names!r}")
        if unknown := [name for name in names if name not in side]:
            raise ValueError(f"unknown {what} {unknown[0]!r}: the model has {list(side)}")

    def array_for(self, name: str, given: Any) -> Any:
        """Check an input's dtype, and return it as an array. As in onnxruntime, only lists and numbers are cast."""
        dtype = self.dtypes[name]
        if dtype is None:
            return given
        if type(given) is not np.ndarray:
            if isinstance(given, list | tuple | int | float) and not isinstance(given, np.generic):
                return np.array(given, dtype)
            given = view_of_ort_value(given) if _is_ort_value(given) else as_numpy(given)
        if given.dtype != dtype:
            raise ValueError(f"input {name!r} is {self.inputs[name].type}, so it takes {dtype} and not {given.dtype}")
        return given

    def check_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for name in self.ranked:
            given, declared = shapes[name], self.inputs[name].shape
            if len(given) != len(declared) or any(
                isinstance(wanted, int) and size != wanted for size, wanted in zip(given, declared, strict=True)
            ):
                raise ValueError(f"input {name!r} has shape {declared}, which {list(given)} does not fit")
