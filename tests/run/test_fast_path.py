"""The run in C and the run in Python agree, on results and on errors."""

import random
import warnings

import numpy as np
import pytest
import torch
from graphs import doubler

import qnn_exec as qe
import sharedmem as sm

SHAPE = (2, 32)


def rows(memory, index):
    return memory[64 * index : 64 * index + 64].reshape(SHAPE)


def read_only(array):
    array = array.view()
    array.flags.writeable = False
    return array


class Subclass(np.ndarray):
    pass


# Each takes 1,024 floats of memory and a tensor's number.
FITTING = [
    rows,
    lambda m, i: torch.from_numpy(rows(m, i)),
    lambda m, i: memoryview(rows(m, i)),
    lambda m, i: rows(m, i).view(Subclass),
]
ODD = [
    lambda m, i: rows(m, 0),
    lambda m, i: rows(m, 3),
    lambda m, i: rows(m[32:], i),
    lambda m, i: rows(m, i).copy(),
    lambda m, i: read_only(rows(m, i)),
    lambda m, i: rows(m, i).reshape(-1),
    lambda m, i: rows(m, i)[None],
    lambda m, i: rows(m, i)[:1],
    lambda m, i: rows(m, i).reshape(32, 2),
    lambda m, i: rows(m, i).reshape(32, 2).T,
    lambda m, i: rows(m, i)[::-1],
    lambda m, i: rows(m[::2], i),
    lambda m, i: rows(m.view("uint8")[1:-3].view("float32"), i),
    lambda m, i: rows(m, i).view("int32") % 7,
    lambda m, i: rows(m, i).astype(">f4"),
    lambda m, i: rows(m, i).astype("float64"),
    lambda m, i: np.lib.stride_tricks.as_strided(rows(m, i), SHAPE, (0, 4)),
    lambda m, i: np.ma.masked_less(rows(m, i), 0),
    lambda m, i: torch.from_numpy(rows(m, i)).requires_grad_(),
    lambda m, i: torch.ones(SHAPE, device="meta"),
    lambda m, i: rows(m, i).tolist(),
    lambda m, i: sm.Buffer.from_address(m.ctypes.data + 256 * i, 256) if sm.is_shared(m) else None,
    lambda m, i: "text",
]


def outcome(graph, memory, seed):
    choose = random.Random(seed)
    memory[:] = np.random.default_rng(seed).integers(-9, 9, len(memory))
    sides = []
    for names in (["x0", "x1"], ["y0", "y1"][: choose.randrange(3)]):
        names = names + ["z"] * (choose.random() < 0.03) if choose.random() < 0.97 else names[1:]
        makers = {name: choose.choice(ODD if choose.random() < 0.2 else FITTING) for name in names}
        sides.append({name: make(memory, 2 * len(sides) + (name[-1] == "1")) for name, make in makers.items()})
    options = {"copy": choose.choice([None, None, None, False, True]), "overlap": choose.random() < 0.3}
    guard = choose.choice([sm.profile, sm.no_copies, warnings.catch_warnings, warnings.catch_warnings])
    with warnings.catch_warnings(action="ignore"), guard() as profile:
        try:
            result = {name: array.tolist() for name, array in graph.run(sides[0], sides[1] or None, **options).items()}
        except (TypeError, ValueError) as error:
            result = (type(error), str(error))
    routes = profile and sorted((row.tensor, row.route, row.reason, row.nbytes) for row in profile.tensors)
    return result, memory.tolist(), routes


@pytest.mark.parametrize("backend", ["sim", "htp"])
@pytest.mark.parametrize("allocate", [sm.empty, np.empty])
def test_both_paths_give_the_same(backend, allocate, monkeypatch):
    fast, slow = (qe.compile(doubler(count=2, shape=SHAPE), backend=backend).graph() for _ in range(2))
    slow._fast, memory, declined = None, allocate(1024, "float32"), []
    run_in_python = fast._run_in_python
    monkeypatch.setattr(fast, "_run_in_python", lambda *given: declined.append(1) or run_in_python(*given))
    cases = 400
    for seed in range(cases):
        expected = outcome(slow, memory, seed)
        # The first run may have to register.
        assert [outcome(fast, memory, seed), outcome(fast, memory, seed)] == [expected] * 2, seed
    assert cases // 4 < len(declined) < 2 * cases - cases // 4
