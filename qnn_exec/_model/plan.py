"""What every model file comes down to: context binaries, and for each graph a plan of parts."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from numpy.typing import NDArray

from .._log import listed
from .._storage.blob import Blob
from .._storage.digests import sha256
from .binary_info import BinaryInfo, GraphInfo, Port
from .cost import PartCost
from .specs import TensorSpec


@dataclasses.dataclass(frozen=True)
class NpuPart:
    """One graph of a context binary.

    `inputs` and `outputs` give the plan's tensor for each of its ports, by the port's name. The two have the
    same dtype and size, but may differ in shape. Every port has a tensor, even an output that nothing reads.
    """

    device: ClassVar[str] = "npu"

    binary: int  # a position in `Model.binaries`
    graph: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    nodes: tuple[str, ...] = ()
    # By graph. A bare binary's are looked up only when they are read.
    costs: Mapping[str, PartCost] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @property
    def cost(self) -> PartCost | None:
        return self.costs.get(self.graph)

    def ports(self, info: BinaryInfo) -> list[tuple[str, Port]]:
        """Each port, in the binary's order, with its tensor's name."""
        graph = info.graphs[self.graph]
        sides = ((graph.inputs, self.inputs), (graph.outputs, self.outputs))
        return [(names[port.spec.name], port) for ports, names in sides for port in ports]


@dataclasses.dataclass(frozen=True)
class CpuPart:
    """An ONNX model for onnxruntime's CPU provider, with the plan's tensor for each of its inputs and outputs."""

    device: ClassVar[str] = "cpu"

    model: bytes = dataclasses.field(repr=False)
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    nodes: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class GraphPlan:
    """A graph as its user sees it, and the parts that compute it, in order.

    Each tensor has one name and one producer: the caller, a constant or a part. An input may feed nothing. An
    output may be a constant, or an input of the same name.
    """

    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    parts: tuple[NpuPart | CpuPart, ...]
    # What parts write besides the outputs.
    intermediates: tuple[TensorSpec, ...] = ()
    constants: Mapping[str, NDArray[Any]] = dataclasses.field(default_factory=dict)
    # The model's own state, hidden from its user: each key is read by parts, starts as its constant or else as
    # zeros, and after a run holds what a part wrote to its value. Both are among the intermediates.
    state: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Float inputs and outputs that the graph only quantizes or dequantizes, which `quantized_io` would spare.
    float_edges: frozenset[str] = frozenset()
    # The inputs that `channels_last` and `half_io` would spare a transpose and a cast, by the option's name.
    edge_options: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    agreement: Mapping[str, float] | None = None  # as `Graph.agreement`

    @property
    def unmade_outputs(self) -> set[str]:
        """The outputs that no part makes, being inputs or constants."""
        made = {name for part in self.parts for name in part.outputs.values()}
        return {spec.name for spec in self.outputs} - made

    def problem(self, infos: Sequence[BinaryInfo]) -> str:
        """Why this graph cannot be run, although its neighbours may be."""
        graphs = (infos[part.binary].graphs.get(part.graph) for part in self.parts if isinstance(part, NpuPart))
        return next((graph.problem for graph in graphs if graph and graph.problem), "")

    def check(self, infos: Sequence[BinaryInfo]) -> None:
        """A plan comes from a file, and QNN trusts every size that it is given."""
        specs = {name: (value.dtype, value.nbytes) for name, value in self.constants.items()}
        specs |= {spec.name: (spec.dtype, spec.nbytes) for spec in (*self.intermediates, *self.outputs, *self.inputs)}
        known = {*(spec.name for spec in self.inputs), *self.constants, *self.state}
        for part in self.parts:
            reads, writes = set(part.inputs.values()), list(part.outputs.values())
            if not reads <= known or not specs.keys() >= set(writes) or len(set(writes) - known) != len(writes):
                raise ValueError(f"graph {self.name!r} is damaged: its part {summary_of(part)} does not fit the others")
            known.update(writes)
            if isinstance(part, NpuPart):
                _check_ports(part, infos[part.binary], specs)
        if missing := {*(spec.name for spec in self.outputs), *self.state.values()} - known:
            raise ValueError(f"graph {self.name!r} is damaged: nothing makes {sorted(missing)}")


def _check_ports(part: NpuPart, info: BinaryInfo, specs: Mapping[str, tuple[Any, int]]) -> None:
    try:
        ports = part.ports(info)
    except KeyError as key:
        raise ValueError(f"the model does not fit its context binary: only one of them has {key}") from None
    if len(ports) != len(part.inputs) + len(part.outputs):
        raise ValueError(f"the model does not fit its context binary: graph {part.graph!r} has fewer ports")
    for name, port in ports:
        if specs[name] != (port.spec.dtype, port.spec.nbytes):
            raise ValueError(
                f"the model does not fit its context binary: {name!r} is {specs[name][1]} bytes of {specs[name][0]} "
                f"in one, and {port.spec.dtype}{list(port.spec.shape)} in the other"
            )


def summary_of(part: NpuPart | CpuPart) -> str:
    return f"{part.device}: {listed(part.nodes, 3)}".removesuffix(": ")


def plan_of(graph: GraphInfo, binary: int = 0) -> GraphPlan:
    """A binary's graph, just as it is."""
    inputs, outputs = ({port.spec.name: port.spec for port in ports} for ports in (graph.inputs, graph.outputs))
    part = NpuPart(binary, graph.name, {name: name for name in inputs}, {name: name for name in outputs})
    return GraphPlan(graph.name, tuple(inputs.values()), tuple(outputs.values()), (part,))


def with_costs(plan: GraphPlan, costs: Sequence[Mapping[str, PartCost]]) -> GraphPlan:
    parts = (
        dataclasses.replace(part, costs=costs[part.binary]) if isinstance(part, NpuPart) else part
        for part in plan.parts
    )
    return dataclasses.replace(plan, parts=tuple(parts))


def plans_of(infos: Sequence[BinaryInfo]) -> list[GraphPlan]:
    return [plan_of(graph, position) for position, info in enumerate(infos) for graph in info.graphs.values()]


@dataclasses.dataclass(frozen=True)
class Model:
    """`plans` is given each binary's info by whoever reads the binaries, so that they are read only once."""

    binaries: tuple[Blob, ...]
    plans: Callable[[Sequence[BinaryInfo]], Sequence[GraphPlan]] = plans_of
    # False if the file held the binaries ready-made.
    is_compiled_here: bool = False

    @property
    def signature(self) -> str:
        """The binary's SHA-256. For several, that of their signatures."""
        signatures = [binary.signature for binary in self.binaries]
        return signatures[0] if len(signatures) == 1 else sha256(map(str.encode, signatures))

    def with_costs(self, costs: Sequence[Mapping[str, PartCost]]) -> "Model":
        """Return the model with what the compiler reported for each binary, by the names of its graphs."""
        return dataclasses.replace(self, plans=lambda infos: [with_costs(plan, costs) for plan in self.plans(infos)])


def chosen_graphs(names: Sequence[str], method_name: str | None) -> list[str]:
    if method_name is not None and method_name not in names:
        raise ValueError(f"unknown graph {method_name!r}: the model has {list(names)}")
    return list(names) if method_name is None else [method_name]
