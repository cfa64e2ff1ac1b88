"""Finds objects in a video file or a camera's frames, and writes a video with their boxes drawn.

    python examples/export_detr.py detr.onnx
    python examples/detect_objects.py detr.onnx street.mp4 -o boxes.mp4
    python examples/detect_objects.py detr.onnx /dev/video0 --frames 100

The model is any ONNX detector with DETR's interface. It takes one normalized RGB image of a fixed size, and gives
`logits` and `pred_boxes`. A text file of the same name has a label on each line.
"""

import argparse
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import cv2
import numpy as np

import qnn_exec as qe
import sharedmem as sm

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
# (pixel / 255 - MEAN) / DEVIATION, as one multiplication and one addition. The borders become zeros.
PREPARATION = {"scale": 1 / (255 * DEVIATION), "bias": -MEAN / DEVIATION, "fit": "letterbox", "fill": 255 * MEAN}
GREEN = (0, 255, 0)

Found = list[tuple[int, float, list[int]]]  # each object's class, its score, and its box in the frame


@contextlib.contextmanager
def opened(source: Path) -> Iterator[tuple[Iterable[sm.Frame], float]]:
    """Give the frames of a camera or a file, each where it was captured or decoded, and their rate."""
    if source.is_char_device():
        with sm.Camera(source) as camera:
            yield camera, camera.fps or 30
    else:
        with av.open(source) as video:
            stream = video.streams.video[0]
            yield map(sm.Frame.from_av, video.decode(stream)), float(stream.average_rate or 30)


def detect(graph: qe.Graph, frames: Iterable[sm.Frame], threshold: float) -> Iterator[tuple[sm.Frame, Found]]:
    """Yield each frame with its objects. While the graph runs on one binding, the next frame goes into the other."""
    steps = graph.bind(), graph.bind()

    def run(step: qe.Binding, frame: sm.Frame, placement: sm.Placement) -> tuple[sm.Frame, Found]:
        outputs, (pixels,) = step.run(), step.inputs.values()
        odds = np.exp(outputs["logits"][0] - outputs["logits"][0].max(axis=1, keepdims=True))
        scores = (odds / odds.sum(axis=1, keepdims=True))[:, :-1]  # The last class is "nothing".
        centres, sizes = np.hsplit(outputs["pred_boxes"][0] * np.tile(pixels.shape[:1:-1], 2), 2)
        boxes = placement.to_frame(np.hstack([centres - sizes / 2, centres + sizes / 2])).round().astype(int)
        found = zip(scores.argmax(axis=1), scores.max(axis=1), boxes.tolist(), strict=True)
        return frame, [(kind, score, box) for kind, score, box in found if score > threshold]

    with ThreadPoolExecutor(1) as npu:
        running = None
        for step, frame in zip(itertools.cycle(steps), frames):
            placement = sm.convert_frame(frame, *step.inputs.values(), **PREPARATION)
            before, running = running, npu.submit(run, step, frame, placement)
            if before:
                yield before.result()
        if running:
            yield running.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("source", type=Path, help="a video file, or a camera such as /dev/video0")
    parser.add_argument("-o", "--output", default="boxes.mp4")
    parser.add_argument("--frames", type=int, help="stop after this many, and not at the end or at Ctrl-C")
    parser.add_argument("--threshold", type=float, default=0.8)
    parser.add_argument("--backend", default="sim", help="htp on a device")
    arguments = parser.parse_args()

    labels = arguments.model.with_suffix(".txt").read_text("utf-8").splitlines()
    context = qe.compile_onnx(arguments.model, backend=arguments.backend, cpu_fallback=True)
    with context, opened(arguments.source) as (frames, rate), av.open(arguments.output, "w") as video:
        stream, canvas = video.add_stream("h264", round(rate)), None
        results = detect(context.graph(), itertools.islice(frames, arguments.frames), arguments.threshold)
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(results):
            for number, (frame, found) in enumerate(results):
                if canvas is None:
                    canvas = np.empty((*frame.size[::-1], 3), np.uint8)
                    stream.width, stream.height = (side + side % 2 for side in frame.size)
                sm.convert_frame(frame, canvas)
                for kind, score, (x0, y0, x1, y1) in found:
                    print(f"frame {number}: {labels[kind]} {score:.2f} at {x0} {y0} {x1} {y1}")
                    cv2.rectangle(canvas, (x0, y0), (x1, y1), GREEN, 3)
                    cv2.putText(canvas, labels[kind], (x0 + 5, y0 + 20), cv2.FONT_HERSHEY_SIMPLEX, 0.6, GREEN, 2)
                video.mux(stream.encode(av.VideoFrame.from_ndarray(canvas, "rgb24")))
        video.mux(stream.encode())


if __name__ == "__main__":
    main()
