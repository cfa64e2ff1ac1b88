import json
import sys

import torch
from support import PROJECT, run
from transformers import AutoModelForCausalLM, AutoTokenizer

import sharedmem as sm

EXAMPLES = PROJECT / "examples"


def test_generated_tokens_equal_transformers_and_the_cache_is_never_copied(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from generate_text import MODEL, generate

    prompt = AutoTokenizer.from_pretrained(MODEL)("The quickest way to learn a language is").input_ids
    with sm.profile() as everything:
        tokens, steps = generate(prompt, 4, "sim")
    reference = AutoModelForCausalLM.from_pretrained(MODEL).generate(
        torch.tensor([prompt]), max_new_tokens=4, do_sample=False
    )
    assert prompt + tokens == reference[0].tolist()
    assert (steps.runs, steps.registrations, everything.copies) == (4, 0, [])
    assert {"k0", "new_v5"} <= {row.tensor for row in steps.tensors}


def test_the_top_class_equals_torchs():
    printed = run(sys.executable, EXAMPLES / "classify_images.py").stdout
    _, on_qnn, on_torch = printed.splitlines()[0].split(" | ")
    assert on_qnn.removeprefix("QNN: ") == on_torch.removeprefix("torch: ") and "no copies" in printed


def test_before_and_after():
    before, after = (
        run(sys.executable, "-m", "qnn_exec", "profile", "--json", EXAMPLES / f"copies_{name}.py")
        for name in ("before", "after")
    )
    assert before.stderr == after.stderr == "colour of the last frame: 0.71 0.40 0.20\n"
    reasons = [
        {row["tensor"]: row["reason"] for row in json.loads(result.stdout)["tensors"] if row["reason"]}
        for result in (before, after)
    ]
    assert reasons == [{"pixels": "dtype"}, {}]


def test_a_data_loaders_workers_return_shared_batches():
    printed = run(sys.executable, EXAMPLES / "data_loader.py").stdout
    assert printed.splitlines() == [f"shared: True, images: {list(range(start, start + 4))}" for start in (0, 4, 8)]
