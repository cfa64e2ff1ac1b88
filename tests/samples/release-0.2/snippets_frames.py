import numpy as np

import qnn_exec as qe
import sharedmem as sm

b = qe.GraphBuilder()
b.output(b.op("Relu", [b.input("pixels", (1, 3, 48, 64), "float16")], (1, 3, 48, 64), name="y"))
step = qe.compile([b], backend="sim").graph().bind()
pixels = step.inputs["pixels"][0]

# (frame / 255 - mean) / deviation, as one multiplication and one addition
mean, deviation = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))
scale, bias = 1 / (255 * deviation), -mean / deviation

frame = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
sm.convert(frame.transpose(2, 0, 1), pixels, scale, bias)
step.run()
assert np.allclose(pixels, (frame.transpose(2, 0, 1) / 255 - mean) / deviation, atol=0.002)

q = qe.Quantization(scale=0.0187, zero_point=114)  # from graph.inputs["pixels"].quantization
stored = sm.empty((3, 48, 64), "uint8")
sm.convert(frame.transpose(2, 0, 1), stored, scale / q.scale, bias / q.scale + q.zero_point)
assert np.allclose((stored - 114.0) * 0.0187, pixels, atol=0.012)

import cv2

camera_frame = np.full((1080, 1920, 3), (255, 128, 0), np.uint8)  # BGR, as from capture.read(camera_frame)
small = np.empty((48, 64, 3), np.uint8)
assert cv2.resize(camera_frame, (64, 48), dst=small) is small
sm.convert(small[..., ::-1].transpose(2, 0, 1), pixels, scale, bias)

height, width, pitch = 48, 64, 128
buffer = sm.Buffer(pitch * height * 3 // 2)  # from a camera: sm.Buffer.from_fd(fd, readonly=True)
luma = buffer.tensor((height, width), "uint8", strides=(pitch, 1)).numpy()
chroma = buffer.tensor((height // 2, width // 2, 2), "uint8", offset=pitch * height, strides=(pitch, 2, 1)).numpy()
luma[...], chroma[...] = 235, 128  # white

rgb = np.empty((height, width, 3), np.uint8)
with buffer.cpu_access(write=False):
    assert cv2.cvtColorTwoPlane(luma, chroma, cv2.COLOR_YUV2RGB_NV12, dst=rgb) is rgb
sm.convert(rgb.transpose(2, 0, 1), pixels, scale, bias)
assert np.all(rgb == 255)

b = qe.GraphBuilder()
shape = (1, 48, 64, 3)
raw = b.input("frame", shape, "uint8", qe.Quantization(1 / 255))
x = b.op("Dequantize", [raw], shape, "float32")
x = b.op("ElementWiseSubtract", [x, b.constant("mean", np.float32(mean.ravel()))], shape)
x = b.op("ElementWiseMultiply", [x, b.constant("gain", np.float32(1 / deviation.ravel()))], shape)
b.output(b.op("Transpose", [x], (1, 3, 48, 64), params={"perm": np.uint32([0, 3, 1, 2])}, name="normalized"))
step = qe.compile([b], backend="sim").graph().bind()

cv2.resize(camera_frame, (64, 48), dst=step.inputs["frame"][0])
with sm.no_copies():
    normalized = step.run()["normalized"]
assert np.allclose(normalized[0], (small.transpose(2, 0, 1) / 255 - mean) / deviation, atol=0.01)
