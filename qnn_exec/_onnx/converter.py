"""Drives onnxruntime-qnn's converter, and finds the node to blame when it fails. Runs in the compiler's worker."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

import onnx
import onnx_ir as ir

from .._model.options import CompileOptions
from .._qnn import backends, libraries, socs
from .._qnn.errors import QnnError
from .._storage.blob import Blob
from . import edges, files, interface, partition, quantized_io, serde
from .editor import Editor
from .evaluator import reason_in
from .graphs import EP_CONTEXT, QUANTIZING, name_of
from .metadata import Metadata
from .partition import Partition
from .protobuf import Pieces
from .rules import apply_rules
from .rules.rounding import round_for_the_cpu
from .rules.rule import Site
from .simplify import simplify
from .work import CpuWork, Work

_PROVIDER = "QNNExecutionProvider"
_CALL = "onnxruntime-qnn"
_MOST_SEARCHES = 64
CHOSEN, _CRASHES = "cpu_nodes names it", "QNN's compiler crashes on it"
_SMALL = "its part is too small to pay for a call to the NPU"
# The first would put padding back into the pools that QNN gets wrong. The second is wrong for a product with a vector.
# The third would merge the two steps in which a rule changes a scale.
_UNDOING_RULES = ["Pad_Fusion", "MatmulTransposeFusion", "DoubleQDQPairsRemover"]
# Every SoC takes this, so if it fails too, no node is to blame.
_HARMLESS = """<ir_version: 8, opset_import: ["": 13]> harmless (uint8[1,8] x) => (uint8[1,8] y) <float s = {1}> {
    a = DequantizeLinear(x, s)  b = Add(a, a)  y = QuantizeLinear(b, s) }"""

# Several converters may write to one folder.
_session_numbers = itertools.count(1)
# The backends and SoCs for which the converter is known to start.
_working: set[tuple[str, int]] = set()

# Gives the backend's library for one session, and sees how that session ends.
Library = Callable[[], AbstractContextManager[str]]


@dataclasses.dataclass(frozen=True)
class Source:
    """A model to convert: its file's name, what messages call it, its options, and the nodes that crashed QNN."""

    file: str
    label: str
    options: CompileOptions
    crashing: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Converted:
    """An EPContext model with the source's interface and no binary. With no NPU part it has no such node."""

    model: Pieces
    cpu_work: CpuWork


class CutAnew(Exception):
    """Nodes have left the NPU after their graphs were composed, so the model is to be converted again."""


class _Failure(Exception):
    """What onnxruntime raised. Its own exceptions have no common base."""


@functools.cache
def _devices() -> list[object]:
    import onnxruntime
    import onnxruntime_qnn

    onnxruntime.register_execution_provider_library(_PROVIDER, onnxruntime_qnn.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == _PROVIDER][:1]


def _releases() -> str:
    import onnxruntime
    import onnxruntime_qnn

    return f"onnxruntime-qnn {onnxruntime_qnn.__version__} on onnxruntime {onnxruntime.__version__}"


@contextlib.contextmanager
def _errors_into(file: IO[bytes]) -> Iterator[None]:
    """Send this process's standard error to a file. onnxruntime's log has no other way out."""
    saved = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


@contextlib.contextmanager
def _blaming(label: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, onnx.checker.ValidationError) as error:
        raise ValueError(f"{label} is not a valid ONNX model: {error}") from error


def prepare(
    path: Path, label: str, options: CompileOptions, crashing: Collection[str] = (), has_floats: bool = True
) -> Editor:
    """Read a model, simplify it and apply the rules. Its weights stay in their files, beside or in `path`.

    The nodes named in `crashing`, and those like them, are kept from the NPU.
    """
    file = files.read(Blob.open(path, label), own_name=path.name)
    model, shapes = file.model, interface.fixed_shapes(file, options.shapes or {})
    dumped = set() if isinstance(options.dump, bool) else set(options.dump)
    model.graph.outputs.extend(value for node in model.graph for value in node.outputs if value.name in dumped)
    with _blaming(label):
        editor = simplify(model, shapes, path.parent)
        editor.cpu_reasons |= dict.fromkeys(map(name_of, editor.nodes_called(set(options.cpu_nodes))), CHOSEN)
        for crashed in editor.nodes_called(crashing):
            alike = (node for node in editor.graph if editor.evaluator.are_alike(node, crashed))
            editor.cpu_reasons |= dict.fromkeys(map(name_of, alike), _CRASHES)
    editor.options, editor.has_floats = options, has_floats
    edges.change_edges(editor, options)
    with _blaming(label):
        apply_rules(editor)
    return editor


