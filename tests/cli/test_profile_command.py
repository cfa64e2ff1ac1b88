import json
import shutil
import sys
from pathlib import Path

import pytest
from support import SAMPLES, run

from sharedmem import runtime

SCRIPTS = Path(__file__).with_name("scripts")


def profile(*arguments, **options):
    return run(sys.executable, "-m", "qnn_exec", "profile", *arguments, **options)


def test_compare_shows_what_a_change_removed(tmp_path):
    script, stored = tmp_path / "loop.py", tmp_path / "before.json"
    shutil.copy(SCRIPTS / "loop_before.py", script)
    profile("-o", stored, script)
    shutil.copy(SCRIPTS / "loop_after.py", script)
    printed = profile("--compare", stored, "-o", tmp_path / "after.json", script).stdout
    changes = [" ".join(line.split()) for line in printed.partition("since ")[2].splitlines()]
    assert "assigned 16.0 KiB 0 B" in changes and not any("frame.copy" in line for line in changes)
    assert f"removed 32.0 KiB 0 B {script}:8 scaled = frame / 255" in changes
    assert f"removed 16.0 KiB 0 B {script}:9 x[...] = scaled" in changes

    # The first release did not watch libraries, so their lines are not "added".
    old = runtime.compare_reports(*map(runtime.read_report, (SAMPLES / "profile-v1.json", tmp_path / "after.json")))
    assert old["totals"]["temporary_bytes"]["before"] is None and old["totals"]["copied_bytes"]["before"] > 0
    assert old["lines"] and all(line["after"] == 0 for line in old["lines"])
    assert "not watched" in runtime.comparison_table(old, 10)


def test_a_bad_stored_profile_is_refused_before_the_script_runs(tmp_path):
    (tmp_path / "script.py").write_text("print('ran')")
    result = profile("--compare", tmp_path / "script.py", tmp_path / "script.py", status=1)
    assert "not a profile" in result.stderr and not result.stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade"),
        ({"format": "x"}, "not a profile"),
        ({"totals": []}, "damaged"),
        ({"lines": [1]}, "damaged"),
    ],
)
def test_what_is_wrong_with_a_stored_profile_is_named(tmp_path, change, message):
    (tmp_path / "p.json").write_text(json.dumps(json.loads((SAMPLES / "profile-v1.json").read_text()) | change))
    with pytest.raises(ValueError, match=message):
        runtime.read_report(tmp_path / "p.json")
