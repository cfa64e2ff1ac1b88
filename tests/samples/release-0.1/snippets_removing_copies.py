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

x = sm.zeros((1, 64), "float32")
with sm.no_copies():
    graph.run({"x": x})

try:
    graph.run({"x": x + 1}, copy=False)
except sm.CopyError as error:
    print(error)
