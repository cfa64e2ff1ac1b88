"""Pretrained models, and the examples that run them, each against torch or onnxruntime."""

import sys

import numpy as np
import onnxruntime
import pytest
import torch
from graphs import SimCounts
from huggingface_hub import hf_hub_download
from support import IN_PLACE, PROJECT, run
from tokenizers import Tokenizer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qnn_exec as qe
import sharedmem as sm

EXAMPLES = PROJECT / "examples"


def test_the_top_class_equals_torchs():
    printed = run(sys.executable, EXAMPLES / "classify_images.py").stdout
    _, on_qnn, on_torch = printed.splitlines()[0].split(" | ")
    assert on_qnn.removeprefix("QNN: ") == on_torch.removeprefix("torch: ") and IN_PLACE.search(printed)


@pytest.mark.filterwarnings("error::RuntimeWarning")  # One would name any node on the CPU.
def test_distilbert_by_compile_torch_is_one_part_equals_torch_and_copies_nothing(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from classify_text import MODEL, SENTENCES, classify

    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    logits, profile = classify(model, tokenizer, SENTENCES, "sim")
    # One at a time and with no padding, so that a mask that went to the wrong row would show.
    with torch.no_grad():
        expected = torch.cat([model(**tokenizer(sentence, return_tensors="pt")).logits for sentence in SENTENCES])
    np.testing.assert_allclose(logits, expected, atol=0.05)
    assert logits.argmax(1).tolist() == [0, 1, 0, 1]
    assert (profile.runs, profile.registrations, profile.copies) == (2, 0, []) and profile.registered_bytes


def test_a_resnet_that_is_quantized_in_one_call_knows_the_photo_with_no_warning_and_no_copy():
    result = run(sys.executable, EXAMPLES / "quantized_resnet.py")
    assert result.stdout.startswith("grace_hopper.jpg: ") and "Warning" not in result.stderr
    cosine = float(result.stdout.partition("cosine with the float model: ")[2].split()[0])
    assert cosine >= 0.99 and IN_PLACE.search(result.stdout)


def test_minilm_matches_onnxruntime_with_every_tensor_registered():
    counts = SimCounts()
    path, tokenizer = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json")
    )
    text = Tokenizer.from_file(tokenizer).encode("Shared memory spares the accelerator a copy.")
    fields = {"input_ids": text.ids, "attention_mask": text.attention_mask, "token_type_ids": text.type_ids}
    inputs = {name: sm.asarray([values[:16]], "int64") for name, values in fields.items()}
    with qe.compile_onnx(path, shapes={"input_ids": (1, 16)}, backend="sim") as context, sm.profile() as profile:
        ours = context.graph().run(inputs, copy=False)["last_hidden_state"].ravel()
    theirs = onnxruntime.InferenceSession(path).run(None, inputs)[0].ravel()
    assert ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs) >= 0.999
    assert [row.route for row in profile.tensors] == ["registered"] * 4 and counts.copied_bytes == 0
