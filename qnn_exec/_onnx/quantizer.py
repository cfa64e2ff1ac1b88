"""Quantizes a float model with onnxruntime's quantizer, in the forms that QNN takes. Runs in the compiler's worker."""

import json
import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from .._qnn import socs
from .._storage.blob import Blob
from . import files
from .converter import CHOSEN, Source, prepare
from .editor import Editor, array_of
from .evaluator import reason_in
from .files import OnnxFile
from .graphs import dtype_of, inputs_of, name_of
from .rules.rule import Rule, Site

_CPU_NODES = "qnn_exec_cpu_nodes"
_SET_ASIDE = "qnn_exec"  # a domain
_FIRST_WITH_CHANNELS = 13  # the opset
_FIRST_WITH_16_BIT_PRODUCTS = 73  # the HTP
# Unseen inputs go past the samples' range, and clipped logits tie. With this factor, a mask's 1 is still a whole step.
_HEADROOM = 1.5
# These need no headroom. A Clip must have none, since its range takes its place.
_BOUNDED = {"Clip", "HardSigmoid", "Sigmoid", "Softmax", "Tanh"}
_PASSING_ON = {
    "ArgMax", "ArgMin", "AveragePool", "Flatten", "Gather", "Identity", "LogSoftmax", "MaxPool", "Relu", "Reshape",
    "Resize", "Sigmoid", "Slice", "Softmax", "Split", "Squeeze", "TopK", "Transpose", "Unsqueeze",
}  # fmt: skip

Overrides = dict[str, list[dict[str, Any]]]


class _Reader:
    """Hands the calibrator one sample."""

    def __init__(self, feed: Mapping[str, Any]) -> None:
        self._left = [feed]

    def get_next(self) -> Mapping[str, Any] | None:
        return self._left.pop() if self._left else None


def _overrides(graph: ir.Graph, is_wide: bool, soc: int) -> Overrides:
    """Return the tensors that need other settings than the quantizer's own for QNN."""
    from onnxruntime.quantization import QuantType

    overrides: Overrides = {}
    narrows_products = is_wide and (found := socs.find(soc)) and found.htp < _FIRST_WITH_16_BIT_PRODUCTS
    for node in graph:
        operands = inputs_of(node)
        if node.op_type not in ("MatMul", "LayerNormalization") or dtype_of(operands[0]) != np.float32:
            continue
        second, weight = operands[1], array_of(operands[1])
        if node.op_type == "LayerNormalization":
            if weight is not None:
                overrides[name_of(second)] = [{"quant_type": QuantType.QUInt8, "symmetric": False}]
        elif weight is not None:
            if weight.ndim == 2 and all(use == (use.node, 1) and use.node.op_type == "MatMul" for use in second.uses()):
                overrides[name_of(second)] = [{"quant_type": QuantType.QInt8, "symmetric": True, "axis": 1}]
        elif narrows_products:
            narrow = {"quant_type": QuantType.QUInt8, "recv_nodes": set()}
            (entry,) = overrides.setdefault(name_of(second), [{"quant_type": QuantType.QUInt16, "convert": narrow}])
            entry["convert"]["recv_nodes"].add(node.name)
    return overrides


