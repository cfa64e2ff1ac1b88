"""A camera loop as it is often written. See where its time goes with `qnn-exec profile examples/copies_before.py`."""

import numpy as np
import torch
from camera import frames, light_meter

import qnn_exec as qe


def prepare(frame: np.ndarray) -> torch.Tensor:
    image = frame.copy()
    image = image / 255
    image = image.astype(np.float32)
    return torch.from_numpy(image).permute(2, 0, 1).contiguous()[None]


if __name__ == "__main__":
    with qe.compile([light_meter()], backend="sim") as context:
        graph = context.graph()
        for frame in frames():
            colour = graph.run({"pixels": prepare(frame)})["colour"]
        print("colour of the last frame:", *(f"{level:.2f}" for level in colour[0]))
