"""Exports a causal model from transformers as one step, once it is clear that the step is right. Imports torch."""

from pathlib import Path
from typing import Any

import torch
import transformers

from .._log import listed, warn_user
from . import torch_export
from .decoder import TOKENS
from .decoder_step import Cache, Step, float_clone, step_inputs

_ARCHITECTURES = ("GPT2LMHeadModel", "LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
# With these, a position's angles do not depend on the length of the text.
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")
_SAMPLE_LENGTH = 32
# As a share of the logits' range. In torch, the step rounds only its cache.
_TOLERANCE = 0.01


def _obstacle(model: Any, max_length: int) -> str:
    """Say what keeps a step from computing this model, if anything does."""
    config, kind = model.config, type(model).__name__
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        if getattr(config, name, None):
            return f"it uses soft-capping ({name})"
    if kind not in _ARCHITECTURES or type(model) is not getattr(transformers, kind):
        return f"its architecture is not one of transformers' {listed(_ARCHITECTURES)}"
    window, layer_types = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    has_window = kind == "MistralForCausalLM" or "sliding_attention" in (layer_types or ())
    if has_window and window is not None and window < max_length:
        return f"its sliding window of {window} positions is shorter than the cache. Pass max_length={window}"
    rotary = getattr(model.base_model, "rotary_emb", None)
    if rotary and rotary.rope_type not in _FIXED_ROPES:
        return f"its rope_type is {rotary.rope_type!r}, and not one of {listed(_FIXED_ROPES)}"
    if getattr(config, "add_cross_attention", False):
        return "it has cross-attention (add_cross_attention)"
    if getattr(config, "quantization_config", None):
        return "its weights are quantized (quantization_config). Load it in floats"
    if any(weight.is_meta for weight in model.parameters()):
        return "some of its weights are on the meta device. Load them all"
    return ""


def usable_length(model: Any, max_length: int) -> int:
    """Return the positions that the cache is to have, or raise if the model cannot be compiled."""
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"compile_decoder takes a model from AutoModelForCausalLM, not a {type(model).__name__}")
    kind = type(model).__name__
    if obstacle := _obstacle(model, max_length):
        raise ValueError(f"compile_decoder cannot compile {kind}: {obstacle}")
    if (learned := getattr(model.config, "n_positions", max_length)) < max_length:
        warn_user(f"{kind} has only {learned} positions, so the cache holds that many and not {max_length}")
    return min(learned, max_length)


def _seeded_tokens(model: Any, count: int) -> Any:
    return torch.randint(model.config.vocab_size, (count,), generator=torch.Generator().manual_seed(0))


def checked_step(model: Any, max_length: int) -> tuple[Step, Cache]:
    """Return the model's step, and a cache that is full of its keys and values.

    A hook, a patch or another release of transformers may compute something else, so the two are compared in torch.
    """
    clone, tokens = float_clone(model), _seeded_tokens(model, min(_SAMPLE_LENGTH, max_length))
    clone.config._attn_implementation = "eager"
    with torch.no_grad():
        expected = clone(tokens[None], use_cache=False, return_dict=True).logits[0, -1]
        step, count = Step(clone, max_length, tokens), len(tokens) // 2
        slots = step(**step_inputs(tokens[:count], 0, step.empty_cache()))
        repeated = torch.arange(max_length) % count
        cache = {kind: [slot[:, :, repeated] for slot in slots[f"new_{kind}"]] for kind in ("keys", "values")}
        error = (step(**step_inputs(tokens[count:], count, cache))["logits"] - expected).abs().max()
    if not error <= _TOLERANCE * (expected.max() - expected.min()):
        raise ValueError(
            f"compile_decoder cannot compile {type(model).__name__}: with a cache, its logits differ from its own by "
            f"{error:.3g} even in torch {torch.__version__} with transformers {transformers.__version__}. A hook, a "
            "changed forward or attention that is not causal would do that"
        )
    return step, cache


def export(model: Any, max_length: int, counts: list[int], path: Path) -> list[dict[str, Any]]:
    """Write the model's step for any number of tokens. Return a feed for each count, which ends the cache."""
    step, cache = checked_step(model, max_length)
    torch_export.export(step, step_inputs(_seeded_tokens(model, 2), 0, cache), path, varying=TOKENS)
    inputs = (step_inputs(_seeded_tokens(model, count), max_length - count, cache) for count in counts)
    return [torch_export.feed_of(step, each) for each in inputs]
