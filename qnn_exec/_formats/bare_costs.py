"""Keeps a saved context binary's costs in the cache, since Qualcomm's format has no room for them."""

import dataclasses
import json
from collections.abc import Sequence

from .._model.binary_info import BinaryInfo
from .._model.cost import PartCost
from .._model.plan import GraphPlan, NpuPart
from .._storage import cache
from .._storage.blob import Blob
from .._storage.digests import sha256

# Hashing all of a binary would slow down every load. Its ends and its graphs' sizes tell it from others.
_HASHED_AT_EACH_END = 64 << 10


def _key(binary: Blob, info: BinaryInfo) -> list[object]:
    ends = (binary.read(start, _HASHED_AT_EACH_END) for start in (0, max(0, binary.nbytes - _HASHED_AT_EACH_END)))
    return ["costs", binary.nbytes, sha256(ends), [graph.own_bytes for graph in info.graphs.values()]]


def remember(binary: Blob, info: BinaryInfo, plans: Sequence[GraphPlan]) -> None:
    parts = (part for plan in plans for part in plan.parts if isinstance(part, NpuPart))
    if costs := {part.graph: dataclasses.asdict(part.cost) for part in parts if part.cost}:
        cache.cached(_key(binary, info), lambda: Blob.of(json.dumps(costs).encode()))


def recall(binary: Blob, info: BinaryInfo) -> dict[str, PartCost]:
    stored = cache.look_up(_key(binary, info))
    costs = json.loads(bytes(stored.contents())) if stored else {}
    return {name: PartCost.from_json(fields) for name, fields in costs.items()}
