"""Stock models, quantized for a QCS6490 in one call, on inputs that the calibration did not see."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from photos import FOR_CALIBRATION, FOR_TESTING, crops
from tokenizers import Tokenizer

import qnn_exec as qe

# A warning would be poor agreement, or a false alarm of the check.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SENTENCES = [
    "The camera on the north gate stopped sending pictures at noon.",
    "How do I reset my password?",
    "Add two eggs, stir well, and bake for forty minutes.",
    "Shares fell sharply after the bank cut its forecast.",
    "She has played the cello since she was six.",
    "Rain is likely tomorrow, with strong winds along the coast.",
    "The train to Lisbon leaves from platform 4.",
    "Thanks, that worked!",
    "Bees find their way home by the angle of the sun.",
]


def cosine(ours, theirs):
    return ours.ravel() @ theirs.ravel() / np.linalg.norm(ours) / np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("kind", "name", "output", "scheme"),
    [
        (transformers.AutoModelForImageClassification, "microsoft/resnet-18", "logits", "w8a16"),
        (transformers.AutoModelForImageClassification, "microsoft/resnet-18", "logits", "w8a8"),
        (transformers.AutoModel, "facebook/dinov2-small", "last_hidden_state", "w8a16"),
    ],
    ids=["resnet-w8a16", "resnet-w8a8", "dinov2-w8a16"],
)
def test_it_runs_wholly_on_the_npu_and_agrees_with_torch(kind, name, output, scheme):
    model, samples = kind.from_pretrained(name), ({"pixel_values": x} for x in crops(FOR_CALIBRATION, 2))
    graph = qe.compile_torch(model, (torch.zeros(1, 3, 224, 224),), "QCS6490", quantize=scheme, samples=samples).graph()
    assert [part.device for part in graph.parts] == ["npu"] and graph.agreement[output] >= 0.99
    cosines, same_class = [], 0
    for image in crops(FOR_TESTING, 6):
        ours = graph.run({"pixel_values": image})[output]
        theirs = model(torch.from_numpy(image))[output].detach().numpy()
        cosines.append(cosine(ours, theirs))
        same_class += ours.argmax() == theirs.argmax()
    top = f", and the same top-1 on {same_class}" * (output == "logits")
    print(f"{name} at {scheme}, on {len(cosines)} images: least cosine {min(cosines):.4f}{top}")
    assert min(cosines) >= 0.99 and (output != "logits" or same_class >= 0.8 * len(cosines))


def test_minilm_of_opset_11_runs_wholly_on_the_npu_and_agrees_with_onnxruntime():
    path, words = (hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json"))
    tokenizer, reference = Tokenizer.from_file(words), onnxruntime.InferenceSession(path)
    tokenizer.enable_padding(length=16)
    feeds = [
        {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
        for ids in (np.array([text.ids], "int64") for text in tokenizer.encode_batch(SENTENCES))
    ]
    graph, cosines = qe.compile_onnx(path, "QCS6490", quantize="w8a16", samples=feeds[:6]).graph(), []
    for feed in feeds[6:]:
        is_token = feed["attention_mask"] == 1
        cosines.append(cosine(graph.run(feed)["last_hidden_state"][is_token], reference.run(None, feed)[0][is_token]))
    print(f"MiniLM at w8a16, on {len(cosines)} sentences: least cosine {min(cosines):.4f}")
    assert [part.device for part in graph.parts] == ["npu"] and min(cosines) >= 0.99
