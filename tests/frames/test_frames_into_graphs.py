"""A frame goes in one pass into a graph's input, whichever layout and type that was compiled for."""

import numpy as np
import pytest
from frame_reference import expected_pixels, frame_of, random_components
from onnx_models import parsed, reference

import qnn_exec as qe
import sharedmem as sm

MODEL = parsed(
    """g (float[1,3,16,40] image) => (maps) {
        q = QuantizeLinear(image, s, zero)   a = DequantizeLinear(q, s, zero)   b = DequantizeLinear(w, fine, zero)
        c = Conv(a, b)   r = QuantizeLinear(c, s, zero)   maps = DequantizeLinear(r, s, zero) }""",
    w=np.random.default_rng(0).integers(256, size=(8, 3, 1, 1), dtype=np.uint8),
    s=np.float32(0.02),
    fine=np.float32(0.003),
    zero=np.uint8(128),
)


@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize(
    ("options", "shape", "dtype"),
    [
        ({"channels_last": ["image"]}, (1, 16, 40, 3), np.float32),
        ({"half_io": True}, (1, 3, 16, 40), np.float16),
        ({"quantized_io": True, "channels_last": ["image"]}, (1, 16, 40, 3), np.uint8),
    ],
)
def test_from_nv12_to_the_models_result_with_no_copy(options, shape, dtype):
    components = random_components(np.random.default_rng(0), "nv12", 200, 80)
    frame, scale, bias = frame_of(components, "nv12"), np.array([0.017, 0.015, 0.01]), np.array([-2.1, -2, -1])
    with qe.compile_onnx(MODEL, backend="sim", **options) as context:
        graph = context.graph()
        step, image, maps = graph.bind(), graph.inputs["image"], graph.outputs["maps"]
        assert (image.shape, image.dtype) == (shape, dtype)
        with sm.profile() as profile, sm.no_copies():
            sm.convert_frame(frame, step.inputs["image"], scale, bias, quantization=image.quantization)
            found = step.run()["maps"]
    assert not profile.copies
    pixels = expected_pixels(components, frame, (0, 0, 200, 80), 40, 16)
    expected = reference(MODEL, {"image": np.float32((pixels.T * scale + bias).T[None])})["maps"]
    np.testing.assert_allclose(maps.dequantize(found) if maps.quantization else found, expected, atol=0.045)


def test_a_quantization_for_each_channel_is_that_of_the_spec():
    image = np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8)
    quantization = qe.Quantization((0.011, 0.017, 0.0053), (-3, 20, 0), axis=3)
    spec = qe.GraphBuilder().input("x", (1, 20, 40, 3), "int8", quantization).spec
    out = np.empty(spec.shape, spec.dtype)
    sm.convert_frame(sm.Frame(image, "rgb"), out, 1 / 128, -1, quantization=quantization)
    steps = np.abs(out - spec.quantize(image[None] / 128 - 1).astype(int))
    assert steps.max() <= 1 and steps.mean() < 0.01  # A tie may fall either way.
