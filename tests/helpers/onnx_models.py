"""Small ONNX models, and onnxruntime-qnn's own way of compiling them."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from child import run_child
from onnx import TensorProto, helper, numpy_helper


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
    def child(source, target, embedded):
        import onnxruntime_qnn as qnn

        onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
        options = onnxruntime.SessionOptions()
        for key, value in (("enable", "1"), ("file_path", target), ("embed_mode", str(int(embedded)))):
            options.add_session_config_entry(f"ep.context_{key}", value)
        devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME]
        settings = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": "60", "htp_arch": "73"}
        options.add_provider_for_devices(devices, settings)
        onnxruntime.InferenceSession(source, options)

    run_child(child, source, target, embedded)
    return target


def parsed(text, opset=19, **weights):
    """A model from `onnx.parser` text, with further initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def reference(model, inputs):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


def assert_agrees(found, wanted, tolerance=0.02):
    assert list(found) == list(wanted)
    for name, value in wanted.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        if value.dtype.kind == "f":
            np.testing.assert_allclose(found[name], value, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], value, err_msg=name)


def quantized_dense():
    """y = x @ w, as a quantizer leaves it: with float edges."""
    text = """g (float[2,16] x) => (float[2,8] y) {
        xq = QuantizeLinear(x, fine, zero)   a = DequantizeLinear(xq, fine, zero)   b = DequantizeLinear(w, fine, zero)
        [product] p = MatMul(a, b)
        yq = QuantizeLinear(p, coarse, zero)   y = DequantizeLinear(yq, coarse, zero) }"""
    weights = np.random.default_rng(0).integers(28, 228, (16, 8), np.uint8)
    return parsed(text, w=weights, fine=np.float32(0.01), coarse=np.float32(0.04), zero=np.uint8(128))


def run_with_onnxruntime_qnn(paths, inputs, folder):
    """Each EPContext model's outputs, from a process of its own. `inputs` has a mapping for each."""
    for index, arrays in enumerate(inputs):
        np.savez(folder / f"in{index}.npz", **arrays)

    def child(folder, paths):
        import onnxruntime_qnn as qnn

        onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
        devices, sessions = [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME], []
        for index, path in enumerate(paths):
            options = onnxruntime.SessionOptions()
            options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path(), "soc_model": "57"})
            sessions.append(session := onnxruntime.InferenceSession(path, options, enable_fallback=False))
            results = session.run(None, dict(np.load(f"{folder}/in{index}.npz")))
            np.savez(
                f"{folder}/out{index}.npz", **{o.name: r for o, r in zip(session.get_outputs(), results, strict=True)}
            )

    run_child(child, folder, list(map(str, paths)))
    return [dict(np.load(folder / f"out{index}.npz")) for index in range(len(paths))]
