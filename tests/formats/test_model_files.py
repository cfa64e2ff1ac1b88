"""DLC, .pte and .tflite files. The scripts in tests/samples show the models, which the references here repeat."""

import gzip
import io
import json
import pickle
import shutil
import struct
import sys
import tarfile
import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
import safetensors.numpy
from child import run_child
from graphs import assert_close, noise
from litert_files import tflite
from support import MIB, SAMPLES

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._cli import main
from qnn_exec._formats.flatbuffer import Table
from qnn_exec._storage.blob import Blob

WEIGHTS = np.float32([[1, -2], [3, 0.5], [-1, 2]])


def compiles_in(profile):
    return sum(event.kind == "compile" for event in profile.events)


def run_without_copies(graph, inputs):
    with sm.profile() as profile:
        outputs = graph.run(inputs, copy=False)
    assert profile.copies == []
    return outputs


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", compression) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return data.getvalue()


def with_members(members):
    """layers.dlc with more members."""
    data = (SAMPLES / "layers.dlc").read_bytes()
    with zipfile.ZipFile(stream := io.BytesIO(data), "a") as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return stream.getvalue()


@pytest.fixture(scope="module")
def difference(tmp_path_factory):
    """A binary whose graph "part" gives a - b and a * b, and "again" doubles its input."""
    part, again = qe.GraphBuilder("part"), qe.GraphBuilder("again")
    operands = [part.input(name, (6,), "float32") for name in "01"]
    part.output(*(part.op(f"ElementWise{op}", operands, (6,), name=op) for op in ("Subtract", "Multiply")))
    again.output(again.op("ElementWiseAdd", [again.input("0", (6,), "float32")] * 2, (6,), name="1"))
    path = tmp_path_factory.mktemp("files") / "difference.bin"
    qe.compile([part, again]).save(path)
    return path.read_bytes()


TENSORS = [(name, (2, 3), "float32") for name in ("arg0", "arg1", "difference", "product", "twice")]


def test_a_dlc_is_compiled_once_and_runs_without_copies(tmp_path, monkeypatch):
    monkeypatch.setenv("QNN_EXEC_CACHE", str(tmp_path))
    zeta, alpha = noise(2, 3), noise(2, 2, seed=1)
    for source, compiles in ((SAMPLES / "layers.dlc", 1), ((SAMPLES / "layers.dlc").read_bytes(), 0)):
        with sm.profile() as profile:
            graph = qe.load(source, "sim").graph()
        outputs = run_without_copies(graph, {"zeta": zeta, "alpha": alpha})
        assert (list(graph.inputs), list(outputs), compiles_in(profile)) == (
            ["zeta", "alpha"],
            ["product", "y"],
            compiles,
        )
        assert_close(outputs["product"], zeta @ WEIGHTS)
        assert_close(outputs["y"], np.maximum(zeta @ WEIGHTS - alpha, 0))


def test_a_quantized_dlc_compiles_for_an_soc_that_refuses_a_float_one():
    context = qe.load(SAMPLES / "quantized.dlc", soc="QCS6490")
    graph, stored = context.graph(), np.uint8([[10, 12, 0], [30, 100, 200]])
    assert (context.soc, graph.inputs["x"].quantization) == ("QCS6490", qe.Quantization(0.5, 10))
    assert graph.run({"x": stored})["y"].tolist() == (stored + 10).tolist()
    with pytest.raises(qe.QnnError, match=r"(?s)layers\.dlc.*QCS6490.*quantized"):
        qe.load(SAMPLES / "layers.dlc", soc="QCS6490")


def test_a_dlcs_ready_binary_is_used_only_for_its_own_soc(adder_file, caplog):
    # The ready binary is of another model, which shows whether it was used.
    binary = adder_file.read_bytes()
    with sm.profile() as profile:
        graph = qe.load(with_members({"htp.cache.sm8550.0": b"other", "htp.cache.sm8650.0": binary}), "sim").graph()
    assert compiles_in(profile) == 0
    assert_close(run_without_copies(graph, {"a": noise(64), "b": noise(64)})["y"], 2 * noise(64))

    for member, contents in (("sm8750", binary), ("sm8650", binary[:1000])):
        graph = qe.load(with_members({f"htp.cache.{member}.0": contents}), "sim").graph()
        assert list(graph.inputs) == ["zeta", "alpha"]
    assert caplog.text.count("compiling instead") == 1


