"""A session with buckets, against onnxruntime's unpadded runs."""

import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from graphs import assert_close, noise

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._compiler import jobs
from qnn_exec._frontends.ort_graphs import CpuModel

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("warm")]


def model(text):
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 17]>' + text).SerializeToString()


# The padded axis comes first in `y` and last in `turned`, under no name and under another. `total` lacks it.
ROWS = model("""g (float[B,N,4] x) => (float[B,?,4] y, float[B,4,M] turned, float[B,1,4] total) <int64[1] axes = {1}> {
    y = Sigmoid(x)  turned = Transpose <perm = [0, 2, 1]> (y)  r = Relu(x)  total = ReduceSum(r, axes) }""")
BUCKETS = {"N": [8, 4]}


def feed(length, batch=1):
    return {"x": noise(batch, length, 4, seed=length).copy()}


def assert_right(session, source, given):
    for ours, theirs in zip(session.run(None, given), ort.InferenceSession(source).run(None, given), strict=True):
        assert ours.shape == theirs.shape and ours.flags.c_contiguous
        assert_close(ours, theirs)


@pytest.fixture
def forbid(monkeypatch):
    """Make it a failure to start the compiler, or to use another function."""
    return lambda owner=jobs, name="_run_worker": monkeypatch.setattr(owner, name, lambda *_: pytest.fail(name))


@pytest.fixture(scope="module")
def session(warm):
    return qe.InferenceSession(ROWS, buckets=BUCKETS, backend="sim")


def test_every_length_runs_from_any_thread_with_no_compile(session, forbid):
    forbid()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda length: assert_right(session, ROWS, feed(length)), [*range(1, 9)] * 3))
    assert list(session.parts) == [((1, 4, 4),), ((1, 8, 4),)]
    assert all(part.device == "npu" for parts in session.parts.values() for part in parts)
    forbid(CpuModel, "run")
    assert_right(session, ROWS, feed(5))


def test_a_warm_start_compiles_nothing_and_is_freed_at_once(session, forbid):
    forbid()
    again = qe.InferenceSession(ROWS, buckets={"N": np.array([4, 8, 8])}, backend="sim")
    assert_right(again, ROWS, feed(3))
    (context,) = map(weakref.ref, set(again._graphs._contexts.values()))
    gc.disable()
    try:
        del again
        assert context() is None
    finally:
        gc.enable()


def test_other_shapes_are_new_shapes():
    session = qe.InferenceSession(ROWS, buckets=BUCKETS, backend="sim", max_shapes=2)
    for given in (feed(9), feed(5, batch=2), feed(7, batch=2), feed(5, batch=2)):
        assert_right(session, ROWS, given)
    assert list(session.parts)[2:] == [((1, 9, 4),), ((2, 8, 4),)]
    with pytest.warns(RuntimeWarning, match="max_shapes=2"):
        assert_right(session, ROWS, feed(3, batch=3))
    assert_right(session, ROWS, feed(2))
    with pytest.raises(ValueError, match="does not fit"):
        session.run(None, {"x": noise(1, 3)})


def test_a_binding_has_unpadded_shapes(session):
    binding, turned, total = session.io_binding(), sm.empty((1, 4, 6), "float32"), sm.empty((1, 1, 4), "float32")
    binding.bind_output("y")
    for name, array in (("turned", turned), ("total", total)):
        binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    places = set()
    for seed in range(3):
        binding.bind_cpu_input("x", x := noise(1, 6, 4, seed=seed).copy())
        with sm.profile() as profile:
            session.run_with_iobinding(binding)
        wanted = ort.InferenceSession(ROWS).run(None, {"x": x})
        for ours, theirs in zip((binding.get_outputs()[0].numpy(), turned, total), wanted, strict=True):
            assert_close(ours, theirs)
        places.add(binding.get_outputs()[0].data_ptr())
    assert len(places) == 1
    assert {copy.tensor for copy in profile.copies if copy.reason == "padded to a bucket"} == {"x", "y", "turned"}
    binding.bind_cpu_input("x", feed(7)["x"])
    with pytest.raises(ValueError, match="is bound as"):
        session.run_with_iobinding(binding)


def test_only_an_exact_fit_is_free_of_copies_from_its_first_run():
    session = qe.InferenceSession(ROWS, buckets=BUCKETS, backend="sim")
    exact, short = ({"x": sm.asarray(feed(length)["x"])} for length in (8, 7))
    with sm.no_copies():
        for _ in range(2):
            session.run(None, exact)
        with pytest.raises(sm.CopyError, match="padded to a bucket"):
            session.run(None, short)


def test_without_the_check_two_dimensions_need_no_cpu_run(forbid):
    session = qe.InferenceSession(ROWS, buckets={"B": [1, 3], "N": [4]}, check=False)
    forbid()
    forbid(CpuModel, "run")
    for length, batch in itertools.product(range(1, 5), range(1, 4)):
        assert_right(session, ROWS, feed(length, batch))
    assert list(session.parts) == [((1, 4, 4),), ((3, 4, 4),)]


