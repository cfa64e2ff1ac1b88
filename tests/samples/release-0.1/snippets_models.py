import numpy as np

import qnn_exec as qe

b = qe.GraphBuilder("main")
x = b.input("x", (1, 64), "float32")
product = b.op("MatMul", [x, b.constant("w", np.eye(64, dtype="float32"))], (1, 64), name="product")
b.output(b.op("Softmax", [product], (1, 64), name="y", params={"axis": 1}))

assert all(node.supported for node in qe.check(b, soc="SM8650"))
with qe.compile([b], soc="sm8650", dump=["product"]) as ctx:
    assert list(ctx.graph().run({"x": np.ones((1, 64), "float32")})) == ["product", "y"]
    ctx.save("model.bin")

q = qe.GraphBuilder("quantized")
steps = qe.Quantization(scale=0.5, zero_point=128)
x = q.input("x", (4,), "uint8", steps)
q.output(q.op("ElementWiseAdd", [x, x], (4,), name="y", quantization=steps))

graph = qe.compile([q]).graph()
stored = graph.inputs["x"].quantize([-1, 0, 1, 2])
assert graph.outputs["y"].dequantize(graph.run({"x": stored})["y"]).tolist() == [-2, 0, 2, 4]

n = qe.GraphBuilder("shift")
operands = [n.input("x", (4,), "float32"), n.constant("bias", shape=(4,), dtype="float32")]
n.output(n.op("ElementWiseAdd", operands, (4,), name="y"))
qe.Program([n, q]).save("model.qnnp")

init = qe.InitContext(method_name="shift", named_data={"bias": [1, 2, 3, 4]})
with qe.load("model.qnnp", init=init) as ctx:
    assert ctx.graph().bind().run()["y"].round().tolist() == [1, 2, 3, 4]
