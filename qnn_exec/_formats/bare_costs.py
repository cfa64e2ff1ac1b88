"""Keeps a saved context binary's costs in the cache, since Qualcomm's format has no room for them."""

import dataclasses
import functools
import json
from collections import UserDict
from collections.abc import Sequence

from .._model.binary_info import BinaryInfo
from .._model.cost import PartCost
from .._model.plan import GraphPlan, NpuPart
from .._storage import cache
from .._storage.blob import Blob
from .._storage.digests import sha256

# Hashing all of a binary would slow down every load. Its ends and its graphs' sizes tell it from others.
_HASHED_AT_EACH_END = 64 << 10


def _ends(binary: Blob) -> list[bytes]:
    starts = 0, max(0, binary.nbytes - _HASHED_AT_EACH_END)
    return [bytes(binary.read(start, _HASHED_AT_EACH_END)) for start in starts]


def _key(nbytes: int, ends: list[bytes], info: BinaryInfo) -> list[object]:
    return ["costs", nbytes, sha256(ends), [graph.own_bytes for graph in info.graphs.values()]]


def remember(binary: Blob, info: BinaryInfo, plans: Sequence[GraphPlan]) -> None:
    parts = (part for plan in plans for part in plan.parts if isinstance(part, NpuPart))
    if costs := {part.graph: dataclasses.asdict(part.cost) for part in parts if part.cost}:
        cache.cached(_key(binary.nbytes, _ends(binary), info), lambda: Blob.of(json.dumps(costs).encode()))


class Recalled(UserDict[str, PartCost]):
    """A binary's costs by graph. They are looked up on first use, since hashing would load OpenSSL into every run."""

    def __init__(self, binary: Blob, info: BinaryInfo) -> None:
        self._identity = binary.nbytes, _ends(binary), info

    @functools.cached_property
    def data(self) -> dict[str, PartCost]:  # type: ignore[override]
        stored = cache.look_up(_key(*self._identity))
        costs = json.loads(bytes(stored.contents())) if stored else {}
        return {name: PartCost.from_json(fields) for name, fields in costs.items()}
