"""A session's graphs: one for each set of input shapes, with the CPU provider behind them."""

import dataclasses
import os
import threading
from collections.abc import Callable, Mapping

import sharedmem as sm

from .._compiler.request import Request
from .._formats import table
from .._log import warn_user
from .._model.init_context import InitContext
from .._model.onnx_model import Example
from .._model.options import CompileOptions
from .._model.plan import Model
from .._qnn import backends, libraries
from .._qnn.errors import QnnError
from .._run.context import Context, open_context
from .._run.cpu_part import CpuSession
from .._run.graph import Graph, Part
from .._storage.blob import Blob
from .ort_interface import Arrays, Interface, Shapes
from .ort_options import Settings


@dataclasses.dataclass(frozen=True)
class SessionModel:
    """What a session keeps when its providers change."""

    source: Blob
    interface: Interface
    is_compiled: bool
    max_shapes: int
    checks: bool


class CpuModel:
    """The whole model on onnxruntime's CPU provider, which holds its weights only from the first use."""

    def __init__(self, model: SessionModel) -> None:
        self._source, self._inputs = model.source, model.interface.inputs
        self._session: CpuSession | None = None

    def open(self) -> CpuSession:
        if self._session is None:
            from .._onnx import files

            # With its external data inside, since onnxruntime refuses data behind the links of a hub's cache.
            self._session = CpuSession(files.to_bytes(files.read(self._source).model), self._source.label)
        return self._session

    def release(self) -> None:
        self._session = None

    def run(self, arrays: Arrays) -> Arrays:
        return self.open().run({**dict.fromkeys(self._inputs), **arrays})


def written_to(bound: Arrays, results: Arrays) -> Arrays:
    """Copy results into the arrays that are bound for them."""
    for name, array in bound.items():
        if array.shape != results[name].shape:
            raise ValueError(f"output {name!r} has shape {results[name].shape}, but is bound as {array.shape}")
        if array is not results[name]:
            array[...] = results[name]
    return {**results, **bound}


