"""Stock models, quantized for a QCS6490 in one call, on photographs that the calibration did not see."""

import numpy as np
import pytest
import torch
import transformers
from photos import FOR_CALIBRATION, FOR_TESTING, crops

import qnn_exec as qe


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("kind", "name", "output", "count"),
    [
        (transformers.AutoModelForImageClassification, "microsoft/resnet-18", "logits", 6),
        (transformers.AutoModel, "facebook/dinov2-small", "last_hidden_state", 1),
    ],
)
def test_it_runs_wholly_on_the_npu_and_agrees_with_torch(kind, name, output, count):
    model, samples = kind.from_pretrained(name), ({"pixel_values": x} for x in crops(FOR_CALIBRATION, 2))
    graph = qe.compile_torch(
        model, (torch.zeros(1, 3, 224, 224),), "QCS6490", quantize="w8a16", samples=samples
    ).graph()
    assert [part.device for part in graph.parts] == ["npu"] and graph.agreement[output] >= 0.99
    cosines, same_class = [], 0
    for image in crops(FOR_TESTING, count):
        ours = graph.run({"pixel_values": image})[output].ravel()
        theirs = model(torch.from_numpy(image))[output].detach().numpy().ravel()
        cosines.append(ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs))
        same_class += ours.argmax() == theirs.argmax()
    print(f"{name}: least cosine {min(cosines):.4f}, and the same top-1 on {same_class} of {len(cosines)}")
    assert min(cosines) >= 0.99 and (output != "logits" or same_class >= 0.8 * len(cosines))
