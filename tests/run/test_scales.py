"""One graph's quantized output as another's input: a warning if their scales differ, and none otherwise."""

import gc
import warnings

import numpy as np
import pytest

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._run import scales

pytestmark = pytest.mark.filterwarnings("error")
HALVES, FIFTHS = qe.Quantization(0.5), qe.Quantization(0.2)
READ_AS = {
    "first": FIFTHS,
    "same": HALVES,
    "rounded": qe.Quantization(np.nextafter(np.float32(0.5), 1)),
    "scaled": qe.Quantization(0.9),
    "shifted": qe.Quantization(0.5, 3),
}
FOUR = {"x": np.full(4, 4, "float32")}


def relu(name, read_as):
    b = qe.GraphBuilder(name)
    b.output(b.op("Relu", [b.input("x", 4, "uint8", read_as)], 4, name="y", quantization=HALVES))
    return b


@pytest.fixture(scope="module")
def relus_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "relus.bin"
    qe.compile([relu(*each) for each in READ_AS.items()]).save(path)
    return path


@pytest.fixture(params=["sim", "htp"])
def graphs(request, relus_file):
    with qe.load(relus_file, backend=request.param) as context:
        yield {name: context.graph(name) for name in READ_AS}


def mismatch(read_as="scale 0.9 and zero point 0"):
    return pytest.warns(RuntimeWarning, match=f"output 'y' has scale 0.5 and zero point 0.* input 'x'.* {read_as}")


def test_a_warm_run_warns_once_at_the_users_line(graphs):
    second = graphs["scaled"]
    for _ in range(3):
        second.run({"x": sm.zeros(4, "uint8")})
    y = graphs["first"].run(FOUR)["y"]
    with mismatch() as caught:
        second.run({"x": y})
    assert [warning.filename for warning in caught] == [__file__]
    second.run({"x": graphs["first"].run(FOUR)["y"]})


def test_the_advice_gives_the_right_value(graphs):
    first, second = graphs["first"], graphs["scaled"]
    real = first.outputs["y"].dequantize(first.run(FOUR)["y"])
    np.testing.assert_allclose(second.outputs["y"].dequantize(second.run({"x": real})["y"]), 4, atol=0.5)


def test_a_view_with_another_zero_point_warns(graphs):
    with mismatch("scale 0.5 and zero point 3"):
        graphs["shifted"].run({"x": graphs["first"].run(FOUR)["y"].reshape(2, 2).ravel()})


@pytest.mark.parametrize("order", ["output first", "input first", "own array", "out", "state", "from state"])
def test_binding_warns(graphs, order):
    first, second = graphs["first"], graphs["scaled"]
    with mismatch():
        if order == "output first":
            second.bind({"x": first.bind().outputs["y"]})
        elif order == "input first":
            first.bind(outputs={"y": second.bind().inputs["x"]})
        elif order == "own array":
            first.bind(outputs={"y": (between := sm.empty(4, "uint8"))})
            second.bind({"x": between})
        elif order == "out":
            first.run(FOUR, out={"y": second.bind().inputs["x"]})
        elif order == "from state":
            second.run({"x": graphs["same"].bind(state={"x": "y"}).run()["y"]})
        else:
            with pytest.raises(ValueError, match="one fixed shape, dtype and quantization"):
                second.bind(state={"x": "y"})
            second.bind({"x": graphs["same"].bind(state={"x": "y"}).inputs["x"]})


def test_an_output_that_starts_a_state_of_another_scale_warns():
    b = qe.GraphBuilder("loop")
    b.output(b.op("Relu", [b.input("x", 4, "uint8", FIFTHS)], 4, name="y", quantization=FIFTHS))
    context = qe.compile([relu("first", FIFTHS), b])
    with mismatch("scale 0.2 and zero point 0"):
        context.graph("loop").bind({"x": context.graph("first").run(FOUR)["y"]}, state={"x": "y"})


def test_what_is_right_is_quiet(graphs):
    first = graphs["first"]
    for name in ("same", "rounded"):
        assert graphs[name].run({"x": first.run(FOUR)["y"]})["y"].tolist() == [8] * 4
        graphs[name].bind({"x": first.bind().outputs["y"]})
    # The user's own scratch array, and memory that an output has given back to the pool.
    scratch = sm.empty(4, "uint8")
    for _ in range(2):
        first.run({"x": first.inputs["x"].quantize(FOUR["x"], out=scratch)}, out={"y": scratch})
        first.bind({"x": scratch}, {"y": scratch}, overlap=True)
        first.run(FOUR)
        first.run({"x": sm.empty(4, "uint8", alignment=512)})


def test_a_warning_that_is_an_error_stays_one(graphs):
    y = graphs["first"].run(FOUR)["y"]
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
            graphs["scaled"].run({"x": y})


def test_nothing_is_kept_of_a_dead_array(graphs):
    gc.collect()
    before = len(scales._tensors)
    results = [graphs["first"].run(FOUR) for _ in range(10)]
    assert len(scales._tensors) == before + 10
    del results
    assert len(scales._tensors) == before