@pytest.mark.parametrize("name", ["orders.pte", "online.pte"])
def test_a_pte_has_the_models_own_order(name):
    graph = qe.load(SAMPLES / name, "sim").graph()
    assert (graph.name, list(graph.inputs)) == ("forward", ["zeta", "input_1", "alpha", "middle"])
    zeta, _, alpha, middle = values = [noise(2, 3, seed=seed) for seed in range(4)]
    outputs = run_without_copies(graph, dict(zip(graph.inputs, values, strict=True)))
    assert list(outputs) == ["output_0", "output_1", "output_2"]
    assert_close(list(outputs.values()), [(middle - alpha) * zeta + alpha, middle - alpha, (middle - alpha) * zeta])


def older_pte(flags):
    """orders.pte with the short header of ExecuTorch 0.6 to 1.1. With `flags`, it has the settings of 0.6 to 1.0."""
    data = bytearray((SAMPLES / "orders.pte").read_bytes())
    start = data.index(struct.pack("<I", 0x5678ABCD))
    (size,) = struct.unpack_from("<Q", data, start + 12)
    data[start + 20 : start + 256 + size] = data[start + 256 : start + 256 + size] + bytes(236)
    if flags is not None:
        builder = flatbuffers.Builder()
        builder.StartObject(12)
        for field in flags:
            builder.PrependBoolSlot(field, True, False)
        builder.Finish(builder.EndObject())
        row = Table.root(Blob.of(bytes(data))).item(1, 0).item(7, 0).item(2, 0)  # method, delegate and compile spec
        pointer = row._offset + row._places[1]
        struct.pack_into("<I", data, pointer, len(data) - pointer)
        data += struct.pack("<I", len(builder.Output())) + builder.Output()
    return bytes(data)


SHARED_BUFFER, FROM_BINARY, SAVER = 8, 9, 10


@pytest.mark.parametrize("flags", [None, [], [SHARED_BUFFER], [SHARED_BUFFER, SAVER]])
def test_a_pte_from_an_older_executorch_has_its_inputs_in_order(flags):
    graph = qe.load(older_pte(flags)).graph()
    assert list(graph.inputs) == ["zeta", "input_1", "alpha", "middle"]
    zeta, _, alpha, middle = values = [noise(2, 3, seed=seed) for seed in range(4)]
    assert_close(graph.run(dict(zip(graph.inputs, values, strict=True)))["output_0"], (middle - alpha) * zeta + alpha)


def test_an_older_pte_that_wraps_a_binary_has_the_binarys_names():
    assert all(name.startswith("input_") for name in qe.load(older_pte([FROM_BINARY])).graph().inputs)


def test_a_pte_needs_no_executorch_and_no_torch():
    def child(path):
        sys.modules.update(executorch=None, torch=None, onnx=None)
        import qnn_exec as qe

        print(qe.load(path).graph().run({"x": np.full((2, 3), 1.5, "float32")})["output_0"].round(1).max())

    assert run_child(child, SAMPLES / "quantized.pte").stdout == "3.0\n"


def test_a_ptes_methods_are_graphs():
    context = qe.load(SAMPLES / "methods.pte", "sim")
    assert list(context.graph_names) == ["double", "square"]
    assert_close(context.graph("double").run({"x": noise(2, 3)})["output_0"], 2 * noise(2, 3))
    assert_close(context.graph("square").run({"x": noise(5)})["output_0"], noise(5) ** 2)
    chosen = qe.load(SAMPLES / "methods.pte", init=qe.InitContext(method_name="square"))
    assert chosen.graph().inputs["x"].shape == (5,)
    with pytest.raises(ValueError, match=r"unknown graph 'cube'.*double"):
        qe.load(SAMPLES / "methods.pte", init=qe.InitContext(method_name="cube"))


def test_a_method_whose_graph_is_missing_does_not_get_anothers():
    with pytest.raises(ValueError, match=r"calls the graph 'square', but its binary has \['double'\]"):
        qe.load(SAMPLES / "online-methods.pte")


def test_a_pte_keeps_the_names_of_keywords_and_of_a_returned_dict():
    outputs = qe.load(SAMPLES / "named.pte").graph().run({"ids": np.int32([3, 0]), "gain": noise(2, 3)})
    rows = np.arange(12).reshape(4, 3)[[3, 0]]
    assert list(outputs) == ["scaled", "rows"]
    assert_close(list(outputs.values()), [rows * noise(2, 3), rows])


def test_a_ptes_delegates_hand_over_in_place():
    graph = qe.load(SAMPLES / "chained.pte", "sim").graph()
    assert [part.device for part in graph.parts] == ["npu", "npu"]
    assert_close(run_without_copies(graph, {"x": noise(2, 3)})["output_0"], (2 * noise(2, 3)) ** 2)


