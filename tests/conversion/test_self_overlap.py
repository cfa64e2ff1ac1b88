"""`sm.convert` and `run` agree on whether an output's items overlap, and are exact about it."""

import numpy as np
import pytest
from graphs import doubler
from numpy.lib.stride_tricks import as_strided

import qnn_exec as qe
import sharedmem as sm
from sharedmem.runtime import overlaps_itself

VALUES = np.arange(1, 7, dtype="float32").reshape(3, 2)


@pytest.fixture(scope="module", params=["convert", "run"])
def write(request):
    if request.param == "convert":
        yield lambda out: sm.convert(VALUES, out)
        return
    with qe.compile(doubler(shape=(3, 2)), backend="sim") as context:
        yield lambda out: context.graph().run({"x0": VALUES / 2}, {"y0": out})


def test_interleaved_items_are_written(write):
    out = as_strided(np.zeros(8, "float32"), (3, 2), (8, 12))
    write(out)
    np.testing.assert_allclose(out, VALUES, rtol=1e-3)


@pytest.mark.parametrize("strides", [(8, 16), (4, 4), (0, 4), (8, 10)])
def test_overlapping_items_are_refused(write, strides):
    memory = np.zeros(16, "float32")
    with pytest.raises(ValueError, match="strides"):
        write(as_strided(memory, (3, 2), strides))
    assert not memory.any()


def test_the_check_agrees_with_brute_force():
    random, answers = np.random.default_rng(0), []
    for _ in range(3000):
        rank, itemsize = random.integers(5), int(random.choice([1, 2, 4, 8]))
        shape, strides = random.integers(0, 5, rank), random.integers(-40, 41, rank)
        array = as_strided(np.zeros(2000, f"u{itemsize}")[1000:], shape, strides)
        touched = [np.dot(index, strides) + byte for index in np.ndindex(array.shape) for byte in range(itemsize)]
        answers.append(len(set(touched)) < len(touched))
        assert overlaps_itself(array) == answers[-1], (shape, strides, itemsize)
    assert 300 < sum(answers) < 2700
