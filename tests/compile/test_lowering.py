"""Built graphs that QNN would refuse or get wrong as they are written, against numpy."""

import functools

import numpy as np
import pytest
from graphs import assert_close

import qnn_exec as qe

NUMBERS = np.array([0, 1, 2, 127, 128, 200, 255, 256, 2047, -1, -2, -128, -1000, 0.25, 0.5, 1.5, 2.75, -0.5, -2.75])
DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)] + ["float16", "float32", "bool"]


def cast(builder, value, *dtypes):
    return functools.reduce(lambda last, dtype: builder.op("Cast", [last], last.shape, dtype), dtypes, value)


def held_by(*dtypes):
    """The numbers that every one of these types has room for, in the first."""
    limits = [np.iinfo(dtype) for dtype in dtypes if "int" in dtype]
    fits = [all(limit.min <= number <= limit.max for limit in limits) for number in NUMBERS]
    return NUMBERS[fits].astype(dtypes[0])


def casts(chains):
    builder, feed = qe.GraphBuilder(), {}
    for chain in chains:
        feed["-".join(chain)] = given = held_by(*chain)
        builder.output(cast(builder, builder.input("-".join(chain), given.shape, chain[0]), *chain[1:]))
    return builder, feed


def assert_casts_equal_numpys(chains):
    builder, feed = casts(chains)
    outputs = qe.compile(builder).graph().run(feed)
    for chain, given, position in zip(chains, feed.values(), builder._outputs, strict=True):
        result, expected = outputs[builder._values[position].name], functools.reduce(np.astype, chain[1:], given)
        if expected.dtype == bool:
            result, expected = result.view("uint8"), expected.view("uint8")
        np.testing.assert_allclose(result, expected, rtol=1e-6, err_msg=str(chain), strict=True)


@pytest.mark.filterwarnings("ignore:.*2\\*\\*31")
def test_every_cast_that_qnn_takes_equals_numpys():
    pairs = [(source, target) for source in DTYPES for target in DTYPES]
    taken = [pair for pair, verdict in zip(pairs, qe.check(casts(pairs)[0]), strict=True) if verdict.supported]
    assert {("uint8", "float32"), ("int32", "bool"), ("float32", "bool"), ("uint8", "bool")} < set(taken)
    assert_casts_equal_numpys(taken)


def test_a_cast_is_not_merged_with_the_next():
    chains = [("float32", whole, last) for whole in ("int32", "uint32", "uint8") for last in ("float32", "int32")]
    chains += [("float16", "int32", "float16"), ("uint8", "bool", "int32"), ("float32", "bool", "uint8", "float32")]
    assert_casts_equal_numpys([*chains, ("float32", "int32", "int64", "int32", "float32")])


def test_a_frame_of_bytes_becomes_floats():
    frame, b = np.random.default_rng(0).integers(0, 256, (1, 1080, 1920, 3), "uint8"), qe.GraphBuilder()
    b.output(b.op("Cast", [b.input("x", frame.shape, "uint8")], frame.shape, "float32", "y"))
    assert np.array_equal(qe.compile(b).graph().run({"x": frame})["y"], frame)


def test_scalars_work_wherever_numpy_has_them(tmp_path):
    table, b = np.arange(6, dtype="float32").reshape(2, 3) - 2, qe.GraphBuilder()
    s, i, m = b.input("s", (), "float32"), b.input("i", (), "int32"), b.input("m", (2, 3), "float32")
    v, place = b.constant("v", table[1]), b.constant("place", [1, 2])
    total = b.op("ReduceSum", [m], (), name="total", params={"axes": [0, 1]})
    corner = {"ranges": [[1, 2, 1], [0, 1, 1]], "shrink_axes": 3}
    one_hot = {"depth": 3, "axis": 0, "on_value": 1.0, "off_value": 0.0}
    scattered = table.copy()
    scattered[1, 2] = 1.5
    cases = [
        (total, 3),
        (b.op("Relu", [s], ()), 1.5),
        (b.op("Cast", [s], (), "int32"), 1),
        (b.op("ElementWiseAdd", [total, b.constant("two", 2.0)], ()), 5),
        (b.op("ElementWiseMultiply", [m, s], (2, 3)), table * 1.5),
        (b.op("Argmax", [b.op("Reshape", [m], 6)], (), "int32", params={"axis": 0}), 5),
        (b.op("Gather", [m, i], 2, params={"axis": 1}), table[:, 1]),
        (b.op("Gather", [m, i], 3, params={"axis": 0}), table[1]),
        (b.op("Gather", [v, i], (), params={"axis": 0}), 2),
        (b.op("GatherNd", [m, place], ()), 3),
        (b.op("ScatterNd", [m, place, s], (2, 3)), scattered),
        (b.op("StridedSlice", [m], (), params=corner), 1),
        (b.op("OneHot", [i], 3, "float32", params=one_hot), [0, 1, 0]),
        (pair := b.op("Pack", [s, total], 2, params={"axis": 0}), [1.5, 3]),
        *zip(b.op("UnPack", [pair], outputs=[{"shape": ()}] * 2, params={"axis": 0}), [1.5, 3], strict=True),
        (one := b.op("ExpandDims", [s], 1, params={"axis": 0}), [1.5]),
        (b.op("Squeeze", [one], ()), 1.5),
    ]
    b.output(*(value for value, _ in cases))
    assert [(verdict.op, verdict.reason) for verdict in qe.check(b)] == [(node.op, "") for node in b._nodes]
    qe.Program(b).save(tmp_path / "scalars.qnnp")
    for context in (qe.compile(b, backend="sim"), qe.load(tmp_path / "scalars.qnnp")):
        graph = context.graph()
        assert graph.inputs["s"].shape == graph.bind().outputs["total"].shape == ()
        outputs = graph.run({"s": np.float32(1.5), "i": np.array(1, "int32"), "m": table})
        for value, expected in cases:
            assert outputs[value.name].shape == np.shape(expected)
            assert_close(outputs[value.name], expected)


def test_a_stored_program_keeps_the_graph_as_it_was_written():
    b = qe.GraphBuilder()
    b.output(b.op("Cast", [b.input("x", (), "uint8")], (), "float32", "y"))
    # As version 0.1.0 signed it.
    assert qe.Program(b).signature == "72e50656a71854c4066e5684b712d29ca0932c5b4df30c4a8aed7d2504a70ffc"
    assert qe.compile(b).graph().run({"x": np.uint8(200)})["y"] == 200
