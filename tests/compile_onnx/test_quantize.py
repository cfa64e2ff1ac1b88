"""One option quantizes a float model, and says how well the result agrees with it."""

import json
import os
import tracemalloc

import numpy as np
import onnx
import pytest
from graphs import noise
from onnx_models import parsed, quantized_dense, reference

import qnn_exec as qe
from qnn_exec._cli import main
from qnn_exec._compiler import jobs, quantizing

pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("error::RuntimeWarning")]

BOARD = "QCS6490"


def uneven(gain):
    """Half of the first layer's channels are so much smaller, and the second makes up for it."""
    text = """g (float[N,3,8,8] x) => (y) {
        [conv] a = Conv(x, w)   [undo] b = Conv(a, back)   r = Relu(b)   f = Flatten(r)   [head] y = MatMul(f, v) }"""
    gains = np.float32([1, gain] * 4)[:, None, None, None]
    back = np.eye(8, dtype=np.float32)[:, :, None, None] / gains / 4
    return parsed(text, w=noise(8, 3, 3, 3) * gains, back=back, v=noise(288, 10) / 16)


# One scale for all channels would leave the small ones' weights a bit or two.
NET = uneven(0.01)


def feeds(count, shape=(1, 3, 8, 8), seed=0):
    random = np.random.default_rng(seed)
    return ({"x": random.uniform(-1, 1, shape).astype(np.float32)} for _ in range(count))


def cosine(ours, theirs):
    return float(ours.ravel() @ theirs.ravel() / np.linalg.norm(ours) / np.linalg.norm(theirs))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("QNN_EXEC_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def started(monkeypatch):
    kinds, finished = [], jobs._finished
    monkeypatch.setattr(jobs, "_finished", lambda job, files: kinds.append(job) or finished(job, files))
    return kinds


def test_one_call_puts_a_float_model_on_a_board_and_a_warm_start_runs_nothing(started, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    context = qe.compile_onnx(NET, BOARD, quantize="w8a16", samples=feeds(20))
    graph, (unseen,) = context.graph(), feeds(1, seed=1)
    assert [part.device for part in graph.parts] == ["npu"] and os.listdir() == []
    assert cosine(graph.run(unseen)["y"], reference(NET, unseen)["y"]) > 0.99 and 0.99 < graph.agreement["y"] < 1
    assert (started[0].count, started[0].held_out) == (20, (4, 9, 14, 19))
    started.clear()
    assert qe.compile_onnx(NET, BOARD, quantize="w8a16", samples=feeds(20)).graph().agreement == graph.agreement
    assert not started
    context.save("saved.onnx")
    assert qe.load("saved.onnx").graph().agreement == graph.agreement
    assert qe.compile_onnx(NET, BOARD, quantize="w8a16", samples=feeds(20, seed=2)).signature != context.signature


def test_poor_agreement_names_the_tensor_that_loses_most():
    """Eight bits cannot hold both the large channels and the small ones."""
    with pytest.warns(
        RuntimeWarning, match=r"agrees poorly .* 'y' has a cosine of 0\.[0-8].* are [^x]*'a' .*'x' .*w8a16"
    ):
        graph = qe.compile_onnx(uneven(0.001), BOARD, quantize="w8a8", samples=feeds(6)).graph()
    assert graph.agreement["y"] < 0.9


def test_the_samples_that_judge_it_are_not_calibrated_on():
    model, samples = parsed("g (float[1,64] x) => (y) { y = Add(x, x) }"), list(feeds(5, (1, 64)))
    samples[4] = {"x": np.sign(samples[4]["x"]) * 10}
    with pytest.warns(RuntimeWarning, match=r"agrees poorly .* 15% of the size"):
        qe.compile_onnx(model, BOARD, quantize="w8a16", samples=samples)
    with pytest.warns(RuntimeWarning, match="calibrated on one sample"):
        qe.compile_onnx(model, BOARD, quantize="w8a16", samples=samples[4:])


def test_memory_does_not_grow_with_the_samples(monkeypatch):
    class Spooled(Exception):
        pass

    def stop(compilation):
        raise Spooled

    monkeypatch.setattr(quantizing.Compilation, "result", stop)
    model = parsed("g (float[1,262144] x) => (y) { y = Neg(x) }")
    tracemalloc.start()
    try:
        with pytest.raises(Spooled):
            qe.compile_onnx(model, BOARD, quantize="w8a8", samples=feeds(100, (1, 262144)))
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("scheme", "dtype"), [("w8a16", np.uint16), ("w8a8", np.uint8)])
def test_the_edges_can_be_stored_values_with_the_channels_last(scheme, dtype):
    model = parsed("g (float[1,3,8,8] x) => (y) { a = Conv(x, w)   y = Relu(a) }", opset=11, w=noise(4, 3, 3, 3))
    options = {"quantized_io": True, "channels_last": ["x"], "samples": feeds(10, (1, 8, 8, 3))}
    graph = qe.compile([qe.OnnxModel(model, quantize=scheme, **options)], BOARD).graph()
    (feed,), x, y = feeds(1, (1, 8, 8, 3), 1), graph.inputs["x"], graph.outputs["y"]
    assert (x.shape, x.dtype, y.dtype) == ((1, 8, 8, 3), dtype, dtype)
    found = y.dequantize(graph.run({"x": x.quantize(feed["x"])})["y"])
    assert cosine(found, reference(model, {"x": feed["x"].transpose(0, 3, 1, 2)})["y"]) > 0.995


def test_chosen_nodes_stay_floats_on_the_cpu():
    graph = qe.compile_onnx(NET, BOARD, quantize="w8a8", samples=feeds(6), cpu_nodes=["conv", "undo"]).graph()
    assert graph.parts[0].device == "cpu" and {"conv", "undo"} <= set(graph.parts[0].nodes)
    assert graph.agreement["y"] > 0.99 and "head" in graph.parts[-1].nodes


def test_torchs_attention_with_a_mask_runs_on_a_board():
    import torch

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.project = torch.nn.LayerNorm(32), torch.nn.Linear(32, 96)

        def forward(self, x, keep):
            q, k, v = self.project(self.norm(x)).reshape(1, 12, 3, 2, 16).permute(2, 0, 3, 1, 4)
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, keep[None, None, None])

    torch.manual_seed(0)
    block, samples = Block(), [{"x": torch.randn(1, 12, 32), "keep": torch.arange(12) < 3 + n} for n in range(10)]
    graph = qe.compile_torch(block, samples[0], BOARD, quantize="w8a16", samples=samples[1:]).graph()
    assert [part.device for part in graph.parts] == ["npu"]
    assert cosine(graph.run(samples[0])["output"], block(**samples[0]).detach().numpy()) > 0.99
    with pytest.raises(qe.QnnError, match="Block computes in floats.*quantize="):
        qe.compile_torch(block, samples[0], BOARD, cpu_fallback=False)


