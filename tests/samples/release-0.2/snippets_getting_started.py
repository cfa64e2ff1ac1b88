import numpy as np
import torch

import qnn_exec as qe
import sharedmem as sm

layers = [torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
model = torch.nn.Sequential(*layers, torch.nn.Linear(8, 10)).eval()
example = (torch.zeros(1, 3, 64, 64),)
torch.onnx.export(model, example, "model.onnx", input_names=["image"], output_names=["scores"], verbose=False)

report = qe.verify("model.onnx")
print(report)
assert report.ok

ctx = qe.compile_onnx("model.onnx", backend="sim")
graph = ctx.graph()
print(graph.inputs["image"].shape, graph.inputs["image"].dtype)

frame = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)

with sm.profile(libraries=True) as before:
    image = (frame / 255).transpose(2, 0, 1)[None]
    scores = graph.run({"image": image})["scores"]
print(before)
assert [(copy.tensor, copy.reason) for copy in before.copies] == [("image", "dtype")]

step = graph.bind()

with sm.profile(libraries=True) as after, sm.no_copies():
    sm.convert(frame.transpose(2, 0, 1), step.inputs["image"][0], scale=1 / 255)
    scores = step.run()["scores"]
assert not after.copies and not after.temporaries

expected = model(torch.from_numpy(step.inputs["image"]))
assert np.allclose(scores, expected.detach(), atol=0.01)

qe.compile_onnx("model.onnx", soc="X Elite").save("compiled.onnx")
step = qe.load("compiled.onnx").graph().bind()
