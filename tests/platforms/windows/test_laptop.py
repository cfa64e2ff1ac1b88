"""What only Windows has. The driver is a stand-in, and a Snapdragon is only pretended: no ARM64 code runs."""

import ctypes
import gc
import json
import os
import shutil
import socket
import sys
import warnings
import winreg
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
from child import run_child
from graphs import adder, assert_close, wrapped_api
from support import TESTS, prebuilt, raises

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._cli import laptop_checks, main
from qnn_exec._os import qualcomm
from qnn_exec._qnn import abi, backends, libraries
from qnn_exec._storage import locks
from qnn_exec._storage.blob import Blob


def find_driver(service, image, system_root):
    """Gives this process a registry of its own, with one service in it. Returns its key, which must stay open."""
    machine = winreg.CreateKey(winreg.HKEY_CURRENT_USER, rf"Software\qnn-sharedmem-tests\{os.getpid()}")
    entry = winreg.CreateKey(machine, rf"SYSTEM\CurrentControlSet\Services\{service}")
    winreg.SetValueEx(entry, "ImagePath", 0, winreg.REG_EXPAND_SZ, image)
    local_machine = ctypes.c_void_p(-0x7FFFFFFE)
    assert ctypes.windll.advapi32.RegOverridePredefKey(local_machine, ctypes.c_void_p(machine.handle)) == 0
    root, os.environ["SYSTEMROOT"] = os.environ["SYSTEMROOT"], system_root
    assert sm.stats().provider == "rpcmem"
    os.environ["SYSTEMROOT"] = root
    return machine


def counter(name):
    return ctypes.c_longlong.in_dll(ctypes.CDLL("libcdsprpc.dll"), name).value


@pytest.fixture
def with_driver(tmp_path):
    (tmp_path / "store" / "npu").mkdir(parents=True)
    shutil.copy(prebuilt("libcdsprpc"), tmp_path / "store" / "npu")

    def run(child, *arguments, service="qcnspmcdm", image=rf"\??\{tmp_path}\store\npu\driver.sys"):
        return run_child(child, (service, image, str(tmp_path)), *arguments)

    return run


@pytest.fixture(scope="module")
def adder_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "adder.bin"
    qe.compile(adder()).save(path)
    return path


@pytest.fixture
def snapdragon(monkeypatch):
    monkeypatch.setattr(qualcomm, "is_device", lambda: True)
    monkeypatch.setenv("ADSP_LIBRARY_PATH", r"C:\mine")


@pytest.mark.parametrize(
    ("service", "image"), [("qcnspmcdm", r"\SystemRoot\store\npu\driver.sys"), ("qcadsprpc", r"store\npu\driver.sys")]
)
def test_rpcmem_is_found_through_the_driver(with_driver, service, image):
    def child(driver):
        _registry = find_driver(*driver)
        assert not sm.zeros(1000).any() and counter("live_count") == 1

    with_driver(child, service=service, image=image)


def test_the_drivers_fd_reaches_qnn_and_nothing_else(with_driver, adder_file):
    def child(driver, model):
        _registry = find_driver(*driver)
        a, b = (sm.Tensor(64, "float32", shareable=True) for _ in range(2))
        a.numpy()[:], b.numpy()[:] = 1, 2
        assert "section" in raises(NotImplementedError, ForkingPickler.dumps, a)
        with qe.load(model, "sim") as context, warnings.catch_warnings(action="ignore"):
            assert "driver's memory" in raises(qe.QnnError, context.register, a)
            assert_close(context.graph().run({"a": a, "b": b})["y"], 3)

        def register(real, context, descriptors, count, handles):
            fds.append(abi.ffi.cast("int *", abi.ffi.cast("memory_descriptor *", descriptors).custom)[4])
            return abi.MAPPING_FAILED

        htp, fds = backends.get("htp"), []
        htp.api, htp._takes_handles = wrapped_api(htp.api, memRegister=register), True
        with qe.load(model) as context:
            raises(qe.QnnError, context.register, a)
        assert set(fds) == {a.buffer.fd}
        del a, b, context
        gc.collect()
        sm.trim()
        assert (counter("live_count"), counter("misused_fds"), counter("strange_frees")) == (0, 0, 0)

    with_driver(child, adder_file)


