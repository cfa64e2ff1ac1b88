"""`channels_last` and `half_io` change a model's interface, and the profile says when they would pay."""

import json

import numpy as np
import onnx
import pytest
from graphs import noise
from onnx_models import assert_agrees, parsed, reference

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._cli import main

pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("error::RuntimeWarning")]

STEM = parsed(
    """g (float[1,3,H,W] image, int32[2] n) => (maps, pooled, twice) {
        a = Conv<strides=[2,2]>(image, w)   maps = Relu(a)   pooled = GlobalMaxPool(maps)   twice = Add(n, n) }""",
    w=noise(8, 3, 2, 2),
)
FEED = {"image": noise(1, 3, 12, 20), "n": np.int32([1, 2])}
QUANTIZED = parsed(
    """g (float[1,3,12,20] image) => (maps) {
        q = QuantizeLinear(image, s, zero)   a = DequantizeLinear(q, s, zero)   b = DequantizeLinear(w, fine, zero)
        c = Conv<strides=[2,2]>(a, b)   r = QuantizeLinear(c, s, zero)   maps = DequantizeLinear(r, s, zero) }""",
    w=np.random.default_rng(0).integers(256, size=(8, 3, 2, 2), dtype=np.uint8),
    s=np.float32(0.05),
    fine=np.float32(0.003),
    zero=np.uint8(128),
)


def nhwc(array):
    return np.ascontiguousarray(np.moveaxis(array, 1, -1))


@pytest.mark.parametrize("half_io", [False, True])
def test_the_interface_changes_and_the_numbers_do_not(half_io, tmp_path):
    feed, dtype = {**FEED, "image": nhwc(FEED["image"])}, np.float16 if half_io else np.float32
    options = {"channels_last": ["image", "maps"], "half_io": half_io}
    qe.compile_onnx(STEM, samples=[feed], **options).save(tmp_path / "m.onnx")
    graph, wanted = qe.load(tmp_path / "m.onnx").graph(), reference(STEM, FEED)
    assert [(spec.shape, spec.dtype) for spec in graph.inputs.values()] == [((1, 12, 20, 3), dtype), ((2,), np.int32)]
    assert [part.device for part in graph.parts] == ["npu"]
    wanted |= {"maps": nhwc(wanted["maps"]).astype(dtype), "pooled": wanted["pooled"].astype(dtype)}
    assert_agrees(graph.run(feed), wanted)
    assert qe.verify(tmp_path / "m.onnx", feed, reference=STEM).ok and qe.verify(STEM, feed, **options).ok


def test_the_check_still_finds_a_wrong_node():
    model = parsed("g (float[1,2,3] x) => (y) { a = Add(x, x)   [product] b = Mul(a, x)   y = Sqrt(b) }")
    x = np.float32([[[1, 2], [3, 4], [5, 1000]]])
    with pytest.warns(RuntimeWarning, match="moved 2 nodes .* 'product'"):
        context = qe.compile_onnx(model, samples=[{"x": x}], cpu_fallback=True, channels_last=["x", "y"], half_io=True)
    np.testing.assert_allclose(context.graph().run({"x": x})["y"], x * 2**0.5, 0.01)


def test_a_quantized_model_takes_its_stored_values_with_the_channels_last():
    options = {"quantized_io": True, "channels_last": ["image", "maps"], "half_io": True}
    graph = qe.compile_onnx(QUANTIZED, "QCS6490", **options).graph()
    image, maps = graph.inputs["image"], graph.outputs["maps"]
    assert (image.shape, image.dtype, maps.shape, maps.dtype) == ((1, 12, 20, 3), np.uint8, (1, 6, 10, 8), np.uint8)
    found = maps.dequantize(graph.run({"image": image.quantize(nhwc(FEED["image"]))})["maps"])
    np.testing.assert_allclose(found, nhwc(reference(QUANTIZED, {"image": FEED["image"]})["maps"]), atol=0.051)


def test_a_torch_modules_examples_keep_their_layout():
    import torch

    torch.manual_seed(0)
    model, example = torch.nn.Conv2d(3, 4, 3), torch.from_numpy(FEED["image"])
    context = qe.compile_torch(model, (example,), channels_last=["input"], half_io=True)
    found = context.graph().run({"input": nhwc(FEED["image"])})["output"]
    np.testing.assert_allclose(found, model(example).detach(), atol=0.01)
    assert qe.verify(context, (example,), reference=model).ok


def test_unusual_edges_stay_whole():
    text = """g (float[1,2,3] x, float[1,2,3] unused, float same) => (y, fixed, float same) {
        y = Neg(x)   fixed = Abs(c) }"""
    model, x = parsed(text, c=np.float32([[[-1, 2]]])), noise(1, 3, 2)
    graph = qe.compile_onnx(model, channels_last=["x", "unused", "y", "fixed"], half_io=True, cpu_fallback=True).graph()
    found = graph.run({"x": x, "unused": x, "same": np.array(0.1, np.float32)})
    assert_agrees(found, {"y": np.float16(-x), "fixed": np.float16([[[1], [2]]]), "same": np.array(0.1, np.float32)})


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [(["img"], ValueError, "'img', but .*'image'"), (["n"], ValueError, r"shape \[2\]"), (True, TypeError, "names")],
)
def test_a_mistake_is_named(names, error, message):
    with pytest.raises(error, match=message):
        qe.compile_onnx(STEM, shapes={"H": 4, "W": 4}, channels_last=names)


def test_the_command(tmp_path, capsys):
    onnx.save(STEM, source := str(tmp_path / "m.onnx"))
    options = ["--shape", "image=1,3,4,6", "--channels-last", "image", "--half-io"]
    saved = str(tmp_path / "out.onnx")
    assert main(["compile", source, "-o", saved, *options]) == 0
    assert qe.load(saved).graph().inputs["image"].nbytes == 4 * 6 * 3 * 2
    assert main(["run", saved, "--half-io"]) == 1 and "--half-io cannot change" in capsys.readouterr().err


def advice_for(graph):
    with sm.profile() as profile:
        graph.bind().run()
    return [(row["tensor"], row["fix"].split()[2].split("=")[0]) for row in json.loads(profile.to_json())["advice"]]


@pytest.mark.parametrize("soc", ["QCS9100", "SM8650"])
@pytest.mark.needs("estimator")
def test_the_profile_suggests_what_lowers_the_estimate(soc):
    def model(first="Identity(image)", last="Flatten(p)"):
        body = f"a = {first}   c = Conv<strides=[2,2]>(a, w)   p = MaxPool<kernel_shape=[4,4], strides=[4,4]>(c)"
        return parsed(
            f"g (float[1,3,N,N] image) => (y) {{ {body}   y = {last} }}", w=noise(8, 3, 3, 3), k=noise(3, 1, 1)
        )

    def advice(source, side=256, **options):
        return advice_for(qe.compile_onnx(source, soc, {"N": side}, "sim", **options).graph())

    def gain(source, **option):
        before, after = (qe.estimate(source, soc, {"N": 256}, **each).seconds for each in ({}, option))
        return 1 - after / before

    moved, halved = {"channels_last": ["image"]}, {"half_io": True}
    assert advice(model()) == [("image", "channels_last"), ("image", "half_io")]
    assert min(gain(model(), **moved), gain(model(), **halved)) > 0.01
    assert advice(model(), **moved, **halved) == advice(model(), 16) == []
    harmed = model("Sub(image, k)", "Identity(p)")
    assert advice(harmed) == [] and gain(harmed, **moved) < 0
