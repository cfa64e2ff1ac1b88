"""Input that would run, but not as its author meant."""

import numpy as np
import pytest
from graphs import doubler

import qnn_exec as qe
import sharedmem as sm


@pytest.mark.parametrize("backend", ["sim", "htp"])
def test_int64_values_beyond_32_bits_are_refused(backend):
    b = qe.GraphBuilder()
    narrow = b.op("Cast", [b.input("x", (1000,), "int64")], (1000,), "int32")
    b.output(b.op("Cast", [b.op("Reshape", [narrow], (10, 100))], (10, 100), "int64", name="y"))
    graph = qe.compile(b, backend=backend).graph()
    step = graph.bind()
    x = step.inputs["x"]
    for run in (step.run, lambda: graph.run({"x": x}), lambda: graph.run({"x": x.tolist()})):
        x[:2] = [2**31 - 1, 1 - 2**31]
        for value in (2**40 + 7, 2**31, -(2**31)):
            x[-1] = value
            with pytest.raises(ValueError, match=f"'x' holds {value}, which is out of range"):
                run()
        x[-1] = -5
        assert np.array_equal(run()["y"].ravel(), x)


def test_integers_of_another_type_for_a_quantized_input():
    def doubling(steps):
        b = qe.GraphBuilder()
        x = b.input("x", (4,), "uint16", steps)
        b.output(b.op("ElementWiseAdd", [x, x], (4,), name="y", quantization=qe.Quantization(2 * steps.scale)))
        graph = qe.compile(b).graph()
        return lambda values: graph.outputs["y"].dequantize(graph.run({"x": values})["y"]).round().tolist()

    pixels, run = np.array([0, 64, 128, 255], "uint8"), doubling(qe.Quantization(255 / 65535))
    for ambiguous in (pixels, pixels.tolist(), pixels > 0):
        with pytest.raises(TypeError, match=r"real numbers.*float32.*stored values.*uint16"):
            run(ambiguous)
    stored = pixels.astype("uint16") * 257
    assert run(pixels.astype("float32")) == run(stored) == run(stored.astype(">u2")) == [0, 128, 256, 510]
    assert doubling(qe.Quantization(1.0))(pixels // 2 * 2) == [0, 128, 256, 508]


@pytest.mark.parametrize(
    ("shape", "advice"),
    [
        ((1, 8, 8, 3), "transpose it, as in x.transpose(0, 3, 1, 2)"),
        ((8, 8, 3), "transpose it, as in x[None].transpose(0, 3, 1, 2)"),
        ((1, 1, 8, 8, 3), "transpose it"),
        ((3, 8, 8), "reshape it"),
        ((192,), "reshape it"),
        ((1, 3, 8, 9), "fixed when it is compiled"),
    ],
)
def test_the_advice_for_another_shape(shape, advice):
    with pytest.raises(ValueError) as caught:
        qe.compile(doubler(shape=(1, 3, 8, 8))).graph().run({"x0": sm.empty(shape, "float32")})
    assert str(caught.value).endswith(advice)
