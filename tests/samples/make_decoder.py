"""Makes decoder-v1.bin from a toy Llama with random weights, and decoder-v1.npz with torch's logits for a text."""

from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import qnn_exec as qe

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **sizes)).eval()
tokens = torch.randint(50, (18,))
with qe.compile_decoder(model, max_length=18, chunk=4, weight_sharing=False) as context, torch.no_grad():
    context.save(Path(__file__).with_name("decoder-v1.bin"))
    np.savez(Path(__file__).with_name("decoder-v1.npz"), tokens=tokens, logits=model(tokens[None]).logits[0])
