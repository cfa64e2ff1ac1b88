"""copies_before.py in one pass, from the camera's buffer into the graph's input. `no_copies` keeps the run that way."""

import numpy as np
from camera import frames, light_meter

import qnn_exec as qe
import sharedmem as sm


def prepare(frame: np.ndarray, pixels: np.ndarray) -> None:
    sm.convert_frame(sm.Frame(frame, "rgb"), pixels, scale=1 / 255)


if __name__ == "__main__":
    with qe.compile([light_meter()], backend="sim") as context, sm.no_copies():
        step = context.graph().bind()
        for frame in frames():
            prepare(frame, step.inputs["pixels"])
            colour = step.run()["colour"]
        print("colour of the last frame:", *(f"{level:.2f}" for level in colour[0]))