def test_doctor_knows_the_driver(with_driver, tmp_path):
    def child(driver):
        _registry = find_driver(*driver)
        main(["doctor", "--json"])

    checks = {check["check"]: check for check in json.loads(with_driver(child).stdout)["checks"]}
    assert checks["NPU driver"]["detail"] == str(tmp_path / "store" / "npu") and checks["provider rpcmem"]["ok"]
    (absent,) = laptop_checks.access_findings()
    assert not absent.ok and "qcnspmcdm" in absent.detail and "Hexagon NPU driver" in absent.advice


def test_doctor_knows_the_skeletons_and_their_catalogs(snapdragon, tmp_path):
    def findings():
        return {found.check: found for found in laptop_checks.dsp_findings(libraries.find_backend("htp"), 60)}

    assert not findings()["skeleton"].ok and not findings()["FastRPC"].ok
    libraries.prepare_fastrpc(libraries.find_backend("htp"))
    assert os.environ["ADSP_LIBRARY_PATH"].endswith(r"arm64ec;C:\mine")
    assert findings()["catalog"].detail.endswith(r"arm64ec\libqnnhtpv73.cat")
    (tmp_path / "libQnnHtpV73Skel.so").touch()
    os.environ["ADSP_LIBRARY_PATH"] = str(tmp_path)
    assert findings()["skeleton"].ok and "no libqnnhtpv73.cat" in findings()["catalog"].detail


def test_each_python_gets_its_own_build(monkeypatch, tmp_path):
    def chosen():
        return Path(libraries.find_backend("htp")).parent.name, libraries.is_emulator(libraries.find_backend("sim"))

    assert chosen() == ("amd64", True)
    monkeypatch.setattr(qualcomm, "is_device", lambda: True)
    assert chosen() == ("arm64ec", False)
    for build in ("x86_64", "arm64x", "aarch64"):
        (tmp_path / "lib" / f"{build}-windows-msvc").mkdir(parents=True)
        (tmp_path / "lib" / f"{build}-windows-msvc" / libraries.HTP).touch()
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    assert chosen() == ("arm64x-windows-msvc", False)
    monkeypatch.setattr("sysconfig.get_platform", lambda: "win-arm64")
    assert chosen() == ("aarch64-windows-msvc", False) and qualcomm.wheel_folders(tmp_path) == [tmp_path]


def test_a_snapdragon_never_gets_the_emulator_unasked(monkeypatch):
    emulator = libraries.find_backend("htp")
    libraries.load(emulator)
    monkeypatch.setattr(qualcomm, "is_device", lambda: True)
    monkeypatch.setenv("QNN_SDK_ROOT", os.path.dirname(emulator))
    assert "arm64ec" in libraries.find_backend("htp")
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    with pytest.raises(qe.QnnError, match="no build of it for this machine"):
        libraries.load(libraries.find_backend("htp"))
    assert libraries.find_backend(emulator) == emulator and libraries.is_emulator(emulator)


def test_what_windows_lacks_says_so():
    with socket.socket() as connection:
        for attempt in (
            lambda: sm.send(connection, sm.Buffer(1, shareable=True)),
            lambda: sm.recv(connection),
            lambda: sm.configure(provider="dma_heap"),
            lambda: sm.configure(provider="memfd"),
            lambda: sm.torch_allocator().__enter__(),
        ):
            with pytest.raises(NotImplementedError, match="Windows"):
                attempt()


def test_a_section_is_adopted_and_a_file_is_not():
    import msvcrt

    owner = sm.Buffer(8192, shareable=True)
    memoryview(owner)[4000:4003] = b"abc"
    adopted = sm.Buffer.from_fd(owner.fd, 3, offset=4000)
    owner.close()
    assert bytes(adopted) == b"abc"
    with open(TESTS / "conftest.py") as file, pytest.raises(ValueError, match="Windows has no dma-buf"):
        sm.Buffer.from_fd(msvcrt.get_osfhandle(file.fileno()))


def test_an_open_file_is_replaced_and_stays_readable(tmp_path):
    Blob.of(b"old").save(tmp_path / "model")
    old = Blob.open(tmp_path / "model")
    Blob.of(b"newer").save(tmp_path / "model")
    assert old.read(1, 9) == b"ld" and (tmp_path / "model").read_bytes() == b"newer"
    del old
    assert os.listdir(tmp_path) == ["model"]


def test_a_lock_excludes_and_leaves_nothing(tmp_path):
    for _ in range(2):
        with locks.held_if_possible(tmp_path / "lock"):
            assert locks.is_held(tmp_path / "lock")
        assert not locks.is_held(tmp_path / "lock")
    assert os.listdir(tmp_path) == []
