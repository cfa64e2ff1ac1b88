"""An output that lies inside an input."""

import asyncio
import warnings

import numpy as np
import pytest
from graphs import assert_close

import qnn_exec as qe
import sharedmem as sm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def cache_graph(positions):
    """Sums a cache over its positions, into a slot."""
    builder = qe.GraphBuilder()
    cache = builder.input("cache", (positions, 64), "float32")
    builder.output(builder.op("ReduceSum", [cache], (1, 64), name="slot", params={"axes": [0], "keep_dims": True}))
    return builder


@pytest.fixture(params=["sim", "htp"])
def context(request):
    with qe.compile(cache_graph(4), backend=request.param) as context:
        yield context


@pytest.fixture
def cache():
    return sm.asarray(np.ones((4, 64)), "float32")


def slot_of(profile):
    (row,) = (row for row in profile.tensors if row.tensor == "slot")
    return row.route, row.reason


def test_a_plain_run_is_right_at_16_mib():
    """In place, about half of these values come out wrong."""
    whole, half, steps = (1, 1024, 512, 32), (1, 512, 512, 32), qe.Quantization(1.0)
    b = qe.GraphBuilder()
    ranges = {"ranges": [[0, extent, 1] for extent in half]}
    top = b.op("StridedSlice", [b.input("x", whole, "uint8", steps)], half, params=ranges, quantization=steps)
    b.output(b.op("ElementWiseAdd", [top, top], half, name="y", quantization=steps))
    graph, x = qe.compile(b, backend="sim").graph(), sm.empty(whole, "uint8")
    original = np.random.default_rng(0).integers(0, 128, whole, "uint8")
    for overlap, is_right in ((True, False), (False, True)):  # The first also leaves both places registered.
        x[...] = original
        graph.run({"x": x}, {"y": x[:, 256:768]}, overlap=overlap)
        assert np.array_equal(x[:, 256:768], 2 * original[:, :512]) == is_right


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("copy", [sm.asarray, np.array])
def test_a_plain_run_stages_the_output_and_says_why(context, cache, position, copy):
    cache = copy(cache)
    slot = cache[position : position + 1]
    with sm.profile() as profile:
        assert context.graph().run({"cache": cache}, {"slot": slot})["slot"] is slot
    assert_close(cache[:, 0], [4 if row == position else 1 for row in range(4)])
    assert slot_of(profile) == ("copied", "overlaps an input") and "overlap=True" in str(profile)


def without_copies(graph, inputs, out, **options):
    with sm.no_copies():
        graph.run(inputs, out, **options)


WAYS = {
    "copy=False": lambda graph, inputs, out, **options: graph.run(inputs, out, copy=False, **options),
    "no_copies": without_copies,
    "bind": lambda graph, inputs, out, **options: graph.bind(inputs, out, **options).run(),
    "registering it ahead": lambda graph, inputs, out, **options: asyncio.run(graph.run_async(inputs, out, **options)),
}


@pytest.mark.parametrize("way", WAYS)
def test_what_asked_for_it_stays_in_place_with_one_warning(context, cache, way):
    arrays = ({"cache": cache}, {"slot": cache[2:3]})
    if way == "registering it ahead":
        context.register(arrays)
    with sm.profile() as profile:
        WAYS[way](context.graph(), *arrays, overlap=True)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                WAYS[way](context.graph(), *arrays)
    (warning,) = caught
    assert (warning.category, warning.filename) == (RuntimeWarning, __file__)
    assert all(words in str(warning.message) for words in ("'slot' lies inside input 'cache'", way, "overlap=True"))
    assert profile.copied_bytes == 0
    assert_close(cache[:, 0], [1, 1, 10, 1])


def test_a_later_array_in_a_registered_place_has_not_asked(context):
    earlier = sm.zeros((4, 64), "float32")
    address = earlier.ctypes.data
    context.register([earlier, earlier[2:3]])
    del earlier
    later = sm.zeros((4, 64), "float32")
    with sm.profile() as profile:
        context.graph().run({"cache": later}, {"slot": later[2:3]})
    assert later.ctypes.data == address and slot_of(profile) == ("copied", "overlaps an input")


def test_neighbours_do_not_overlap(context):
    rows = sm.zeros((6, 64), "float32")
    for slot in (rows[:1], rows[5:]):
        context.graph().run({"cache": rows[1:5]}, {"slot": slot}, copy=False)
    with sm.profile() as profile:
        context.graph().run({"cache": rows[1:5]}, {"slot": rows.ravel()[319:383].reshape(1, 64)})
    assert slot_of(profile) == ("copied", "overlaps an input")


@pytest.mark.parametrize("way", ["copy=False", "no_copies", "a binding under no_copies"])
def test_the_first_slot_is_never_copied_in_silence(cache, counts, way):
    graph, arrays = qe.compile(cache_graph(4), backend="sim").graph(), ({"cache": cache}, {"slot": cache[:1]})
    step = graph.bind(*arrays, overlap=True)
    with sm.profile() as profile, pytest.warns(RuntimeWarning, match="'slot' starts where.*256 bytes go by address"):
        if way in WAYS:
            WAYS[way](graph, *arrays, overlap=True)
        else:
            with sm.no_copies():
                step.run()
    assert slot_of(profile) == ("by address", "same place as another tensor")
    assert profile.by_address_bytes == counts.copied_bytes == 256
    assert_close(cache[:, 0], [4, 1, 1, 1])
