import numpy as np
import onnx

import qnn_exec as qe
import sharedmem as sm

text = '<ir_version: 9, opset_import: ["" : 17]> g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }'
onnx.save(onnx.parser.parse_model(text), "model.onnx")

session = qe.InferenceSession("model.onnx")  # was onnxruntime.InferenceSession("model.onnx")
assert session.get_inputs()[0].shape == ["N", 4]
(y,) = session.run(None, {"x": np.full((2, 4), -1, "float32")})
assert not y.any()

x, y = sm.zeros((2, 4), "float32"), sm.empty((2, 4), "float32")
binding = session.io_binding()
binding.bind_cpu_input("x", x)
binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
x[...] = 3
session.run_with_iobinding(binding)
assert np.allclose(y, 3)
