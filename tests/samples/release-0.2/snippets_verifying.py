import numpy as np
import onnx.parser

import qnn_exec as qe

model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 19]>
    size (float[batch,4] x) => (float[batch,4] y) {
        [square] a = Mul(x, x)
        [root] y = Sqrt(a)
    }""")

assert qe.verify(model, shapes={"batch": 2}).ok
report = qe.verify(model, {"x": np.float32([[1, 2, 3, 4], [1, 2, 3, 4000]])})
assert not report.ok and report.node == "square"
print(report)
