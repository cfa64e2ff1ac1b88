"""qe.InferenceSession beside onnxruntime's own session."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from child import run_child
from graphs import assert_close, noise
from onnx_models import dense
from support import address

import qnn_exec as qe
import sharedmem as sm

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("warm")]

QNN, CPU = "QNNExecutionProvider", "CPUExecutionProvider"


def model(text):
    header = '<ir_version: 9, opset_import: ["" : 17], producer_name: "me", metadata_props: ["labels": "a b"]>'
    return onnx.parser.parse_model(header + text).SerializeToString()


# Sinh is not on the NPU.
FIXED = model("g (float[2,4] b, float[2,4] a) => (float[2,4] z, float[2,4] y) { y = Sub(a, b)  z = Sinh(y) }")
DYNAMIC = model("g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }")
FEED = {"a": noise(2, 4).copy(), "b": noise(2, 4, seed=1).copy()}


@pytest.fixture(scope="module")
def sessions(warm):
    return qe.InferenceSession(FIXED, backend="sim"), ort.InferenceSession(FIXED)


def assert_same(ours, theirs):
    assert type(ours) is list and [(a.dtype, a.shape) for a in ours] == [(a.dtype, a.shape) for a in theirs]
    for result, expected in zip(ours, theirs, strict=True):
        assert_close(result, expected)


def described(session):
    return [[(arg.name, arg.type, arg.shape) for arg in side] for side in (session.get_inputs(), session.get_outputs())]


def test_inputs_outputs_and_metadata_are_described_alike():
    source = model("""g (float[N,?,3] x, int64 count, bool[2] flags, float16[] any, float[3] w)
        => (float[N,?,3] y, int64[?] size, int64[3,?] found, float[] inferred) <float[3] w = {1, 2, 3}> {
        y = Add(x, w)  size = Shape(x)  found = NonZero(x)  inferred = Neg(w) }""")
    ours, theirs = qe.InferenceSession(source), ort.InferenceSession(source)
    assert described(ours) == described(theirs)
    for field in ("producer_name", "graph_name", "custom_metadata_map", "description"):
        assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)


def test_run_gives_what_onnxruntime_gives(sessions):
    ours, theirs = sessions
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
    odd = {"a": FEED["a"].tolist(), "b": np.asfortranarray(FEED["b"])}
    with sm.profile() as profile:
        for names, feed in ((None, FEED), ([], odd), (["y"], values), (["y", "z"], FEED)):
            assert_same(ours.run(names, feed), theirs.run(names, feed))
    assert profile.runs and described(ours) == described(theirs)
    first = ours.run(output_names=None, input_feed=FEED, run_options=ort.RunOptions())
    ours.run(None, {"a": FEED["b"], "b": FEED["a"]})
    assert_same(first, theirs.run(None, FEED))
    assert_same([value.numpy() for value in ours.run_with_ort_values(None, values)], first)

    calls = queue.Queue()
    ours.run_async(None, FEED, lambda *arguments: calls.put(arguments), "mine")
    results, user_data, error = calls.get(timeout=60)
    assert_same(results, first)
    ours.run_async(None, {}, lambda *arguments: calls.put(arguments), None)
    assert (user_data, error) == ("mine", "") and "missing" in calls.get(timeout=60)[2]


@pytest.mark.parametrize(
    ("names", "feed", "said"),
    [
        (None, {"a": FEED["a"]}, r"\['b'\]\) are missing"),
        (None, FEED | {"c": FEED["a"]}, "unknown input 'c'"),
        (["x"], FEED, "unknown output 'x'"),
        (None, FEED | {"a": np.ones((2, 4))}, "takes float32 and not float64"),
        (None, FEED | {"a": np.ones((4, 2), "float32")}, r"\[4, 2\] does not fit"),
        (None, FEED | {"a": np.ones(8, "float32")}, r"\[8\] does not fit"),
    ],
)
def test_run_refuses_what_onnxruntime_refuses(sessions, names, feed, said):
    with pytest.raises(ValueError, match=said):
        sessions[0].run(names, feed)
    with pytest.raises(Exception, match="missing|INVALID_ARGUMENT"):
        sessions[1].run(names, feed)


def test_io_binding_reads_and_writes_in_place(sessions):
    def script(session):
        a, b, y = (sm.asarray(FEED[name], copy=True) for name in "aba")
        binding = session.io_binding()
        binding.bind_cpu_input("a", a)
        binding.bind_input("b", "cpu", 0, np.float32, b.shape, address(b))
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
        binding.bind_output("z")
        session.run_with_iobinding(binding)
        first, held = binding.copy_outputs_to_cpu(), binding.get_outputs()
        a *= 2
        with sm.profile() as profile:
            binding.synchronize_inputs()
            session.run_with_iobinding(binding)
        assert (profile.copies, profile.registrations, held[0].data_ptr()) == ([], 0, address(y))

        ordinary = np.zeros((2, 4), "float32")
        binding.clear_binding_outputs()
        binding.bind_ortvalue_input("a", held[0])
        binding.bind_output("z", "cpu", 0, onnx.TensorProto.FLOAT, (2, 4), address(ordinary))
        session.run_with_iobinding(binding)
        return [*first, y, held[1].numpy(), ordinary, *binding.copy_outputs_to_cpu()]

    assert_same(*map(script, sessions))


def test_ort_values_keep_their_memory_alive(sessions):
    session, binding = sessions[0], sessions[0].io_binding()
    for name, array in FEED.items():
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array.copy()))
    binding.bind_output("y")
    y = session.run_with_ort_values(["y"], FEED)[0].numpy()
    litter = [make((2, 4), "float32") for make in (np.zeros, sm.zeros) for _ in range(20)]
    session.run_with_iobinding(binding)
    assert_same([y, *binding.copy_outputs_to_cpu()], [FEED["a"] - FEED["b"]] * 2)
    assert not np.any(litter)


def test_io_binding_refuses_mistakes(sessions):
    session, small = sessions[0], sm.empty(2, "float32")
    binding = session.io_binding()
    for mistake, said in (
        (lambda: session.run_with_iobinding(binding), "no output is bound"),
        (lambda: session.run_with_iobinding(sessions[1].io_binding()), "this session's"),
        (lambda: binding.bind_output("y", "cuda"), "must be 'cpu'"),
        (lambda: binding.bind_output("a"), "unknown output"),
        (lambda: binding.bind_output("y", buffer_ptr=address(small)), "element_type and shape"),
        (lambda: binding.bind_output("y", "cpu", 0, np.int32, (2,), address(small)), r"tensor\(float\)"),
        (lambda: binding.bind_input("a", "cpu", 0, np.float32, (2, 4), address(small)), "bytes"),
        (lambda: binding.bind_input("a", "cpu", 0, np.float32, (2, 4), 0), "an address"),
    ):
        with pytest.raises(ValueError, match=said):
            mistake()


def test_each_shape_compiles_once_up_to_the_bound_from_any_thread(tmp_path):
    (tmp_path / "m.onnx").write_bytes(DYNAMIC)
    session = qe.InferenceSession(tmp_path / "m.onnx", backend="sim", max_shapes=2)
    (tmp_path / "m.onnx").write_bytes(FIXED)

    def run(seed, rows=None):
        x = noise(1 + seed % 2 if rows is None else rows, 4, seed=seed)
        assert_same(session.run(None, {"x": x}), [np.maximum(x, 0)])

    with sm.profile() as profile, ThreadPoolExecutor(4) as threads:
        list(threads.map(run, range(40)))
    assert (profile.runs, [event.kind for event in profile.events].count("compile")) == (40, 2)
    with sm.profile() as profile, pytest.warns(RuntimeWarning) as caught:
        for rows in (3, 4, 1, 0):
            run(0, rows)
    assert profile.runs == 1 and {warning.filename for warning in caught} == {__file__}
    assert ["max_shapes=2" in str(warning.message) for warning in caught] == [True, False]


def test_a_model_of_strings_and_sequences_runs_on_the_cpu():
    source = model("g (string[2] s) => (seq(float[2]) y) { x = Cast<to = 1>(s)  y = SequenceConstruct(x, x) }")
    with pytest.warns(RuntimeWarning, match="CPU provider.*'s' is not a tensor of numbers"):
        ours = qe.InferenceSession(source)
    theirs, feed = ort.InferenceSession(source), {"s": np.array(["1.5", "2"], object)}
    assert described(ours) == described(theirs)
    assert np.array_equal(ours.run(None, feed), theirs.run(None, feed))


def test_results_that_are_no_fixed_tensors():
    source = model("""g (float[4] x) => (seq(float[4]) pair, int64[1,?] found, float total) {
        y = Relu(x)  pair = SequenceConstruct(y, x)  found = NonZero(y)  total = ReduceSum<keepdims = 0>(y) }""")
    ours, theirs = qe.InferenceSession(source), ort.InferenceSession(source)
    x, binding = np.array([1, -1, 2, 0], "float32"), ours.io_binding()
    binding.bind_cpu_input("x", x), binding.bind_output("found"), binding.bind_output("total")
    for _ in range(2):
        (pair, *others), (expected_pair, *expected) = (session.run(None, {"x": x}) for session in (ours, theirs))
        assert_same(pair, expected_pair), assert_same(others, expected)
        ours.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), expected)
        x *= -1


@pytest.mark.needs("symlinks")
def test_external_data_behind_links_reaches_the_npu_and_the_cpu(tmp_path):
    weights, snapshot = noise(64, 32), tmp_path / "snapshot"
    dense(tmp_path / "m.onnx", weights, save_as_external_data=True, location="m.data"), snapshot.mkdir()
    for name in ("m.onnx", "m.data"):
        (snapshot / name).symlink_to(tmp_path / name)
    session, x = qe.InferenceSession(snapshot / "m.onnx", max_shapes=1), noise(2, 64)
    assert_same(session.run(None, {"in/x:0": x}), [np.maximum(x @ weights, 0)])
    with pytest.warns(RuntimeWarning, match="max_shapes=1"):
        assert_same(session.run(None, {"in/x:0": x[:1]}), [np.maximum(x[:1] @ weights, 0)])


def test_the_providers_options_are_honoured():
    options = {"backend_path": "QnnHtp.dll", "soc_model": 43, "vtcm_mb": "2", "htp_performance_mode": "burst"}
    for session in (
        qe.InferenceSession(FIXED, None, [QNN, CPU], [options, {}]),
        qe.InferenceSession(FIXED, sess_options=ort.SessionOptions(), providers=[(QNN, options), CPU]),
    ):
        assert [each.soc for each in session._graphs._contexts.values()] == ["SM8550"] and session.get_providers()[
            0
        ] == QNN
        assert session.get_provider_options()[QNN].keys() == options.keys()
    for arguments in (
        {"providers": QNN},
        {"providers": [QNN], "provider_options": [{}, {}]},
        {"providers": [(QNN, "burst")]},
        {"providers": [(QNN, {"soc_model": "SM1"})]},
        {"max_shapes": 0},
    ):
        with pytest.raises(ValueError):
            qe.InferenceSession(DYNAMIC, **arguments)


def test_options_are_read_from_a_plugin_provider_too():
    def child(source):
        import onnxruntime_qnn

        ort.register_execution_provider_library("QNNExecutionProvider", onnxruntime_qnn.get_library_path())
        devices = [device for device in ort.get_ep_devices() if device.ep_name == "QNNExecutionProvider"]
        options = ort.SessionOptions()
        options.add_provider_for_devices(devices[:1], {"soc_model": "43", "rpc_control_latency": "10"})
        print(qe.InferenceSession(source, options).get_provider_options()["QNNExecutionProvider"])

    result = run_child(child, DYNAMIC)
    assert "'soc_model': '43'" in result.stdout and "cannot honour rpc_control_latency=10" in result.stderr


def test_options_that_cannot_be_honoured_are_named(sessions):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 3, 3
    options.add_session_config_entry("session.disable_prepacking", "1")
    providers = [CPU, "CUDAExecutionProvider", (QNN, {"htp_performance_mode": "warp", "made_up": 1})]
    with pytest.warns(RuntimeWarning) as caught:
        qe.InferenceSession(DYNAMIC, options, providers, disabled_optimizers=["Foo"])
    named = str(caught.pop().message).removeprefix("qe.InferenceSession cannot honour ").split("; ")
    assert not caught.list and named == [
        "intra_op_num_threads=3",
        "session.disable_prepacking=1",
        "provider CUDAExecutionProvider",
        "htp_performance_mode=warp",
        "made_up=1",
        "CPUExecutionProvider as the first provider (the NPU comes first)",
        "disabled_optimizers=['Foo']",
    ]
    run_options = ort.RunOptions()
    run_options.add_run_config_entry("qnn.lora_config", "x")
    with pytest.warns(RuntimeWarning, match="qnn.lora_config=x"):
        sessions[0].run(None, FEED, run_options)
    run_options.terminate = True
    with pytest.raises(RuntimeError, match="terminate"):
        sessions[0].run(None, FEED, run_options)


def test_overridden_dimensions_are_fixed_as_in_onnxruntime(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("N", 3)
    theirs = described(ort.InferenceSession(DYNAMIC, options))
    options.enable_profiling = True
    for key, value in {"ep.context_enable": "1", "ep.context_file_path": "compiled.onnx"}.items():
        options.add_session_config_entry(key, value)
    session, x = qe.InferenceSession(DYNAMIC, options), noise(3, 4)
    assert described(session) == theirs and options.enable_profiling and not list(tmp_path.glob("*.json"))
    assert_close(qe.load("compiled.onnx").graph().run({"x": x})["y"], np.maximum(x, 0))
    with pytest.raises(ValueError, match="does not fit"):
        session.run(None, {"x": noise(2, 4)})


def test_added_initializers_are_named_and_the_options_are_left_alone(monkeypatch):
    weights = "<float[1] u = {1}, float[1] v = {2}, float[1] w = {3}>"
    weighted = model(f"g (float[N] x) => (float[N] y) {weights} {{ y = Sum(x, u, v, w) }}")
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([7]))
    options.add_initializer("u", value)
    options.add_external_initializers(["w"], [value])
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=r"added initializers \(the model's own are used for u, w\)"):
            qe.InferenceSession(weighted, options)
    monkeypatch.delattr(ort.capi._pybind_state, "InferenceSession")
    with pytest.warns(RuntimeWarning, match="any added initializers.*cannot be read"):
        qe.InferenceSession(weighted, options)


def test_fallback_can_be_forbidden():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(qe.QnnError, match="Sinh"):
        qe.InferenceSession(FIXED, options)
    with pytest.raises(ValueError, match="may not fall back.*empty"):
        qe.InferenceSession(DYNAMIC, options).run(None, {"x": np.ones((0, 4), "float32")})


def test_it_writes_and_reads_epcontext_files_and_profiles(sessions, tmp_path):
    (tmp_path / "m.onnx").write_bytes(FIXED)
    options = ort.SessionOptions()
    options.add_session_config_entry("ep.context_enable", "1")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = qe.InferenceSession(str(tmp_path / "m.onnx"), options)
    session.run(None, FEED)
    assert json.loads(Path(session.end_profiling()).read_text())["traceEvents"]

    compiled = qe.InferenceSession(tmp_path / "m_ctx.onnx")
    assert "EPContext" in [node.op_type for node in onnx.load(tmp_path / "m_ctx.onnx").graph.node]
    assert described(compiled) == described(sessions[1])
    assert_same(compiled.run(None, FEED), sessions[1].run(None, FEED))
    with pytest.warns(RuntimeWarning, match="ep.context_enable"):
        qe.InferenceSession(DYNAMIC, options)
