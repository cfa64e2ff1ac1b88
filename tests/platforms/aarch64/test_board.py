"""Debian's real packages and the wheel's on-device libraries, on a QCS6490 that has everything but its DSP."""

import json
import sys
from pathlib import Path

import pytest
from child import run_child
from support import TESTS, raises, run

import qnn_exec as qe
from qnn_exec._qnn import backends

WORK = Path(sys.executable).parent
RB3_FILES = "hexagon-dsp-binaries-thundercomm-rb3gen2"


@pytest.fixture(scope="session")
def access_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "access.so"
    run("aarch64-linux-gnu-gcc", "-shared", "-fPIC", "-Werror", "-o", path, TESTS / "native/emulated_access.c")
    return path


@pytest.fixture
def board(tmp_path, access_library):
    """Gives the environment in which a child process sees a board with these packages."""

    def with_packages(*packages, without=()):
        root = tmp_path / "root"
        (root / "usr/lib").mkdir(parents=True)
        (root / "lib").symlink_to("usr/lib")
        run("cp", "-as", *WORK.glob("root/usr/lib/*aarch64*"), root / "usr/lib")
        for package in packages:
            run("cp", "-a", f"{WORK}/packages/{package}/.", root)
        for pattern in without:
            for file in root.glob(f"usr/lib/*/{pattern}"):
                file.unlink()
        for file, text in (
            ("sys/devices/soc0/soc_id", "498\n"),
            ("sys/firmware/devicetree/base/model", "Qualcomm Technologies, Inc. Robotics RB3gen2\0"),
        ):
            (root / file).parent.mkdir(parents=True)
            (root / file).write_text(text)
        return {"BOARD_ROOT": root, "QEMU_SET_ENV": f"LD_PRELOAD={access_library}"}

    return with_packages


def doctor(environment):
    printed = run(sys.executable, "-m", "qnn_exec", "doctor", "--json", env=environment, status=1).stdout
    return {check["check"]: check for check in json.loads(printed)["checks"]}


def test_doctor_names_the_package_for_each_lack(board):
    checks = doctor(board("hexagon-dsp-binaries-radxa-dragon-q6a", without=["libatomic*"]))
    for name, package in {
        "libatomic": "libatomic1",
        "libQnnSystem": "libatomic1",
        "FastRPC": "libfastrpc1",
        "stub": "libfastrpc1",
        "DSP shell": "hexagon-dsp-binaries",  # Those that are installed are another board's.
        "DSP libc++": "hexagon-dsp-binaries",
        "DSP device": "fastrpc-support",
    }.items():
        assert not checks[name]["ok"] and package in checks[name]["advice"], checks[name]
    assert "Robotics RB3gen2" in checks["DSP shell"]["detail"]


@pytest.mark.parametrize("more", [[], ["libfastrpc-dev"]])
def test_with_debians_packages_only_the_dsp_is_missing(board, more):
    checks = doctor(board("libfastrpc1", RB3_FILES, *more))
    for name in ("glibc", "libatomic", "libstdc++", "libQnnSystem", "FastRPC", "stub", "skeleton", "DSP libc++abi"):
        assert checks[name]["ok"], checks[name]
    assert ("offered to the stubs" in checks["FastRPC"]["detail"]) == (not more)
    assert checks["stub"]["detail"].endswith("libQnnHtpV68Stub.so")
    assert checks["DSP shell"]["detail"].endswith("RB3gen2/dsp/cdsp/fastrpc_shell_unsigned_3")
    assert checks["SoC"]["detail"].startswith("QCS6490") and "quantized" in checks["SoC"]["detail"]
    assert [name for name, check in checks.items() if check["required"] and not check["ok"]] == ["DSP session"]


@pytest.mark.parametrize("domain", ["unsigned", "signed"])
def test_qnn_reaches_fastrpc_through_its_stub_without_the_development_package(board, domain):
    def child():
        print(raises(qe.QnnError, backends.get("htp").device, 0))

    said = run_child(child, env=board("libfastrpc1") | {"QNN_EXEC_PROCESS_DOMAIN": domain}).stdout
    assert "qnn_open failed" in said and f"processDomain={int(domain == 'signed')}" in said


def test_a_device_compiles_only_for_itself(board):
    def child():
        print([backends.get("htp").target_soc(soc) for soc in (None, "QCM6490", "SM8650")])

    result = run_child(child, env=board())
    assert result.stdout == "[93, 93, 93]\n"
    assert result.stderr.count("RuntimeWarning") == 1 and "QCS6490" in result.stderr and "SM8650" in result.stderr
