import qnn_exec as qe
import sharedmem as sm

b = qe.GraphBuilder()
b.output(b.op("Relu", [b.input("x", (1, 4096), "float32")], (1, 4096), name="y"))
graph, frame, x = qe.compile([b], backend="sim").graph(), sm.zeros((1, 4096), "uint8"), sm.zeros((1, 4096), "float32")
for _ in range(4):
    scaled = frame / 255
    x[...] = scaled
    kept = frame.copy()
    graph.run({"x": x})
