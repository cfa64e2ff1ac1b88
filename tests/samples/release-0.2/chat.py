"""Answers a question with SmolLM2, exported from transformers with no hand-built graph.

One ONNX file is compiled at two shapes: "prefill" reads the prompt in chunks, and "decode" adds one token.
They share their weights, and one KV cache whose two registered buffers swap after each run.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel

import qnn_exec as qe
import sharedmem as sm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK = 16
# The lowest float32, which transformers would use, is infinite in the NPU's half precision.
MASKED = -1e4


class Step(torch.nn.Module):
    """The model with a cache of fixed size, which holds the latest positions. Negative positions are padding."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        count, window = tokens.shape[0], keys.shape[2]
        seen = torch.cat([positions[:1] + torch.arange(-window, 0, dtype=torch.int32), positions])
        mask = torch.where((seen >= 0) & (seen <= positions[:, None]), 0.0, MASKED)
        cache = DynamicCache(zip(keys.split(1), values.split(1), strict=True))
        logits = self.model(tokens[None], mask[None, None], positions[None], cache, logits_to_keep=1).logits
        next_keys = torch.cat([layer.keys[:, :, count:] for layer in cache.layers])
        next_values = torch.cat([layer.values[:, :, count:] for layer in cache.layers])
        return logits[0, 0], next_keys, next_values


def export(model: PreTrainedModel, window: int, path: Path) -> None:
    config = model.config
    cache_shape = (config.num_hidden_layers, config.num_key_value_heads, window, config.head_dim)
    examples = (*(torch.arange(CHUNK, dtype=torch.int32) for _ in "tp"), *(torch.zeros(cache_shape) for _ in "kv"))
    torch.onnx.export(
        Step(model).eval(),
        examples,
        path,
        output_names=["logits", "next_keys", "next_values"],
        dynamic_shapes=({0: "S"}, {0: torch.export.Dim.DYNAMIC}, None, None),
        opset_version=23,  # From here on RMS normalization is one op, which does not overflow in half precision.
        verbose=False,
    )


def compile_model(model: PreTrainedModel, window: int, backend: str) -> qe.Context:
    with tempfile.TemporaryDirectory() as folder:
        export(model, window, path := Path(folder, "llm.onnx"))
        graphs = [qe.OnnxModel(path, "prefill", {"S": CHUNK}), qe.OnnxModel(path, "decode", {"S": 1})]
        return qe.compile(graphs, backend=backend, io_handles=True)


class Generator:
    def __init__(self, context: qe.Context) -> None:
        self.prefill = context.graph("prefill").bind(state={"keys": "next_keys", "values": "next_values"})
        self.decode = context.graph("decode").bind(state=self.prefill)

    def logits(self, prompt: list[int]) -> Iterator[np.ndarray]:
        """The scores for each next token, of which the best is fed back. Each array is valid until the next."""
        padding = -len(prompt) % CHUNK
        padded = [0] * padding + prompt
        for start in range(0, len(padded), CHUNK):
            self.prefill.inputs["tokens"][:] = padded[start : start + CHUNK]
            self.prefill.inputs["positions"][:] = range(start - padding, start - padding + CHUNK)
            logits = self.prefill.run()["logits"]
        yield logits
        for position in range(len(prompt), self.decode.inputs["keys"].shape[2] + 1):
            self.decode.inputs["tokens"][0], self.decode.inputs["positions"][0] = logits.argmax(), position
            yield (logits := self.decode.run()["logits"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=8, help="how many to generate at most")
    parser.add_argument("--backend", default="sim", help="htp on a device")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")
    chat = [{"role": "user", "content": arguments.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    answer: list[int] = []
    with compile_model(model, len(prompt) + arguments.tokens, arguments.backend) as context:
        generator = Generator(context)
        with sm.profile() as profile:
            for logits in generator.logits(prompt):
                answer.append(int(logits.argmax()))
                if answer[-1] == tokenizer.eos_token_id or len(answer) >= arguments.tokens:
                    break
    reference = model.generate(torch.tensor([prompt]), max_new_tokens=len(answer), do_sample=False)[0, len(prompt) :]
    print(f"QNN:   {tokenizer.decode(answer)!r}\ntorch: {tokenizer.decode(reference)!r}\n\n{profile}")


if __name__ == "__main__":
    main()
