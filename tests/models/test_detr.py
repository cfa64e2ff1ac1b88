"""examples/detect_objects.py with the real DETR."""

import re
import sys

import av
import numpy as np
from matplotlib.cbook import get_sample_data
from pictures import write_video
from PIL import Image
from support import PROJECT, run

EXAMPLES = PROJECT / "examples"


def test_the_detector_follows_a_portrait_across_a_video(tmp_path):
    portrait = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((307, 360))
    pictures = np.full((2, 360, 480, 3), 60, np.uint8)
    pictures[0, :, :307] = pictures[1, :, 160:467] = portrait
    write_video(tmp_path / "in.mp4", pictures)

    run(sys.executable, EXAMPLES / "export_detr.py", "detr.onnx", "--size", 256, 192, cwd=tmp_path)
    result = run(sys.executable, EXAMPLES / "detect_objects.py", "detr.onnx", "in.mp4", cwd=tmp_path)
    ties = np.array([box.split() for box in re.findall(r"frame \d: tie \S+ at (.*)", result.stdout)], int)
    np.testing.assert_allclose((ties[:, 0] + ties[:, 2]) / 2, [158, 158 + 160], atol=15)
    assert re.findall(r"frame (\d): person", result.stdout) == ["0", "1"]
    with av.open(tmp_path / "boxes.mp4") as video:
        assert len(list(video.decode(video=0))) == 2
