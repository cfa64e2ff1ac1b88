"""One step of a causal model from transformers, over a cache that it reads where it lies. Imports torch."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers

from .decoder import TOKENS

_ATTENTION = "qnn_exec_cached"
# Added to hidden positions' scores. Half precision holds the sum, and so what they held before does not matter.
_MASKED = -32768.0

Cache = Mapping[str, Sequence[Any]]  # each layer's "keys" and "values"


def _attention(module: Any, query: Any, key: Any, value: Any, mask: Any, *, scaling: float, **options: Any) -> Any:
    return options["attend"](query * scaling, key, value).transpose(1, 2), None


transformers.AttentionInterface.register(_ATTENTION, _attention)


class _RotaryTable(torch.nn.Module):  # type: ignore[misc]
    """Looks up each position's cosines and sines, since half precision cannot hold its angles."""

    def __init__(self, rotary: Any, max_length: int) -> None:
        super().__init__()
        tables = rotary(torch.zeros(1), torch.arange(max_length)[None])
        self.tables = torch.nn.ModuleList(torch.nn.Embedding.from_pretrained(table[0]) for table in tables)

    def forward(self, hidden: Any, position_ids: Any) -> tuple[Any, ...]:
        return tuple(table(position_ids) for table in self.tables)


def float_clone(model: Any) -> Any:
    """Copy a model's modules and config. Weights that are float32 and on the CPU already are shared."""
    as_floats = ((id(weight), weight.detach().to("cpu", torch.float32)) for weight in model.parameters())
    weights = {key: torch.nn.Parameter(weight, requires_grad=False) for key, weight in as_floats}
    return copy.deepcopy(model, weights).to("cpu", torch.float32).eval()


def step_inputs(tokens: Any, start: int, cache: Cache) -> dict[str, Any]:
    """Return the arguments of a step that asks for the last token's logits."""
    numbers = {TOKENS: tokens, "start": [start], "last": [len(tokens) - 1]}
    return {name: torch.as_tensor(value, dtype=torch.int32) for name, value in numbers.items()} | {**cache}


class Step(torch.nn.Module):  # type: ignore[misc]
    """Takes tokens and a cache that is filled up to `start`. Gives the logits at `last`, and the new keys and values.

    It changes the model that it is given, and runs it once on the sample's tokens.
    """

    def __init__(self, model: Any, max_length: int, sample: Any) -> None:
        super().__init__()
        self.model, self.max_length = model, max_length
        model.config._attn_implementation = _ATTENTION
        if rotary := getattr(model.base_model, "rotary_emb", None):
            model.base_model.rotary_emb = _RotaryTable(rotary, max_length)
        # Each layer's mean key. Taking it from every key changes no softmax. It keeps the scores small enough for
        # half precision where keys have a large bias, as Qwen2's do.
        self.centres = torch.nn.ParameterList()
        self._hidden_states(sample, torch.arange(len(sample)), self._note_centre)

    def _note_centre(self, query: Any, key: Any, value: Any) -> Any:
        self.centres.append(key.mean(2, keepdim=True).half().float())
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, is_causal=True, scale=1.0, enable_gqa=True)

    def _hidden_states(self, tokens: Any, positions: Any, attend: Callable[[Any, Any, Any], Any]) -> Any:
        return self.model.base_model(tokens[None], position_ids=positions[None], use_cache=False, attend=attend)[0][0]

    def empty_cache(self) -> Cache:
        shapes = [(1, centre.shape[1], self.max_length, centre.shape[3]) for centre in self.centres]
        return {kind: [torch.zeros(shape, dtype=torch.float16) for shape in shapes] for kind in ("keys", "values")}

    def forward(self, **inputs: Any) -> dict[str, Any]:
        tokens, start = inputs[TOKENS], inputs["start"]
        offsets = torch.arange(tokens.shape[0], dtype=torch.int32)
        group = self.model.config.num_attention_heads // self.centres[0].shape[1]
        visible = torch.arange(self.max_length, dtype=torch.int32) < start, offsets <= offsets[:, None]
        old_mask, new_mask = (torch.where(each, 0.0, _MASKED) for each in visible)
        new: dict[str, list[Any]] = {"new_keys": [], "new_values": []}
        attend = functools.partial(self._attend, inputs, new, old_mask, new_mask.repeat(group, 1))
        # With ids that are cast from int32, QNN reads only the embedding's rows. Otherwise it goes through the table.
        hidden = self._hidden_states(tokens.long(), (start + offsets).long(), attend)
        return {"logits": self.model.lm_head(hidden.index_select(0, inputs["last"]))[0], **new}

    def _attend(
        self, cache: Cache, new: dict[str, list[Any]], old_mask: Any, new_mask: Any, query: Any, key: Any, value: Any
    ) -> Any:
        """Attend in the next layer. Joining the cache to the new keys, or repeating its heads, would copy it."""
        layer = len(new["new_keys"])
        key = key - self.centres[layer]
        new["new_keys"].append(key.half())
        new["new_values"].append(value.half())
        # The query heads that share a key head become the rows of one product.
        rows = query.reshape(1, key.shape[1], -1, key.shape[3])
        scores = [rows @ cache["keys"][layer].float().mT + old_mask, rows @ key.mT + new_mask]
        weights = torch.cat(scores, 3).softmax(3)
        old_weights, new_weights = weights[..., : self.max_length], weights[..., self.max_length :]
        return (old_weights @ cache["values"][layer].float() + new_weights @ value).reshape(query.shape)
