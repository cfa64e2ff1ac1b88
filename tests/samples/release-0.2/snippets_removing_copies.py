import numpy as np

import qnn_exec as qe
import sharedmem as sm

b = qe.GraphBuilder()
b.output(b.op("Relu", [b.input("x", (1, 64), "float32")], (1, 64), name="y"))
graph = qe.compile([b], backend="sim").graph()

with sm.profile() as p:
    graph.run({"x": np.ones((1, 64))})
print(p)
(copy,) = p.copies
assert (copy.tensor, copy.nbytes, copy.reason) == ("x", 256, "dtype")
p.save("profile.html")

frame = np.zeros((1, 64), np.uint8)
with sm.profile(libraries=True) as p:
    for _ in range(10):
        scaled = frame / 255
        graph.run({"x": scaled.astype(np.float32)})
worst = p.temporaries[0]
assert (worst.library, worst.count, worst.nbytes) == ("numpy", 10, 10 * 64 * 8)

x = sm.zeros((1, 64), "float32")
with sm.no_copies():
    graph.run({"x": x})

try:
    graph.run({"x": x + 1}, copy=False)
except sm.CopyError as error:
    print(error)
