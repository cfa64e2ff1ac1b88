import numpy as np
import onnx.parser

import qnn_exec as qe

model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 19]>
    demo (float[batch,3,3] x) => (float[batch] y, int64[3] shape) {
        [rectify] a = Relu(x)
        [determinant] d = Det(a)
        [negate] y = Neg(d)
        shape = Shape(x)
    }""")

ctx = qe.compile_onnx(model, shapes={"batch": 2}, cpu_fallback=True)
graph = ctx.graph()
assert [(part.device, *part.nodes) for part in graph.parts] == [
    ("npu", "rectify"),
    ("cpu", "determinant"),
    ("npu", "negate"),
]
assert graph.run({"x": np.ones((2, 3, 3), "float32")})["shape"].tolist() == [2, 3, 3]
ctx.save("model.onnx")
