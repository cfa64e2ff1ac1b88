"""Arrays whose memory does not hold what they show, and reading without side effects."""

import warnings

import numpy as np
import pytest
import torch

import sharedmem as sm
from sharedmem import runtime


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
@pytest.mark.parametrize(
    "read", [sm.empty_like, sm.asarray, lambda t: sm.asarray(t, copy=True), sm.locate, runtime.as_numpy]
)
def test_reading_leaves_a_torch_tensor_untouched(read, dtype):
    tensor = torch.ones(4, dtype=dtype)
    read(tensor)
    assert tensor.untyped_storage().resizable() and not vars(tensor.untyped_storage())
    assert tensor.resize_(1000)[:4].all()


def test_a_view_of_a_shared_torch_tensor_outlives_its_move(live):
    tensor = sm.Tensor(4, "int8").torch().fill_(7)
    view = sm.asarray(tensor)
    tensor.share_memory_()
    assert live() == 1 and (view == 7).all()


def with_storage_of(nbytes):
    tensor = torch.ones(4, 8)[1:, ::2]
    tensor.untyped_storage().resize_(nbytes)
    return tensor


MISLEADING = {
    "masked": (lambda: np.ma.masked_array(sm.zeros(2), [True, False]), TypeError, "mask"),
    "no storage": (lambda: with_storage_of(0), ValueError, "resized"),
    "a byte short": (lambda: with_storage_of(123), ValueError, "needs 124 bytes"),
    "conjugate": (lambda: torch.ones(2, dtype=torch.complex64).conj(), TypeError, "resolve_conj"),
    "negated": (lambda: torch.ones(2, dtype=torch.complex64).conj().imag, TypeError, "resolve_neg"),
    "quantized": (lambda: torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8), TypeError, "dequantize"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), TypeError, "nested"),
    "masked by torch": (lambda: torch.masked.masked_tensor(torch.ones(2), torch.ones(2) > 1), TypeError, "no memory"),
}


@pytest.mark.parametrize("case", MISLEADING)
@pytest.mark.parametrize("take", [sm.asarray, runtime.view_of, runtime.as_numpy])
def test_misleading_arrays_are_refused(take, case):
    make, error, message = MISLEADING[case]
    with warnings.catch_warnings(action="ignore"):
        array = make()
    with pytest.raises(error, match=message):
        take(array)


def test_a_masked_array_still_has_a_shape_and_a_place():
    masked = np.ma.masked_array(sm.zeros(2), [True, False])
    assert sm.is_shared(masked) and sm.empty_like(masked).shape == (2,)
