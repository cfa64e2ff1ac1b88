"""The profiler's view of numpy, torch and OpenCV."""

import concurrent.futures
import inspect
import json
import os
import sys
import threading

import cv2
import numpy as np
import pytest
import torch
from child import in_child

import sharedmem as sm

PIXELS = 120 * 160 * 3


def planted(frame, rows, weights):
    """A comment gives the library and the bytes for each pixel that its line should be charged.

    "new" stands for the line's temporaries, and "into" for its copies into existing arrays.
    """
    a = frame.copy()  # numpy new 1
    b = a / 255  # numpy new 8
    c = b.astype(np.float32)  # numpy new 4
    d = np.zeros_like(c), np.ones(c.shape, np.uint8)  # numpy new 5
    d = np.stack([a, a])  # numpy new 2
    d = a[::2], a.T, a.reshape(-1), c.view(np.int32), np.asarray(a), a[..., ::-1]
    np.multiply(c, 2, out=c)
    t = torch.from_numpy(c).permute(2, 0, 1)[None].detach()
    u = t.contiguous()  # torch new 4
    v = u.half()  # torch new 2
    v = torch.cat([u, u])  # torch new 8
    v = torch.nn.ReLU()(u)  # torch new 4
    u.mul_(2), u.view(-1), u.numpy()
    d = cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)  # opencv new 1
    d = cv2.resize(frame, (320, 240))  # opencv new 4
    cv2.cvtColor(frame, cv2.COLOR_BGR2RGB, dst=a)
    c[...] = frame  # numpy into 4
    c[:60] = frame[0]  # numpy into 2
    c[rows] = b  # numpy into 4
    np.copyto(b, frame)  # numpy into 8
    np.copyto(src=frame, dst=a)  # numpy into 1
    a.view(np.recarray)[:] = frame  # numpy into 1
    c[...] = 0
    c[0, 0, 0] = c[1, 1, 1]
    c[:60] += c[60:]
    u[0] += v[0]
    u[...] = 1
    u[...] = t  # torch into 4
    u.copy_(t)  # torch into 4
    weights[0, :, :60] = t[0, :, 60:]  # torch into 2
    d = sm.empty(1000)
    return (a, b, c, u, v), d


@pytest.mark.needs("torch allocator")
def test_each_line_is_charged_what_was_planted_in_it():
    frame, rows = np.ones((120, 160, 3), np.uint8), np.arange(120)
    weights = torch.nn.Parameter(torch.ones(1, 3, 120, 160), requires_grad=False)
    with sm.profile(libraries=True) as profile:
        for _ in range(3):
            made, _ = planted(frame, rows, weights)
    expected = {"new": {}, "into": {}}
    for lineno, line in enumerate(*inspect.getsourcelines(planted)):
        if "#" in line:
            library, kind, size = line.split("#")[1].split()
            expected[kind][library, __file__, lineno] = 3 * PIXELS * int(size)
    assert {row[:3]: row.nbytes for row in profile.temporaries} == expected["new"]
    assert {row[:3]: row.nbytes for row in profile.assignments} == expected["into"]
    stored = json.loads(profile.to_json())["assignments"]
    assert {tuple(row.values())[:3]: row["nbytes"] for row in stored} == expected["into"]
    assert [row.nbytes for row in profile.temporaries] == sorted(expected["new"].values(), reverse=True)
    assert {row.count for row in profile.temporaries} == {3, 6}
    assert not any(map(sm.is_shared, made))
    assert (profile.copied_bytes, profile.copies, {event.kind for event in profile.events}) == (0, [], {"allocate"})


@pytest.mark.needs("torch allocator")
def test_other_threads_and_the_allocators_are_watched():
    with sm.profile(libraries=True) as profile, concurrent.futures.ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: (np.ones(100), torch.ones(100)), range(500)))
        with sm.numpy_allocator(), sm.torch_allocator():
            made = np.ones(1000), torch.ones(1000)
    assert all(map(sm.is_shared, made))
    assert [(row.library, row.count, row.nbytes) for row in profile.temporaries] == [
        ("numpy", 500, 400_000),
        ("torch", 500, 200_000),
        ("numpy", 1, 8000),
        ("torch", 1, 4000),
    ]