@pytest.mark.parametrize("check", [True, False])
def test_a_strided_output_is_trimmed_to_its_own_size(check):
    source = model("""g (float[1,1,N] x) => (float[1,1,N] y) <float[1,1,3] w = {1, 2, 3}> {
        y = Conv <strides = [2], pads = [1, 1]> (x, w) }""")
    session = qe.InferenceSession(source, buckets={"N": [8]}, check=check)
    for length in [*range(1, 9)] * 2:
        assert_right(session, source, {"x": noise(1, 1, length).copy()})


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceMean <axes = [1]> (x)",
        "y = ReduceMax <axes = [1]> (x)",
        "y = ReduceMin <axes = [1]> (x)",
        "y = Softmax(x)",
        "y = Concat <axis = 1> (x, x)",
        "s = Shape(x)  y = Cast <to = 1> (s)",
    ],
)
def test_buckets_that_change_the_result_are_refused_before_any_compile(body, check, forbid):
    forbid()
    with pytest.raises(ValueError, match=r"padding changes the result .* N=\d+ padded to N=1000, .*output 'y'"):
        qe.InferenceSession(model(f"g (float[1,N] x) => (float[] y) {{ {body} }}"), buckets={"N": [1000]}, check=check)


def test_one_position_in_a_thousand_shows():
    source = model("g (float[1,N] x) => (float[1,1] y) { y = ReduceMean <axes = [1]> (x) }")
    with pytest.raises(ValueError, match=r"N=999 padded to N=1000"):
        qe.InferenceSession(source, buckets={"N": [*range(1, 999), 1000]})


def test_a_real_feed_that_padding_changes_ends_the_padding():
    # Made-up values never come near 50.
    source = model("""g (float[1,N] x) => (float[1,1] y) <float limit = {50}> {
        over = Sub(x, limit)  kept = Relu(over)  y = ReduceMean <axes = [1]> (kept) }""")
    session = qe.InferenceSession(source, buckets={"N": [4]})
    assert_right(session, source, {"x": np.ones((1, 2), "float32")})
    assert_right(session, source, {"x": np.full((1, 4), 60, "float32")})
    with pytest.warns(RuntimeWarning, match="padding changes the result.*N=3 padded to N=4"):
        assert_right(session, source, {"x": np.full((1, 3), 60, "float32")})
    assert_right(session, source, {"x": np.full((1, 2), 60, "float32")})
    assert list(session.parts) == [((1, 4),), ((1, 3),), ((1, 2),)]


def test_a_node_that_a_real_feed_shows_wrong_moves_to_the_cpu():
    source = model("g (float[N,4] x) => (float[N,4] y) { r = Relu(x)  [square] y = Mul(r, r) }")
    session = qe.InferenceSession(source, buckets={"N": [4]})
    with pytest.warns(RuntimeWarning) as caught:
        (y,) = session.run(None, {"x": np.full((3, 4), 1000, "float32")})
    assert any("the check moved" in str(warning.message) for warning in caught)
    np.testing.assert_allclose(y, np.full((3, 4), 1e6), rtol=0.01)


def test_an_output_whose_size_depends_on_values_cannot_be_trimmed():
    source = model("g (float[N] x) => (int64[1,?] y, float[N] e) { e = Exp(x)  y = NonZero(e) }")
    with pytest.raises(ValueError, match="'y' grows with padding"):
        qe.InferenceSession(source, buckets={"N": [4]})


@pytest.mark.parametrize(
    ("buckets", "error", "said"),
    [
        ([4, 8], TypeError, "maps dimensions"),
        ([], TypeError, "maps dimensions"),
        ({"length": [4]}, ValueError, r"'length'.*\['B', 'N'\]"),
        ({"N": 4}, TypeError, "list of integers"),
        ({"N": "48"}, TypeError, "list of integers"),
        ({"N": [4.0]}, TypeError, "list of integers"),
        ({"N": []}, ValueError, "one or more"),
        ({"N": [0, 4]}, ValueError, "at least 1"),
    ],
)
def test_bad_buckets_are_named(buckets, error, said):
    with pytest.raises(error, match=said):
        qe.InferenceSession(ROWS, buckets=buckets)


def test_the_buckets_share_their_weights_where_the_soc_can():
    source = onnx.load_from_string(model("g (float[N,256] x) => (float[N,256] y) { y = MatMul(x, w) }"))
    source.graph.initializer.append(onnx.numpy_helper.from_array(noise(256, 256) / 16, "w"))
    session = qe.InferenceSession(source.SerializeToString(), buckets={"N": [2, 4]}, soc="SM8550", check=False)
    (context,) = set(session._graphs._contexts.values())
    assert [info.shares_weights for info in context._model.infos] == [True]
    assert_right(session, source.SerializeToString(), {"x": noise(3, 256).copy()})


def test_buckets_that_fail_to_compile_run_unpadded_on_the_cpu(monkeypatch):
    def fail(*arguments):
        raise qe.QnnError("the compiler is broken")

    monkeypatch.setattr(jobs, "_run_worker", fail)
    with pytest.raises(qe.QnnError, match="broken"):
        qe.InferenceSession(ROWS, buckets={"N": [5]}, enable_fallback=False)
    with pytest.warns(RuntimeWarning, match=r"with \['B'\] at 1.*broken"):
        session = qe.InferenceSession(ROWS, buckets={"N": [5]})
    assert_right(session, ROWS, feed(3))


def test_padding_that_cannot_be_checked_is_refused():
    with pytest.raises(ValueError, match="buckets need the CPU provider"):
        qe.InferenceSession(model("g (float[N] x) => (float[N] y) { y = Unheard(x) }"), buckets={"N": [4]})


def test_strings_cannot_be_padded():
    with pytest.raises(ValueError, match="unlike 'x'"):
        qe.InferenceSession(model("g (string[N] x) => (string[N] y) { y = Identity(x) }"), buckets={"N": [4]})
