import numpy as np
import torch

import qnn_exec as qe
import sharedmem as sm

model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU())
frame = np.full((64, 64, 3), 128, np.uint8)  # as from a camera

# Or qe.compile_onnx("model.onnx"), or qe.load("model.dlc"). On a Snapdragon, leave out backend.
with qe.compile_torch(model, (torch.zeros(1, 3, 64, 64),), backend="sim") as ctx, sm.no_copies():
    step = ctx.graph().bind()  # allocates the input and output in shared memory, and registers them
    image = step.inputs["input"]
    sm.convert(frame.transpose(2, 0, 1), image[0], scale=1 / 255)  # one pass, with no temporary
    features = step.run()["output"]
assert np.allclose(features, model(torch.from_numpy(image)).detach(), atol=0.01)
