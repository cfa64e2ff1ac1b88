"""Describes a context binary: its graphs, and their inputs and outputs."""

import dataclasses

from .specs import TensorSpec


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output, with what QNN needs to recognise it at a run."""

    spec: TensorSpec
    id: int
    role: int
    data_type: int
    # For a port in one of the NPU's own layouts: QNN's number for that, and what it holds. `spec` is then its bytes.
    layout: int = 0
    contents: TensorSpec | None = None


@dataclasses.dataclass(frozen=True)
class GraphInfo:
    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    vtcm_mb: int | None
    optimization: int | None
    # Why it cannot be run, if so. The ports at fault are left out.
    problem: str = ""
    spill_fill_size: int = 0
    # The memory that it needs once loaded, if the binary says, apart from the weights that its graphs share.
    own_bytes: int | None = None
    shared_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class BinaryInfo:
    version: int
    backend_id: int
    build_id: str
    soc: int
    spill_fill_size: int
    shares_weights: bool
    graphs: dict[str, GraphInfo]
