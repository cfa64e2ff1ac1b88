"""The version, the help, and what the commands say when something is missing."""

import argparse

import pytest

import qnn_exec as qe
import sharedmem as sm
from qnn_exec import _cli


def test_the_packages_and_the_command_have_one_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        _cli.main(["--version"])
    assert capsys.readouterr().out == f"qnn-exec {sm.__version__}\n" and qe.__version__ == sm.__version__


def test_every_argument_has_help():
    (commands,) = (action for action in _cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    assert [(name, a.dest) for name, parser in commands.choices.items() for a in parser._actions if not a.help] == []


def test_run_without_input_files_says_how_to_give_them(adder_file, capsys):
    assert _cli.main(["run", str(adder_file)]) == 1
    assert "no file is given for the inputs ['a', 'b']: add NAME=FILE" in capsys.readouterr().err


@pytest.mark.needs("elf")
def test_a_boards_dsp_folder_is_read_from_any_yaml_beside_broken_files(tmp_path, monkeypatch):
    from qnn_exec._os import linux_qualcomm

    monkeypatch.setattr(linux_qualcomm, "_BOARD_FILES", [tmp_path])
    monkeypatch.setattr(linux_qualcomm, "board_name", lambda: "Maker, Inc. Board")
    (tmp_path / "conf.d").mkdir()
    for name, text in {
        "a.yaml": b"machines: [",
        "b.yaml": b"",
        "c.yaml": b"\xff\xfa",
        "d.yaml": b"machines:\n  Other:\n    DSP_LIBRARY_PATH: other/dsp\n",
        "e.yaml": b"machines:\n  Maker, Inc. Board:\n    # A comment.\n    DSP_LIBRARY_PATH: /soc/dsp\n",
        "f.yml": b'machines: {"Maker, Inc. Board": {DSP_LIBRARY_PATH: "with space"}}',
    }.items():
        (tmp_path / "conf.d" / name).write_bytes(text)
    assert linux_qualcomm.board_folders() == [tmp_path / "soc/dsp", tmp_path / "with space"]
