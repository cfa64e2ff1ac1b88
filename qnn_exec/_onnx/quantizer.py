"""Quantizes a float model with onnxruntime's quantizer, in the forms that QNN takes. Runs in the compiler's worker."""

import json
import logging
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir

from .._qnn import socs
from .._storage.blob import Blob
from . import files
from .converter import CHOSEN, Source, prepare
from .editor import array_of
from .evaluator import reason_in
from .files import OnnxFile
from .graphs import dtype_of, inputs_of, name_of

_CPU_NODES = "qnn_exec_cpu_nodes"
_FIRST_WITH_CHANNELS = 13  # the opset
_FIRST_WITH_16_BIT_PRODUCTS = 73  # the HTP

Overrides = dict[str, list[dict[str, Any]]]


class _Reader:
    """Hands the calibrator one sample at a time, so that it keeps only each tensor's range."""

    def __init__(self, feeds: Iterator[Mapping[str, Any]], count: int) -> None:
        self._feeds, self._count, self._left = feeds, count, 0

    def __len__(self) -> int:
        return self._count

    def set_range(self, start_index: int, end_index: int) -> None:
        self._left = end_index - start_index

    def get_next(self) -> Mapping[str, Any] | None:
        self._left -= 1
        return next(self._feeds) if self._left >= 0 else None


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


def quantize(path: Path, source: Source, soc: int, feeds: Iterator[Mapping[str, Any]], count: int) -> Path:
    """Apply the rules to the model at `path`, and calibrate it on so many feeds. Return the quantized model's file."""
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

    editor = prepare(path, source.label, source.options)
    for node in (node for node in editor.graph if node.op_type in ("Relu", "Clip")):
        # The quantizer takes these only as the end of a quantized node.
        if (before := inputs_of(node)[0].producer()) and before.name in editor.cpu_reasons:
            editor.cpu_reasons[name_of(node)] = editor.cpu_reasons[name_of(before)]
    plain, quantized = (path.with_name(f"qnn-exec-{kind}.onnx") for kind in ("float", "quantized"))
    files.write_with_external_data(editor.model, plain)
    if editor.graph.opset_imports[""] < _FIRST_WITH_CHANNELS:
        old = onnx.load(plain, load_external_data=False)
        onnx.save(onnx.version_converter.convert_version(old, _FIRST_WITH_CHANNELS), plain)
    is_wide, types = source.options.quantize == "w8a16", quantization.QuantType
    logging.getLogger().setLevel(logging.ERROR)  # It advises on steps that the rules have taken.
    try:
        # The job's folder is removed even if the worker is killed.
        with mock.patch.object(tempfile, "tempdir", str(path.parent)):
            config = get_qnn_qdq_config(
                plain,
                _Reader(feeds, count),
                activation_type=types.QUInt16 if is_wide else types.QUInt8,
                weight_type=types.QInt8,
                per_channel=True,
                init_overrides=_overrides(editor.graph, is_wide, soc),
                add_qtype_converts=False,
                stride=1,
                nodes_to_exclude=list(editor.cpu_reasons),
            )
            # Or a Transpose of an input, and a Where between two constants, would stay in floats.
            config.extra_options["ForceQuantizeNoInputCheck"] = True
            quantization.quantize(plain, quantized, config)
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
