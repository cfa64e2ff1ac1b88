"""`InferenceSession`: onnxruntime's interface over `compile_onnx`."""

import operator
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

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
from .._run.context import open_context
from .._run.cpu_part import CpuSession
from .._run.graph import Graph, Part
from .._storage.atomic import PathLike
from .._storage.blob import Blob
from . import ort_hidden_options, ort_options
from .ort_binding import IOBinding
from .ort_interface import Interface, ModelMetadata, NodeArg, ort_value

Shapes = tuple[tuple[int, ...], ...]


class InferenceSession:
    """Runs an ONNX model on the NPU, through the interface of `onnxruntime.InferenceSession`.

    Nodes that QNN refuses run on the CPU. A model with fixed shapes is compiled at once, and any other at the first
    run of each set of input shapes. Options that cannot be honoured are named in a `RuntimeWarning`. Any thread may
    run a session.

    Args:
        path_or_bytes: The ONNX model, which may be an EPContext model.
        sess_options: An `onnxruntime.SessionOptions`.
        providers: Providers' names, or pairs of a name and its options. The NPU comes first in any case.
        provider_options: One dict for each of the `providers`.
        backend: As for `compile_onnx`. It takes precedence over the provider's options.
        soc: As for `compile_onnx`. It takes precedence over the provider's options.
        max_shapes: How many sets of input shapes are compiled. Any further set runs on the CPU.
        check: Check the model on the first feed of each set of shapes, as `compile_onnx` does on `samples`. The
            verdict is cached, whatever the feed's values were.
        **kwargs: onnxruntime's other keywords, which are ignored with that warning.
    """

    def __init__(
        self,
        path_or_bytes: PathLike | bytes,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        backend: PathLike | None = None,
        soc: str | int | None = None,
        max_shapes: int = 8,
        check: bool = True,
        **kwargs: Any,
    ) -> None:
        if operator.index(max_shapes) < 1:
            raise ValueError(f"max_shapes must be at least 1, not {max_shapes}")
        self._settings = settings = ort_options.settings_from(sess_options, providers, provider_options, kwargs)
        self._sess_options, self._max_shapes = sess_options, max_shapes
        self._backend = settings.backend if backend is None else backend
        self._soc = settings.soc if soc is None else soc
        # A bad backend or SoC is raised now, so that it is never taken for a reason to fall back to the CPU.
        library = backends.get(self._backend)
        if self._soc is not None:
            self._soc = library.target_soc(self._soc)
        self._profile = None if settings.profile_prefix is None else sm.Profile()
        # By process id: a forked child must not wait for a thread that only its parent has.
        self._locks: dict[int, threading.RLock] = {}
        self._graphs: dict[Shapes, Graph | None] = {}  # None stands for the CPU.
        # For each graph that awaits its first feed: its model, and what checks that and gives the one to use.
        self._unchecked: dict[Shapes, tuple[Model, Callable[[Mapping[str, Any]], Model]]] = {}
        self._checks, self._saved_path = check, ""
        self._cpu_session: Any = None
        self._warned: set[str] = set()

        from .._onnx import files, probes

        source = Blob.of(path_or_bytes, "the given model")
        file = files.read(source)  # This refuses junk before all of it is read.
        # Other shapes are compiled later, when the file may have changed or gone.
        self._source = source.in_memory()
        if sess_options is not None:
            probe = probes.passthrough(file.model, ort_hidden_options.CONTROL)
            overridden, ignored = ort_hidden_options.read(sess_options, probe, file.model.graph.initializers)
            probes.fix_sizes(file.model, overridden)
            settings.ignored += ignored
        self._interface, self._is_compiled = Interface(file), file.is_compiled
        dtypes = self._interface.dtypes
        self._non_numeric_input = next((name for name in self._interface.inputs if dtypes[name] is None), None)
        if not library.is_htp and not self._is_compiled:
            raise ValueError(f"a session runs on the htp or sim backend, not on {library.name}")
        shapes, graph = self._interface.fixed_shapes(), None
        if self._non_numeric_input is not None:
            self._fall_back(f"input {self._non_numeric_input!r} is not a tensor of numbers")
        elif shapes is not None:
            graph = self._graph_for(tuple(shapes.values()))
        if settings.context_path is not None:
            self._save_compiled(graph, settings.context_path, path_or_bytes)
        self._warn_of_ignored(settings.ignored)

    @property
    def parts(self) -> dict[tuple[tuple[int, ...], ...], tuple[Part, ...]]:
        """What runs where, as in `Graph.parts`, for each set of input shapes that has been compiled."""
        return {key: graph.parts if graph else (Part("cpu", ()),) for key, graph in list(self._graphs.items())}

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn_user(message)

    def _warn_of_ignored(self, options: list[str]) -> None:
        if options:
            self._warn_once(f"qe.InferenceSession cannot honour {'; '.join(options)}")

    def _save_compiled(self, graph: Graph | None, path: str, source: Any) -> None:
        if not path and isinstance(source, str | os.PathLike):
            path = f"{Path(source).with_suffix('')}_ctx.onnx"
        if graph is None or self._is_compiled or not path.endswith(".onnx"):
            self._settings.ignored.append("ep.context_enable (it needs fixed shapes, and an .onnx path to write to)")
        else:
            self._context.save(path)
            self._saved_path = path

    def _fall_back(self, reason: str) -> None:
        if not self._settings.cpu_fallback or self._is_compiled:
            raise ValueError(f"{self._source.label} cannot run on the NPU, and may not fall back: {reason}")
        if self._cpu_session is None:
            from .._onnx import files

            # With its external data inside, since onnxruntime refuses data behind the links of a hub's cache.
            self._cpu_session = CpuSession(files.to_bytes(files.read(self._source).model), self._source.label)
        self._warn_once(f"{self._source.label} runs on onnxruntime's CPU provider instead of the NPU: {reason}")

    def _open(self, key: Shapes) -> Model:
        libraries.refuse_if_forked()
        init = InitContext(tracer=self._profile)
        if self._is_compiled:
            return table.open_model(self._source, Request(self._backend, init, self._soc))
        from .._compiler.onnx_models import OnnxGraph
        from .._onnx import files
        from .._verify.self_check import CheckedCompile

        shapes = dict(zip(self._interface.inputs, key, strict=True))
        options = CompileOptions(shapes=shapes, cpu_fallback=self._settings.cpu_fallback).updated(
            self._settings.compile_options
        )
        graph = OnnxGraph.of(files.read_source(self._source), options)
        compiler = CheckedCompile([graph], None, [graph.name], Request(self._backend, init, self._soc, options))
        model = compiler.model()
        if self._checks:
            self._unchecked[key] = model, lambda feed: compiler.model({graph.name: [Example(feed)]})
        return model

    def _load(self, key: Shapes, model: Model) -> Graph:
        self._context = open_context(backends.get(self._backend), model, InitContext(tracer=self._profile))
        if self._settings.performance:
            self._context.set_performance(self._settings.performance)
        self._graphs[key] = graph = self._context.graph()
        return graph

    def _checked_graph(self, key: Shapes, feed: Mapping[str, Any]) -> Graph | None:
        """Check a graph on its first feed. Other threads wait for the verdict."""
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            if key in self._unchecked:
                libraries.refuse_if_forked()
                model, check = self._unchecked[key]
                if (checked := check(feed)) is not model:
                    self._load(key, checked)
                    if self._saved_path:
                        self._context.save(self._saved_path)
                del self._unchecked[key]
            return self._graphs[key]

    def _graph_for(self, key: Shapes) -> Graph | None:
        shapes = dict(zip(self._interface.inputs, key, strict=True))
        self._interface.check_shapes(shapes)
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            if key in self._graphs:
                return self._graphs[key]
            if any(0 in shape for shape in key):
                self._fall_back("the NPU takes no empty input")
                return None
            if len(self._graphs) >= self._max_shapes:
                self._fall_back(f"it has met more than max_shapes={self._max_shapes} sets of input shapes")
                return None
            try:
                return self._load(key, self._open(key))
            except (QnnError, ValueError) as error:
                if not self._settings.cpu_fallback or self._is_compiled:
                    raise
                self._fall_back(str(error))
                self._graphs[key] = None
                return None

    def _run(
        self, feed: Mapping[str, Any], bound: dict[str, Any], earlier: Mapping[str, Any], run_options: Any
    ) -> Mapping[str, Any]:
        """Run once. Outputs go into the arrays of `bound`, or else into `earlier` results that still fit."""
        interface = self._interface
        if run_options is not None:
            self._warn_of_ignored(ort_options.ignored_run_options(run_options))
        if feed.keys() != interface.inputs.keys():
            interface.check_names(feed, interface.inputs)
            absent = (argument for name, argument in interface.inputs.items() if name not in feed)
            if missing := [argument.name for argument in absent if not argument.type.startswith("optional")]:
                raise ValueError(f"the inputs {missing} are missing from the feed")
        arrays = {name: interface.array_for(name, feed[name]) for name in interface.inputs if name in feed}
        if self._non_numeric_input is None:
            key = tuple([array.shape for array in arrays.values()])
            graph = self._graphs.get(key) or self._graph_for(key)
            if graph and key in self._unchecked:
                graph = self._checked_graph(key, arrays)
            if graph:
                reused = {
                    name: array
                    for name, array in earlier.items()
                    if getattr(array, "shape", None) == graph.outputs[name].shape
                }
                return graph.run(arrays, reused | bound or None)
        results: dict[str, Any] = self._cpu_session.run(dict.fromkeys(interface.inputs) | arrays)
        for name, array in bound.items():
            if array.shape != results[name].shape:
                raise ValueError(f"output {name!r} has shape {results[name].shape}, but is bound as {array.shape}")
            array[...] = results[name]
        return results | bound

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Run the model, and return a list of its outputs as new shared arrays.

        Args:
            output_names: The outputs to return, or None for all.
            input_feed: Arrays or `OrtValue`s by input name. A shared array is read in place. A wrong name, dtype or
                shape is a `ValueError`.
            run_options: An `onnxruntime.RunOptions`. If its `terminate` is set, the run does not start.
        """
        if output_names:
            self._interface.check_names(output_names, self._interface.outputs)
        results = self._run(input_feed, {}, {}, run_options)
        return [results[name] for name in output_names or self._interface.outputs]

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Run as `run` does, and return `OrtValue`s."""
        return [ort_value(result) for result in self.run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, which then calls `callback(results, user_data, error)`. The error is '' if none."""
        feed = dict(input_feed)

        def run_and_call() -> None:
            try:
                results, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:
                results, problem = [], str(error) or repr(error)
            callback(results, user_data, problem)

        threading.Thread(target=run_and_call).start()

    def io_binding(self) -> IOBinding:
        """Make an empty `IOBinding` for this session."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Run on the arrays that `iobinding` holds, in place."""
        if getattr(iobinding, "_interface", None) is not self._interface:
            raise ValueError("the binding must come from this session's io_binding()")
        if not iobinding._outputs:
            raise ValueError("no output is bound: call bind_output")
        bound = {name: array for name, array in iobinding._outputs.items() if array is not None}
        results = self._run(iobinding._inputs, bound, iobinding._results, run_options)
        iobinding._results = {name: results[name] for name in iobinding._outputs if name not in bound}

    def get_inputs(self) -> list[NodeArg]:
        """Describe the model's inputs, in order."""
        return list(self._interface.inputs.values())

    def get_outputs(self) -> list[NodeArg]:
        """Describe the model's outputs, in order."""
        return list(self._interface.outputs.values())

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return an empty list: weights are compiled in, so a feed cannot override any."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        """Return the model's metadata."""
        return self._interface.metadata

    def get_providers(self) -> list[str]:
        """Return the names of the QNN and CPU providers, in that order."""
        return [ort_options.QNN, ort_options.CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Return the options that were honoured, for each provider."""
        return {ort_options.QNN: dict(self._settings.honoured_provider_options), ort_options.CPU: {}}

    def get_session_options(self) -> Any:
        """Return the `onnxruntime.SessionOptions` that were given, or the default ones."""
        import onnxruntime

        return self._sess_options or onnxruntime.SessionOptions()

    def end_profiling(self) -> str:
        """Write the trace that `enable_profiling` asked for, and return its file's name, or '' if there is none."""
        profile, self._profile = self._profile, None
        if profile is None:
            return ""
        path = f"{self._settings.profile_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        profile.save(path, "trace")
        return path
