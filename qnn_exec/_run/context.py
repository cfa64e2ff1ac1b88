"""A loaded model, as its user sees it."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import sharedmem as sm
from sharedmem.runtime import view_of

from .._formats import saving
from .._model.init_context import InitContext
from .._model.plan import Model, chosen_graphs
from .._qnn import power, socs
from .._qnn.backend import Backend, Group
from .._qnn.errors import QnnError
from .._qnn.registrations import shared_tensor
from .graph import Graph
from .loaded import LoadedModel, array_of


class Context:
    """A model's graphs, loaded on a backend. It comes from `load`, `compile` or the like.

    Leaving a `with` block closes it, and so does dropping it with its graphs and bindings. It cannot be pickled,
    copied, or used in a forked child.
    """

    def __init__(self) -> None:
        raise TypeError("a Context comes from qe.load or qe.compile")

    def _init(self, backend: Backend, source: Model, init: InitContext, group: Group) -> Self:
        self._source: Model | None = source
        self._graphs: dict[str, Graph] = {}
        self._model = LoadedModel(backend, source, init, group)
        return self

    @property
    def graph_names(self) -> list[str]:
        """The names of the graphs that were loaded."""
        return list(self._model.plans)

    @property
    def backend(self) -> str:
        """The name of the backend: "htp", "sim", "cpu" or "gpu"."""
        return self._model.backend.name

    @property
    def takes_handles(self) -> bool:
        """Whether the backend registers memory. If not, shared arrays go by address."""
        return self._model.takes_handles

    @property
    def soc(self) -> str | None:
        """The SoC that the binary was compiled for, if it says."""
        return next((socs.name_of(info.soc) for info in self._model.infos if info.soc), None)

    @property
    def spill_fill_size(self) -> int:
        """The bytes of scratch memory that the graphs need beyond VTCM."""
        return max((info.spill_fill_size for info in self._model.infos), default=0)

    @property
    def signature(self) -> str:
        """The SHA-256 of the context binary, in hex. For several binaries, that of their signatures."""
        return self._open_source().signature

    @property
    def closed(self) -> bool:
        """Whether the context has been closed."""
        return self._model.closed

    def graph(self, name: str | None = None) -> Graph:
        """Return the graph of this name. The name is optional when there is one graph."""
        plans = self._model.plans
        if name is None and len(plans) != 1:
            raise ValueError(f"the model has several graphs, so name one of {list(plans)}")
        if name is None or name not in plans:
            (name,) = chosen_graphs(list(plans), name)
        self._model.lock.call(self._model.check_open)
        if name not in self._graphs:
            self._graphs.setdefault(name, object.__new__(Graph)._init(self._model, plans[name]))
        return self._graphs[name]

    def register(self, tensors: Any) -> None:
        """Register shared memory now, and keep it registered until the pool releases it or the context closes.

        If the backend takes no handles, this only checks its argument.

        Args:
            tensors: A tensor, an array, an arena or an `sm.CustomMemTensorInfo`, or lists and mappings of those.

        Raises:
            sm.CopyError: An array is not shared, or not C-contiguous.
            QnnError: The backend refused one. Nothing from this call stays registered.
        """
        self._model.locked(self._model.register, [shared_tensor(array) for array in _arrays_in(tensors)])

    def set_performance(self, mode: str) -> bool:
        """Vote for the HTP's clocks, until the next vote or until the context closes.

        Args:
            mode: From the fastest: "burst", "sustained_high_performance", "high_performance", "balanced",
                "low_balanced", "high_power_saver", "power_saver", "low_power_saver" or "extreme_power_saver".
                "default" withdraws the vote.

        Returns:
            Whether the vote was accepted. A refusal is also a `RuntimeWarning`.
        """
        if mode not in power.MODES:
            raise ValueError(f"unknown performance mode {mode!r}: choose one of {', '.join(power.MODES)}")
        try:
            self._model.locked(self._vote, mode)
        except QnnError as error:
            warnings.warn(f"performance mode {mode!r} was refused: {error}", RuntimeWarning, stacklevel=2)
            return False
        return True

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the QNN context binary atomically, or an EPContext model if the name ends in .onnx."""
        saving.save(self._open_source(), self._model.all_plans, self._model.infos, path)

    def close(self) -> None:
        """Wait for a run in progress, deregister all memory, and free the graphs. Every array stays valid."""
        self._model.close()
        self._source = None
        for graph in list(self._graphs.values()):
            graph._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a context cannot be pickled or copied: save it, and load the file where it is needed")

    def __repr__(self) -> str:
        return f"<Context on {self.backend} with {self.graph_names}{', closed' if self.closed else ''}>"

    def _open_source(self) -> Model:
        source = self._source
        self._model.check_open()
        assert source is not None
        return source

    def _vote(self, mode: str) -> None:
        self._model.check_open()
        if not self._model.binaries:
            raise QnnError("no part of the model runs on the NPU")
        next(iter(self._model.binaries.values())).power.vote(mode)


def open_context(backend: Backend, model: Model, init: InitContext, group: Group | None = None) -> Context:
    """Load a model's binaries on a backend."""
    return object.__new__(Context)._init(backend, model, init, group or backend.new_group())


def _arrays_in(tensors: Any) -> Iterator[NDArray[Any]]:
    if isinstance(tensors, sm.CustomMemTensorInfo):
        tensors = array_of(tensors)
    if isinstance(tensors, sm.Buffer):
        raise TypeError("a registration needs a shape and dtype: pass buffer.tensor(shape, dtype)")
    if (array := view_of(tensors)) is not None:
        yield array
    elif isinstance(tensors, Iterable) and not isinstance(tensors, str | np.generic):
        for item in tensors.values() if isinstance(tensors, Mapping) else tensors:
            yield from _arrays_in(item)
    else:
        raise TypeError(f"cannot register a {type(tensors).__name__}: pass a tensor, an array or an arena")
