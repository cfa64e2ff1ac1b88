"""What is asked of a device, as far as a host can see it. tests/platforms/aarch64 goes on from here."""

import os
import platform

import pytest
from child import run_child

import qnn_exec as qe
from qnn_exec._qnn import errors, libraries
from qnn_exec._qnn.abi import ffi


@pytest.mark.needs("elf")
def test_sdk_toolchains_are_ordered_by_version_and_by_what_the_system_can_load(tmp_path, monkeypatch):
    builds = ["oe-linux-gcc11.2", "ubuntu-gcc9.4", "oe-linux-gcc9.3", "oe-linux-gcc8.2"]
    for folder in [*(f"aarch64-{build}" for build in [*builds, "android", "windows-msvc"]), "x86_64-linux-clang"]:
        (tmp_path / "lib" / folder).mkdir(parents=True)
        (tmp_path / "lib" / folder / "libOnlyHere.so").touch()
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    assert "x86_64-linux-clang" in libraries.find("libOnlyHere.so")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    for glibc, expected in (("2.31", "ubuntu-gcc9.4"), ("2.35", "oe-linux-gcc11.2")):
        monkeypatch.setattr(platform, "libc_ver", lambda version=glibc: ("glibc", version))
        assert expected in libraries.find("libOnlyHere.so")
    for build in builds:
        found = libraries.find("libOnlyHere.so")
        assert build in found
        os.remove(found)
    assert libraries.find("libOnlyHere.so") == "libOnlyHere.so"


@pytest.mark.needs("elf")
def test_doctor_names_an_old_glibc(monkeypatch):
    from qnn_exec._cli import board_checks

    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.31"))
    glibc = next(board_checks.system_findings())
    assert (glibc.ok, glibc.detail) == (False, "glibc 2.31") and "2.34 (libc6)" in glibc.advice


def test_an_empty_dsp_library_path_hides_neither_our_folder_nor_the_users(tmp_path, monkeypatch):
    (tmp_path / "libQnnHtpV73Skel.so").touch()
    monkeypatch.setenv("DSP_LIBRARY_PATH", "")
    monkeypatch.setenv("ADSP_LIBRARY_PATH", "/mine")
    libraries.prepare_fastrpc(str(tmp_path / "libQnnHtp.so"))
    assert os.environ["DSP_LIBRARY_PATH"] == f"{tmp_path};/mine"


def test_a_dsp_that_did_not_recover_is_named():
    error = errors.failure(1011, "contextCreateFromBinary", "Compile it again")
    assert error.code_name == "fatal system communication"
    assert "could not recover" in str(error) and "Compile it again" not in str(error)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("refused", [None, 3])
def test_burst_also_votes_for_latency_and_polling(adder_file, spy, refused):
    votes, answers, table = [], [], ffi.new("htp_infrastructure *")

    def infrastructure(real, found):
        status = real(found)
        table[0], real_vote = found[0][0], found[0].vote

        def vote(client, options):
            option = ffi.cast("htp_rpc_option *", options[0])
            votes.append("clocks" if option.option == 1 else (option.option, option.microseconds))
            answers.append(real_vote(client, options))
            return 1000 if option.option == refused else answers[-1]

        table.vote = callbacks[len(callbacks)] = ffi.callback(ffi.typeof(real_vote), vote)
        found[0] = table
        return status

    callbacks = {}
    spy("htp", deviceGetInfrastructure=infrastructure)
    with qe.load(adder_file) as context:
        assert all(map(context.set_performance, ["balanced", "burst", "balanced", "default"]))
    assert votes == ["clocks", "clocks", (2, 100), (3, 9999), (3, 0), "clocks"] and not any(answers)


def test_a_contexts_priority(adder_file, spy, monkeypatch):
    seen = []

    def create(real, backend, device, options, *others):
        seen.append((options[0].option, int(ffi.cast("uintptr_t", options[0].value))) if options else None)
        return real(backend, device, options, *others)

    spy("htp", contextCreateFromBinary=create)
    for priority in ("", "low", "High"):
        monkeypatch.setenv("QNN_EXEC_PRIORITY", priority)
        qe.load(adder_file).close()
    assert seen == [None, (1, 0), (1, 200)]
    monkeypatch.setenv("QNN_EXEC_PRIORITY", "urgent")
    with pytest.raises(ValueError, match="QNN_EXEC_PRIORITY must be one of low"):
        qe.load(adder_file)


def test_the_process_domain_is_checked_and_harmless_on_a_host(adder_file):
    def child(model):
        qe.load(model).graph().bind().run()

    run_child(child, adder_file, env={"QNN_EXEC_PROCESS_DOMAIN": "signed"})
    assert "signed or unsigned" in run_child(child, adder_file, env={"QNN_EXEC_PROCESS_DOMAIN": "yes"}, status=1).stderr
