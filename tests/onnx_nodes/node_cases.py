"""ONNX's own node cases, and the verdict on one."""

import dataclasses
import functools
import re
import warnings

import numpy as np
import onnx
from onnx import numpy_helper

import qnn_exec as qe
from qnn_exec._model.specs import is_float
from qnn_exec._run.cpu_part import CpuSession

# Right without cpu_fallback; right with it, and refused by name without; right but for the limits of half precision.
ON_NPU, SPLIT, ON_CPU, FOLDED, BEYOND_HALF = "npu", "split", "cpu", "folded", "beyond half precision"
GOOD = (ON_NPU, SPLIT, ON_CPU, FOLDED, BEYOND_HALF)
# Half precision keeps three digits, and QNN's approximations of functions lose the last. Relative, and absolute.
TOLERANCE = 0.01
# Up to here, half precision has a step of 1/16 or less.
TAME = 100


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    model: bytes
    inputs: dict
    outputs: dict
    tolerance: float = TOLERANCE


def _value(given):
    if isinstance(given, onnx.TensorProto):
        return numpy_helper.to_array(given)
    return np.asarray(given) if isinstance(given, np.generic) else given


def agree(ours, theirs, rtol=TOLERANCE, atol=TOLERANCE):
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(
            agree(a, _value(b), rtol, atol) for a, b in zip(ours, theirs, strict=True)
        )
    if not isinstance(theirs, np.ndarray) or not isinstance(ours, np.ndarray):
        return type(ours) is type(theirs) and ours == theirs
    if ours.shape != theirs.shape or (ours.dtype != theirs.dtype and theirs.dtype.kind not in "OU"):
        return False
    if theirs.dtype.kind in "biuOU":
        return np.array_equal(ours, theirs)
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    return np.allclose(ours, theirs, rtol, atol, equal_nan=True)


def on_cpu(model, inputs):
    return CpuSession(model, "the case").run(inputs)


def _passes_on_cpu(case, rtol, atol):
    try:
        results = on_cpu(case.model, case.inputs)
    except ValueError:
        return False
    return all(agree(results[name], wanted, rtol, atol) for name, wanted in case.outputs.items())


@functools.cache
def all_cases():
    """Those that onnxruntime's CPU provider passes."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        collected, cases = collect_testcases(None), []
    for case in collected:
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        inputs = {value.name: _value(given) for value, given in zip(graph.input, inputs, strict=True)}
        outputs = {value.name: _value(given) for value, given in zip(graph.output, outputs, strict=True)}
        ours = Case(case.name.removeprefix("test_"), case.model.SerializeToString(), inputs, outputs)
        cases += [ours] if _passes_on_cpu(ours, case.rtol, case.atol) else []
    return cases


def with_weights(case):
    """As in real models, all inputs but the first are initializers. None if there are none, or it is then invalid."""
    model = onnx.load_from_string(case.model)
    fixed = [value for value in model.graph.input[1:] if value.type.HasField("tensor_type")]
    for value in fixed:
        model.graph.initializer.append(numpy_helper.from_array(case.inputs[value.name], value.name))
        model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)
    inputs = {value.name: case.inputs[value.name] for value in model.graph.input}
    changed = Case(f"{case.name}+weights", model.SerializeToString(), inputs, case.outputs)
    return changed if fixed and _passes_on_cpu(changed, TOLERANCE, TOLERANCE) else None


def _is_float(value):
    return isinstance(value, np.ndarray) and is_float(value.dtype)


def _is_right(graph, case, inputs, wanted):
    found = graph.run(inputs)
    if b"QLinear" in case.model:  # Quantized arithmetic may round to the next step.
        return all(agree(*(np.float32(side[name]) for side in (found, wanted)), 0, 1) for name in wanted)
    return all(agree(found[name], value, case.tolerance, case.tolerance) for name, value in wanted.items())


def _overflows_inside(case):
    model = onnx.load_from_string(case.model)
    inner = {name for node in model.graph.node for name in node.output if name} - set(case.outputs)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(inner))
    values = filter(_is_float, on_cpu(model.SerializeToString(), case.inputs).values())
    return any(np.any(np.isfinite(value) & (value > np.finfo(np.float16).max)) for value in values)


def _is_right_when_tame(graph, case):
    """Whether it is right once its inputs are ones that half precision holds well."""
    floats = {name: value for name, value in case.inputs.items() if _is_float(value)}
    if all(np.all(np.abs(value) <= TAME) for value in floats.values()):
        return False
    tamed = {name: np.nan_to_num(value).clip(-TAME, TAME).astype(np.float16) for name, value in floats.items()}
    inputs = case.inputs | {name: np.asarray(value, floats[name].dtype) for name, value in tamed.items()}
    return _is_right(graph, case, inputs, on_cpu(case.model, inputs))


def _interface_differs(graph, case):
    if (list(graph.inputs), list(graph.outputs)) != (list(case.inputs), list(case.outputs)):
        return True
    specs, values = {**graph.inputs, **graph.outputs}, {**case.inputs, **case.outputs}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray) and value.dtype != object}
    return any(
        specs[name].dtype != array.dtype or (specs[name].shape != array.shape and -1 not in specs[name].shape)
        for name, array in arrays.items()
        if not specs[name].dtype.hasobject
    )


def _compile(case):
    declared = {value.name: value.type for value in onnx.load_from_string(case.model).graph.input}
    shapes = {name: value.shape for name, value in case.inputs.items() if declared[name].HasField("tensor_type")}
    compile = functools.partial(qe.compile_onnx, case.model, shapes=shapes, backend="sim", cache=False)
    try:
        return compile(), False
    except qe.QnnError as error:
        if not re.search(r"does not support \d+ nodes? of .*'.+' \(\w+\).*cpu_fallback=True", str(error), re.DOTALL):
            raise
    return compile(cpu_fallback=True), True


def judge(case):
    """One of GOOD, or else what is wrong."""
    try:
        with warnings.catch_warnings(action="ignore"):
            context, was_refused = _compile(case)
        with context:
            graph = context.graph()
            devices = {part.device for part in graph.parts}
            if _interface_differs(graph, case):
                return "another interface"
            if _is_right(graph, case, case.inputs, case.outputs):
                return ((SPLIT, ON_CPU) if was_refused else (ON_NPU, FOLDED))["npu" not in devices]
            is_excused = "npu" in devices and (_is_right_when_tame(graph, case) or _overflows_inside(case))
            return BEYOND_HALF if is_excused else "wrong"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
