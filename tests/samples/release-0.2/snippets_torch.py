import torch

import qnn_exec as qe


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 4)

    def forward(self, features, bias, temperature=1.0):
        return {"scores": ((self.layer(features) + bias) / temperature).softmax(-1)}


model, features, bias = Scorer(), torch.randn(2, 16), torch.randn(4)
with qe.compile_torch(model, {"features": features, "bias": bias, "temperature": 2.0}) as ctx:
    scores = ctx.graph().run({"features": features, "bias": bias})["scores"]
    assert torch.allclose(torch.from_numpy(scores), model(features, bias, 2.0)["scores"], atol=0.01)
