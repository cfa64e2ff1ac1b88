"""Small causal models with random weights. transformers is imported when one is made."""

import torch

VOCABULARY = 97


def toy(model_type, **options):
    import transformers

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 40, "num_key_value_heads": 2, "head_dim": 16}
    plain = {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | plain | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    # Biases start at zero and the norms' weights at one, where leaving them out would not show.
    for weight in (weight for weight in model.parameters() if weight.ndim == 1):
        weight += 0.2 * torch.randn_like(weight)
    return model


def text(length):
    return torch.randint(VOCABULARY, (length,), generator=torch.Generator().manual_seed(1))


def assert_logits_match(ours, theirs, share=0.005):
    """Within a share of their range."""
    theirs = torch.as_tensor(theirs)
    torch.testing.assert_close(torch.as_tensor(ours), theirs, rtol=0, atol=share * float(theirs.max() - theirs.min()))
