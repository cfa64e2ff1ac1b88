"""The released examples and snippets that need torch or real models, unchanged."""

import runpy
import sys

import pytest
from support import IN_PLACE, SAMPLES, run
from transformers import AutoModelForCausalLM, AutoTokenizer

FIRST, SECOND = SAMPLES / "release-0.1", SAMPLES / "release-0.2"


def printed_by(script, *arguments, **options):
    # A module that both releases have in common is kept only under the first.
    return run(sys.executable, script, *arguments, env={"PYTHONPATH": FIRST}, **options).stdout


@pytest.mark.parametrize("page", ["allocating", "getting_started", "processes", "readme", "torch"])
def test_the_snippets_that_use_torch_run(page, tmp_path):
    # torch's exporter talks of its own affairs.
    quiet = {"TORCH_LOGS": "-all", "PYTHONWARNINGS": "ignore::FutureWarning"} if page == "getting_started" else {}
    assert run(sys.executable, SECOND / f"snippets_{page}.py", cwd=tmp_path, env=quiet).stderr == ""


@pytest.mark.parametrize("name", ["copies_before.py", "copies_after.py"])
def test_the_camera_loops_find_the_colour(name):
    assert printed_by(SECOND / name) == "colour of the last frame: 0.71 0.40 0.20\n"


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda release: release.name)
def test_text_equals_transformers_and_nothing_is_copied(release):
    name, prompt = "distilbert/distilgpt2", "The quickest way to learn a language is"
    printed = printed_by(release / "generate_text.py", prompt, "--tokens", "4")
    tokens = AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    expected = AutoModelForCausalLM.from_pretrained(name).generate(**tokens, max_new_tokens=4, do_sample=False)
    assert f"tokens: {expected[0, -4:].tolist()}" in printed and IN_PLACE.search(printed)


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda release: release.name)
def test_the_top_class_equals_torchs(release):
    _, on_qnn, on_torch = printed_by(release / "classify_images.py").splitlines()[0].split(" | ")
    assert on_qnn.removeprefix("QNN: ") == on_torch.removeprefix("torch: ")


def test_sentences_get_their_sentiment():
    printed = printed_by(SECOND / "classify_text.py", "Wonderful!", "Not worth it.")
    assert printed.splitlines()[:2] == ["POSITIVE: Wonderful!", "NEGATIVE: Not worth it."] and IN_PLACE.search(printed)


def test_the_quantized_resnet_knows_the_photo():
    printed = printed_by(SECOND / "quantized_resnet.py")
    assert printed.startswith("grace_hopper.jpg: military uniform") and IN_PLACE.search(printed)


def test_the_chat_agrees_with_torch(monkeypatch, capsys):
    """With the model's first layer alone, to keep the compile short."""
    load = AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *a, **k: load(*a, **k, num_hidden_layers=1))
    monkeypatch.setattr(sys, "argv", ["chat.py", "--tokens", "2"])
    runpy.run_path(str(SECOND / "chat.py"), run_name="__main__")
    on_qnn, on_torch, *profile = capsys.readouterr().out.splitlines()
    assert on_qnn.removeprefix("QNN:   ") == on_torch.removeprefix("torch: ") and IN_PLACE.search("".join(profile))
