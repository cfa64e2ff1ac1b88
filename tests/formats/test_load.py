import gc
import os
import shutil
import stat
import sys
import warnings
import weakref

import pytest
from child import in_child
from graphs import adder, assert_close, noise
from support import IS_WINDOWS, raises

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._model.specs import make_spec
from qnn_exec._os import qualcomm
from qnn_exec._qnn import abi, libraries, system
from qnn_exec._qnn.abi import Structs, ffi
from qnn_exec._qnn.tensors import describe_tensor


def adds(context):
    x = noise(64)
    assert_close(context.graph().run({"a": x, "b": x})["y"], 2 * x)


@pytest.mark.parametrize("convert", [str, lambda path: path.read_bytes(), lambda path: bytearray(path.read_bytes())])
def test_from_a_path_or_bytes(adder_file, convert):
    with qe.load(convert(adder_file)) as context:
        assert (context.graph_names, context.soc, context.backend) == (["main"], "SM8650", "htp")
        assert context.signature == qe.load(adder_file).signature
        adds(context)


def test_truncated_and_foreign_files(adder_file, tmp_path):
    whole = adder_file.read_bytes()
    for data in [whole[: len(whole) * tenth // 10] for tenth in range(10)] + [
        whole[:-1],
        b"\x7fELF" * 99,
        b"text",
        noise(999).tobytes(),
    ]:
        (tmp_path / "bad.bin").write_bytes(data)
        with pytest.raises(ValueError, match=r"bad.bin.*not a QNN context binary"):
            qe.load(tmp_path / "bad.bin")
    for source, error in (
        (tmp_path / "absent.bin", FileNotFoundError),
        (tmp_path, IsADirectoryError),
        (adder(), TypeError),
    ):
        with pytest.raises(error):
            qe.load(source)


def test_save_is_atomic_and_never_writes_changed_bytes(adder_file, tmp_path):
    path = shutil.copy(adder_file, tmp_path / "model.bin")
    path.chmod(0o640)
    mode = stat.S_IMODE(path.stat().st_mode)
    context = qe.load(path)
    context.save(path)
    assert path.read_bytes() == adder_file.read_bytes() and stat.S_IMODE(path.stat().st_mode) == mode
    context = qe.load(path)
    os.truncate(path, 100)
    adds(context)
    (tmp_path / "kept.bin").write_text("earlier")
    with pytest.raises(OSError, match="written to since"):
        context.save(tmp_path / "kept.bin")
    assert (tmp_path / "kept.bin").read_text() == "earlier" and len(os.listdir(tmp_path)) == 2
    with pytest.raises(FileNotFoundError, match="nowhere.+model.bin"):
        context.save(tmp_path / "nowhere/model.bin")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_version_of_binary_info(version):
    """Today's libraries only write version 3, so the older structs are filled in by hand."""
    structs, spec = Structs(), make_spec("x", (2, 3), "uint8", qe.Quantization([0.5, 2], [1, 0], axis=0))
    tensor = structs.new("tensor *")
    describe_tensor(tensor, spec, abi.INPUT, 0x408, structs)
    graphs = structs.new(
        "graph_info[]",
        [{"version": version, "name": structs.string(name), "input_count": 1, "inputs": tensor} for name in "ab"],
    )
    info = structs.new(
        f"binary_info_v{version if version == 3 else 1} *",
        {"version": version, "backend_id": 6, "graph_count": 2, "graphs": graphs},
    )
    if version == 3:
        graphs[1].blob_nbytes, graphs[1].blob = 40, structs.new("htp_graph_blob *", (1, 4096))
    else:
        info.hardware_blob_nbytes, info.hardware_blob = 24, structs.new("htp_hardware_blob *", (1, 0, 0, 4096))
    parsed = system.parse_info(info)
    assert (list(parsed.graphs), parsed.graphs["b"].inputs[0].spec, parsed.spill_fill_size) == (["a", "b"], spec, 4096)
    info.version = 4
    with pytest.raises(ValueError, match="version 4"):
        system.parse_info(info)


def test_bad_backends(adder_file):
    for backend, error, message in (
        ("npu", ValueError, "htp, sim"),
        ("/nowhere/libQnnHtp.so", FileNotFoundError, "/nowhere"),
        (qualcomm.library_file("QnnAbsent"), qe.QnnError, "Looked in.*pip install"),
        (adder_file, qe.QnnError, "cannot load"),
        (libraries.find(libraries.SYSTEM), qe.QnnError, "not a QNN library of the right kind"),
    ):
        with pytest.raises(error, match=message):
            qe.load(adder_file, backend)
    adds(qe.load(adder_file, libraries.find(libraries.HTP)))


@in_child
def test_without_the_wheel_the_error_says_how_to_get_it(adder_file):
    sys.modules["onnxruntime_qnn"] = None
    os.environ.pop("QNN_SDK_ROOT", None)
    os.environ["PATH"] = ""  # On Windows, importing the wheel has put its folder on the parent's.
    for backend in ("htp", "sim"):
        assert "pip install onnxruntime-qnn" in raises(qe.QnnError, qe.load, adder_file, backend)


def test_the_search_order(tmp_path, monkeypatch):
    sdk = tmp_path / "lib" / ("x86_64-windows-msvc" if IS_WINDOWS else f"{os.uname().machine}-linux-clang")
    sdk.mkdir(parents=True)
    for path in (sdk / libraries.SYSTEM, tmp_path / "lib" / "elsewhere" / libraries.SYSTEM):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert "onnxruntime_qnn" in libraries.find(libraries.SYSTEM)
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    assert libraries.find(libraries.SYSTEM) == str(sdk / libraries.SYSTEM)
    assert libraries.find(libraries.SYSTEM, beside=str(path.with_name("libQnnHtp.so"))) == str(path)


@pytest.mark.parametrize("variable", ["ADSP_LIBRARY_PATH", "DSP_LIBRARY_PATH"])
def test_the_skeleton_path_keeps_the_users_folders(tmp_path, monkeypatch, variable):
    (tmp_path / "libQnnHtpV73Skel.so").touch()
    monkeypatch.setenv(variable, "/mine")
    for _ in range(2):
        libraries.prepare_fastrpc(str(tmp_path / "libQnnHtp.so"))
    assert os.environ[variable] == f"{tmp_path};/mine"


def test_performance_modes(sim, spy):
    with warnings.catch_warnings(action="error"):
        assert all(map(sim.set_performance, ["burst", "high_performance", "balanced", "power_saver", "default"]))
    with pytest.raises(ValueError, match="burst"):
        sim.set_performance("fast")
    spy("sim", deviceGetInfrastructure=lambda *arguments: 1000)
    with pytest.warns(RuntimeWarning, match="refused"):
        assert not sim.set_performance("burst")
    adds(sim)


def test_a_host_refuses_a_spill_fill_group_with_a_warning(adder_file, spilling):
    with pytest.warns(RuntimeWarning, match="spill-fill"):
        small, large = qe.load_group([adder_file, spilling])
    assert small.spill_fill_size == 0 < large.spill_fill_size
    adds(small)


def test_what_a_device_is_told_of_a_group(adder_file, spilling, spy):
    """The host's library refuses the option, so it is read here and then left out."""
    told, made, freed = [], [], []

    def create(real, backend, device, options, memory, size, handle, profile):
        option = ffi.cast("htp_context_option *", options[0].value)
        told.append((option.option, abi.address(option.group.first), option.group.spill_fill_nbytes))
        status = real(backend, device, ffi.NULL, memory, size, handle, profile)
        made.append(abi.address(handle[0]))
        return status

    spy(
        "sim",
        contextCreateFromBinary=create,
        contextFree=lambda real, handle, _: freed.append(abi.address(handle)) or real(handle, _),
    )
    first, second, third = qe.load_group([adder_file, spilling, adder_file], "sim")
    assert told == [(2, leader, second.spill_fill_size) for leader in (0, made[0], made[0])]
    first.close()
    second.close()
    adds(third)
    third.close()
    assert freed == [made[1], made[2], made[0]]


def test_models_for_different_vtcm_sizes_take_turns_on_the_emulator(sim, counts):
    contexts = [sim, qe.compile(adder(), vtcm_mb=2), qe.compile(adder(), backend="sim", vtcm_mb=8)]
    steps = [context.graph().bind({"a": noise(64)}) for context in contexts]
    for context, step in [*zip(contexts, steps, strict=True)] * 2:
        assert_close(step.run()["y"], noise(64))
        adds(contexts[0])
        adds(context)


def test_init_context_allocator_and_tracer(adder_file):
    buffers, events = [], []

    def allocate(nbytes):
        buffers.append(sm.Buffer(nbytes, shareable=True))
        return buffers[-1]

    context = qe.load(adder_file, "sim", init=qe.InitContext(allocator=allocate, tracer=events.append))
    step = context.graph().bind()
    step.run()
    assert [buffer.address for buffer in buffers] == [
        a.ctypes.data for a in (*step.inputs.values(), *step.outputs.values())
    ]
    adds(qe.load(adder_file))
    context.close()
    assert [event.kind for event in events] == ["load", "register", "run", "tensor", "tensor", "tensor", "deregister"]

    for allocator, error in ((bytearray, TypeError), (lambda nbytes: sm.Buffer(nbytes - 1), ValueError)):
        with pytest.raises(error):
            qe.load(adder_file, init=qe.InitContext(allocator)).graph().bind()
    with pytest.raises(TypeError, match="tracer must be"):
        qe.InitContext(tracer="log")


def test_a_context_whose_callbacks_hold_it_is_collected(adder_file, counts):
    class Owner:
        def __init__(self):
            self.context = qe.load(adder_file, "sim", init=qe.InitContext(self.allocate, self.on_event))
            self.step = self.context.graph().bind()
            adds(self.context)

        def allocate(self, nbytes):
            return sm.Buffer(nbytes)

        def on_event(self, event):
            self.last = event

    owner = weakref.ref(Owner())
    gc.collect()
    assert owner() is None and counts.live_contexts == counts.live_handles == 0


def test_init_context_method_name(tmp_path):
    with qe.compile([adder("prefill"), adder("decode")]) as both:
        both.save(tmp_path / "both.bin")
        with pytest.raises(ValueError, match="name one of"):
            both.graph()
    with qe.load(tmp_path / "both.bin", init=qe.InitContext(method_name="decode")) as context:
        assert context.graph_names == [context.graph().name] == ["decode"]
        adds(context)
    with pytest.raises(ValueError, match="unknown graph 'encode'"):
        qe.load(tmp_path / "both.bin", init=qe.InitContext(method_name="encode"))
