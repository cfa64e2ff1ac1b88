"""Small ONNX models, and onnxruntime-qnn's own way of compiling them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from support import python


def save_model(path, nodes, inputs, outputs, weights, **options):
    def described(shapes):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "model", described(inputs), described(outputs), tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path, **options)
    return path


def dense(path, weights, batch="batch", **options):
    """out/y:0 = relu(in/x:0 @ weights)"""
    nodes = [
        helper.make_node("MatMul", ["in/x:0", "w"], ["product"]),
        helper.make_node("Relu", ["product"], ["out/y:0"]),
    ]
    return save_model(
        path,
        nodes,
        {"in/x:0": [batch, len(weights)]},
        {"out/y:0": [batch, weights.shape[1]]},
        {"w": weights},
        **options,
    )


def compile_with_onnxruntime(source, target, embedded):
    code = """
        import onnxruntime as ort, onnxruntime_qnn as qnn
        ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
        options = ort.SessionOptions()
        for key, value in (("enable", "1"), ("file_path", sys.argv[2]), ("embed_mode", sys.argv[3])):
            options.add_session_config_entry(f"ep.context_{key}", value)
        devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
        settings = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": "60", "htp_arch": "73"}
        options.add_provider_for_devices(devices, settings)
        ort.InferenceSession(sys.argv[1], options)
    """
    python(code, source, target, int(embedded))
    return target
