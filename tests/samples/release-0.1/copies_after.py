"""copies_before.py with the profile's two fixes. `no_copies` keeps it that way."""

import numpy as np
from blend_graph import blend, frames

import qnn_exec as qe
import sharedmem as sm

with qe.compile([blend()], backend="sim") as context, sm.no_copies():
    step = context.graph().bind()
    step.inputs["background"][...] = 0.5
    for frame in frames():
        np.divide(frame, np.float32(255), out=step.inputs["frame"])
        blended = step.run()["blended"]
    print(f"mean of the last frame: {blended.mean():.3f}")
