"""The examples of release 0.1 that run real models, unchanged."""

import sys

from support import SAMPLES, run

RELEASE = SAMPLES / "release-0.1"


def test_text_is_generated_with_no_copy():
    printed = run(sys.executable, RELEASE / "generate_text.py", "--tokens", "3").stdout
    assert "a language is to learn a" in printed and "copied         0 B" in printed and "by address     0 B" in printed


def test_the_top_class_equals_torchs():
    _, on_qnn, on_torch = run(sys.executable, RELEASE / "classify_images.py").stdout.splitlines()[0].split(" | ")
    assert on_qnn.removeprefix("QNN: ") == on_torch.removeprefix("torch: ")
