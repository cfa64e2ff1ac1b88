import json
import sys

from support import IS_WINDOWS, PROJECT, run

EXAMPLES = PROJECT / "examples"


def test_before_and_after():
    before, after = (
        run(sys.executable, "-m", "qnn_exec", "profile", "--json", EXAMPLES / f"copies_{name}.py")
        for name in ("before", "after")
    )
    assert before.stderr == after.stderr == "colour of the last frame: 0.71 0.40 0.20\n"
    reasons = [
        {row["tensor"]: row["reason"] for row in json.loads(result.stdout)["tensors"] if row["reason"]}
        for result in (before, after)
    ]
    assert reasons == [{"pixels": "dtype"}, {}]
    in_the_loop = [
        [row["nbytes"] for row in json.loads(result.stdout)["temporaries"] if row["count"] > 1]
        for result in (before, after)
    ]
    fixes = [cause["fix"] for line in json.loads(before.stdout)["lines"] for cause in line["causes"]]
    advised = {fix.rpartition("in the loop:")[2].strip() for fix in fixes if "convert_frame" in fix}
    assert IS_WINDOWS or [code in (EXAMPLES / "copies_after.py").read_text() for code in advised] == [True]
    item_sizes = (8, 4, 1) if IS_WINDOWS else (8, 4, 4, 1)  # There, the profiler does not see torch's.
    assert in_the_loop == [[10 * 1080 * 1920 * 3 * item_size for item_size in item_sizes], []]


def test_the_camera_loop_finds_the_colour_of_nv12_frames():
    last = run(sys.executable, EXAMPLES / "camera.py").stdout.splitlines()[-1]
    assert last == "frame 2: 0.63 0.28 0.02"  # BT.709's for a Y, U and V of 90, 90 and 170


def test_a_data_loaders_workers_return_shared_batches():
    printed = run(sys.executable, EXAMPLES / "data_loader.py").stdout
    assert printed.splitlines() == [f"shared: True, images: {list(range(start, start + 4))}" for start in (0, 4, 8)]
