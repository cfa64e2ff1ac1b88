"""examples/chat.py on SmolLM2's first layers."""

import itertools

import numpy as np
import torch
from graphs import SimCounts
from support import PROJECT
from transformers import AutoModelForCausalLM, AutoTokenizer

import sharedmem as sm

LAYERS, NEW_TOKENS = 2, 4


def test_smollm2_shares_its_weights_and_its_cache_and_agrees_with_torch(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PROJECT / "examples")
    import chat

    model = AutoModelForCausalLM.from_pretrained(
        chat.MODEL, dtype=torch.float32, attn_implementation="eager", num_hidden_layers=LAYERS
    )
    text = "The quickest way to learn a language, as anyone who has tried will tell you over dinner, is to"
    prompt = AutoTokenizer.from_pretrained(chat.MODEL)(text).input_ids
    assert chat.CHUNK < len(prompt) < 2 * chat.CHUNK  # Two chunks, of which the first is padded.

    with chat.compile_model(model, len(prompt) + NEW_TOKENS, "sim") as context:
        generator, counts = chat.Generator(context), SimCounts()
        with sm.profile() as profile:
            scores = [logits.copy() for logits in itertools.islice(generator.logits(prompt), NEW_TOKENS)]
        assert (profile.runs, profile.registrations, profile.copies) == (NEW_TOKENS + 1, 0, [])
        assert (counts.copied_bytes, counts.registrations) == (0, 0)
        assert np.shares_memory(generator.prefill.inputs["keys"], generator.decode.inputs["keys"])
        context.save(tmp_path / "llm.bin")

    # Half precision, with the embedding once more as the output layer. Unshared, it would be twice this.
    one_copy = 2 * (model.num_parameters() + model.lm_head.weight.numel())
    assert (tmp_path / "llm.bin").stat().st_size < 1.15 * one_copy

    # torch reads the whole text at once, with no cache, padding or mask of ours.
    tokens = prompt + [int(row.argmax()) for row in scores[:-1]]
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0, -NEW_TOKENS:].numpy()
    np.testing.assert_allclose(scores, expected, atol=0.01 * np.abs(expected).max())
    assert np.argmax(scores, 1).tolist() == expected.argmax(1).tolist()
