import numpy as np
import pytest
import torch

import sharedmem as sm


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_torch_tensors_are_converted_as_torch_would_and_stay_resizable(dtype):
    frame = torch.randint(256, (40, 50, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    scale, out = torch.tensor([0.1, 0.2, 0.3], requires_grad=True).view(3, 1, 1), torch.empty(3, 40, 50, dtype=dtype)
    assert sm.convert(frame.permute(2, 0, 1), out, scale, torch.tensor(-1)) is out
    assert torch.equal(out, (frame.permute(2, 0, 1) * scale - 1).to(dtype))
    assert np.array_equal(sm.convert(out, sm.empty(out.shape, "float32")), out.tolist())
    assert frame.resize_(1 << 20).numel() == out.resize_(1 << 20).numel()


def test_a_tensor_that_cannot_be_written_as_it_shows_is_refused():
    with pytest.raises(ValueError, match="share memory"):
        sm.convert(np.ones((2, 3)), torch.zeros(3).expand(2, 3))
    with pytest.raises(TypeError, match="move it to the CPU"):
        sm.convert(np.ones(3), torch.empty(3, device="meta"))
