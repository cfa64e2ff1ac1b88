"""From a program to a context binary."""

import functools
from collections.abc import Iterable

from .._model.init_context import InitContext
from .._model.program import Program, with_named_data
from .._qnn.backend import Backend
from .._storage.blob import Blob
from . import jobs
from .options import CompileOptions
from .sharing import Compilation, weights_of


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
    options = CompileOptions(backend.target_soc(soc), vtcm_mb, optimization, bool(io_handles))
    graphs = with_named_data(program._dumping(dump)._graphs.values(), init.named_data)
    make = functools.partial(jobs.make, "compile", backend.path, graphs=graphs)
    compilation = Compilation(make, options, weight_sharing, list(map(weights_of, graphs)), backend, init, cache)
    return compilation.with_twin(compilation.result([Program(graphs).signature]))
