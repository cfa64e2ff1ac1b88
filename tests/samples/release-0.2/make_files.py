"""Wrote the files in saved/. It was run once, with release 0.2 installed: `python make_files.py`."""

import os
import pickle
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx.parser

import qnn_exec as qe
import sharedmem as sm

HEADER = '<ir_version: 10, opset_import: ["": 19]>'
SPLIT = """split (float[N,2,2] x) => (float[N] y, float[N,2,2] a) <float gain = {3}> {
    [rectify] a = Relu(x)   [determinant] d = Det(a)   [scale] y = Mul(d, gain) }"""
QUANTIZED = """quantized (float[1,4] x) => (float[1,4] y) <float coarse = {0.5}, float fine = {0.25}, uint8 zero = {100}> {
    xq = QuantizeLinear(x, coarse, zero)   a = DequantizeLinear(xq, coarse, zero)   [double] b = Add(a, a)
    yq = QuantizeLinear(b, fine, zero)   y = DequantizeLinear(yq, fine, zero) }"""


def parsed(text):
    return onnx.parser.parse_model(HEADER + text)


def save_models():
    with tempfile.TemporaryDirectory() as cache:
        os.environ["QNN_EXEC_CACHE"] = cache
        split = qe.compile_onnx(parsed(SPLIT), shapes={"N": 2}, cpu_fallback=True)
        split.save("split.onnx")
        (entry,) = Path(cache).glob("*.qnncache")
        shutil.copy(entry, "split.qnncache")
        os.environ["QNN_EXEC_CACHE_LIMIT"] = "0"
    sizes = {"one": 1, "two": 2}
    graphs = [qe.OnnxModel(parsed(SPLIT), name, {"N": size}, cpu_fallback=True) for name, size in sizes.items()]
    qe.compile(graphs).save("graphs.onnx")
    qe.compile_onnx(parsed(QUANTIZED), quantized_io=True).save("quantized_io.onnx")
    return split.graph()


def save_pickles(split):
    builder, steps = qe.GraphBuilder("g"), qe.Quantization(0.5, 128)
    x = builder.input("x", (4,), "uint8", steps)
    ones = builder.constant("ones", np.full(4, 130, "uint8"), quantization=steps)
    y = builder.op("ElementWiseAdd", [x, ones], (4,), name="y", quantization=steps)
    builder.output(y)

    with sm.profile(libraries=True) as profile:
        split.run({"x": np.ones((2, 2, 2))})
    Path("profile.json").write_text(profile.to_json().replace(__file__, "script.py"))
    session = qe.InferenceSession(parsed("g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }").SerializeToString())
    tensor, arena = sm.Tensor((2, 2), "int16"), sm.Arena({"a": (2, "int8"), "b": (1, "float32")})
    tensor.numpy()[:], arena["a"].numpy()[:], arena["b"].numpy()[:] = [[1, 2], [3, 4]], [5, 6], 7
    objects = {
        "Arena": arena,
        "Buffer": tensor.buffer,
        "Copy": sm.Copy("x", "graph", "copied", "dtype", "script.py", 7, 2, 512, 0.5),
        "CopyError": sm.CopyError("a copy"),
        "CustomMemTensorInfo": sm.CustomMemTensorInfo(4096, 4352, 256, 8, (2,), "float32"),
        "Event": sm.Event("run", 1, 2, 0, "script.py", 7, "graph", backend="sim"),
        "GraphBuilder": builder,
        "InitContext": qe.InitContext(method_name="g"),
        "Location": sm.Location(3, 256, 16, 4096),
        "ModelMetadata": session.get_modelmeta(),
        "NodeArg": session.get_inputs()[0],
        "NodeSupport": qe.NodeSupport("g", "n", "Relu", True, ""),
        "OnnxModel": qe.OnnxModel(parsed(SPLIT).SerializeToString(), "one", {"N": 1}, cpu_fallback=True),
        "Part": split.parts[1],
        "Program": qe.Program(builder),
        "QnnError": qe.QnnError("a refusal", "memRegister", 8003),
        "Quantization": qe.Quantization([0.5, 2], [1, 0], axis=0),
        "Stats": sm.Stats("memfd", 1, 256, 512, 2048, 0, 1, 4096),
        "Temporary": profile.temporaries[0]._replace(filename="script.py", lineno=7),
        "Tensor": tensor,
        "TensorSpec": qe.TensorSpec("x", (4,), np.dtype("uint8"), 4, steps),
        "Value": y,
        "VerifyReport": qe.verify(parsed(SPLIT), shapes={"N": 2}),
    }
    Path("objects.pickle").write_bytes(pickle.dumps({name: pickle.dumps(value) for name, value in objects.items()}))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.chdir(Path(__file__).with_name("saved"))
    save_pickles(save_models())
