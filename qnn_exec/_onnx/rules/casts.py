"""Rules for changes of type."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ..._model.specs import is_packed
from ..graphs import dtype_of
from .ranges import MOVING_OPS
from .rule import Rule, Site


def _casts(sources: str, targets: str) -> Callable[[Site], bool]:
    return lambda site: site.dtype().name in sources.split() and site.output_dtype.name in targets.split()


def _widened(site: Site) -> ir.Value:
    return site.input() if site.dtype().name in ("int32", "int64") else site.cast(site.input(), np.int32)


def _through_int32(site: Site) -> ir.Value:
    return site.again(_widened(site))


def _compare_with_zero(site: Site) -> ir.Value:
    source = _widened(site)
    return site.step("Not", site.step("Equal", source, site.constant(0, dtype_of(source))))


def _wrap_then_cast(site: Site) -> ir.Value:
    source = site.input() if site.dtype() == np.int32 else site.cast(site.input(), np.int32)
    return site.again(site.step("Mod", source, site.constant(256, np.int32)))


def _undoes_a_cast(site: Site) -> bool:
    """Whether it casts an integer that a Cast made from a float, with nothing computed in between."""
    producer = site.producer(0, *MOVING_OPS)
    while producer and producer.dtype().kind in "iu":
        producer = producer.producer(0, *MOVING_OPS)
    is_from_float = producer and producer.node.op_type == "Cast" and producer.dtype().kind == "f"
    return bool(is_from_float) and site.dtype().kind in "iu"


def _keep_casts_apart(site: Site) -> ir.Value:
    source = _widened(site)
    one = site.constant(1, dtype_of(source))  # Adding 0 would be optimized away.
    return site.again(site.step("Sub", site.step("Add", source, one), one))


def _may_end_in_a_transpose(site: Site) -> bool:
    """Whether its 64-bit integers come from a Transpose, or may once onnxruntime has moved one past it."""
    if site.output_dtype != np.int64 or len(site.output_shape) not in (2, 3, 4):
        return False
    return bool(site.input().producer() or (site.node.op_type == "Transpose" and not site.output.is_graph_output()))


def _stop_transposes(site: Site) -> ir.Value:
    """Follow the node with a Flatten, which costs nothing, and past which onnxruntime moves no Transpose."""
    return site.reshape(site.step("Flatten", site.again(), axis=0), site.output_shape)


# fmt: off
RULES = (
    Rule("packed output", "QuantizeLinear", "QNN gives each 4-bit value a byte",
         lambda site: site.output.is_graph_output() and is_packed(site.output_dtype)),
    Rule("Cast from uint8", "Cast", "QNN turns every byte but 0 into 1.0",
         _casts("uint8", "float32"), _through_int32),
    Rule("Cast to bool", "Cast", "QNN makes negative integers false, and keeps the value of a byte",
         _casts("uint8 int32 uint32 int64", "bool"), _compare_with_zero),
    Rule("Cast to uint8", "Cast", "QNN saturates integers where ONNX wraps them",
         _casts("int32 uint32 int64", "uint8"), _wrap_then_cast),
    Rule("Cast to int64", "Cast", "QNN can round a float to the nearest integer where ONNX drops the fraction",
         _casts("float16 float32", "int64"), _keep_casts_apart),
    Rule("Cast from uint32", "Cast", "QNN reads values from 2**31 on as negative",
         _casts("uint32", "int64 float32")),
    Rule("Cast and back", "Cast", "QNN merges a float's cast to an integer with the next, and keeps the fraction",
         _undoes_a_cast, _keep_casts_apart),
    Rule("transposed int64", "Transpose ArgMax ArgMin Cast Where",
         "the converter leaves a Transpose's result in 32 bits", _may_end_in_a_transpose, _stop_transposes),
)
# fmt: on
