import numpy as np
import torch

import sharedmem as sm

x = sm.zeros((3, 224, 224), "float32")
assert sm.is_shared(x[1]) and sm.is_shared(torch.from_numpy(x))
assert sm.locate(x[1]).offset == sm.locate(x).offset + x[0].nbytes

y = sm.asarray(torch.ones(4))  # ordinary memory, so this copies
assert sm.asarray(y, copy=False) is y

t = sm.Tensor((8, 64), "bfloat16")
t.torch().fill_(1.5)
assert t.numpy()[0, 0] == 1.5 and torch.from_dlpack(t).data_ptr() == t.address

with sm.numpy_allocator():
    scaled = (x - 0.45) / 0.22
assert sm.is_shared(scaled) and not sm.is_shared(scaled + 1)

with sm.torch_allocator():
    batch = (torch.ones(224, 224, 3) / 255).permute(2, 0, 1).contiguous()
assert sm.is_shared(batch) and not sm.is_shared(batch + 1)

import contextlib

sm.configure(limit="64M")
with contextlib.suppress(MemoryError):
    sm.empty(100_000_000, "uint8")
assert sm.stats().reserved_bytes <= sm.stats().limit
sm.configure(limit="auto")
