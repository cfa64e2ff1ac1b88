"""Drives onnxruntime-qnn's converter, and finds the node to blame when it fails."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import onnx.parser
import onnxruntime
import onnxruntime_qnn

from ..._model import onnx_storage
from ..._model.onnx_nodes import QUANTIZING
from ..._model.onnx_storage import OnnxFile
from ..._qnn import socs
from ..._qnn.errors import QnnError
from ..._storage.blob import Blob
from ..options import CompileOptions
from . import assemble, edges
from .graph import reason_in
from .job import OnnxJob
from .prepare import Prepared, prepare
from .site import Site
from .split import Split, with_their_quantization

_PROVIDER = "QNNExecutionProvider"
_CALL = "onnxruntime-qnn"
_MOST_SEARCHES = 64
# It would put padding back into the pools that QNN gets wrong.
_UNDOING_REWRITES = ["Pad_Fusion"]
# Every SoC takes this, so if it fails too, no node is to blame.
_HARMLESS = """<ir_version: 8, opset_import: ["": 13]> harmless (uint8[1,8] x) => (uint8[1,8] y) <float s = {1}> {
    a = DequantizeLinear(x, s)  b = Add(a, a)  y = QuantizeLinear(b, s) }"""

# Several converters may write to one folder.
_session_numbers = itertools.count(1)

# Gives the backend's library for one session, and sees how that session ends.
Library = Callable[[], AbstractContextManager[str]]


class _Failure(Exception):
    """What onnxruntime raised. Its own exceptions have no common base."""


@functools.cache
def _devices() -> list[Any]:
    onnxruntime.register_execution_provider_library(_PROVIDER, onnxruntime_qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == _PROVIDER][:1]


class Converter:
    """For one model. It remembers the nodes that made it fail, so converting again takes one session."""

    def __init__(self, job: OnnxJob, backend: str, options: CompileOptions, report: Callable[[str], None]) -> None:
        self._job, self._backend, self._options, self._report = job, backend, options, report
        self._session_number = 0
        self.session: Any = None  # Kept, because starting QNN again takes longer than a small model does.

        report(f"preparing {job.label}")
        source = onnx.ModelProto.FromString(job.path.read_bytes())
        for name in job.dump:
            source.graph.output.add(name=name)
        try:
            self.prepared: Prepared = prepare(source, job.shapes, job.path.parent)
        except (ValueError, onnx.checker.ValidationError) as error:
            raise ValueError(f"{job.label} is not a valid ONNX model: {error}") from None
        self._edges = edges.float_edges(self.prepared.graph)
        if job.quantized_io:
            edges.use_stored_types(self.prepared, list(self._edges))

    def _settings(self, library: str) -> dict[str, str]:
        options = self._options
        # Left to itself, the converter gives a graph's first and last quantization steps to the CPU.
        settings = {"backend_path": library, "soc_model": str(options.soc), "offload_graph_io_quantization": "0"}
        # Our own context would see to these, but trial sessions do not use it.
        if options.vtcm_mb is not None:
            settings["vtcm_mb"] = str(options.vtcm_mb)
        if options.optimization is not None:
            settings["htp_graph_finalization_optimization_mode"] = str(options.optimization)
        return settings

    def _run(self, model: Any, library: str) -> OnnxFile | None:
        """What the converter wrote, which is nothing if it took no node."""
        self._session_number = next(_session_numbers)
        folder = self._job.path.parent
        output = folder / self.prepared.graph.new_name(f"{self._job.path.stem}-converted-{self._session_number}.onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        for key, value in (
            ("ep.context_enable", "1"),
            ("ep.context_embed_mode", "0"),
            ("ep.context_file_path", str(output)),
            ("ep.context_model_external_initializers_file_name", f"{output.stem}.data"),
            ("session.model_external_initializers_file_folder_path", str(folder)),
        ):
            options.add_session_config_entry(key, value)
        try:
            options.add_provider_for_devices(_devices(), self._settings(library))
            self.session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, enable_fallback=False, disabled_optimizers=_UNDOING_REWRITES
            )
        except Exception as error:
            raise _Failure(reason_in(error)) from None
        return onnx_storage.read(Blob.open(output)) if output.exists() else None

    def _split(self, held: Collection[str] = ()) -> Split:
        graph = self.prepared.graph
        return Split(graph, with_their_quantization(graph, {*self.prepared.held_back, *held}))

    def _fails(self, model: Any) -> bool:
        try:
            self._run(model, self._backend)
        except _Failure:
            return True
        finally:
            for path in self._job.path.parent.glob(f"{self._job.path.stem}-converted-{self._session_number}[._]*"):
                path.unlink()
        return False

    def _culprits(self) -> list[Any]:
        """Halves the nodes until one fails alone, or two halves fail only together. All of it costs two compiles."""
        graph, offered = self.prepared.graph, self._split().offered
        variable = [node for node in offered if not graph.is_constant(node)]
        everyone = [node for node in variable if node.op_type not in QUANTIZING] or variable or offered

        def fail(nodes: Sequence[Any]) -> bool:
            return self._fails(self._split({node.name for node in everyone} - {node.name for node in nodes}).model)

        suspects = everyone
        while len(suspects) > 1:
            self._report(f"looking among {len(suspects)} nodes of {self._job.label} for one that QNN fails on")
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            if (guilty := next((half for half in halves if fail(half)), None)) is None:
                return [halves[1][0]]
            suspects = guilty
        return [node for node in everyone if graph.are_alike(node, suspects[0])]

    def _attempt(self, library: Library) -> tuple[Split, OnnxFile | None]:
        """Converts all that can be converted."""
        for search in range(_MOST_SEARCHES):
            split = self._split()
            if all(map(self.prepared.graph.is_constant, split.offered)):
                return split, None
            self._report(f"converting {self._job.label}")
            try:
                with library() as path:
                    return split, self._run(split.model, path)
            except _Failure as failure:
                reason = str(failure)
            if not search and self._fails(onnx.parser.parse_model(_HARMLESS)):
                break
            self.prepared.held_back.update((node.name, f"the converter fails: {reason}") for node in self._culprits())
            if not self._job.cpu_fallback:
                raise self._refusal(
                    [node for node in self.prepared.graph.nodes if node.name in self.prepared.held_back]
                )
        raise QnnError(f"onnxruntime-qnn cannot convert {self._job.label}: {reason}", _CALL)

    def _computes_floats(self, node: Any) -> bool:
        site = Site(self.prepared.graph, node)
        return (
            node.op_type not in QUANTIZING
            and site.output in self.prepared.graph.types
            and site.output_dtype.kind == "f"
            and not site.is_quantized
        )

    def _refusal(self, nodes: Sequence[Any]) -> QnnError:
        prepared = self.prepared
        mentions: dict[str, str] = {}
        for node in [node for node in nodes if node.op_type not in QUANTIZING] or nodes:
            mention = prepared.origins[node.name].mention
            mentions[mention] = mentions.get(mention) or prepared.held_back.get(node.name, "")
        by_reason = {reason: [name for name in mentions if mentions[name] == reason] for reason in mentions.values()}
        listed = "; ".join(", ".join(names) + (reason and f", as {reason}") for reason, names in by_reason.items())
        advice = "Pass cpu_fallback=True (--cpu-fallback) to run them on the CPU, or replace them, or try another soc"
        soc = self._options.soc
        if socs.lacks_floats(soc) and any(map(self._computes_floats, nodes)):
            advice = f"{socs.quantized_model_advice(soc, is_onnx=True)}. With cpu_fallback=True they run on the CPU"
        count = f"{len(mentions)} node{'s' * (len(mentions) != 1)}"
        return QnnError(f"QNN does not support {count} of {self._job.label}: {listed.rstrip('.')}. {advice}", _CALL)

    def convert(self, library: Library | None = None) -> OnnxFile:
        """An EPContext model with the source's own interface. With no NPU part, it has no EPContext node."""
        split, converted = self._attempt(library or (lambda: contextlib.nullcontext(self._backend)))
        result, notes, on_cpu = assemble.assemble(self.prepared, split, converted, self._job.label)
        # An output that is only a copy of another tensor has nothing to compute.
        if (refused := [node for node in on_cpu if node.op_type != "Identity"]) and not self._job.cpu_fallback:
            raise self._refusal(refused)
        if self._job.quantized_io:
            notes.quantization = self._edges
        else:
            notes.float_edges = list(self._edges)
        notes.add_to(result.model)
        return result