def _with_newer_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model at the first opset that has a scale for each channel."""
    # ONNX refuses an op of its own domain that only onnxruntime knows, but passes over other domains.
    model.opset_import.add(domain=_SET_ASIDE, version=1)
    for node in (node for node in model.graph.node if not node.domain and not onnx.defs.has(node.op_type)):
        node.domain = _SET_ASIDE
    model = onnx.version_converter.convert_version(model, _FIRST_WITH_CHANNELS)
    model.opset_import.remove(onnx.helper.make_opsetid(_SET_ASIDE, 1))
    for node in (node for node in model.graph.node if node.domain == _SET_ASIDE):
        node.domain = ""
    return model


def _with_whole_gelus(path: Path, on_cpu: Collection[str]) -> Path:
    """Fuse each spelled-out GELU. QNN has no Erf, and its converter misses the pattern among quantizing nodes."""
    from onnxruntime.quantization.fusions import FusionGelu
    from onnxruntime.quantization.onnx_model import ONNXModel

    model = ONNXModel(onnx.load(path))
    hidden = [(node, node.op_type) for node in model.nodes() if node.name in on_cpu]
    for node, _ in hidden:
        node.op_type = ""
    FusionGelu(model).apply()
    for node, op in hidden:
        node.op_type = op
    model.save_model_to_file(fused := path.with_name("qnn-exec-fused.onnx"), use_external_data_format=True)
    return fused


def _is_more_than_a_range(clip: Site) -> bool:
    """Whether a Clip does what saturating cannot: the integers' range is fixed, and it always includes zero."""
    bounds = ((clip.array(position), sign) for position, sign in ((1, 1), (2, -1)) if clip.has(position))
    return clip.dtype().kind == "f" and any(bound is None or sign * bound.item() > 0 for bound, sign in bounds)


def _by_max_and_min(clip: Site) -> ir.Value:
    raised = clip.step("Max", clip.input(), clip.input(1)) if clip.has(1) else clip.input()
    return clip.step("Min", raised, clip.input(2)) if clip.has(2) else raised


def _spell_out_clips(editor: Editor) -> None:
    rule = Rule("Clip", "Clip", "the quantizer drops it", _is_more_than_a_range, _by_max_and_min)
    for node in editor.graph:
        if rule.is_for(node) and node.name not in editor.cpu_reasons and rule.applies(site := Site(editor, node)):
            site.rewrite(rule)


def _calibrate(model: Path, config: Any, feeds: Iterable[Mapping[str, Any]]) -> Any:
    """Return each tensor's least and greatest value on the feeds."""
    from onnxruntime.quantization import create_calibrator

    augmented, is_external = model.with_name("qnn-exec-calibrating.onnx"), config.use_external_data_format
    calibrator = create_calibrator(model, config.op_types_to_quantize, augmented, use_external_data_format=is_external)
    for feed in feeds:  # It would keep each sample's results until its reader ends.
        calibrator.collect_data(_Reader(feed))
    return calibrator.compute_data()


def _behind_the_outputs(graph: ir.Graph) -> set[str]:
    """Return the outputs, and the tensors that they take their range or their order from."""
    names = set[str]()
    for value in graph.outputs:
        names.add(name_of(value))
        while (node := value.producer()) and node.op_type in _PASSING_ON:
            names.add(name_of(value := inputs_of(node)[0]))
    return names


def _add_headroom(ranges: Any, graph: ir.Graph, config: Any, is_wide: bool) -> None:
    """Widen the ranges that can spare the precision: all those of 16 bits, and of 8 bits the outputs'."""
    from onnxruntime.quantization.calibrate import TensorData

    overrides: Overrides = config.extra_options["TensorQuantOverrides"]
    bounded = {name_of(node.outputs[0]) for node in graph if node.op_type in _BOUNDED}
    for name in (set(ranges) if is_wide else _behind_the_outputs(graph).intersection(ranges)) - bounded:
        low, high = ranges[name].range_value
        if narrow := overrides.get(name, [{}])[0].get("convert"):
            narrow.update(rmin=low, rmax=high)
        if np.max(np.abs([low, high])) < np.finfo(low.dtype).max / _HEADROOM:
            ranges[name] = TensorData(lowest=low * _HEADROOM, highest=high * _HEADROOM)


def _quantize(model: Path, config: Any, ranges: Any, result: Path) -> None:
    """Quantize by these ranges. `quantize_static` would change the opset too, which fails on the rules' norms."""
    from onnxruntime.quantization import QDQQuantizer
    from onnxruntime.quantization.quant_utils import load_model_with_shape_infer

    quantizer = QDQQuantizer(
        load_model_with_shape_infer(model),
        per_channel=config.per_channel,
        reduce_range=config.reduce_range,
        weight_qType=config.weight_type,
        activation_qType=config.activation_type,
        tensors_range=ranges,
        nodes_to_quantize=config.nodes_to_quantize,
        nodes_to_exclude=config.nodes_to_exclude,
        op_types_to_quantize=config.op_types_to_quantize,
        extra_options=config.extra_options,
    )
    quantizer.quantize_model()
    quantizer.model.save_model_to_file(result, config.use_external_data_format)