def test_only_profiles_that_ask_watch_and_only_while_they_are_open():
    with sm.profile() as plain, sm.profile(libraries=True) as outer:
        with sm.profile(libraries=True) as inner:
            np.ones(10)
        np.ones(100)
    np.ones(1000)
    assert [sum(row.nbytes for row in profile.temporaries) for profile in (plain, outer, inner)] == [0, 880, 80]
    hint = "(libraries=True) watches"
    assert hint in str(plain) and hint not in str(outer) and "not watched: " in str(outer)
    assert not any("no copies" in str(profile) for profile in (plain, outer))


def test_the_librarys_own_copies_are_counted_once():
    source = np.ones(100)
    with sm.profile(libraries=True) as profile:
        sm.asarray(source, "complex128")
    totals = json.loads(profile.to_json())["totals"]
    assert (totals["copied_bytes"], totals["assigned_bytes"], totals["temporary_bytes"]) == (1600, 0, 0)


def test_watched_calls_keep_their_errors_and_their_results():
    array, tensor, leaf = np.zeros(3), torch.zeros(3), torch.ones(3, requires_grad=True)

    class Module(torch.nn.Module):
        def forward(self, x):
            y = torch.zeros(2, 3)
            y[1] = x
            return y.copy_(y + 1)

    with sm.profile(libraries=True):
        for target, error in ((array, ValueError), (tensor, RuntimeError)):
            with pytest.raises(error):
                target[:] = target[:2]
        with pytest.raises(ValueError, match="delete"):
            del array[0]
        records = np.zeros(2, [("a", "f4")])
        records["a"] = array[:2] = [1, 2]
        tensor[1:] = leaf[1:]
        tensor.sum().backward()
        traced = torch.fx.experimental.proxy_tensor.make_fx(Module(), tracing_mode="fake")(leaf.detach())
        assert torch.eye(2).to_sparse().copy_(torch.ones(2, 2).to_sparse()).sum() == 4
    assert leaf.grad.tolist() == [0, 1, 1] and records["a"].tolist() == [1, 2] and traced(torch.ones(3)).sum() == 9


@pytest.mark.needs("torch allocator")
@in_child
def test_torch_is_watched_from_its_import_and_never_imported_for_that():
    finders = list(sys.meta_path)
    with sm.profile(libraries=True):
        pass
    assert "torch" not in sys.modules and sys.meta_path == finders
    with sm.profile(libraries=True) as profile:
        import torch

        _, line = torch.ones(1 << 20), sys._getframe().f_lineno
    assert profile.temporaries[0] == ("torch", sys._getframe().f_code.co_filename, line, 1, 4 << 20)


def test_a_torch_that_cannot_be_hooked_is_named_in_the_report(monkeypatch):
    def refuse():
        raise RuntimeError("c10::DataPtr has another layout")

    monkeypatch.setattr("sharedmem._interop.torch_allocator.install", refuse)
    monkeypatch.setattr("sharedmem._profiling.libraries._problems", {})
    with pytest.warns(RuntimeWarning, match="cannot watch torch's new"), sm.profile(libraries=True) as profile:
        np.ones(100)
    assert "not watched: torch's new tensors (c10::DataPtr" in str(profile) and profile.temporaries[0].nbytes == 800


@pytest.mark.needs("torch allocator")
@in_child(timeout=60)
def test_seeding_in_one_thread_while_another_draws_does_not_deadlock():
    """multinomial allocates under the generator's lock, which manual_seed waits for with the GIL held."""
    import torch

    weights, is_done = torch.ones(100), False

    def seed():
        while not is_done:
            torch.default_generator.manual_seed(0).get_state()
            os.sched_yield()

    sys.setswitchinterval(1e-5)
    threading.Thread(target=seed).start()
    for _ in range(20):
        with sm.profile(libraries=True) as profile:
            for _ in range(50):
                torch.multinomial(weights, 5, True)
        assert sum(row.count for row in profile.temporaries) >= 100
    is_done = True
