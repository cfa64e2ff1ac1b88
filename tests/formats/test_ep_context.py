"""EPContext models: those that onnxruntime writes, in every form, and ours."""

import random
import tracemalloc

import numpy as np
import onnx
import pytest
from child import run_child
from graphs import adder, noise, projector
from onnx import helper
from onnx_models import assert_agrees, dense, parsed, quantized_dense, reference, run_with_onnxruntime_qnn
from support import TESTS

import qnn_exec as qe
from qnn_exec._onnx import ep_context_reader, files, serde
from qnn_exec._qnn import backends
from qnn_exec._qnn.compatibility import Npu
from qnn_exec._qnn.emulator import Emulator
from qnn_exec._qnn.system import read_info
from qnn_exec._storage.blob import Blob

pytestmark = pytest.mark.usefixtures("warm")

SOURCES = {
    "split": parsed("g (float[2,3,3] x) => (float[2] y) { a = Relu(x)  [determinant] d = Det(a)  y = Neg(d) }"),
    "offloaded": quantized_dense(),
    "first": parsed("g (float[4] x) => (float[4] y) { y = Neg(x) }"),
    "second": parsed("g (float[4] y) => (float[4] z) { z = Exp(y) }"),
}
INPUTS = {
    "split": {"x": noise(2, 3, 3)},
    "offloaded": {"x": noise(2, 16)},
    "first": {"x": noise(4)},
    "second": {"y": noise(4)},
}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """A folder with what onnxruntime-qnn makes of each source.

    `first` and `second` share a binary, and `several` is for two SoCs.
    """
    folder = tmp_path_factory.mktemp("theirs")
    sources = {**SOURCES, "several": SOURCES["split"]}
    for name, model in sources.items():
        onnx.save(model, folder / f"{name}.source")

    def child(names):
        import onnxruntime as ort
        import onnxruntime_qnn as qnn

        ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
        devices, sessions = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME], []
        shared = {"first": ["share_ep_contexts"], "second": ["share_ep_contexts", "stop_share_ep_contexts"]}
        for name in names:
            options = ort.SessionOptions()
            for key in ("context_enable", *shared.get(name, ())):
                options.add_session_config_entry(f"ep.{key}", "1")
            options.add_session_config_entry("ep.context_file_path", f"{name}.onnx")
            soc = "60,88" if name == "several" else "57"
            options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path(), "soc_model": soc})
            sessions.append(ort.InferenceSession(f"{name}.source", options))

    run_child(child, list(sources), cwd=folder)
    return folder


@pytest.mark.parametrize(
    ("name", "devices"),
    [("split", "npu cpu npu"), ("offloaded", "cpu npu cpu"), ("first", "npu"), ("second", "npu")],
)
def test_each_form_that_onnxruntime_writes_loads(theirs, name, devices):
    graph = qe.load(theirs / f"{name}.onnx", "sim").graph()
    assert [part.device for part in graph.parts] == devices.split()
    assert_agrees(graph.run(INPUTS[name], copy=False), reference(SOURCES[name], INPUTS[name]), 0.05)


def wrapper(nodes, inputs, outputs):
    """As onnxruntime's gen_qnn_ctx_onnx_model writes one: no partition names, and no types in between."""
    made = [
        helper.make_node("EPContext", *ports, name, domain="com.microsoft", source="Qnn", ep_cache_context=binary)
        for name, binary, *ports in nodes
    ]
    values = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [4]) for name in side]
        for side in (inputs, outputs)
    )
    return helper.make_model(helper.make_graph(made, "wrapper", *values))


@pytest.fixture(scope="module")
def two_binaries(tmp_path_factory):
    path, binaries = tmp_path_factory.mktemp("binaries") / "m.bin", []
    for name in ("first", "second"):
        qe.compile_onnx(SOURCES[name]).save(path)
        binaries.append(path.read_bytes())
    return wrapper([("a", binaries[0], ["x"], ["y"]), ("b", binaries[1], ["y"], ["z"])], ["x"], ["z"])


