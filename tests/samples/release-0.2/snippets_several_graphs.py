import numpy as np
import onnx
import onnx.parser

import qnn_exec as qe

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20]>
    project (float[S, 256] x) => (float[S, 256] y) { y = MatMul(x, w) }""")
model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(256, dtype="float32"), "w"))
onnx.save(model, "llm.onnx")

ctx = qe.compile(
    [
        qe.OnnxModel("llm.onnx", name="prefill", shapes={"S": 32}),
        qe.OnnxModel("llm.onnx", name="decode", shapes={"S": 1}),
    ],
    soc="SM8650",
)
assert ctx.graph("prefill").inputs["x"].shape == (32, 256)
assert ctx.graph("decode").run({"x": np.ones((1, 256), "float32")})["y"].shape == (1, 256)
ctx.save("llm.bin")
