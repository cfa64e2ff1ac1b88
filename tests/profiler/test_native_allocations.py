"""`native=True`: what C libraries allocate, through memray."""

import concurrent.futures
import json
import os
import sys
import zlib

import numpy as np
import pytest
from child import in_child
from support import IS_WINDOWS, run

import sharedmem as sm
from sharedmem.runtime import events

MIB = 1 << 20
PACKED = zlib.compress(bytes(MIB))
with_memray = pytest.mark.needs("memray")


def unpack(times):
    for _ in range(times):
        zlib.decompress(PACKED, bufsize=2 * MIB)


def unpacked_mib(profile):
    return sum(line.nbytes for line in profile.lines if line.source.startswith("zlib.decompress")) // (3 * MIB)


@with_memray
@pytest.mark.parametrize("libraries", [False, True])
def test_each_allocation_is_counted_once_on_its_line(libraries):
    with sm.profile(libraries=libraries, native=True) as profile, concurrent.futures.ThreadPoolExecutor(1) as thread:
        for _ in range(3):
            np.ones(MIB, "uint8").tobytes()
            sm.empty(MIB)
        thread.submit(unpack, 2).result()
    lines = {line.source: line for line in profile.lines if line.nbytes >= MIB}
    array = lines.pop('np.ones(MIB, "uint8").tobytes()')
    assert array.nbytes == pytest.approx(6 * MIB, rel=0.01) and len(lines) == 1 and unpacked_mib(profile) == 2
    (row,) = [row for row in profile.native_allocations if row.lineno == array.lineno]
    assert (row.library, row.nbytes // MIB) == ("native", 3 if libraries else 6)
    assert "allocated by C libraries" in str(profile) and "(native=True) watches" not in str(profile)


@with_memray
def test_such_profiles_nest_and_can_be_read_while_open():
    with sm.profile(native=True) as outer:
        unpack(1)
        assert unpacked_mib(outer) == 1
        with sm.profile(native=True) as inner:
            unpack(2)
        unpack(4)
    unpack(8)
    assert (unpacked_mib(outer), unpacked_mib(inner), sys.getprofile()) == (7, 2, None)


@with_memray
@in_child(timeout=120)
def test_a_fork_another_tracker_and_an_exit_do_no_harm(tmp_path):
    with sm.profile(libraries=True):
        assert "memray" not in sys.modules
    import memray

    with memray.Tracker(f"{tmp_path}/theirs"):
        try:
            sm.profile(native=True).__enter__()
            sys.exit("two trackers ran")
        except RuntimeError as error:
            assert "cannot start memray" in str(error) and not events.listeners
    with sm.profile(native=True) as profile:
        unpack(1)
        child = os.fork()
        unpack(2 if child else 5)
    if not child:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and unpacked_mib(profile) == 3
    profile.__enter__()


def test_without_memray_the_error_says_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "memray", None)
    error, advice = (NotImplementedError, "Windows") if IS_WINDOWS else (ImportError, r"qnn-sharedmem\[native\]")
    with pytest.raises(error, match=advice):
        sm.profile(native=True)


@with_memray
def test_the_command_takes_native(tmp_path):
    (tmp_path / "script.py").write_text("data = bytearray(5 << 20)")
    printed = run(sys.executable, "-m", "qnn_exec", "profile", "--native", "--json", tmp_path / "script.py").stdout
    (line,) = [line for line in json.loads(printed)["lines"] if line["nbytes"] > MIB]
    assert (line["lineno"], line["nbytes"], line["causes"][0]["kind"]) == (1, (5 << 20) + 1, "native")