def test_two_binaries_in_one_file(two_binaries, tmp_path):
    x, context = noise(4), qe.load(two_binaries.SerializeToString(), "sim")
    context.save(tmp_path / "again.onnx")
    for graph in (context.graph(), qe.load(tmp_path / "again.onnx").graph()):
        assert_agrees(graph.run({"x": x}), {"z": np.exp(-x)})
    with pytest.raises(ValueError, match="2 context binaries"):
        context.save(tmp_path / "again.bin")


@pytest.mark.parametrize("newer", [0, 5])
def test_a_wrapper_stamped_with_versions_that_onnxruntime_does_not_know_runs(two_binaries, newer):
    model = onnx.ModelProto.FromString(two_binaries.SerializeToString())
    model.graph.initializer.append(helper.make_tensor("scale", onnx.TensorProto.FLOAT, [], [0.5]))
    model.graph.node.append(helper.make_node("QuantizeLinear", ["z", "scale"], ["stored"]))
    model.graph.node.append(helper.make_node("DequantizeLinear", ["stored", "scale"], ["rounded"]))
    model.graph.output[0].name = "rounded"
    model.opset_import[0].version += newer
    model.ir_version += newer
    x = -np.log(np.float32([0.1, 0.6, 1.4, 2.1]))
    assert qe.load(model.SerializeToString()).graph().run({"x": x})["rounded"].tolist() == [0, 0.5, 1.5, 2]
    assert qe.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0].tolist() == [0, 0.5, 1.5, 2]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_model_for_several_socs_runs_on_each_of_them(theirs, monkeypatch):
    path, inputs = theirs / "several.onnx", INPUTS["split"]
    for soc, chosen in ((None, "SC8380XP"), ("X2 Elite", "SC8480XP")):
        context = qe.load(path, soc=soc)
        assert context.soc == chosen
        assert_agrees(context.graph().run(inputs), reference(SOURCES["split"], inputs), 0.05)
    with pytest.raises(ValueError, match="binaries for SC8380XP, SC8480XP, and none for the SM8650"):
        qe.load(path, soc="SM8650")
    monkeypatch.setattr(Emulator, "own_npu", lambda self: Npu(88, 8))  # stands in for a laptop's driver
    assert qe.load(path).soc == "SC8480XP"


def test_what_cannot_run_says_why(two_binaries):
    def changed(change):
        change(model := onnx.ModelProto.FromString(two_binaries.SerializeToString()))
        return model.SerializeToString()

    def set_source(model):
        next(item for item in model.graph.node[0].attribute if item.name == "source").s = b"OpenVINOExecutionProvider"

    for change, message in (
        (set_source, "compiled for OpenVINO"),
        (lambda model: model.graph.node[1].output.append("more"), "do not both have"),
        (lambda model: model.graph.node.pop(0), "nothing makes"),
        (lambda model: model.metadata_props.add(key="qnn_exec", value='{"state": 1}'), "metadata"),
        (lambda model: model.metadata_props.add(key="qnn_exec", value='{"version": 2}'), "upgrade"),
    ):
        with pytest.raises(ValueError, match=message):
            qe.load(changed(change))


def test_onnxruntime_qnn_loads_what_we_save(tmp_path):
    interface = "g (float[4] z, int8[3] unused, float[4] a) => (y, s, float[4] a) { y = Sub(z, a)  s = Shape(z) }"
    contexts = [
        qe.compile_onnx(SOURCES["split"], cpu_fallback=True),
        qe.compile_onnx(parsed(interface)),
        qe.compile_onnx(quantized_dense(), quantized_io=True),
        qe.compile(adder()),
        *(qe.load(TESTS / "samples" / name) for name in ("orders.pte", "chained.pte")),
    ]
    paths, inputs = [tmp_path / f"{index}.onnx" for index in range(len(contexts))], []
    for context, path in zip(contexts, paths, strict=True):
        context.save(path)
        specs = enumerate(context.graph().inputs.values())
        inputs.append({spec.name: np.asarray(abs(noise(*spec.shape, seed=i)) * 2, spec.dtype) for i, spec in specs})
    for context, given, found in zip(contexts, inputs, run_with_onnxruntime_qnn(paths, inputs, tmp_path), strict=True):
        assert_agrees(found, context.graph().run(given), 1e-6)


