import logging

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

import qnn_exec as qe

text = '<ir_version: 9, opset_import: ["" : 21]> g (float[1,64] x) => (float[1,64] y) { y = Tanh(x) }'
onnx.save(onnx.parser.parse_model(text), "float.onnx")
samples = np.random.default_rng(0).uniform(-2, 2, (16, 1, 64)).astype("float32")


class Samples(CalibrationDataReader):
    feeds = ({"x": sample} for sample in samples)

    def get_next(self):
        return next(self.feeds, None)


logging.disable(logging.WARNING)  # The tools advise on preprocessing, which this model does not need.
config = get_qnn_qdq_config("float.onnx", Samples(), activation_type=QuantType.QUInt16)
quantize("float.onnx", "quantized.onnx", config)

graph = qe.compile_onnx("quantized.onnx", soc="QCS6490").graph()
assert np.allclose(graph.run({"x": samples[0]})["y"], np.tanh(samples[0]), atol=0.01)
