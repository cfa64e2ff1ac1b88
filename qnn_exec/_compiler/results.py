"""What a compile leaves: an uncompressed archive of the binary, its graphs' costs, and whatever else its job adds."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .._model.cost import PartCost
from .._storage.archives import Archive
from .._storage.blob import Blob
from . import jobs
from .context_writer import ContextWriter

_BINARY, _COSTS = "context.bin", "costs.json"

Chunks = Iterable[bytes | memoryview]


def write(context: ContextWriter, folder: jobs.JobFolder, others: Mapping[str, Chunks] | None = None) -> Path:
    """Write a finished context's result, and free the context. There is no binary if it has no graph."""
    import zipfile  # Importing the package must stay quick.

    costs = {name: dataclasses.asdict(cost) for name, cost in context.costs.items()}
    members = {**(others or {}), _COSTS: [json.dumps(costs).encode()]}
    if context.has_graphs:
        folder.report("writing the binary")
        members[_BINARY] = [context.binary()]
    context.free()
    with zipfile.ZipFile(path := folder.path / jobs.RESULT, "w") as archive:
        for name, chunks in members.items():
            with archive.open(name, "w", force_zip64=True) as member:
                member.writelines(chunks)
    return path


def has_binary(result: Blob) -> bool:
    return _BINARY in Archive.open(result).members


def member_of(result: Blob, name: str, label: str = "the compiled model") -> Blob:
    data = Archive.open(result).stored(name)
    assert data is not None
    return data.span(0, data.nbytes, label)


def binary_of(result: Blob) -> Blob:
    return member_of(result, _BINARY)


def json_of(result: Blob, name: str) -> dict[str, Any]:
    """Return a member's fields. An earlier release's result may lack the member, and then there are none."""
    return json.loads(bytes(member_of(result, name).contents())) if name in Archive.open(result).members else {}


def costs_of(result: Blob) -> dict[str, PartCost]:
    return {name: PartCost.from_json(fields) for name, fields in json_of(result, _COSTS).items()}
