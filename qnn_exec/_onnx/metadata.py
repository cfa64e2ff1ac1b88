"""What our EPContext models say about themselves that ONNX has no field for. The manual gives the format."""

import dataclasses
import json

import onnx_ir as ir

from .._model.cost import PartCost
from .._model.quantization import Quantization

_KEY, _VERSION = "qnn_exec", 1


@dataclasses.dataclass
class Metadata:
    graph: str = ""
    # The source model's nodes that each node stands for, by its name.
    nodes: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    quantization: dict[str, Quantization] = dataclasses.field(default_factory=dict)
    float_edges: list[str] = dataclasses.field(default_factory=list)
    # Inputs that are the model's own state, each with the output that follows it.
    state: dict[str, str] = dataclasses.field(default_factory=dict)
    # The files beside this one that hold the context's other graphs.
    more_graphs: list[str] = dataclasses.field(default_factory=list)
    # For whoever compiles the model.
    warnings: list[str] = dataclasses.field(default_factory=list)
    # What the compiler reported for each EPContext node, by its name.
    costs: dict[str, PartCost] = dataclasses.field(default_factory=dict)
    edge_options: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    agreement: dict[str, float] = dataclasses.field(default_factory=dict)

    def add_to(self, model: ir.Model) -> None:
        model.metadata_props[_KEY] = json.dumps({"version": _VERSION, **dataclasses.asdict(self)})

    @staticmethod
    def is_in(model: ir.Model) -> bool:
        return _KEY in model.metadata_props

    @staticmethod
    def of(model: ir.Model) -> "Metadata":
        try:
            given = json.loads(model.metadata_props.get(_KEY, "{}"))
            if (version := given.get("version", _VERSION)) <= _VERSION:
                return Metadata(
                    str(given.get("graph", "")),
                    {name: list(map(str, labels)) for name, labels in given.get("nodes", {}).items()},
                    {name: Quantization(**fields) for name, fields in given.get("quantization", {}).items()},
                    list(map(str, given.get("float_edges", ()))),
                    {name: str(following) for name, following in given.get("state", {}).items()},
                    list(map(str, given.get("more_graphs", ()))),
                    list(map(str, given.get("warnings", ()))),
                    {name: PartCost.from_json(fields) for name, fields in given.get("costs", {}).items()},
                    {option: list(map(str, names)) for option, names in given.get("edge_options", {}).items()},
                    {name: float(figure) for name, figure in given.get("agreement", {}).items()},
                )
        except (ValueError, TypeError, AttributeError, KeyError, OverflowError, RecursionError) as error:
            raise ValueError(f"its metadata {_KEY!r} is damaged: {error}") from None
        raise ValueError(f"the model was saved in version {version} of our format: upgrade qnn-sharedmem")
