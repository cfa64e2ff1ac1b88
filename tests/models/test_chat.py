"""examples/chat.py on SmolLM2's first layers, and compile_decoder on GPT-2's and on a toy Qwen3."""

import runpy
import sys

import pytest
import torch
from graphs import SimCounts
from late_positions import logits_at_both_ends, prose
from support import PROJECT
from toy_decoders import assert_logits_match, text, toy
from transformers import AutoModelForCausalLM, AutoTokenizer

import qnn_exec as qe

pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("error::RuntimeWarning")]

CHUNK, VOCABULARY = 8, 2000


def cut_down(name, layers):
    """A model's first layers and its commonest tokens, since the others would take most of the compile."""
    model = AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=layers, dtype=torch.float32)
    model.resize_token_embeddings(VOCABULARY)
    return model, AutoTokenizer.from_pretrained(name)


def test_smollm2_shares_its_weights_and_agrees_with_torch_up_to_position_2047(monkeypatch, tmp_path, capsys):
    model, tokenizer = cut_down("HuggingFaceTB/SmolLM2-135M-Instruct", 2)
    template, compile_decoder = tokenizer.apply_chat_template, qe.compile_decoder
    tokenizer.apply_chat_template = lambda *a, **k: [token for token in template(*a, **k) if token < VOCABULARY]
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda name: model)
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda name: tokenizer)
    longer = {"max_length": 2048, "chunk": CHUNK, "check": False}
    monkeypatch.setattr(qe, "compile_decoder", lambda model, **options: compile_decoder(model, **options | longer))
    monkeypatch.setattr(sys, "argv", ["chat.py", "--tokens", "3"])
    chat, counts = runpy.run_path(str(PROJECT / "examples/chat.py")), SimCounts()
    prompt, context = chat["prompt"], chat["context"]

    expected = model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)[0, len(prompt) :]
    assert chat["answer"] == expected.tolist()
    assert capsys.readouterr().out == tokenizer.decode(expected, skip_special_tokens=True) + "\n"
    tokens = prose(tokenizer, 2048, VOCABULARY)
    for ours, theirs in zip(*logits_at_both_ends(chat["decoder"], model, tokens, CHUNK), strict=True):
        assert_logits_match(ours, theirs, 0.003)
    assert (counts.copied_bytes, counts.registrations) == (0, 0)
    assert [context.graph(name).cost.spilled_bytes for name in context.graph_names] == [0, 0]

    # Half precision, with the embedding once more as the output layer. Unshared, it would be over twice this.
    context.save(tmp_path / "llm.bin")
    assert (tmp_path / "llm.bin").stat().st_size < 1.3 * 2 * (model.num_parameters() + model.lm_head.weight.numel())


def test_gpt2s_large_activations_leave_both_ends_of_its_cache_right():
    model, tokenizer = cut_down("openai-community/gpt2", 3)
    tokens, peaks = prose(tokenizer, 1024, VOCABULARY), []
    with model.transformer.ln_f.register_forward_pre_hook(lambda _, given: peaks.append(given[0].abs().max())):
        model(torch.tensor([tokens[:1]]))
    assert peaks[0] > 2000  # Its square is far beyond half precision.

    decoder = qe.Decoder(qe.compile_decoder(model, 1024, CHUNK, check=False, weight_sharing=False))
    for ours, theirs in zip(*logits_at_both_ends(decoder, model, tokens, CHUNK), strict=True):
        assert_logits_match(ours, theirs, 0.01)


def test_a_qwen3_with_a_node_on_the_cpu_runs_from_its_saved_files(tmp_path):
    model, tokens = toy("qwen3", num_key_value_heads=1, num_hidden_layers=1), text(6)
    with qe.compile_decoder(model, 6, cpu_nodes="node_softmax", check=False) as context:
        assert [part.device for part in context.graph("decode").parts] == ["npu", "cpu", "npu"]
        context.save(tmp_path / "llm.onnx")
    decoder, expected = qe.Decoder(qe.load(tmp_path / "llm.onnx")), model(tokens[None]).logits[0]
    for end in (3, 5, 6):
        assert_logits_match(decoder.feed(tokens[decoder.length : end]), expected[end - 1])
