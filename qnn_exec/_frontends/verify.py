"""Compares a model's outputs on the backend with those of a reference."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from .._compiler import scratch
from .._compiler.request import Request
from .._entry import onnx_request, open_source
from .._log import warn_user
from .._model.onnx_model import Example
from .._model.program import Program
from .._run.context import Context, open_context
from .._storage.atomic import PathLike
from .._storage.blob import Blob
from .._storage.kinds import Kind, kind_of, starts_like_a_binary
from .._verify import report, samples
from .._verify.report import VerifyReport
from . import references


def is_loadable(source: Any) -> bool:
    """Whether `load` opens this. All else is taken for an ONNX model, whose reader says what is wrong with it."""
    if not isinstance(source, Blob):
        return isinstance(source, Context | Program)
    if (kind := kind_of(source)) is not Kind.ONNX:
        return kind is not Kind.FOREIGN and (kind is not Kind.BINARY or starts_like_a_binary(source))
    from .._onnx import files

    return files.read(source).is_compiled


@dataclasses.dataclass(frozen=True)
class _Verification:
    request: Request
    reference: Any
    inputs: Any
    tolerance: float | None
    seed: int

    def of_context(self, context: Context, label: str, is_quantized: bool = False) -> VerifyReport:
        """Compare a loaded model with the reference."""
        graph = context.graph()
        is_quantized |= any(spec.quantization for spec in (*graph.inputs.values(), *graph.outputs.values()))
        expected = references.expect(self.reference, graph, self.inputs, self.seed)
        outputs = references.compare(graph, expected, report.tolerance_for(is_quantized, self.tolerance))
        return dataclasses.replace(
            _report_on(context, label), outputs=outputs, made_up=expected.made_up, reference=expected.name
        )

    def of_onnx(self, source: Any, given: Mapping[str, Any]) -> VerifyReport:
        """Compile an ONNX model for these inputs, and compare it with the reference or else with itself on the CPU."""
        from .._compiler.onnx_models import OnnxGraph, compile_graphs
        from .._onnx import files
        from .._verify.diagnosis import Checker

        request = self.request
        model = OnnxGraph.of(files.read_source(source), request.options, [given])
        compiled = compile_graphs([model], None, [model.name], request)
        for warning in compiled.warnings:
            warn_user(warning)
        checker = Checker(compiled, model, request, self.tolerance)
        with open_context(request.backend, compiled.model, request.init) as context:
            absent = {name: spec for name, spec in context.graph().inputs.items() if name not in given}
            feed = samples.seeded(absent, checker.graph.table_size, self.seed)
            if self.reference is None:
                result = dataclasses.replace(_report_on(context, model.file.label), made_up=tuple(absent))
            elif result := self.of_context(context, model.file.label, bool(checker.graph.quantized)):
                return result
        whole = given if isinstance(given, Example) else {**feed, **given}
        fed = samples.as_fed(whole, model.file, compiled.files[model.name], model.options)
        (outputs,) = checker.run([fed])
        if self.reference is None:
            result = dataclasses.replace(result, outputs=outputs)
        if wrong := next((name for name, output in outputs.items() if not output.ok), None):
            cause = checker.diagnose(fed, wrong)
            node, op = (cause.blamed.name, cause.blamed.op) if cause.blamed else (None, None)
            return dataclasses.replace(result, node=node, op=op, hint=f"{cause.text[0].upper()}{cause.text[1:]}.")
        hint = f"It agrees with its own ONNX graph on {report.CPU_PROVIDER}, so the NPU is not the cause."
        return result if result.ok else dataclasses.replace(result, hint=hint)

    def of_module(self, module: Any) -> VerifyReport:
        from . import torch_export

        against = dataclasses.replace(self, reference=module) if self.reference is None else self
        feed = torch_export.feed_of(module, self.inputs)
        if not references.is_module(against.reference):
            against = dataclasses.replace(against, inputs=feed)
        with scratch.folder() as folder:
            torch_export.export(module, self.inputs, path := folder / "module.onnx")
            return against.of_onnx(Blob.open(path, type(module).__name__), Example(feed))


def _report_on(context: Context, label: str) -> VerifyReport:
    on_cpu = tuple(name for part in context.graph().parts if part.device == "cpu" for name in part.nodes)
    return VerifyReport(label, context.backend + (f" for {context.soc}" if context.soc else ""), {}, on_cpu)


def verify(
    source: Any,
    inputs: Any = None,
    soc: str | int | None = None,
    shapes: Mapping[str, Any] | None = None,
    backend: PathLike = "htp",
    *,
    reference: Any = None,
    tolerance: float | None = None,
    seed: int = 0,
    **options: Any,
) -> VerifyReport:
    """Compare a model's outputs on the backend with those of a reference.

    An ONNX model is its own reference, on onnxruntime's CPU provider, and so is a torch module, in torch. If such a
    model disagrees, it is compiled again in pieces to find the node to blame.

    Args:
        source: An ONNX model as a path, bytes or a `ModelProto`, a torch module, a `Context`, or any file that `load`
            opens.
        inputs: Arrays by input name. They fix dynamic shapes, and those left out are made up from `seed`. Where a
            torch module is the reference, they are its example inputs as for `compile_torch`.
        soc: As for `compile`.
        shapes: As for `compile_onnx`.
        backend: As for `load`.
        reference: The ONNX model or torch module that `source` should agree with. A compiled model needs one, and a
            quantized model may be given its float source. Inputs and outputs pair by name, or else by position.
        tolerance: The error allowed, as a share of a row's largest value. By default 0.03, or 0.1 if quantized.
        seed: For the inputs that are made up.
        **options: The other options of `compile_onnx`. Here `cpu_fallback` is on by default, and the report lists
            the nodes that fell back.
    """
    takes_examples = references.is_module(source) or references.is_module(reference)
    if not takes_examples and not isinstance(inputs, Mapping | None):
        raise TypeError(f"inputs maps names to arrays, and is not a {type(inputs).__name__}")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be 0 or more, not {tolerance!r}")
    if options.get("quantized_io") and reference is None:
        raise ValueError("verify compares the model's own inputs and outputs: leave out quantized_io")
    if "samples" in options or options.get("quantize"):
        raise TypeError("verify takes one sample, as inputs. Compile with samples first, and give it the Context")
    request = onnx_request(soc, backend, shapes=shapes, **{"cpu_fallback": True, **options})
    verification = _Verification(request, reference, inputs, tolerance, seed)

    if references.is_module(source):
        return verification.of_module(source)
    if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        source = Blob.of(source)
    if not is_loadable(source):
        return verification.of_onnx(source, inputs if isinstance(inputs, Mapping) else {})
    label = source.label if isinstance(source, Blob) else "the given model"
    if reference is None:
        raise ValueError(f"{label} is compiled already: give the model that it came from as reference= (--reference)")
    if isinstance(source, Context):
        return verification.of_context(source, label)
    with open_context(request.backend, open_source(source, request), request.init) as context:
        return verification.of_context(context, label)
