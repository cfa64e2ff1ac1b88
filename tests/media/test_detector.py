"""examples/detect_objects.py, with a small detector whose right answer is known. models/test_detr.py has a real one."""

import re
import runpy
import threading
from types import SimpleNamespace

import av
import numpy as np
import onnx
import pytest
from pictures import write_video
from support import PROJECT

import qnn_exec as qe
import sharedmem as sm

# The box around whatever is red, from the rows and columns that have some.
RED_FINDER = """
<ir_version: 8, opset_import: ["": 17]>
red_finder (float[1, 3, 96, 128] pixels) => (float[1, 1, 2] logits, float[1, 1, 4] pred_boxes)
    <float[1, 3, 1, 1] redness = {4, -4, 0}, float[1] bar = {-8}, float zero = {0}, float one = {1},
     float tiny = {0.001}, float[1, 2] sure = {100, 0}, float[2] doubt = {0, 3}>
{
    score = Conv(pixels, redness, bar)
    red = Clip(score, zero, one)
    columns = ReduceMax<axes = [2], keepdims = 0>(red)
    rows = ReduceMax<axes = [3], keepdims = 0>(red)
    width = ReduceMean<axes = [2]>(columns)
    height = ReduceMean<axes = [2]>(rows)
    x_moment = MatMul(columns, xs)
    y_moment = MatMul(rows, ys)
    moments = Concat<axis = 2>(x_moment, y_moment)
    size = Concat<axis = 2>(width, height)
    divisor = Max(size, tiny)
    centre = Div(moments, divisor)
    pred_boxes = Concat<axis = 2>(centre, size)
    evidence = MatMul(width, sure)
    logits = Add(evidence, doubt)
}
"""
BOXES = [(20, 30, 120, 100), (150, 10, 300, 90), None, (60, 90, 140, 170), (200, 100, 280, 160)]


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(PROJECT / "examples/detect_objects.py")))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("detector") / "red.onnx", onnx.parser.parse_model(RED_FINDER)
    for name, count in (("xs", 128), ("ys", 96)):
        places = np.float32(np.arange(count) + 0.5)[:, None] / count**2
        model.graph.initializer.append(onnx.numpy_helper.from_array(places, name))
    onnx.save(model, path)
    path.with_suffix(".txt").write_text("red thing\n")
    return path


def picture(box):
    pixels = np.full((180, 320, 3), 90, np.uint8)
    if box:
        pixels[box[1] : box[3], box[0] : box[2]] = 255, 0, 0
    return pixels


def test_each_frame_gets_its_own_box(example, model, tmp_path, monkeypatch, capsys):
    write_video(tmp_path / "in.mp4", list(map(picture, BOXES)), "bt709")
    monkeypatch.setattr("sys.argv", ["", str(model), str(tmp_path / "in.mp4"), "-o", str(tmp_path / "out.mp4")])
    example.main()

    lines = re.findall(r"frame (\d): red thing \S+ at (.*)", capsys.readouterr().out)
    found = {int(number): list(map(int, box.split())) for number, box in lines}
    assert list(found) == [0, 1, 3, 4]
    np.testing.assert_allclose(list(found.values()), list(filter(None, BOXES)), atol=3)
    with av.open(tmp_path / "out.mp4") as video:
        drawn = [frame.to_ndarray(format="rgb24").astype(int) for frame in video.decode(video=0)]
    for pixels, box in zip(drawn, BOXES, strict=True):
        rows, columns = np.nonzero(pixels[..., 1] > pixels[..., 0] + 100)
        if box:
            np.testing.assert_allclose([columns.min(), rows.min(), columns.max(), rows.max()], box, atol=5)
        else:
            assert abs(pixels - 90).max() < 20


def test_the_next_frame_is_captured_while_the_graph_runs(example, model):
    captured, runs = [threading.Event() for _ in range(len(BOXES) + 1)], iter(range(len(BOXES)))

    def frames():
        for event, box in zip(captured, BOXES, strict=False):
            event.set()
            yield sm.Frame(picture(box), "rgb")
        captured[-1].set()

    def bind():
        def run():
            assert captured[next(runs) + 1].wait(60)
            return step.run()

        step = context.graph().bind()
        return SimpleNamespace(inputs=step.inputs, run=run)

    with qe.compile_onnx(model, backend="sim", cpu_fallback=True) as context:
        results = [found for _, found in example.detect(SimpleNamespace(bind=bind), frames(), 0.8)]
    np.testing.assert_allclose([box for found in results for *_, box in found], list(filter(None, BOXES)), atol=3)
