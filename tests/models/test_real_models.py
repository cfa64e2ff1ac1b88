"""The examples that run pretrained models, each against torch."""

import sys

import numpy as np
import pytest
import torch
from support import PROJECT, run
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import qnn_exec as qe
import sharedmem as sm

EXAMPLES = PROJECT / "examples"


def test_generated_tokens_equal_transformers_and_the_cache_is_never_copied(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from generate_text import MODEL, generate

    prompt = AutoTokenizer.from_pretrained(MODEL)("The quickest way to learn a language is").input_ids
    with sm.profile() as everything:
        tokens, steps = generate(prompt, 4, "sim")
    reference = AutoModelForCausalLM.from_pretrained(MODEL).generate(
        torch.tensor([prompt]), max_new_tokens=4, do_sample=False
    )
    assert prompt + tokens == reference[0].tolist()
    assert (steps.runs, steps.registrations, everything.copies) == (4, 0, [])
    assert {"k0", "new_v5"} <= {row.tensor for row in steps.tensors}


def test_the_top_class_equals_torchs():
    printed = run(sys.executable, EXAMPLES / "classify_images.py").stdout
    _, on_qnn, on_torch = printed.splitlines()[0].split(" | ")
    assert on_qnn.removeprefix("QNN: ") == on_torch.removeprefix("torch: ") and "no copies" in printed


def test_distilbert_by_compile_torch_equals_torch_and_copies_nothing(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from classify_text import MODEL, SENTENCES, classify

    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    with pytest.warns(RuntimeWarning, match="CPU runs"):
        logits, profile = classify(model, tokenizer, SENTENCES, "sim")
    # One at a time and with no padding, so that a mask that went to the wrong row would show.
    with torch.no_grad():
        expected = torch.cat([model(**tokenizer(sentence, return_tensors="pt")).logits for sentence in SENTENCES])
    np.testing.assert_allclose(logits, expected, atol=0.05)
    assert logits.argmax(1).tolist() == [0, 1, 0, 1]
    assert (profile.runs, profile.registrations, profile.copies) == (2, 0, []) and profile.registered_bytes


def test_a_quantized_resnet_for_a_qcs6490_takes_uint8_frames_and_copies_nothing(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from quantized_resnet import PHOTO, FrameClassifier, classify, compile_quantized, frame_of

    model = FrameClassifier()
    with compile_quantized(model, [PHOTO], "sim") as context:
        frame = context.graph().inputs["frame"]
        assert (context.soc, frame.dtype, frame.quantization) == ("QCS6490", np.uint8, qe.Quantization(1, 0))
        (logits,), profile = classify(context, [PHOTO])
    with torch.no_grad():
        (expected,) = model(torch.from_numpy(frame_of(PHOTO)).float()).numpy()
    assert logits.argmax() == expected.argmax() and np.corrcoef(logits, expected)[0, 1] > 0.95
    assert (profile.runs, profile.registrations, profile.copies) == (1, 0, [])
    assert profile.registered_bytes >= frame.nbytes
