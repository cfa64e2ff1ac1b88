"""What our EPContext models say about themselves that ONNX has no field for. See docs/reference/formats.md."""

import dataclasses
import json
from typing import Any

from .quantization import Quantization

_KEY, _VERSION = "qnn_exec", 1


class _TooNew(Exception):
    pass


@dataclasses.dataclass
class Notes:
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

    def add_to(self, model: Any) -> None:
        others = [(entry.key, entry.value) for entry in model.metadata_props if entry.key != _KEY]
        model.ClearField("metadata_props")
        for key, value in (*others, (_KEY, json.dumps({"version": _VERSION, **dataclasses.asdict(self)}))):
            model.metadata_props.add(key=key, value=value)

    @staticmethod
    def are_in(model: Any) -> bool:
        return any(entry.key == _KEY for entry in model.metadata_props)

    @staticmethod
    def of(model: Any) -> "Notes":
        text = next((entry.value for entry in model.metadata_props if entry.key == _KEY), "{}")
        try:
            given = json.loads(text)
            if (version := given.get("version", _VERSION)) > _VERSION:
                raise _TooNew(f"the model was saved in version {version} of our format: upgrade qnn-sharedmem")
            return Notes(
                str(given.get("graph", "")),
                {name: list(map(str, labels)) for name, labels in given.get("nodes", {}).items()},
                {name: Quantization(**fields) for name, fields in given.get("quantization", {}).items()},
                list(map(str, given.get("float_edges", ()))),
                {name: str(following) for name, following in given.get("state", {}).items()},
                list(map(str, given.get("more_graphs", ()))),
                list(map(str, given.get("warnings", ()))),
            )
        except _TooNew as error:
            raise ValueError(*error.args) from None
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"its metadata {_KEY!r} is damaged: {error}") from None
