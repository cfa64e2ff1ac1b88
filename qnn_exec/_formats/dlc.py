"""A DLC: a zip archive with a model in Qualcomm's own format, and sometimes binaries that are ready for some SoCs."""

import dataclasses
import re
from typing import Any

from .._compiler.dlcs import dlc_binary, dlc_interface
from .._compiler.request import Request
from .._log import logger
from .._model.binary_info import BinaryInfo
from .._model.cost import PartCost
from .._model.options import CompileOptions
from .._model.plan import Model, plans_of
from .._qnn import libraries, socs
from .._qnn.backend import Backend
from .._qnn.compatibility import release_mismatch
from .._qnn.system import read_info
from .._storage.archives import Archive
from .._storage.blob import Blob
from .containers import reading
from .descriptions import describe_graphs

_KIND = "DLC"
_READY_MEMBER = re.compile(r"htp\.cache\.(?P<soc>\w+)\.\d+")
_MOST_READY_MEMBERS = 64


def _ready_binaries(file: Blob) -> dict[str, list[Blob]]:
    """Return the ready binaries by the SoC in their names, and check that every member lies inside the file."""
    with reading(file, _KIND):
        archive, ready = Archive.open(file), dict[str, list[Blob]]()
        for name in sorted(archive.members):
            if (data := archive.stored(name)) and (match := _READY_MEMBER.fullmatch(name)):
                ready.setdefault(match["soc"].upper(), []).append(data)
        return ready


def _is_named(name: str, soc: int) -> bool:
    try:
        return socs.number_of(name) == soc
    except ValueError:
        return False


def _usable(candidates: list[Blob], backend: Backend, soc: int) -> tuple[Blob, ...]:
    """Return one binary for each graph, or none unless this backend can load them all."""
    chosen, graphs = [], set[str]()
    for binary in candidates[:_MOST_READY_MEMBERS]:
        try:
            info = read_info(binary, backend.path)
        except ValueError as error:
            logger.warning("compiling instead, since %s", error)
            return ()
        is_newer = release_mismatch(info, backend.version)
        if info.soc not in (0, soc) or is_newer or (info.shares_weights and backend.is_emulated):
            logger.warning("compiling instead, since %s does not suit QNN %s here", binary.label, backend.version)
            return ()
        if graphs.isdisjoint(info.graphs):
            chosen.append(binary)
            graphs.update(info.graphs)
    return tuple(chosen)


def compiled(file: Blob, request: Request) -> tuple[Blob, dict[str, PartCost]]:
    _ready_binaries(file)
    return dlc_binary(file, request)


def interface(file: Blob, request: Request) -> BinaryInfo:
    """Return the graphs and ports that its binary would have."""
    _ready_binaries(file)
    return dlc_interface(file, libraries.find_backend(request.backend_name))


def binaries_for(file: Blob, soc: int | None) -> list[Blob]:
    """Return an SoC's binaries, or the first SoC's, from a DLC that has no model to compile in their place."""
    ready = _ready_binaries(file)
    if name := next((name for name in ready if soc is None or _is_named(name, soc)), None):
        return ready[name][:_MOST_READY_MEMBERS]
    wanted = f", and none for the {socs.name_of(soc)}" if soc and ready else ""
    raise ValueError(f"{file.label} has binaries for {', '.join(ready) or 'no SoC'}{wanted}: compile its source again")


def open_ready(file: Blob, request: Request) -> Model | None:
    ready, backend = _ready_binaries(file), request.backend
    soc = request.target_soc
    # A ready binary would ignore these.
    has_options = dataclasses.replace(request.options, cache=True, shapes=None) != CompileOptions()
    if backend.is_htp and not has_options:
        candidates = [binary for name, binaries in ready.items() if _is_named(name, soc) for binary in binaries]
        if binaries := _usable(candidates, backend, soc):
            return Model(binaries, is_compiled_here=True)
    return None


def open_model(file: Blob, request: Request) -> Model:
    if model := open_ready(file, request):
        return model
    binary, costs = compiled(file, request)
    return Model((binary,), is_compiled_here=True).with_costs([costs])


def describe(file: Blob, request: Request) -> dict[str, Any]:
    info = interface(file, request)
    return {"ready_for": list(_ready_binaries(file)), "graphs": describe_graphs(plans_of([info]), [info])}
