"""The pages and examples that need GStreamer, PyAV or a GPU API."""

import re
import sys

import pytest
from manual import run_page
from support import PROJECT, run


@pytest.mark.parametrize("page", ["docs/guide/video.md", "docs/guide/gpus.md"])
def test_the_snippets_run(page, tmp_path):
    assert run_page(PROJECT / page, tmp_path).stderr == ""


def test_a_gpu_writes_a_graphs_input_in_place():
    result = run(sys.executable, PROJECT / "examples/gpu_to_npu.py")
    errors = [float(error) for error in re.findall(r"differs from numpy by (\S+)", result.stdout)]
    assert len(errors) == 3 and max(errors) < 0.002
    assert result.stdout.endswith("copies for the NPU: 0\n") and result.stderr == ""
