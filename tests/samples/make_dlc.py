"""Makes the .dlc samples in this folder from the ONNX models below, with onnxruntime-qnn's converter."""

import shutil
import tempfile
from pathlib import Path

import onnx.parser
import onnxruntime
import onnxruntime_qnn

HEADER = '<ir_version: 10, opset_import: ["": 20]>'
MODELS = {
    "layers": """
        g (float[2, 3] zeta, float[2, 2] alpha) => (float[2, 2] y, float[2, 2] product)
        <float[3, 2] w = {1, -2, 3, 0.5, -1, 2}> {
            product = MatMul(zeta, w)
            difference = Sub(product, alpha)
            y = Relu(difference)
        }""",
    "quantized": """
        g (uint8[2, 3] x) => (uint8[2, 3] y)
        <float half = {0.5}, float one = {1}, uint8 ten = {10}, uint8 twenty = {20}> {
            real = DequantizeLinear(x, half, ten)
            doubled = Add(real, real)
            y = QuantizeLinear(doubled, one, twenty)
        }""",
}


def write_dlc(model: bytes, path: Path) -> None:
    libraries = Path(onnxruntime_qnn.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "backend_path": str(libraries / "libQnnHtp.so"),
            "soc_model": "57",
            "offload_graph_io_quantization": "0",
            "dump_qnn_ir_dlc": "1",
            "dump_qnn_ir_dlc_dir": folder,
            "qnn_ir_backend_path": str(libraries / "libQnnIr.so"),
        }
        options = onnxruntime.SessionOptions()
        devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == "QNNExecutionProvider"]
        options.add_provider_for_devices(devices[:1], settings)
        onnxruntime.InferenceSession(model, options, enable_fallback=False)
        (written,) = Path(folder).glob("*.dlc")
        shutil.copyfile(written, path)


if __name__ == "__main__":
    onnxruntime.register_execution_provider_library("QNNExecutionProvider", onnxruntime_qnn.get_library_path())
    for name, text in MODELS.items():
        write_dlc(onnx.parser.parse_model(HEADER + text).SerializeToString(), Path(__file__).with_name(f"{name}.dlc"))