class Converter:
    """Converts one model. It remembers the nodes that made it fail, so converting again takes one session."""

    def __init__(self, path: Path, source: Source, backend: str, soc: int, report: Callable[[str], None]) -> None:
        label, options = source.label, source.options
        self._path, self._label, self._backend, self._soc = path, label, backend, soc
        self._options, self._report = options, report
        self._output = path
        self._session: object = None  # Kept, because starting QNN again takes longer than a small model does.

        report(f"preparing {label}")
        self._editor = prepare(path, label, options, source.crashing, not socs.lacks_floats(soc))
        self._chosen = {name for name, reason in self._editor.cpu_reasons.items() if reason == CHOSEN}
        self._float_edges = quantized_io.float_edges(self._editor)
        self._edge_options = edges.possible_options(self._editor, self._float_edges)
        if options.quantized_io:
            quantized_io.use_stored_types(self._editor, self._float_edges)

    def _settings(self, library: str) -> dict[str, str]:
        options = self._options
        # Left to itself, the converter gives a graph's first and last quantization steps to the CPU.
        settings = {"backend_path": library, "soc_model": str(self._soc), "offload_graph_io_quantization": "0"}
        # Our own context would see to these, but trial sessions do not use it.
        if vtcm_mb := options.vtcm_mb or socs.default_vtcm_mb(self._soc):
            settings["vtcm_mb"] = str(vtcm_mb)
        if options.optimization is not None:
            settings["htp_graph_finalization_optimization_mode"] = str(options.optimization)
        return settings

    def _run(self, model: ir.Model, library: str) -> ir.Model | None:
        """Return what the converter wrote, which is nothing if it took no node."""
        import onnxruntime

        self._output = output = self._path.with_name(f"{self._path.stem}-converted-{next(_session_numbers)}.onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        for key, value in (
            ("ep.context_enable", "1"),
            ("ep.context_embed_mode", "0"),
            ("ep.context_file_path", str(output)),
            ("ep.context_model_external_initializers_file_name", f"{output.stem}.data"),
            ("session.model_external_initializers_file_folder_path", str(output.parent)),
        ):
            options.add_session_config_entry(key, value)
        data = serde.serialize(model).SerializeToString()
        try:
            if not _devices():
                raise RuntimeError(f"{_releases()} finds no device. Run `qnn-exec doctor`")
            options.add_provider_for_devices(_devices(), self._settings(library))
            self._session = onnxruntime.InferenceSession(
                data, options, enable_fallback=False, disabled_optimizers=_UNDOING_RULES
            )
        except Exception as error:
            raise _Failure(reason_in(error)) from None
        return files.read(Blob.open(output)).model if output.exists() else None

    def _partition(self, held: Collection[str] = ()) -> Partition:
        editor = self._editor
        return Partition(editor, partition.with_their_quantization(editor.graph, {*editor.cpu_reasons, *held}))

    def _fails(self, model: ir.Model) -> bool:
        try:
            self._run(model, self._backend)
        except _Failure:
            return True
        finally:
            for path in self._output.parent.glob(f"{self._output.stem}[._]*"):
                path.unlink()
        return False

    def _culprits(self) -> list[ir.Node]:
        """Halve the nodes until one fails alone, or two halves fail only together. All of it costs two compiles."""
        offered = self._partition().offered
        variable = [node for node in offered if not self._editor.is_constant(node)]
        everyone = [node for node in variable if node.op_type not in QUANTIZING] or variable or offered

        def fail(nodes: Sequence[ir.Node]) -> bool:
            return self._fails(self._partition({*map(name_of, everyone)} - {*map(name_of, nodes)}).model)

        suspects = everyone
        while len(suspects) > 1:
            self._report(f"looking among {len(suspects)} nodes of {self._label} for one that QNN fails on")
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            if (guilty := next((half for half in halves if fail(half)), None)) is None:
                return [halves[1][0]]
            suspects = guilty
        return [node for node in everyone if self._editor.evaluator.are_alike(node, suspects[0])]

    def _check_that_it_starts(self) -> None:
        """Raise if the converter cannot start QNN. It only logs that, and then takes no node."""
        with tempfile.TemporaryFile(dir=self._path.parent) as log:
            with _errors_into(log), contextlib.suppress(_Failure):
                if self._run(ir.from_onnx_text(_HARMLESS), self._backend) is not None:
                    return
            log.seek(0)
            said = log.read().replace(b"\0", b"").decode(errors="replace")  # On Windows it writes UTF-16.
        # A backend that starts may still refuse that model, as one without quantized ops does.
        if cause := re.search(r"SetupBackend failed\W*([^\x1b\r\n]*)", said):
            advice = libraries.converter_mismatch(backends.get(self._backend).version) or "Run `qnn-exec doctor`"
            raise QnnError(f"{_releases()} cannot start {self._backend}: {cause[1].rstrip('. ')}. {advice}", _CALL)

    def _convert_all_that_can_be(self, library: Library) -> ir.Model:
        editor = self._editor
        for search in range(_MOST_SEARCHES):
            divided = self._partition()
            if all(map(editor.is_constant, divided.offered)):
                return divided.merge(None)
            self._report(f"converting {self._label}")
            try:
                with library() as path:
                    converted = self._run(divided.model, path)
                if converted is None and (self._backend, self._soc) not in _working:
                    self._check_that_it_starts()
                _working.add((self._backend, self._soc))
                return divided.merge(converted)
            except _Failure as failure:
                reason = str(failure)
            if not search and self._fails(ir.from_onnx_text(_HARMLESS)):
                break
            editor.cpu_reasons.update((name_of(node), f"the converter fails: {reason}") for node in self._culprits())
            if not self._options.cpu_fallback:
                raise self._refusal(
                    [node for node in editor.graph if node.name in editor.cpu_reasons.keys() - self._chosen]
                )
        raise QnnError(f"onnxruntime-qnn cannot convert {self._label}: {reason}", _CALL)

    def _computes_floats(self, node: ir.Node) -> bool:
        site = Site(self._editor, node)
        return node.op_type not in QUANTIZING and site.output_dtype.kind == "f" and not site.is_quantized

    def _refusal(self, nodes: Sequence[ir.Node]) -> QnnError:
        mentions: dict[str, str] = {}
        for node in [node for node in nodes if node.op_type not in QUANTIZING] or nodes:
            mention = self._editor.origin_of(node).mention
            mentions[mention] = mentions.get(mention) or self._editor.cpu_reasons.get(name_of(node), "")
        by_reason = {reason: [name for name in mentions if mentions[name] == reason] for reason in mentions.values()}
        listed = "; ".join(", ".join(names) + (reason and f", as {reason}") for reason, names in by_reason.items())
        advice = "Pass cpu_fallback=True (--cpu-fallback) to run them on the CPU, or replace them, or try another soc"
        if socs.lacks_floats(self._soc) and any(map(self._computes_floats, nodes)):
            advice = (
                f"{socs.quantized_model_advice(self._soc, is_onnx=True)}. With cpu_fallback=True they run on the CPU"
            )
        count = f"{len(mentions)} node{'s' * (len(mentions) != 1)}"
        return QnnError(f"QNN does not support {count} of {self._label}: {listed.rstrip('.')}. {advice}", _CALL)

    def _reason_for(self, node: ir.Node) -> str:
        """Say why a node is on the CPU. The converter gives no reason for those that it refuses."""
        if reason := self._editor.cpu_reasons.get(name_of(node)):
            return reason
        if socs.lacks_floats(self._soc) and self._computes_floats(node):
            return f"the {socs.name_of(self._soc)} computes no floats"
        return "QNN does not support it"

    def find_failing_nodes(self) -> None:
        """Convert on QNN's own library, to find the nodes that it fails on. They are left out from then on."""
        self._convert_all_that_can_be(lambda: contextlib.nullcontext(self._backend))

    def convert(self, library: Library, graph_name: Callable[[str], str]) -> Converted:
        """Compose the NPU's graphs in `library`. `graph_name` gives the binary's name for each of the converter's."""
        editor, work = self._editor, Work(self._editor)
        model = self._convert_all_that_can_be(library)
        shares = partition.trace_origins(editor, model.graph)
        if self._options.cpu_fallback and (
            small := {*map(name_of, work.in_small_parts(shares))} - {*editor.cpu_reasons}
        ):
            editor.cpu_reasons |= dict.fromkeys(small, _SMALL)
            raise CutAnew
        # A copy has nothing to compute, and the quantization around a node that the user moves may have to follow it.
        excused = ("Identity", *(QUANTIZING if self._chosen else ()))
        metadata, refused = Metadata(warnings=editor.warnings, edge_options=self._edge_options), []
        for node, share in shares.items():
            metadata.nodes[name_of(node)] = list(
                dict.fromkeys(label for each in share for label in editor.labels_of(each))
            )
            if node.op_type == EP_CONTEXT:
                name = graph_name(node.attributes["partition_name"].as_string())
                node.attributes.add(ir.AttrString("partition_name", name))
                files.set_binary(node, None)
            else:
                refused += [each for each in share if each.op_type not in excused and each.name not in self._chosen]
        if refused and not self._options.cpu_fallback:
            raise self._refusal(refused)
        if self._options.quantized_io:
            metadata.quantization = self._float_edges
        else:
            metadata.float_edges = list(self._float_edges)
        metadata.nodes |= {name: [] for name in round_for_the_cpu(editor, model.graph)}
        metadata.add_to(model)
        needed = [node for node in refused if editor.cpu_reasons.get(name_of(node)) != _SMALL]
        return Converted(files.to_pieces(model), work.on_cpu(needed, self._reason_for))
