"""Whether a context's graphs share their weights, and what follows from that."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from .._log import logger, warn_user
from .._model.builder import Definition
from .._model.init_context import InitContext
from .._qnn import socs
from .._qnn.backend import Backend
from .._qnn.errors import QnnError
from .._storage.blob import Blob
from .caching import compiled, reporting
from .options import CompileOptions

# A binary with shared weights only loads on a device, so a small saving is not worth it.
_LEAST_WORTH_SHARING = 64 << 10

# A graph's weights: for each, something that tells it from the others, and its size.
Weights = set[tuple[Hashable, int]]


def weights_of(graph: Definition) -> Weights:
    return {(value._digest, value.spec.nbytes) for value in graph.values if value._digest}


def _repeated_bytes(graphs: Iterable[Weights]) -> int:
    uses = collections.Counter(weight for graph in graphs for weight in graph)
    return sum(nbytes * (count - 1) for (_, nbytes), count in uses.items())


@dataclasses.dataclass(frozen=True)
class Compilation:
    """`make` runs the compiler with the given options. `choice` is the user's `weight_sharing`."""

    make: Callable[[CompileOptions], Blob]
    unshared: CompileOptions
    choice: bool | None
    weights: list[Weights]
    backend: Backend
    init: InitContext
    cache: bool

    @property
    def _is_shared(self) -> bool:
        if self.choice is not None or not self.backend.is_htp:
            return bool(self.choice and self.backend.is_htp)
        return socs.shares_weights(self.unshared.soc) and _repeated_bytes(self.weights) >= _LEAST_WORTH_SHARING

    def result(self, key: list[Any]) -> Blob:
        """`key` covers what is compiled, apart from the options."""
        soc, options = self.unshared.soc, dataclasses.replace(self.unshared, weight_sharing=self._is_shared)
        if options.weight_sharing and socs.find(soc) and not socs.shares_weights(soc):
            warn_user(f"shared weights need HTP v73 or later, so the {socs.name_of(soc)} may refuse this binary")

        def make() -> Blob:
            try:
                return self.make(options)
            except QnnError as error:
                if self.choice or not options.weight_sharing:
                    raise
                logger.warning("compiling again without weight sharing, after: %s", error)
            return self.make(self.unshared)

        return compiled(make, [*key, dataclasses.asdict(options)] if self.cache else None, self.backend, self.init)

    def with_twin(self, binary: Blob, binary_in: Callable[[Blob], Blob] = lambda result: result) -> Blob:
        """The result's binary, with whatever this backend needs to load it."""

        def compile_twin() -> Blob:
            return reporting(lambda: binary_in(self.make(self.unshared)), self.backend, self.init)

        return self.backend.with_shared_weights(binary, compile_twin, self.cache) if self._is_shared else binary
