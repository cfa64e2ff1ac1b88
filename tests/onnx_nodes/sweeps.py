"""Runs a few nodes on the NPU over many values, beside onnxruntime's CPU provider in float32."""

import re

import numpy as np
import onnx
from onnx_models import parsed, reference

import qnn_exec as qe

LARGEST = float(np.finfo(np.float16).max)
_HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
# Every finite value of half precision, in a shape that the emulator is quick on.
EVERY_HALF = np.where(np.isfinite(_HALVES), _HALVES, 0).reshape(1, 32, 32, 64)


def in_half(values):
    """Float32 values that half precision holds, so that no error comes from the inputs."""
    return np.asarray(values, np.float16).astype(np.float32)


def model_of(body, inputs, weights=None, opset=20):
    """Its outputs are the values whose names start with y."""
    outputs = ", ".join(re.findall(r"\b(y\w*) = ", body))
    model = parsed(f"g () => ({outputs}) {{ {body} }}", opset, **weights or {})
    for name, array in inputs.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
    return model


def on_npu(body, inputs, weights=None, opset=20, dtype=np.float32, **options):
    """The results, of a model whose floats are of `dtype`. It may not fall back to the CPU."""
    inputs, weights = (
        {
            name: array.astype(dtype) if np.asarray(array).dtype == np.float32 else array
            for name, array in arrays.items()
        }
        for arrays in (inputs, weights or {})
    )
    with qe.compile_onnx(model_of(body, inputs, weights, opset), backend="sim", cache=False, **options) as context:
        return {name: np.array(result) for name, result in context.graph().run(inputs).items()}


def on_both(body, inputs, weights=None, opset=20, dtype=np.float32):
    """For each output, the NPU's result and the CPU's."""
    wanted = reference(model_of(body, inputs, weights, opset), inputs)
    return {name: (found, wanted[name]) for name, found in on_npu(body, inputs, weights, opset, dtype).items()}


def errors(found, wanted, *operands, rtol=0.01, atol=2e-4):
    """A few of the results that are wrong, among those that half precision can hold, each with its operands."""
    assert found.shape == wanted.shape
    found, wanted = np.float64(found), np.float64(wanted)
    is_held = np.abs(wanted) * (1 + rtol) <= LARGEST
    assert is_held.any()
    with np.errstate(invalid="ignore"):
        is_wrong = is_held & ~(np.abs(found - wanted) <= atol + rtol * np.abs(wanted))
    columns = [np.broadcast_to(array, found.shape)[is_wrong] for array in (*operands, found, wanted)]
    rows = np.stack(columns, 1)
    return rows[:: max(1, len(rows) // 4)].tolist()


def worst_row(found, wanted):
    """The largest error of any row that half precision can hold, as a share of that row's largest value."""
    assert found.shape == wanted.shape
    found, wanted = (np.float64(array).reshape(len(array), -1) for array in (found, wanted))
    sizes = np.abs(wanted).max(1)
    is_held = sizes <= LARGEST
    return float((np.abs(found - wanted).max(1)[is_held] / np.maximum(sizes[is_held], 1e-4)).max())
