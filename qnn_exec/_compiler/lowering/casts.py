"""Rules for Cast, which is to give what numpy's `astype` gives."""

import numpy as np

from ..._model.specs import is_float
from .rule import Rule, Site


def _makes_booleans(site: Site) -> bool:
    return site.result.dtype == bool and site.input().dtype.name in ("float32", "int32", "uint32", "uint8")


def _compare_with_zero(site: Site) -> None:
    source = site.cast(site.input(), np.int32) if site.input().dtype.kind == "u" else site.input()
    site.step("ElementWiseNotEqual", source, 0, into=site.result)


def _widens_bytes(site: Site) -> bool:
    return site.has_integers and site.input().dtype == np.uint8 and site.result.dtype == np.float32


def _through_int32(site: Site) -> None:
    site.again(site.cast(site.input(), np.int32))


def _narrows_integers(site: Site) -> bool:
    is_plain = site.has_integers and not site.result.spec.quantization
    return is_plain and site.input().dtype == np.int32 and site.result.dtype == np.uint8


def _truncates_for_another_op(site: Site) -> bool:
    is_whole = site.result.dtype.name in ("int32", "uint32", "uint8")
    return is_float(site.input().dtype) and is_whole and site.result._index in site.tensors.read


def _add_zero(site: Site) -> None:
    whole = site.cast(site.input(), np.int32)
    if site.result.dtype == np.int32 and not site.result.spec.quantization:
        site.step("ElementWiseAdd", whole, 0, into=site.result)
    else:
        site.again(site.step("ElementWiseAdd", whole, 0))


def _widens_an_unsigned_input(site: Site) -> bool:
    """Whether it casts a uint32 input to a type with room for it. An op's uint32 is an index, too small to matter."""
    return site.input()._is_input and site.input().dtype == np.uint32 and site.result.dtype.name in ("int64", "float32")


# fmt: off
RULES = (
    Rule("Cast to bool", "Cast", "QNN casts to uint8 instead, so that negatives and fractions are false",
         _makes_booleans, _compare_with_zero),
    Rule("Cast of bytes", "Cast", "QNN takes the bytes for booleans",
         _widens_bytes, _through_int32),
    Rule("Cast to bytes", "Cast", "QNN saturates integers where numpy wraps them",
         _narrows_integers, lambda site: site.again(site.step("ElementWiseMod", site.input(), 256))),
    Rule("Cast to integers", "Cast", "QNN merges a cast with the next, so that a fraction survives",
         _truncates_for_another_op, _add_zero),
    Rule("Cast from uint32", "Cast", "QNN reads values from 2**31 on as negative",
         _widens_an_unsigned_input),
    Rule("Cast to int64", "Cast", "QNN's compiler crashes on five axes of 64-bit integers",
         lambda site: site.result.dtype == np.int64 and len(site.result.shape) == 5),
)
# fmt: on
