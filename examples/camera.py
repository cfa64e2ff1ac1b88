"""A stand-in for a camera, and a graph that is fed from it. copies_before.py and copies_after.py use both.

Run by itself, it takes NV12 frames of another size into the graph's input, each in one pass.
"""

from collections.abc import Iterator

import numpy as np

import qnn_exec as qe
import sharedmem as sm

HEIGHT, WIDTH = 1080, 1920


def light_meter() -> qe.GraphBuilder:
    """Takes planar pixels from 0 to 1, and averages each colour over three rows."""
    builder = qe.GraphBuilder("light_meter")
    pixels = builder.input("pixels", (1, 3, HEIGHT, WIDTH), "float16")
    numbers = builder.constant("row_numbers", np.int32([270, 540, 810]))
    rows = builder.op("Gather", [pixels, numbers], (1, 3, 3, WIDTH), params={"axis": 2})
    builder.output(builder.op("ReduceMean", [rows], (1, 3), name="colour", params={"axes": np.uint32([2, 3])}))
    return builder


def frames(count: int = 10) -> Iterator[np.ndarray]:
    """Interleaved bytes. As a driver does, it fills the same buffer for every frame."""
    frame = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    for number in range(count):
        for channel, level in enumerate((20 * number % 256, 102, 51)):
            frame[..., channel].fill(level)
        yield frame


def nv12_frames(count: int = 3) -> Iterator[sm.Frame]:
    """720p with padded rows, as `sm.Camera` gives it: an orange that grows brighter."""
    memory = np.empty((720 * 3 // 2, 1536), np.uint8)
    luma, chroma = sm.Frame(memory, "nv12").planes
    chroma[...] = 90, 170
    for number in range(count):
        luma.fill(80 + 5 * number)
        yield sm.Frame(memory, "nv12", matrix="bt709", size=(1280, 720), sequence=number)


if __name__ == "__main__":
    with qe.compile([light_meter()], backend="sim") as context, sm.no_copies():
        step = context.graph().bind()
        for frame in nv12_frames():
            sm.convert_frame(frame, step.inputs["pixels"], scale=1 / 255, fit="letterbox")
            print(f"frame {frame.sequence}:", *(f"{level:.2f}" for level in step.run()["colour"][0]))