@pytest.mark.parametrize(("name", "start"), [("state.pte", 0), ("state-outside.pte", 10)])
def test_a_pte_carries_its_state_from_run_to_run(name, start):
    for _ in range(2):
        graph, expected = qe.load(SAMPLES / name, "sim").graph(), -start
        assert (list(graph.inputs), list(graph.outputs)) == (["x"], ["output_0"])
        for seed in range(5):
            x = noise(2, 3, seed=seed)
            expected = expected + x * x - x
            assert_close(run_without_copies(graph, {"x": x})["output_0"], expected)


def test_a_ptes_state_survives_saving_and_each_binding_has_its_own(tmp_path):
    qe.load(SAMPLES / "state-outside.pte").save(tmp_path / "state.onnx")
    graph, x = qe.load(tmp_path / "state.onnx", "sim").graph(), sm.asarray(np.full((2, 3), 2, np.float32))
    binding = graph.bind({"x": x})
    results = [binding.run()["output_0"][0, 0], binding.run()["output_0"][0, 0], graph.run({"x": x})["output_0"][0, 0]]
    binding.reset()
    assert_close([*results, binding.run()["output_0"][0, 0]], [-8, -6, -8, -8])


def test_a_tflite_has_its_signatures_names_order_and_shapes(difference):
    file = tflite(difference, TENSORS, [1, 0], [3, 2], [("part", [0, 1], [2, 3])], aliases={0: "a", 1: "b"})
    graph, a, b = qe.load(file, "sim").graph(), noise(2, 3), noise(2, 3, seed=1)
    outputs = run_without_copies(graph, {"a": a, "b": b})
    assert (graph.name, list(graph.inputs), list(outputs)) == ("serving_default", ["b", "a"], ["product", "difference"])
    assert_close(list(outputs.values()), [a * b, a - b])


def test_a_tflite_may_call_several_graphs_and_have_no_signature(difference):
    file = tflite(difference, TENSORS, [0, 1], [4], [("part", [0, 1], [2, 3]), ("again", [2], [4])], key="")
    a, b = noise(2, 3), noise(2, 3, seed=1)
    assert_close(run_without_copies(qe.load(file, "sim").graph("main"), {"arg0": a, "arg1": b})["twice"], 2 * (a - b))


@pytest.mark.parametrize(
    ("tensors", "ops", "message"),
    [
        (TENSORS, [(0, [0, 1], [2])], "LiteRT model that has not been compiled.*ahead-of-time.*compile_onnx"),
        (TENSORS, [("again", [0], [3]), (18, [3, 1], [2])], "CPU kernels: MUL"),
        (TENSORS, [("absent", [0], [2])], "damaged.*calls the graph 'absent'"),
        (TENSORS, [("again", [0, 1], [2])], "damaged.*passes 2 tensors"),
        (TENSORS, [("again", [4], [2])], "damaged.*nothing in 'serving_default' computes twice"),
        (TENSORS, [("again", [0], [2]), ("again", [1], [2])], "damaged.*computes difference twice"),
        ([("x", (7,), "float32"), *TENSORS[1:]], [("again", [0], [2])], r"damaged.*passes float32\[7\]"),
        ([("x", (6,), "int32"), *TENSORS[1:]], [("again", [0], [2])], r"damaged.*passes int32\[6\]"),
        ([("x", (6,), "string"), *TENSORS[1:]], [("again", [0], [2])], "numpy cannot hold"),
    ],
)
def test_a_tflite_that_cannot_run_says_why(difference, tensors, ops, message):
    with pytest.raises(ValueError, match=message):
        qe.load(tflite(difference, tensors, [0, 1], [2], ops))


def tarred():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        archive.add(SAMPLES / "layers.dlc", "layers.dlc")
    return data.getvalue()


def saved_by_torch():
    import torch

    torch.save({"w": torch.ones(3)}, data := io.BytesIO())
    return data.getvalue()


