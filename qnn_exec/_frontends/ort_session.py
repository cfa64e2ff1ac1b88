"""`InferenceSession`: onnxruntime's interface over `compile_onnx`."""

import operator
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import sharedmem as sm

from .._qnn import power
from .._run.graph import Part
from .._storage.atomic import PathLike
from .._storage.blob import Blob
from . import ort_hidden_options, ort_options
from .ort_binding import IOBinding
from .ort_buckets import Buckets
from .ort_graphs import SessionGraphs, SessionModel
from .ort_interface import Interface, ModelMetadata, NodeArg, assigned_subgraphs, cpu_memory_infos, ort_value

_DYNAMIC_PERFORMANCE = "ep.dynamic.qnn_htp_performance_mode"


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
        buckets: Sizes to compile at once, by the name of a dynamic dimension, as in `{"length": [16, 64]}`. Each feed
            is padded with zeros to the next size, and its outputs are trimmed. It is a `ValueError` if padding changes
            the model's result.
        max_shapes: How many sets of input shapes are compiled, besides the buckets. Any further set runs on the CPU.
        check: Check the model on the first feed of each set of shapes, as `compile_onnx` does on `samples`. The
            verdict is cached, whatever the feed's values were. Even if False, `buckets` are checked on made-up feeds.
        **kwargs: onnxruntime's other keywords. All but `enable_fallback` are ignored, with that warning.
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
        buckets: Mapping[str, Iterable[int]] | None = None,
        max_shapes: int = 8,
        check: bool = True,
        **kwargs: Any,
    ) -> None:
        if operator.index(max_shapes) < 1:
            raise ValueError(f"max_shapes must be at least 1, not {max_shapes}")
        settings = ort_options.settings_from(sess_options, providers, provider_options, kwargs)
        self._sess_options, self._backend, self._soc = sess_options, backend, soc
        self._path = path_or_bytes if isinstance(path_or_bytes, str | os.PathLike) else None
        self._profiling_start_ns = 0 if settings.profile_prefix is None else time.time_ns()
        self._profile = None if settings.profile_prefix is None else sm.Profile()

        from .._onnx import files, probes

        source = Blob.of(path_or_bytes, "the given model")
        file = files.read(source)  # This refuses junk before all of it is read.
        if self._path is None:
            source.folder = settings.context_folder if file.is_compiled else settings.data_folder
        if sess_options is not None:
            probe = probes.passthrough(file.model, ort_hidden_options.CONTROL)
            overridden, ignored = ort_hidden_options.read(sess_options, probe, file.model.graph.initializers)
            probes.fix_sizes(file.model, overridden)
            settings.ignored += ignored
        if os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1" and "ort_config" in file.model.metadata_props:
            settings.ignored.append("ORT_LOAD_CONFIG_FROM_MODEL")
        self._interface = Interface(file)
        if file.is_compiled and buckets:
            raise ValueError(f"{source.label} is compiled already, so it cannot have buckets: give its source")
        self._buckets = None if buckets is None or buckets == {} else Buckets(buckets, self._interface)
        # Other shapes are compiled later, when the file may have changed or gone.
        self._model = SessionModel(source.in_memory(), self._interface, file.is_compiled, max_shapes, check)
        self._start(settings)

    def _start(self, settings: ort_options.Settings) -> None:
        """Compile what can be compiled ahead. If that fails, the session stays as it was."""
        settings.backend = settings.backend if self._backend is None else self._backend
        settings.soc = settings.soc if self._soc is None else self._soc
        if self._buckets is None:
            graphs = SessionGraphs(self._model, settings, self._profile)
        else:
            from .ort_bucket_graphs import BucketGraphs

            graphs = BucketGraphs(self._model, settings, self._profile, self._buckets)
        graphs.start()
        if (path := settings.context_path) is not None:
            if not path and self._path is not None:
                path = f"{Path(self._path).with_suffix('')}_ctx.onnx"
            if not graphs.save(path):
                settings.ignored.append("ep.context_enable (it needs fixed shapes, and an .onnx path to write to)")
        self._graphs = graphs
        self._warn_of_ignored(settings.ignored)

    @property
    def parts(self) -> dict[tuple[tuple[int, ...], ...], tuple[Part, ...]]:
        """What runs where, as in `Graph.parts`, for each set of input shapes that has been compiled."""
        return self._graphs.parts

    def _warn_of_ignored(self, options: list[str]) -> None:
        if options:
            self._graphs.warn_once(f"qe.InferenceSession cannot honour {'; '.join(options)}")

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
                raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)})")
        arrays = {name: interface.array_for(name, feed[name]) for name in interface.inputs if name in feed}
        return self._graphs.run(arrays, bound, earlier)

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
        return {ort_options.QNN: dict(self._graphs.settings.honoured_provider_options), ort_options.CPU: {}}

    def set_providers(
        self,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Start again with these providers' options, which may compile the model again. Bindings stay valid."""
        ort_options.refuse_unknown_providers(providers, provider_options)
        keywords = {"enable_fallback": self._graphs.settings.survives_failure}
        self._start(ort_options.settings_from(self._sess_options, providers, provider_options, keywords))

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Set the performance mode that "ep.dynamic.qnn_htp_performance_mode" names. Other keys get a warning."""
        others = dict(options)
        if (mode := others.get(_DYNAMIC_PERFORMANCE, "").lower()) in power.MODES:
            del others[_DYNAMIC_PERFORMANCE]
            self._graphs.set_performance(mode)
        self._warn_of_ignored([f"{key}={value}" for key, value in others.items()])

    def disable_fallback(self) -> None:
        """Raise the error when QNN fails to compile the model for new shapes, instead of running it on the CPU."""
        self._graphs.settings.survives_failure = False

    def enable_fallback(self) -> None:
        """Undo `disable_fallback`."""
        self._graphs.settings.survives_failure = True

    def get_provider_graph_assignment_info(self) -> list[Any]:
        """Describe the first entry of `parts` as onnxruntime would, or return an empty list if there is none yet.

        Each item has an `ep_name`, and its `get_nodes()` have a `name`, an `op_type` and a `domain`.
        """
        return assigned_subgraphs(next(iter(self.parts.values()), ()), self._model.source)

    def get_input_memory_infos(self) -> list[Any]:
        """Return an `onnxruntime.OrtMemoryInfo` for each input. It names the CPU, whose memory the NPU shares."""
        return cpu_memory_infos(len(self._interface.inputs))

    def get_output_memory_infos(self) -> list[Any]:
        """Return the same for each output."""
        return cpu_memory_infos(len(self._interface.outputs))

    def get_input_epdevices(self) -> list[None]:
        """Return None for each input, since none has to be placed on a device."""
        return [None] * len(self._interface.inputs)

    def get_session_options(self) -> Any:
        """Return the `onnxruntime.SessionOptions` that were given, or the default ones."""
        import onnxruntime

        return self._sess_options or onnxruntime.SessionOptions()

    def get_profiling_start_time_ns(self) -> int:
        """Return when the trace began, as `time.time_ns` counts, or 0 without `enable_profiling`."""
        return self._profiling_start_ns

    def end_profiling(self) -> str:
        """Write the trace that `enable_profiling` asked for, and return its file's name, or '' if there is none."""
        profile, self._profile, self._graphs.tracer = self._profile, None, None
        if profile is None:
            return ""
        path = f"{self._graphs.settings.profile_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        profile.save(path, "trace")
        return path
