"""Input that would run, but not as its author meant."""

import numpy as np
import pytest

import qnn_exec as qe


@pytest.mark.parametrize("backend", ["sim", "htp"])
def test_int64_values_beyond_32_bits_are_refused(backend):
    b = qe.GraphBuilder()
    narrow = b.op("Cast", [b.input("x", (1000,), "int64")], (1000,), "int32")
    b.output(b.op("Cast", [b.op("Reshape", [narrow], (10, 100))], (10, 100), "int64", name="y"))
    graph = qe.compile(b, backend=backend).graph()
    step = graph.bind()
    x = step.inputs["x"]
    for run in (step.run, lambda: graph.run({"x": x}), lambda: graph.run({"x": x.tolist()})):
        x[:2] = [2**31 - 1, -(2**31)]
        for value in (2**40 + 7, 2**31, -(2**31) - 1):
            x[-1] = value
            with pytest.raises(ValueError, match=f"'x' holds {value}, which is out of range"):
                run()
        x[-1] = -5
        assert np.array_equal(run()["y"].ravel(), x)
