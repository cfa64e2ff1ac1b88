"""Greedy text generation with distilgpt2, over one KV cache that is registered once and never copied.

The cache is laid out position first, so each position is a contiguous slot. The prefill graph writes the
whole cache; each decode step reads it, and writes the new token's slot inside it.
"""

import argparse

import numpy as np
from gpt2_graphs import Gpt2
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import qnn_exec as qe
import sharedmem as sm

MODEL = "distilbert/distilgpt2"


def generate(prompt: list[int], new_tokens: int, backend: str) -> tuple[list[int], sm.Profile]:
    length = len(prompt) + new_tokens
    model = Gpt2(hf_hub_download(MODEL, "config.json"), length)
    weights = qe.InitContext(named_data=hf_hub_download(MODEL, "model.safetensors"))
    with qe.compile([model.prefill(len(prompt)), model.decode()], backend=backend, init=weights) as context:
        cache = sm.Arena(dict.fromkeys(model.cache_names, (model.cache_shape, "float16")))
        slots = {
            position: {f"new_{name}": tensor.numpy()[position : position + 1] for name, tensor in cache.items()}
            for position in range(len(prompt), length)
        }
        token, position, logits = sm.empty(1, "int32"), sm.empty(1, "int32"), sm.empty((1, model.vocabulary), "float16")
        context.register([cache, slots, token, position, logits])

        prefill = context.graph("prefill").bind(outputs={**cache, "logits": logits})
        prefill.inputs["tokens"][:] = prompt
        decode = context.graph("decode")
        with sm.profile() as profile:
            prefill.run()
            generated = [int(np.argmax(logits))]
            for index in range(len(prompt), length - 1):
                token[0], position[0] = generated[-1], index
                inputs = {"tokens": token, "position": position, **cache}
                # Safe in place: attention masks this position's slot in the cache, whatever it holds meanwhile.
                decode.run(inputs, out={"logits": logits, **slots[index]}, overlap=True)
                generated.append(int(np.argmax(logits)))
    return generated, profile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The quickest way to learn a language is")
    parser.add_argument("--tokens", type=int, default=8, help="how many to generate")
    parser.add_argument("--backend", default="sim", help="htp on a device")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    prompt = tokenizer.encode(arguments.prompt).ids
    generated, profile = generate(prompt, arguments.tokens, arguments.backend)
    print(tokenizer.decode(prompt + generated), f"tokens: {generated}", profile, sep="\n\n")


if __name__ == "__main__":
    main()
