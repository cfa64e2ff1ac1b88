"""compile_decoder on toy models. An export takes seconds, so most of them are only stepped in torch."""

import copy

import pytest
import torch
from toy_decoders import assert_logits_match, text, toy

import qnn_exec as qe

pytestmark = [pytest.mark.needs("transformers"), pytest.mark.filterwarnings("error::RuntimeWarning")]

LENGTH = 40


def rope(rope_type, **more):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 100.0, "factor": 4.0, **more}}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
        ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True, **rope("linear")}),
        ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=16)),
        ("mistral", {"sliding_window": LENGTH}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": False}),
        ("qwen3", {"max_position_embeddings": 64, **rope("yarn", original_max_position_embeddings=16)}),
        ("gpt2", {"n_positions": LENGTH}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
    ],
)
def test_steps_over_a_cache_give_the_models_own_logits(model_type, options):
    from qnn_exec._frontends.decoder_export import checked_step, usable_length
    from qnn_exec._frontends.decoder_step import step_inputs

    model, tokens, start = toy(model_type, **options), text(LENGTH), 0
    expected = model(tokens[None]).logits[0]
    step, cache = checked_step(model, usable_length(model, LENGTH))  # It is full of other tokens.
    for end in (1, 8, 9, LENGTH - 1, LENGTH):
        outputs = step(**step_inputs(tokens[start:end], start, cache))
        assert_logits_match(outputs["logits"], expected[end - 1], 0.002)
        for kind, layers in cache.items():
            for layer, slot in zip(layers, outputs[f"new_{kind}"], strict=True):
                layer[:, :, start:end] = slot
        start = end


def test_a_qwen2_with_large_keys_is_right_and_is_left_as_it_was(warm):
    model = toy("qwen2", attention_dropout=0.5, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    attention = model.model.layers[0].self_attn
    # In the channel that turns slowest. They add 2,600 to each score, where half precision has steps of 2.
    attention.q_proj.bias[7::16], attention.k_proj.bias[7::16] = 80, 130
    attention.k_proj.weight[7::16] = 0
    model = model.bfloat16().train().requires_grad_()
    before = copy.deepcopy(model)
    decoder = qe.Decoder(qe.compile_decoder(model, LENGTH, 16, backend="sim"))

    assert repr(model) == repr(before) and model.training and model.config.to_dict() == before.config.to_dict()
    assert model.config._attn_implementation == before.config._attn_implementation
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(weight.requires_grad for weight in model.parameters())
    tokens = text(LENGTH)
    expected = before.float().eval()(tokens[None]).logits[0].detach()
    for end in (1, 20, 21, LENGTH - 1, LENGTH):
        assert_logits_match(decoder.feed(tokens[None, decoder.length : end]), expected[end - 1], 0.01)


def test_what_cannot_be_done_right_is_refused_by_name():
    hooked, quantized = toy("llama"), toy("llama")
    hooked.register_forward_hook(lambda module, arguments, result: type(result)(logits=result.logits / 2))
    quantized.config.quantization_config = {"quant_method": "awq"}
    windowed = {"sliding_window": LENGTH - 1, "use_sliding_window": True, "max_window_layers": 1}
    for model, said in (
        (toy("mistral", sliding_window=8), "MistralForCausalLM: its sliding window of 8 .* max_length=8"),
        (toy("qwen2", **windowed), "sliding window of 39"),
        (toy("gemma2"), "Gemma2ForCausalLM: it uses soft-capping"),
        (toy("llama", **rope("dynamic")), "rope_type is 'dynamic'"),
        (toy("olmo"), "OlmoForCausalLM: its architecture is not one of"),
        (toy("llama").model, "LlamaModel: its architecture is not one of"),
        (toy("gpt2", add_cross_attention=True), "cross-attention"),
        (toy("llama").to("meta"), "meta device"),
        (quantized, "quantized"),
        (hooked, "its logits differ from its own"),
    ):
        with pytest.raises(ValueError, match=said):
            qe.compile_decoder(model, LENGTH)


def test_mistakes_are_found_before_the_export():
    model = toy("gpt2", n_positions=LENGTH)
    for given, options, error, said in (
        ("gpt2", {}, TypeError, "AutoModelForCausalLM, not a str"),
        (model, {"max_length": 1}, ValueError, "max_length must be an integer of at least 2"),
        (model, {"chunk": 8.0}, ValueError, "chunk must be an integer"),
        (model, {"init": {}}, TypeError, "InitContext"),
        (model, {"optimization": 9}, ValueError, "optimization"),
        (model, {"soc": "no such"}, ValueError, "no such"),
        (model, {}, RuntimeWarning, "only 40 positions, so the cache holds that many and not 2048"),
    ):
        with pytest.raises(error, match=said):
            qe.compile_decoder(given, **options)
