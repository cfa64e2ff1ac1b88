"""Runs one ONNX model on a GPU and another on the NPU, and the first writes straight into the second's input.

IREE compiles the GPU's model for Vulkan:

    pip install iree-base-compiler iree-base-runtime
    python examples/gpu_to_npu.py
"""

import logging
import mmap

import iree.compiler
import iree.runtime as rt
import numpy as np
import onnx
from iree.compiler import ir
from iree.compiler.extras import onnx_importer

import qnn_exec as qe
import sharedmem as sm

logging.basicConfig(level=logging.ERROR)  # IREE would turn the root logger on, and with it QNN's chatter.

SHAPE = (1, 3, 224, 224)
TONE_CURVE = """
<ir_version: 8, opset_import: ["": 17]>
tone_curve (float[1, 3, 224, 224] light) => (float[1, 3, 224, 224] pixels) {
    root = Sqrt(light)
    pixels = Tanh(root)
}
"""
ROW_MEANS = """
<ir_version: 8, opset_import: ["": 17]>
row_means (float[1, 3, 224, 224] pixels) => (float[1, 3, 224] means) {
    means = ReduceMean<axes = [3], keepdims = 0>(pixels)
}
"""


def compile_for_gpu(model: onnx.ModelProto, *flags: str) -> bytes:
    """Return an executable whose function `main` takes the model's inputs, and then the buffers for its outputs."""
    info = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(model))
    with ir.Context() as context, ir.Location.unknown():
        module = info.create_module(context).operation
        onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
        # As imported, the function would return new buffers. Have it overwrite arguments instead.
        function = module.regions[0].blocks[0].operations[0]
        body = function.entry_block
        *_, ending = body.operations
        with ir.InsertionPoint(ending):
            for result in ending.operands:
                mutable = ir.Type.parse(str(result.type).replace("vtensor", "tensor"))
                out = body.add_argument(mutable, ir.Location.unknown())
                ir.Operation.create("torch.overwrite.tensor.contents", operands=[result, out])
            ir.Operation.create("func.return")
        ending.erase()
        function.function_type = ir.TypeAttr.get(ir.FunctionType.get(list(body.arguments.types), []))
        function.sym_name = ir.StringAttr.get("main")
        return iree.compiler.compile_str(str(module), input_type="onnx", extra_args=list(flags))


def on_both(device: rt.HalDevice, shape: tuple[int, ...]) -> tuple[np.ndarray, rt.HalBufferView]:
    """Return a new shared float32 array, and the GPU's view of the same memory."""
    pages = -(-4 * int(np.prod(shape)) // mmap.PAGESIZE)
    memory = sm.Buffer(pages * mmap.PAGESIZE, alignment=mmap.PAGESIZE)  # Vulkan imports only whole pages.
    imported = device.allocator.import_host_allocation(
        memoryview(memory), rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE, rt.BufferUsage.DEFAULT
    )
    return memory.tensor(shape, "float32").numpy(), rt.HalBufferView(imported, shape, rt.HalElementType.FLOAT_32)


def main() -> None:
    gpu = rt.Config("vulkan")
    executable = compile_for_gpu(onnx.parser.parse_model(TONE_CURVE), "--iree-hal-target-device=vulkan")
    tone_curve = rt.load_vm_module(rt.VmModule.copy_buffer(gpu.vm_instance, executable), gpu).main
    (light, light_on_gpu), (pixels, pixels_on_gpu) = on_both(gpu.device, SHAPE), on_both(gpu.device, SHAPE)

    context = qe.compile_onnx(onnx.parser.parse_model(ROW_MEANS), backend="sim")
    row_means = context.graph().bind({"pixels": pixels})

    random = np.random.default_rng(0)
    with sm.profile() as profile:
        for number in range(1, 4):
            light[...] = number * random.random(SHAPE) * random.random((1, 3, 224, 1))
            tone_curve(light_on_gpu, pixels_on_gpu)  # This returns once the GPU has finished.
            means = row_means.run()["means"]
            error = abs(means - np.tanh(np.sqrt(light)).mean(axis=3)).max()
            print(f"picture {number}: mean {means.mean():.3f}, differs from numpy by {error:.4f}")
    print(f"copies for the NPU: {len(profile.copies)}")


if __name__ == "__main__":
    main()
