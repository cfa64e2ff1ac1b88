"""From a program to a context binary."""

import collections
import dataclasses
import functools
from collections.abc import Iterable

from .._log import logger, warn_user
from .._model.builder import Definition
from .._model.init_context import InitContext
from .._model.program import Program, with_named_data
from .._qnn import socs
from .._qnn.backend import Backend
from .._qnn.errors import QnnError
from .._storage.blob import Blob
from . import jobs
from .caching import compiled, reporting
from .options import CompileOptions

# A binary with shared weights only loads on a device, so a small saving is not worth it.
_LEAST_WORTH_SHARING = 64 << 10


def _repeated_bytes(graphs: list[Definition]) -> int:
    weights = ({(value._digest, value.spec.nbytes) for value in graph.values if value._digest} for graph in graphs)
    uses = collections.Counter(weight for graph in weights for weight in graph)
    return sum(nbytes * (count - 1) for (_, nbytes), count in uses.items())


def program_binary(
    program: Program,
    backend: Backend,
    init: InitContext,
    soc: str | int | None = None,
    *,
    vtcm_mb: int | None = None,
    optimization: int | None = None,
    io_handles: bool = False,
    weight_sharing: bool | None = None,
    dump: bool | Iterable[str] = False,
    cache: bool = True,
) -> Blob:
    plain = CompileOptions(backend.target_soc(soc), vtcm_mb, optimization, bool(io_handles))
    graphs = with_named_data(program._dumping(dump)._graphs.values(), init.named_data)
    is_worth_sharing = socs.shares_weights(plain.soc) and _repeated_bytes(graphs) >= _LEAST_WORTH_SHARING
    is_shared = bool(backend.is_htp and (is_worth_sharing if weight_sharing is None else weight_sharing))
    if is_shared and socs.find(plain.soc) and not socs.shares_weights(plain.soc):
        warn_user(f"shared weights need HTP v73 or later, so the {socs.name_of(plain.soc)} may refuse this binary")
    options = dataclasses.replace(plain, weight_sharing=is_shared)
    make_plain = functools.partial(jobs.make, "compile", backend.path, plain, graphs)

    def make() -> Blob:
        try:
            return jobs.make("compile", backend.path, options, graphs)
        except QnnError as error:
            if weight_sharing or not options.weight_sharing:
                raise
            logger.warning("compiling again without weight sharing, after: %s", error)
        return make_plain()

    key = [Program(graphs).signature, dataclasses.asdict(options)]
    binary = compiled(make, key if cache else None, backend, init)
    if options.weight_sharing:
        return backend.with_shared_weights(binary, functools.partial(reporting, make_plain, backend, init), cache)
    return binary
