"""Each kind of advice is followed by running the very code that it gives, and the line must get cheaper."""

import itertools
import linecache
import re
import types

import cv2
import numpy as np
import pytest
import torch

import sharedmem as sm

TURNS = 4
numbers = itertools.count()


def profiled(before, loop, names, native=False):
    """Runs lines before a loop and in it. Returns a profile of the turns after the first, which may set things up."""
    filename, text = f"advised {next(numbers)}.py", "\n".join(loop) + "\n"
    linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
    names.update(np=np, cv2=cv2, torch=torch, sm=sm, turn=0)
    exec("\n".join(before), names)
    exec(code := compile(text, filename, "exec"), names)
    with sm.profile(libraries=True, native=native) as profile:
        for names["turn"] in range(TURNS):
            exec(code, names)
    return profile


def advice_of(profile, lineno=None):
    """Returns the code of the only fix that has any: what goes before the loop, and what in it."""
    (fix,) = {fix for line in profile.lines for fix in line.fixes if "\n" in fix and lineno in (None, line.lineno)}
    return [re.findall(f"\n{where} the loop: +(.*)", fix) for where in ("before", "in")]


def moved(profile):
    return sum(line.nbytes for line in profile.lines)


@pytest.fixture
def names():
    random = np.random.default_rng(0)
    frame = cv2.resize(random.integers(60, 200, (9, 16, 3), np.uint8), (160, 90), interpolation=cv2.INTER_CUBIC)
    a, b = random.random((2, 64, 64), np.float32)
    return {
        **{"frame": frame, "a": a, "b": b, "t": torch.from_numpy(a), "target": np.zeros_like(a), "source": a},
        **{"shape": (64, 64), "dtype": "float16", "scale": 2, "bias": 0},
        **{"mean": np.float32([0.485, 0.456, 0.406]), "std": np.float32([0.229, 0.224, 0.225])},
    }


needs_torchs = pytest.mark.needs("torch allocator")


@pytest.mark.parametrize(
    ("line", "result", "advised_result"),
    [
        ("x = np.zeros((64, 64), 'float16')", "x", "array"),
        ("x = a.copy()", "x", "x"),
        ("x = (a * 2).astype('float16')", "x", "out"),
        ("x = a * b", "x", "x"),
        ("x = a @ b", "x", "x"),
        ("x = np.exp(a)", "x", "x"),
        ("x = np.concatenate([a, b], axis=1)", "x", "x"),
        ("x = np.stack([a, b])", "x", "x"),
        ("x = np.argmax(a, axis=1)", "x", "x"),
        ("x = a[4:].max(axis=0)", "x", "x"),
        ("target[:32] = a[:32] - b[32:]", "target", "target"),
        ("x = cv2.GaussianBlur(frame, (5, 5), 0)", "x", "x"),
        ("x = cv2.cvtColor(frame, cv2.COLOR_BGR2HSV)", "x", "x"),
        ("x = cv2.Canny(frame, 5, 10)", "x", "x"),
        pytest.param("x = t + t", "x", "x", marks=needs_torchs),
        pytest.param("x = torch.cat([t, t])", "x", "x", marks=needs_torchs),
        pytest.param("x = t.clone()", "x", "x", marks=needs_torchs),
    ],
)
def test_the_advised_code_gives_the_same_values_and_moves_nothing(names, line, result, advised_result):
    before = profiled([], [line], names)
    expected = np.asarray(names[result]).copy()
    names.pop("x", None), names["target"].fill(0)
    after = profiled(*advice_of(before), names)
    assert moved(before) > 0 == moved(after) and np.array_equal(np.asarray(names[advised_result]), expected)


FRAME_LOOPS = {
    "swapped before the resize": [
        "rgb = cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)",
        "small = cv2.resize(rgb, (64, 64))",
        "x = small.astype(np.float32) / 255",
        "x = np.ascontiguousarray(x.transpose(2, 0, 1))[None]",
    ],
    "swapped by a view": [
        "small = cv2.resize(picture, (64, 64))",
        "small = small[:, :, ::-1]",
        "x = small.transpose(2, 0, 1)[None] / 255",
    ],
    "blob": ["x = cv2.dnn.blobFromImage(frame, 1 / 255, (64, 64), swapRB=True)"],
    "normalized": [
        "small = cv2.resize(frame, (64, 64))",
        "x = small / 255",
        "x = ((x - mean) / std).transpose(2, 0, 1)[None]",
    ],
    "bordered": [
        "small = cv2.resize(frame, (64, 36))",
        "boxed = cv2.copyMakeBorder(small, 14, 14, 0, 0, cv2.BORDER_CONSTANT, value=(114, 114, 114))",
        "x = boxed[..., ::-1].transpose(2, 0, 1)[None] / 255",
    ],
    "on a canvas": [
        "canvas = np.full((64, 64, 3), 114, np.uint8)",
        "canvas[14:50] = cv2.resize(frame, (64, 36))",
        "x = canvas.transpose(2, 0, 1)[None] / 255",
    ],
    "nv12": [
        "rgb = cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12)",
        "x = cv2.resize(rgb, (64, 64)).transpose(2, 0, 1)[None] / 255",
    ],
}


