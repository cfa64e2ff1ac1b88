import numpy as np

import qnn_exec as qe
import sharedmem as sm

b = qe.GraphBuilder()
b.output(b.op("Relu", [b.input("x", (1, 64), "float32")], (1, 64), name="y"))

# Or qe.load("model.bin"), or qe.compile_onnx("model.onnx"). A board is meant to use backend="htp".
with qe.compile([b], backend="sim") as ctx:
    x = sm.empty((1, 64), "float32")  # a plain numpy array, in memory with an fd behind it
    x[...] = np.linspace(-1, 1, 64)
    y = ctx.graph().run({"x": x}, copy=False)["y"]
assert np.allclose(y, np.maximum(x, 0), atol=1e-3)
