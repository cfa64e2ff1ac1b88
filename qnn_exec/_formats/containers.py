"""What other runtimes' files have in common: numbered tensors, and calls of QNN graphs on them."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from .._log import listed
from .._model.binary_info import BinaryInfo, GraphInfo, Port
from .._model.plan import GraphPlan, NpuPart
from .._model.specs import TensorSpec, make_spec
from .._storage.blob import Blob

_MOST_BINARIES, _MOST_AXES = 1024, 16


class CannotRun(Exception):
    """Raised for an undamaged file that cannot run here. Its message continues after the file's name."""


@contextlib.contextmanager
def reading(file: Blob, kind: str) -> Iterator[None]:
    """Turn whatever a reader finds wrong into a ValueError that names the file."""
    try:
        yield
    except CannotRun as refusal:
        raise ValueError(f"{file.label} {refusal}") from None
    except ValueError as error:
        raise ValueError(
            f"{file.label} is a truncated or damaged {kind}: {error}. Copy it again, or export the model again"
        ) from None


def some_of(names: Sequence[str], most: int = 12) -> str:
    return listed(list(dict.fromkeys(names)), most)


def declared_spec(name: str, shape: tuple[int, ...], dtype: str) -> TensorSpec:
    if len(shape) > _MOST_AXES or not 0 < math.prod(shape) < 2**32:
        raise ValueError(f"the tensor {name!r} has an impossible shape")
    return make_spec(name, shape, dtype, None)


def spans_of(file: Blob, places: Sequence[tuple[int, int]]) -> tuple[Blob, ...]:
    """Return the binaries at these offsets and sizes. If they could overlap, a small file could exhaust memory."""
    spans = tuple(file.span(*place, f"the binary in {file.label}") for place in places)
    if len(spans) > _MOST_BINARIES or sum(span.nbytes for span in spans) > file.nbytes:
        raise ValueError(f"its {len(spans)} binaries overlap, or are too many")
    return spans


def graph_called(name: str, info: BinaryInfo, takes_any: bool) -> GraphInfo:
    """Return a binary's graph by name. With `takes_any`, its only graph will do whatever its name."""
    if name not in info.graphs and not (takes_any and len(info.graphs) == 1):
        raise ValueError(f"it calls the graph {name!r}, but its binary has {list(info.graphs)}")
    return info.graphs.get(name) or next(iter(info.graphs.values()))


@dataclasses.dataclass(frozen=True)
class Call:
    """One run of a binary's graph, with the tensor for each port. The runtime has no use for other outputs."""

    binary: int
    graph: GraphInfo
    inputs: Mapping[Port, int]
    outputs: Mapping[Port, int]


def paired(ports: Sequence[Port], tensors: Sequence[int]) -> dict[Port, int]:
    if len(ports) != len(tensors):
        raise ValueError(f"it passes {len(tensors)} tensors for the ports {[port.spec.name for port in ports]}")
    return dict(zip(ports, tensors, strict=True))


def _as_stored(tensors: Mapping[int, TensorSpec], calls: Sequence[Call]) -> dict[int, TensorSpec]:
    """Give each tensor the dtype and quantization of its ports. Its name and shape stay the file's."""
    stored: dict[int, TensorSpec] = {}
    for port, index in (pair for call in calls for pair in (*call.inputs.items(), *call.outputs.items())):
        declared, actual = tensors[index], port.spec
        by_axis = actual.quantization is not None and actual.quantization.axis is not None
        fits = declared.shape == actual.shape if by_axis else math.prod(declared.shape) == math.prod(actual.shape)
        spec = stored.setdefault(index, dataclasses.replace(actual, name=declared.name, shape=declared.shape))
        # Some releases of LiteRT store int16 as uint16 with a zero point.
        is_alike = declared.nbytes == actual.nbytes and (declared.dtype == actual.dtype or actual.quantization)
        if not fits or not is_alike or spec.dtype != actual.dtype:
            raise ValueError(
                f"it passes {declared.dtype}{list(declared.shape)} for the port {actual.name!r}, "
                f"which is {actual.dtype}{list(actual.shape)}"
            )
    return {**tensors, **stored}


def _with_unique_names(tensors: Mapping[int, TensorSpec], first: Sequence[int]) -> dict[int, TensorSpec]:
    named: dict[str, int] = {}
    for index in dict.fromkeys([*first, *tensors]):
        name = tensors[index].name
        while not name or name in named:
            name += f"_{index}"
        named[name] = index
    return {index: dataclasses.replace(tensors[index], name=name) for name, index in named.items()}


def plan_of_calls(
    name: str,
    tensors: Mapping[int, TensorSpec],
    inputs: Sequence[int],
    outputs: Sequence[int],
    calls: Sequence[Call],
    constants: Mapping[int, Blob],
    state: Mapping[int, int],
) -> GraphPlan:
    """Plan a graph that consists of calls. `tensors` has every tensor that the other arguments give by number."""
    if len(set(inputs)) < len(inputs):
        raise ValueError(f"{name!r} lists an input twice")
    if len(set(outputs)) < len(outputs):
        raise CannotRun(f"returns one tensor twice from {name!r}: export it with each result returned once")
    specs = _as_stored(tensors, calls)
    written = {*inputs, *constants, *state}
    if set(inputs) & {*constants, *state}:
        raise ValueError(f"an input of {name!r} is also a constant or state")

    def check_written(needed: Sequence[int]) -> None:
        if missing := [specs[index].name for index in needed if index not in written]:
            raise ValueError(f"nothing in {name!r} computes {some_of(missing)}")

    ports: list[tuple[Mapping[Port, int], Mapping[Port, int]]] = []
    for call in calls:
        if len(call.inputs) != len(call.graph.inputs):
            raise ValueError(f"{name!r} leaves an input of the graph {call.graph.name!r} unset")
        check_written(list(call.inputs.values()))
        results = dict(call.outputs)
        for port in call.graph.outputs:
            if port not in results:
                results[port] = max(specs) + 1
                specs[results[port]] = port.spec
            if results[port] in written:
                raise ValueError(f"{name!r} computes {specs[results[port]].name} twice")
            written.add(results[port])
        ports.append((call.inputs, results))
    check_written([*outputs, *state.values()])
    if any(
        (specs[old].dtype, specs[old].nbytes) != (specs[new].dtype, specs[new].nbytes) for old, new in state.items()
    ):
        raise ValueError(f"the state of {name!r} changes its type or size")

    specs = _with_unique_names(specs, [*inputs, *outputs])
    parts = tuple(
        NpuPart(
            call.binary,
            call.graph.name,
            {port.spec.name: specs[index].name for port, index in reads.items()},
            {port.spec.name: specs[index].name for port, index in writes.items()},
        )
        for call, (reads, writes) in zip(calls, ports, strict=True)
    )
    return GraphPlan(
        name,
        tuple(specs[index] for index in inputs),
        tuple(specs[index] for index in outputs),
        parts,
        tuple(specs[index] for index in sorted(written - {*inputs, *outputs} - (constants.keys() - state.keys()))),
        {
            specs[index].name: np.frombuffer(data.contents(), specs[index].dtype).reshape(specs[index].shape)
            for index, data in constants.items()
        },
        {specs[old].name: specs[new].name for old, new in state.items()},
    )