def _computed(editor: Editor, value: ir.Value) -> NDArray[Any] | None:
    """Return the data of a weight, or of what a chain of nodes with one result each makes of a weight."""
    if not (node := value.producer()):
        return array_of(value)
    data = _computed(editor, inputs_of(node)[0]) if len(node.outputs) == 1 and inputs_of(node) else None
    results = None if data is None else editor.evaluator.run_on(node, [data])
    return results[0] if results else None


def _resize_weights_ahead(editor: Editor) -> None:
    """Compute each Resize of weights, such as a ViT's positions. Once quantized, it would have to run on the NPU."""
    for value in [node.outputs[0] for node in editor.graph if node.op_type == "Resize" and editor.is_constant(node)]:
        if (array := _computed(editor, value)) is not None:
            weight = editor.add_constant(name_of(value), array)
            for reader, position in value.uses():
                reader.replace_input_with(position, weight)
    editor.prune()


def quantize(path: Path, source: Source, soc: int, feeds: Iterable[Mapping[str, Any]]) -> Path:
    """Apply the rules to the model at `path`, and calibrate it on the feeds. Return the quantized model's file."""
    from onnxruntime.quantization import QuantType
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

    editor = prepare(path, source.label, source.options)
    _resize_weights_ahead(editor)
    _spell_out_clips(editor)
    for node in (node for node in editor.graph if node.op_type in ("Relu", "Clip")):
        # The quantizer takes these only as the end of a quantized node.
        if (before := inputs_of(node)[0].producer()) and before.name in editor.cpu_reasons:
            editor.cpu_reasons[name_of(node)] = editor.cpu_reasons[name_of(before)]
    plain, quantized = (path.with_name(f"qnn-exec-{kind}.onnx") for kind in ("float", "quantized"))
    files.write_with_external_data(editor.model, plain)
    if editor.graph.opset_imports[""] < _FIRST_WITH_CHANNELS:
        onnx.save(_with_newer_opset(onnx.load(plain, load_external_data=False)), plain)
    if any(node.op_type == "Erf" for node in editor.graph):
        plain = _with_whole_gelus(plain, editor.cpu_reasons)
    is_wide = source.options.quantize == "w8a16"
    logging.getLogger().setLevel(logging.ERROR)  # It advises on steps that the rules have taken.
    try:
        config = get_qnn_qdq_config(
            plain,
            calibration_data_reader=None,
            activation_type=QuantType.QUInt16 if is_wide else QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            per_channel=True,
            init_overrides=_overrides(editor.graph, is_wide, soc),
            add_qtype_converts=False,
            nodes_to_exclude=list(editor.cpu_reasons),
        )
        # Or a Transpose of an input, and a Where between two constants, would stay in floats.
        config.extra_options["ForceQuantizeNoInputCheck"] = True
        ranges = _calibrate(plain, config, feeds)
        _add_headroom(ranges, editor.graph, config, is_wide)
        _quantize(plain, config, ranges, quantized)
    except Exception as error:  # onnxruntime's own exceptions have no common base.
        raise ValueError(f"onnxruntime cannot quantize {source.label} on its samples: {reason_in(error)}") from error
    model = files.read(Blob.open(quantized, source.label)).model
    kept = {node.name for node in model.graph}
    chosen = [name for name, reason in editor.cpu_reasons.items() if reason == CHOSEN and name in kept]
    model.metadata_props[_CPU_NODES] = json.dumps(chosen)
    files.write(files.to_pieces(model), result := path.with_name("qnn-exec-result.onnx"))
    return result


def cpu_nodes_of(quantized: OnnxFile) -> list[str]:
    """Return the names that the nodes of `cpu_nodes` have in the quantized model."""
    return list(json.loads(quantized.model.metadata_props[_CPU_NODES]))