def assert_wholly_on_the_npu_and_right(nodes, opset=19, scheme="w8a16", **constants):
    """The nodes make `y` from `h`, whose values reach about 4."""
    weights = {name: np.float32(value) for name, value in constants.items()}
    model = parsed(f"g (float[1,8,32] x) => (y) {{ h = MatMul(x, w)   {nodes} }}", opset, w=noise(32, 32), **weights)
    *samples, unseen = feeds(11, (1, 8, 32))
    graph = qe.compile_onnx(model, BOARD, quantize=scheme, samples=samples).graph()
    assert [part.device for part in graph.parts] == ["npu"]
    assert cosine(graph.run(unseen)["y"], reference(model, unseen)["y"]) > 0.999


@pytest.mark.parametrize("opset", [11, 14])
@pytest.mark.parametrize("centering", ["m = ReduceMean<axes=[-1]>(h)   c = Sub(h, m)", "c = Neg(h)"])
def test_a_spelled_out_norm_of_an_opset_that_has_no_op_for_it(centering, opset):
    nodes = "p = Pow(c, two)   v = ReduceMean<axes=[-1]>(p)   e = Add(v, epsilon)   s = Sqrt(e)   y = Div(c, s)"
    assert_wholly_on_the_npu_and_right(f"{centering}   {nodes}", opset, two=2, epsilon=1e-5)


GELU = "d = Div(h, root)   [erf] e = Erf(d)   a = Add(e, one)   m = Mul(h, a)   y = Mul(m, half)"


@pytest.mark.parametrize(("opset", "scheme"), [(11, "w8a16"), (19, "w8a8")])
def test_a_spelled_out_gelu(opset, scheme):
    assert_wholly_on_the_npu_and_right(GELU, opset, scheme, root=2**0.5, one=1, half=0.5)


