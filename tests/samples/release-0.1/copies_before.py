"""A loop that looks zero-copy, and is not. Run it with `qnn-exec profile examples/copies_before.py`."""

import numpy as np
from blend_graph import SHAPE, blend, frames

import qnn_exec as qe

with qe.compile([blend()], backend="sim") as context:
    graph = context.graph()
    background = np.full(SHAPE, 0.5, np.float32)
    for frame in frames():
        scaled = frame / 255
        blended = graph.run({"frame": scaled, "background": background})["blended"]
    print(f"mean of the last frame: {blended.mean():.3f}")