def test_several_graphs_and_a_models_own_state_survive_saving(tmp_path):
    weights = noise(16, 16)
    context = qe.compile([projector("a/b", weights), adder()], weight_sharing=False)
    context.save(tmp_path / "m.onnx")
    loaded = qe.load(tmp_path / "m.onnx")
    assert (loaded.graph_names, loaded.signature) == (context.graph_names, context.signature)

    context = qe.load(TESTS / "samples" / "state.pte")
    context.save(tmp_path / "state.onnx")
    graphs = [each.graph(context.graph_names[0]) for each in (context, qe.load(tmp_path / "state.onnx"))]
    inputs = {name: np.ones(spec.shape, spec.dtype) for name, spec in graphs[0].inputs.items()}
    for _ in range(3):
        assert_agrees(*(graph.run(inputs) for graph in graphs), 1e-6)


def test_what_is_too_large_for_one_file_goes_beside_it(tmp_path, monkeypatch):
    text = "g (float[128,256] x) => (y) { a = Neg(x)  b = Mod<fmod=1>(a, v)  c = Mod<fmod=1>(b, w)  y = Neg(c) }"
    model, inputs = parsed(text, v=noise(128, 256) + 3, w=noise(128, 256) + 4), {"x": noise(128, 256) / 8}
    monkeypatch.setattr(ep_context_reader, "_MOST_WEIGHTS_IN_A_PART", 200_000)
    context = qe.compile_onnx(model, cpu_fallback=True)
    assert [part.device for part in context.graph().parts] == ["npu", "cpu", "cpu", "npu"]
    monkeypatch.setattr(files, "LARGEST_FILE", 100_000)
    context.save(tmp_path / "m.onnx")
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".bin", ".data", ".onnx"]
    assert_agrees(qe.load(tmp_path / "m.onnx").graph().run(inputs), reference(model, inputs))
    assert_agrees(run_with_onnxruntime_qnn([tmp_path / "m.onnx"], [inputs], tmp_path)[0], reference(model, inputs))


def test_an_embedded_binary_is_read_in_place(tmp_path):
    context = qe.compile_onnx(dense(tmp_path / "source.onnx", noise(1024, 1024), batch=1))
    context.save(tmp_path / "m.onnx")
    tracemalloc.start()
    try:
        file = files.read(Blob.open(tmp_path / "m.onnx"))
        (binary,) = ep_context_reader.open_model(file).binaries
        assert (
            tracemalloc.get_traced_memory()[1] + len(serde.serialize(file.model).SerializeToString())
            < binary.nbytes / 10
        )
    finally:
        tracemalloc.stop()
    assert binary.signature == context.signature


def test_a_damaged_file_gives_a_value_error_or_a_sound_plan(tmp_path):
    qe.compile_onnx(SOURCES["split"], cpu_fallback=True).save(tmp_path / "m.onnx")
    file = files.read(Blob.open(tmp_path / "m.onnx"))
    (binary,) = ep_context_reader.open_model(file).binaries
    infos, chance, refused = [read_info(binary, backends.get("htp").path)], random.Random(0), 0
    files.set_binary(file.model.graph[0], "m.bin")
    binary.save(tmp_path / "m.bin")
    sound = files.to_bytes(file.model)
    for _ in range(1500):
        data = bytearray(sound)
        for _ in range(chance.randint(1, 2)):
            data[chance.randrange(len(data))] = chance.choice([0, 1, 8, 97, 127, 255, chance.randrange(256)])
        try:
            model = ep_context_reader.open_model(files.read(Blob("damaged", memoryview(data), 0, len(data), tmp_path)))
            for plan in model.plans(infos[: len(model.binaries)]):
                plan.check(infos)
        except (ValueError, FileNotFoundError):
            refused += 1
    assert 300 < refused < 1500


def test_a_model_that_an_earlier_release_saved_loads():
    graph = qe.load(TESTS / "samples" / "split-v1.onnx").graph()
    assert [part.nodes for part in graph.parts] == [("a (Relu)",), ("determinant",), ("y (Neg)",)]
    assert_agrees(graph.run(INPUTS["split"]), reference(SOURCES["split"], INPUTS["split"]))