class SessionGraphs:
    """Compiles, checks and runs a model for each set of input shapes that it meets."""

    def __init__(self, model: SessionModel, settings: Settings, tracer: sm.Profile | None) -> None:
        self._model, self._label, self.settings, self.tracer = model, model.source.label, settings, tracer
        # A bad backend or SoC is raised now, so that it is never taken for a reason to fall back to the CPU.
        self._backend = backends.get(settings.backend)
        self._soc = None if settings.soc is None else self._backend.target_soc(settings.soc)
        if not self._backend.is_htp and not model.is_compiled:
            raise ValueError(f"a session runs on the htp or sim backend, not on {self._backend.name}")
        # By process id: a forked child must not wait for a thread that only its parent has.
        self._locks: dict[int, threading.RLock] = {}
        self._graphs: dict[Shapes, Graph | None] = {}  # None stands for the CPU.
        self._contexts: dict[Shapes, Context] = {}
        self._room = model.max_shapes
        # For each graph that awaits its first feed: its model, and what checks that and gives the one to use.
        self._unchecked: dict[Shapes, tuple[Model, Callable[[Arrays], Model]]] = {}
        self._saved_path = ""
        self._cpu = CpuModel(model)
        self._warned: set[str] = set()
        dtypes = model.interface.dtypes
        self._non_numeric_input = next((name for name in model.interface.inputs if dtypes[name] is None), None)

    def start(self) -> None:
        """Compile the shapes that are known ahead."""
        if self._non_numeric_input is not None:
            self._fall_back(f"input {self._non_numeric_input!r} is not a tensor of numbers")
        elif (shapes := self._model.interface.fixed_shapes()) is not None:
            self._graph_for(tuple(shapes.values()))

    @property
    def parts(self) -> dict[Shapes, tuple[Part, ...]]:
        return {key: graph.parts if graph else (Part("cpu", ()),) for key, graph in list(self._graphs.items())}

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn_user(message)

    def save(self, path: str) -> bool:
        """Write an EPContext model, now and whenever the check changes it. Return whether there is one to write."""
        is_fixed = self._model.interface.fixed_shapes() is not None
        if not (is_fixed and self._contexts and path.endswith(".onnx")) or self._model.is_compiled:
            return False
        next(iter(self._contexts.values())).save(path)
        self._saved_path = path
        return True

    def set_performance(self, mode: str) -> None:
        with self._lock():
            self.settings.performance = mode
            for context in set(self._contexts.values()):
                context.set_performance(mode)

    def run(self, arrays: Arrays, bound: Arrays, earlier: Arrays) -> Arrays:
        """Run once. Outputs go into the arrays of `bound`, or else into `earlier` results that still fit."""
        if self._non_numeric_input is None and (graph := self._ready_graph(arrays)):
            reused = {
                name: array
                for name, array in earlier.items()
                if getattr(array, "shape", None) == graph.outputs[name].shape
            }
            return graph.run(arrays, {**reused, **bound} or None)
        return written_to(bound, self._cpu.run(arrays))

    def _lock(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _fall_back(self, reason: str) -> None:
        if not self.settings.cpu_fallback or self._model.is_compiled:
            raise ValueError(f"{self._label} cannot run on the NPU, and may not fall back: {reason}")
        self._cpu.open()
        self.warn_once(f"{self._label} runs on onnxruntime's CPU provider instead of the NPU: {reason}")

    def _survives_failure(self) -> bool:
        return self.settings.cpu_fallback and self.settings.survives_failure and not self._model.is_compiled

    def _request(self, key: Shapes | None = None) -> Request:
        shapes = None if key is None else dict(zip(self._model.interface.inputs, key, strict=True))
        options = CompileOptions(shapes=shapes, cpu_fallback=self.settings.cpu_fallback)
        init = InitContext(tracer=self.tracer)
        return Request(self.settings.backend, init, self._soc, options.updated(self.settings.compile_options))

    def _open(self, key: Shapes) -> Model:
        libraries.refuse_if_forked()
        if self._model.is_compiled:
            request = Request(self.settings.backend, InitContext(tracer=self.tracer), self._soc)
            return table.open_model(self._model.source, request)
        from .._compiler.onnx_models import OnnxGraph
        from .._onnx import files
        from .._verify.self_check import CheckedCompile

        request = self._request(key)
        graph = OnnxGraph.of(files.read_source(self._model.source), request.options)
        compiler = CheckedCompile([graph], None, [graph.name], request)
        model = compiler.model()
        if self._model.checks:
            self._unchecked[key] = model, lambda feed: compiler.model({graph.name: [Example(feed)]})
        return model

    def _load(self, model: Model, names: Mapping[Shapes, str | None]) -> None:
        """Load a model, whose graphs of these names are for these shapes."""
        group = dataclasses.replace(self._backend.new_group(), priority=self.settings.priority)
        context = open_context(self._backend, model, InitContext(tracer=self.tracer), group)
        if self.settings.performance:
            context.set_performance(self.settings.performance)
        self._graphs |= {key: context.graph(name) for key, name in names.items()}
        self._contexts |= dict.fromkeys(names, context)

    def _ready_graph(self, arrays: Arrays) -> Graph | None:
        key = tuple([array.shape for array in arrays.values()])
        graph = self._graphs.get(key) or self._graph_for(key)
        if graph and key in self._unchecked:
            self._check(key, arrays)
        # The check, also that of another thread, may have replaced the graph.
        return graph and self._graphs[key]

    def _check(self, key: Shapes, feed: Arrays) -> None:
        """Check a graph on its first feed. Other threads wait for the verdict."""
        with self._lock():
            if key in self._unchecked:
                libraries.refuse_if_forked()
                model, check = self._unchecked[key]
                if (checked := check(feed)) is not model:
                    self._load(checked, {key: None})
                    if self._saved_path:
                        self._contexts[key].save(self._saved_path)
                del self._unchecked[key]

    def _graph_for(self, key: Shapes) -> Graph | None:
        self._model.interface.check_shapes(dict(zip(self._model.interface.inputs, key, strict=True)))
        with self._lock():
            if key in self._graphs:
                return self._graphs[key]
            if any(0 in shape for shape in key):
                self._fall_back("the NPU takes no empty input")
                return None
            if len(self._graphs) >= self._room:
                self._fall_back(f"it has met more than max_shapes={self._model.max_shapes} sets of input shapes")
                return None
            try:
                self._load(self._open(key), {key: None})
            except (QnnError, ValueError) as error:
                if not self._survives_failure():
                    raise
                self._fall_back(str(error))
                self._graphs[key] = None
            return self._graphs[key]
