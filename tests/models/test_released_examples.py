"""The examples of release 0.1 that run real models, unchanged."""

import sys

from support import SAMPLES, run
from transformers import AutoModelForCausalLM, AutoTokenizer

RELEASE = SAMPLES / "release-0.1"


def test_text_equals_transformers_and_nothing_is_copied():
    name, prompt = "distilbert/distilgpt2", "The quickest way to learn a language is"
    printed = run(sys.executable, RELEASE / "generate_text.py", prompt, "--tokens", "3").stdout
    tokens = AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    expected = AutoModelForCausalLM.from_pretrained(name).generate(**tokens, max_new_tokens=3, do_sample=False)
    assert f"tokens: {expected[0, -3:].tolist()}" in printed and "no copies" in printed


def test_the_top_class_equals_torchs():
    _, on_qnn, on_torch = run(sys.executable, RELEASE / "classify_images.py").stdout.splitlines()[0].split(" | ")
    assert on_qnn.removeprefix("QNN: ") == on_torch.removeprefix("torch: ")