def test_a_gelu_stays_apart_if_one_of_its_nodes_is_chosen_for_the_cpu():
    constants = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    model = parsed(f"g (float[1,64] x) => (y) {{ h = Add(x, x)   {GELU} }}", **constants)
    graph = qe.compile_onnx(model, BOARD, quantize="w8a16", samples=feeds(6, (1, 64)), cpu_nodes=["erf"]).graph()
    assert [part.device for part in graph.parts if "erf" in part.nodes] == ["cpu"]


@pytest.mark.parametrize(("low", "high"), [(0.5, 2), (-2, -0.5), (0, 1)])
def test_a_clip_keeps_both_its_bounds(low, high):
    assert_wholly_on_the_npu_and_right("r = Relu(h)   k = Add(r, h)   y = Clip(k, low, high)", low=low, high=high)


@pytest.mark.parametrize(
    ("scheme", "ending"),
    [("w8a16", "y = Add(h, h)"), ("w8a8", "y = Flatten(h)"), ("w8a8", "y = Softmax(h)")],
)
def test_scores_a_little_past_the_samples_keep_their_order(scheme, ending):
    model = parsed(f"g (float[1,8] x) => (y) {{ h = MatMul(x, w)   {ending} }}", w=np.tri(8, dtype=np.float32))
    samples = [{"x": sign * np.eye(8, dtype=np.float32)[-1:]} for sign in (1, -1, 1)]
    graph = qe.compile_onnx(model, BOARD, quantize=scheme, samples=samples).graph()
    unseen = {"x": np.float32([[-0.2, 0.2, 0.2, 0, 0, 0, 0, 1]])}  # h starts 1.2, 1.4, 1.2, and the samples' ends at 1.
    found = graph.run(unseen)["y"].ravel()
    assert found[1] > max(found[0], found[2]) and min(found[0], found[2]) > found[3]


def test_a_float_model_gets_its_advice_before_any_compile(started):
    with pytest.raises(qe.QnnError, match=r"'conv' \(Conv\).*QCS6490.*quantize=\"w8a16\""):
        qe.compile_onnx(NET, BOARD, {"N": 1})
    assert not started


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8"}, "w8a16.*not 'int8'"),
        ({"samples": None}, "needs samples"),
        ({"samples": [*feeds(1), {}]}, "sample 1 lacks the inputs"),
        ({"samples": [*feeds(2), *feeds(1, (2, 3, 8, 8))]}, r"sample 2 has 'x' as \[2, 3, 8, 8\]"),
        ({"samples": [{"x": np.full((1, 3, 8, 8), np.nan)}]}, "sample 0 has NaN"),
        ({"path": quantized_dense(), "samples": feeds(1, (2, 16))}, "quantized already"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        qe.compile_onnx(**{"path": NET, "quantize": "w8a8", **options})


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(uneven(1), "m.onnx")
    os.mkdir("frames")
    for number, feed in enumerate(feeds(6)):
        np.save(f"frames/{number}.npy", feed["x"]) if number % 2 else np.savez(f"frames/{number}.npz", **feed)
    command = ["compile", "m.onnx", "-o", "m.bin", "--soc", BOARD, "--quantize", "w8a16", "--samples", "frames"]
    assert main(command) == 0 and float(capsys.readouterr().out.partition("y: cosine ")[2].split()[0]) > 0.99
    assert main([*command, "--json"]) == 0 and json.loads(capsys.readouterr().out)["agreement"]["y"] > 0.99
    assert main([*command, "m.onnx"]) == 1 and "m.onnx is not an .npz" in capsys.readouterr().err
    assert main(command[:-2]) == 1 and "needs samples" in capsys.readouterr().err


def test_a_cubic_resize_of_weights_is_computed_ahead():
    text = """g (float[1,64,16,16] x) => (y) {
        t = Transpose<perm=[0,3,1,2]>(w)   p = Resize<mode="cubic">(t, "", "", sizes)   y = Add(x, p) }"""
    model, shape = parsed(text, w=noise(1, 37, 37, 64), sizes=[1, 64, 16, 16]), (1, 64, 16, 16)
    graph = qe.compile_onnx(model, soc=BOARD, quantize="w8a16", samples=feeds(4, shape)).graph()
    assert [part.device for part in graph.parts] == ["npu"] and graph.agreement["y"] > 0.999
