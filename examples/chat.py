"""Answers a question with SmolLM2, over a KV cache that stays where it is."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

import qnn_exec as qe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="What is the capital of France?")
parser.add_argument("--tokens", type=int, default=8, help="how many to generate at most")
parser.add_argument("--backend", default="sim", help="htp on a device")
arguments = parser.parse_args()

tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
chat = [{"role": "user", "content": arguments.question}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

context = qe.compile_decoder(model, max_length=len(prompt) + arguments.tokens, backend=arguments.backend)
decoder = qe.Decoder(context)
answer = [decoder.feed(prompt).argmax()]
while answer[-1] != tokenizer.eos_token_id and len(answer) < arguments.tokens:
    answer.append(decoder.feed(answer[-1]).argmax())
print(tokenizer.decode(answer, skip_special_tokens=True))
