"""The less common methods and options of onnxruntime's session."""

import time

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from graphs import assert_close, noise

import qnn_exec as qe
from qnn_exec._compiler import onnx_models
from qnn_exec._qnn import power
from qnn_exec._qnn.abi import ffi

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("warm")]

QNN, CPU = "QNNExecutionProvider", "CPUExecutionProvider"


def model(text):
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 17]>' + text).SerializeToString()


FIXED = model("g (float[2,4] x) => (float[2,4] y) { [rectify] y = Relu(x) }")
DYNAMIC = model("g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }")
X = noise(2, 4).copy()


def options_with(entries):
    options = ort.SessionOptions()
    for key, value in entries.items():
        options.add_session_config_entry(key, str(value))
    return options


def rectifies(session):
    assert_close(session.run(None, {"x": X})[0], np.maximum(X, 0))


def test_set_providers_applies_new_options_or_else_changes_nothing():
    session = qe.InferenceSession(FIXED, check=False)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.set_providers([QNN], [{"soc_model": "43"}])
    with pytest.raises(RuntimeError, match="Unknown Provider Type: Mine"):
        session.set_providers(["Mine"])
    with pytest.raises(ValueError, match="SM1"):
        session.set_providers([(QNN, {"soc_model": "SM1"})])
    assert session.get_provider_options()[QNN] == {"soc_model": "43"}
    assert [context.soc for context in session._graphs._contexts.values()] == ["SM8550"]
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu()[0], np.maximum(X, 0))


def test_without_fallback_a_failed_compile_is_raised(monkeypatch):
    def fail(*arguments):
        raise qe.QnnError("the compiler is broken")

    monkeypatch.setattr(onnx_models, "compile_graphs", fail)
    with pytest.raises(qe.QnnError, match="broken"):
        qe.InferenceSession(FIXED, enable_fallback=False)
    session = qe.InferenceSession(DYNAMIC)
    session.disable_fallback()
    with pytest.raises(qe.QnnError, match="broken"):
        rectifies(session)
    session.enable_fallback()
    with pytest.warns(RuntimeWarning, match="CPU provider.*broken"):
        rectifies(session)
    (whole,) = session.get_provider_graph_assignment_info()
    assert (whole.ep_name, [node.op_type for node in whole.get_nodes()]) == (CPU, ["Relu"])


def test_nodes_are_listed_by_provider():
    source = model("g (float[2,4] x) => (float[2,4] z) { [rectify] y = Relu(x)  z = Sinh(y) }")  # No Sinh on the NPU.
    listed = [
        (part.ep_name, [(node.name, node.op_type, node.domain) for node in part.get_nodes()])
        for part in qe.InferenceSession(source).get_provider_graph_assignment_info()
    ]
    assert listed == [(QNN, [("rectify", "Relu", "")]), (CPU, [("", "Sinh", "")])]
    assert qe.InferenceSession(DYNAMIC).get_provider_graph_assignment_info() == []


def test_memory_is_described_as_the_cpus():
    ours, theirs = qe.InferenceSession(DYNAMIC), ort.InferenceSession(DYNAMIC)
    for method in ("get_input_memory_infos", "get_output_memory_infos"):
        (found,), (wanted,) = getattr(ours, method)(), getattr(theirs, method)()
        assert (found.name, found.mem_type) == (wanted.name, wanted.mem_type)
    assert ours.get_input_epdevices() == [None]


def test_the_profiles_start_is_on_onnxruntimes_clock(monkeypatch):
    options = ort.SessionOptions()
    options.enable_profiling = True
    monkeypatch.setattr(time, "time_ns", lambda: 1234)
    assert qe.InferenceSession(DYNAMIC, options).get_profiling_start_time_ns() == 1234
    assert qe.InferenceSession(DYNAMIC).get_profiling_start_time_ns() == 0


def test_each_performance_mode_reaches_qnn_with_its_own_clocks(spy):
    corners, table, callbacks = [], ffi.new("htp_infrastructure *"), []

    def infrastructure(real, found):
        status = real(found)
        table[0], real_vote = found[0][0], found[0].vote

        def vote(client, options):
            if options[0].option == 1:
                corners.append(ffi.cast("uint32_t *", ffi.addressof(options[0], "core"))[2])
            return real_vote(client, options)

        callbacks.append(ffi.callback(ffi.typeof(real_vote), vote))
        table.vote, found[0] = callbacks[-1], table
        return status

    spy("htp", deviceGetInfrastructure=infrastructure)
    session = qe.InferenceSession(FIXED, providers=[(QNN, {"htp_performance_mode": "Low_Balanced"})])
    for mode in power.MODES:
        session.set_ep_dynamic_options({"ep.dynamic.qnn_htp_performance_mode": mode})
    assert corners == [0x60, 0xA0, 0xA0, 0x80, 0x70, 0x60, 0x50, 0x40, 0x30, 0x10]
    with pytest.warns(RuntimeWarning, match="workload_type=Efficient"):
        session.set_ep_dynamic_options({"ep.dynamic.workload_type": "Efficient"})


def test_the_priority_is_the_sessions_own(spy, monkeypatch):
    seen = []

    def create(real, backend, device, options, *others):
        seen.append(int(ffi.cast("uintptr_t", options[0].value)))
        return real(backend, device, options, *others)

    spy("htp", contextCreateFromBinary=create)
    monkeypatch.setenv("QNN_EXEC_PRIORITY", "low")
    qe.InferenceSession(FIXED, providers=[(QNN, {"qnn_context_priority": "normal_high"})])
    qe.InferenceSession(FIXED)
    assert seen == [150, 0]


def test_an_ep_context_model_as_bytes_finds_its_binary(tmp_path):
    with qe.compile_onnx(FIXED) as context:
        context.save(path := tmp_path / "model_ctx.onnx")
    compiled = onnx.load(path)
    attributes = {attribute.name: attribute for attribute in compiled.graph.node[0].attribute}
    if attributes["embed_mode"].i:
        (tmp_path / "model.bin").write_bytes(attributes["ep_cache_context"].s)
        attributes["embed_mode"].i, attributes["ep_cache_context"].s = 0, b"model.bin"
    with pytest.raises(ValueError, match="not from bytes"):
        qe.InferenceSession(compiled.SerializeToString())
    rectifies(qe.InferenceSession(compiled.SerializeToString(), options_with({"ep.context_file_path": path})))


def test_a_model_as_bytes_finds_its_external_data(tmp_path):
    source, weights = onnx.load_from_string(model("g (float[2,4] x) => (float[2,4] y) { y = Add(x, w) }")), X[::-1]
    source.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(source, path := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    options = options_with({"session.model_external_initializers_file_folder_path": tmp_path})
    assert_close(qe.InferenceSession(path.read_bytes(), options).run(None, {"x": X})[0], X + weights)


def test_options_stored_in_a_model_are_named_as_ignored(monkeypatch):
    source = onnx.load_from_string(DYNAMIC)
    source.metadata_props.add(key="ort_config", value="{}")
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    with pytest.warns(RuntimeWarning, match="ORT_LOAD_CONFIG_FROM_MODEL"):
        qe.InferenceSession(source.SerializeToString())