@pytest.mark.parametrize("loop", FRAME_LOOPS)
def test_a_frames_lines_become_one_call_that_gives_the_same_picture(names, loop):
    if loop == "nv12":
        names["frame"] = np.vstack([names["frame"][..., 0], np.tile(np.uint8([120, 135]), (45, 80))])
    if "picture" in FRAME_LOOPS[loop][0]:
        names["picture"] = names.pop("frame")
    names["spec"] = types.SimpleNamespace(shape=(1, 3, 64, 64), dtype="float32")
    before = profiled([], FRAME_LOOPS[loop], names)
    after = profiled(*advice_of(before), names)
    assert moved(before) > 0 == moved(after)
    assert np.abs(names["pixels"] - names["x"]).max() < (2 / 255) / (0.22 if loop == "normalized" else 1)


def test_the_advised_line_runs_inside_a_function(names):
    before = profiled([], ["def helper():", "    return a * b", "x = helper()"], names)
    set_up, (advised,) = advice_of(before)
    after = profiled(set_up, ["def helper():", f"    {advised}", "x = helper()"], names)
    assert moved(before) > 0 == moved(after) and np.array_equal(names["x"], names["a"] * names["b"])


def test_a_selection_is_not_offered_as_out_since_that_would_fill_a_copy(names):
    profile = profiled(["rows = np.arange(64)"], ["target[rows, :] = a * b"], names)
    assert not any("out=target[" in fix for line in profile.lines for fix in line.fixes) and moved(profile)


def test_a_cast_of_the_results_is_not_taken_for_the_frames(names):
    profile = profiled([], ["small = cv2.resize(frame, (64, 64))", "boxes = a.astype(int)"], names)
    assert {line.lineno: "convert_frame" in line.fixes[0] for line in profile.lines if line.fixes} == {
        1: True,
        2: False,
    }


def test_a_capture_is_given_the_last_frame_to_fill(names, tmp_path):
    writer = cv2.VideoWriter(
        path := str(tmp_path / "a.avi"), cv2.CAP_OPENCV_MJPEG, cv2.VideoWriter.fourcc(*"MJPG"), 9, (160, 90)
    )
    for _ in range(2 * TURNS + 2):
        writer.write(names["frame"])
    writer.release()
    names["capture"] = cv2.VideoCapture(path, cv2.CAP_OPENCV_MJPEG)
    before = profiled([], ["ok, x = capture.read()"], names)
    expected = names.pop("x")
    after = profiled(*advice_of(before), names)
    assert moved(before) > 0 == moved(after) and names["ok"] and np.array_equal(names["x"], expected)


def test_decoding_less_makes_less(names):
    names["source"] = cv2.imencode(".jpg", names["frame"])[1]
    before = profiled([], ["image = cv2.imdecode(source, cv2.IMREAD_COLOR)"], names)
    assert moved(profiled(*advice_of(before), names)) * 4 == moved(before) > 0


def test_a_copy_into_an_array_is_produced_there_instead(names):
    before = profiled(["total = a + b"], ["target[...] = total"], names)
    names["target"].fill(0)
    assert moved(before) > 0 == moved(profiled(*advice_of(before), names))
    assert np.array_equal(names["target"], names["total"])


@pytest.mark.parametrize("line", ["x = a[0].repeat(1)", pytest.param("x = t[0].relu()", marks=needs_torchs)])
def test_an_array_that_must_be_made_is_made_where_the_graph_can_read_it(names, sim, line):
    names |= {"graph": sim.graph(), "y": sm.zeros(64, "float32")}
    running = "graph.run({'a': x, 'b': y})"
    before = profiled([], [line, running], names)
    _, advised = advice_of(before, 1)
    assert before.by_address_bytes > 0 == profiled([], [*advised, running], names).by_address_bytes


def test_a_ring_of_buffers_stops_the_registering(names, sim):
    names |= {"graph": sim.graph(), "shape": 64, "dtype": "float32", "y": sm.zeros(64, "float32")}
    running = "graph.run({'a': tensor, 'b': tensor}, {'y': y})"
    before = profiled([], ["tensor = sm.Tensor(shape, dtype, shareable=True)", running], names)
    set_up, advised = advice_of(before)
    assert (before.registrations, profiled(set_up, [*advised, running], names).registrations) == (TURNS, 1)


@pytest.mark.needs("memray")
def test_bytes_become_a_view(names):
    before = profiled([], ["data = a.tobytes()"], names, native=True)
    assert moved(before) > 0 == moved(profiled(*advice_of(before), names, native=True))
    assert bytes(names["data"]) == names["a"].tobytes()