FOREIGN = {
    r"CPU kernels: aten::tanh\. .*compile_torch": (SAMPLES / "kernels.pte").read_bytes,
    "ExecuTorch program for XnnpackBackend, not for QNN.*Qualcomm backend": (SAMPLES / "xnnpack.pte").read_bytes,
    "another maker's NPU": lambda: tflite(b"\xd0\x0f\0\0DGC0", TENSORS, [0], [1], [("part", [0], [1])]),
    "torch checkpoint.*compile_torch": saved_by_torch,
    "pickle.*compile_torch": lambda: pickle.dumps({"w": 1}),
    "GGUF.*compile_torch": lambda: b"GGUF\3\0\0\0" + bytes(64),
    "safetensors.*weights.*compile_torch": lambda: safetensors.numpy.save({"w": WEIGHTS}),
    "Keras.*compile_onnx": lambda: zipped({"config.json": "{}", "model.weights.h5": ""}),
    "zip archive. Unpack": lambda: zipped({"model.onnx": "x" * 100}, zipfile.ZIP_DEFLATED),
    "an archive. Unpack it": tarred,
    "an archive. Unpack": lambda: gzip.compress(b"model"),
    "Git LFS pointer.*git lfs pull": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "web page": lambda: b"\n<!DOCTYPE html><html>Sign in</html>",
}


@pytest.mark.parametrize("message", FOREIGN)
def test_a_file_that_cannot_run_is_named_by_its_content(message, tmp_path, capsys):
    (path := tmp_path / "model.onnx").write_bytes(FOREIGN[message]())
    with pytest.raises(ValueError, match=f"model.onnx .*{message}") as refusal:
        qe.load(path)
    assert main(["inspect", str(path)]) == 1 and str(refusal.value) in capsys.readouterr().err


def test_the_onnx_functions_say_what_they_were_given_instead():
    with pytest.raises(ValueError, match=r"not an ONNX model: open this DLC with qe\.load"):
        qe.compile_onnx(SAMPLES / "layers.dlc")
    with pytest.raises(ValueError, match="not an ONNX model: it is a Git LFS pointer"):
        qe.compile(qe.OnnxModel(b"version https://git-lfs.github.com/spec/v1"))


def test_every_command_opens_them_whatever_their_names(difference, tmp_path, capsys):
    def command(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    (tmp_path / "model.tflite").write_bytes(tflite(difference, TENSORS, [0], [4], [("again", [0], [4])]))
    path = tmp_path / "model.bin"
    for source, kind, inputs in [
        (SAMPLES / "layers.dlc", "DLC", ["zeta", "alpha"]),
        (SAMPLES / "state.pte", "ExecuTorch program", ["x"]),
        (SAMPLES / "online.pte", "ExecuTorch program", ["zeta", "input_1", "alpha", "middle"]),
        (tmp_path / "model.tflite", "LiteRT model", ["arg0"]),
    ]:
        shutil.copyfile(source, path)
        with sm.profile() as profile:
            details = command("inspect", path)
        assert (details["kind"], [row["name"] for row in details["graphs"][0]["inputs"]]) == (kind, inputs)
        assert compiles_in(profile) == 0
        arrays = {row["name"]: noise(*row["shape"]) for row in details["graphs"][0]["inputs"]}
        np.savez(tmp_path / "inputs.npz", **arrays)
        command("run", path, tmp_path / "inputs.npz", "--backend", "sim", "-o", tmp_path)
    assert_close(np.load(tmp_path / "Result_0/twice.npy"), 2 * arrays["arg0"])
    command("compare", path, "--backend", "sim")
    assert command("inspect", SAMPLES / "methods.pte")["constant_methods"] == {"get_size": 5}

    written = command("compile", SAMPLES / "layers.dlc", "-o", path, "--soc", "SM8550", "--vtcm-mb", 2, "--io-handles")
    assert (written["soc"], written["graphs"][0]["vtcm_mb"]) == ("SM8550", 2)


@pytest.mark.needs("proc")
def test_a_binary_inside_a_file_takes_no_more_memory_than_a_bare_one(tmp_path):
    builder, size = qe.GraphBuilder("part"), 8 * MIB
    table = builder.constant("table", np.random.default_rng(0).integers(0, 1000, (size // 256, 256), np.int32))
    builder.output(builder.op("Gather", [table, builder.input("0", (1,), "int32")], (1, 256), params={"axis": 0}))
    qe.compile(builder).save(tmp_path / "bare")
    binary = (tmp_path / "bare").read_bytes()
    assert len(binary) > 32 * MIB
    tensors = [("row", (1,), "int32"), ("values", (1, 256), "int32")]
    (tmp_path / "tflite").write_bytes(tflite(binary, tensors, [0], [1], [("part", [0], [1])]))
    (tmp_path / "dlc").write_bytes(with_members({"htp.cache.sm8650.0": binary}))

    def child(path):
        qe.load(path)
        print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    bare, *inside = (int(run_child(child, tmp_path / name).stdout) << 10 for name in ("bare", "tflite", "dlc"))
    assert max(inside) < bare + len(binary) // 4
