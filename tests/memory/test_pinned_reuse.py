"""Layouts keep their places, so that warm runs register nothing."""

import random

import numpy as np
import pytest
from support import MIB, address

import sharedmem as sm
from sharedmem import _core, runtime


class Context:
    """Registers as QNN allows: one layout for each place."""

    def __init__(self):
        self.pins, self.registrations = {}, 0

    def run(self, *arrays):
        for array in arrays:
            layout, pin = self.pins.get(address(array), (None, None))
            if layout != (array.shape, array.dtype) or pin.retired:
                self.pins[address(array)] = (array.shape, array.dtype), runtime.Pin(runtime.lease_of(array, "it"))
                self.registrations += 1
        for place in [place for place, (_, pin) in self.pins.items() if pin.retired]:
            del self.pins[place]


@pytest.fixture
def context(live):
    made = Context()
    yield made
    made.pins.clear()
    sm.configure(limit="auto", debug=False)
    assert live() == 0 and _core.is_valid()


def under_numpy_allocator(shape, dtype):
    with sm.numpy_allocator():
        return np.empty(shape, dtype)


MAKERS = {
    "empty": sm.empty,
    "zeros": sm.zeros,
    "Tensor": lambda shape, dtype: sm.Tensor(shape, dtype).numpy(),
    "asarray": lambda shape, dtype: sm.asarray(np.empty(shape, dtype)),
    "numpy_allocator": under_numpy_allocator,
}
SIZES = [((1, size), "float32") for size in (100, 128, 1000, 500_000, 5 * MIB // 4, 5 * MIB // 4 + 1)]
EQUAL_BYTES = [((128, 1), "float32"), ((1, 128), "int32"), ((5 * MIB // 4, 1), "float32"), ((128,), "float32")]


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("maker", MAKERS)
def test_each_layout_registers_once(context, maker, debug):
    sm.configure(debug=debug)
    layouts, choose = SIZES + EQUAL_BYTES * (maker != "numpy_allocator"), random.Random(0)
    for layout in layouts + choose.choices(layouts, k=60):
        temporary = sm.empty(choose.randrange(1, 6 * MIB), "uint8")
        context.run(MAKERS[maker](*layout))
        del temporary
    assert context.registrations == len(layouts)


def test_graphs_of_64_outputs_in_any_order_with_the_last_results_kept(context):
    graphs = [[((graph + 1, 1 + output % 16 * 40), "float32") for output in range(64)] for graph in range(8)]
    outputs = []

    def run(graph):
        outputs[:] = [sm.empty(*layout) for layout in graph]
        context.run(*outputs)

    for graph in graphs:
        run(graph), run(graph)
    warm = context.registrations
    for graph in random.Random(0).choices(graphs, k=200):
        run(graph)
    outputs.clear()
    assert context.registrations == warm == 2 * 8 * 64


def test_views_keep_their_places_too(context):
    for _ in range(5):
        context.run(*sm.empty((4, 64), "float32"))
        context.run(sm.empty(256, "float32").reshape(2, 128))
    assert context.registrations == 5


def test_a_place_is_free_for_all_once_its_pin_has_gone(context):
    place = address(array := sm.empty((1, 128)))
    context.run(array)
    del array
    assert address(sm.empty((128, 1))) != place
    context.pins.clear()
    assert address(sm.empty((128, 1))) == place


@pytest.mark.parametrize(("nbytes", "room"), [(3 * MIB, 4 * MIB), (8 * MIB, 12 * MIB), (12 * MIB, None)])
def test_with_too_little_room_layouts_share_places_and_nothing_is_mapped_again(context, nbytes, room):
    kept = sm.stats().reserved_bytes
    if room:
        sm.configure(limit=kept + room)
    layouts = [((1,) * rank + (nbytes,), "uint8") for rank in range(20)]
    for layout in layouts:
        context.run(sm.empty(*layout))
    regions = [pin for _, pin in context.pins.values()]
    for layout in layouts * 3:
        context.run(sm.empty(*layout))
    assert not any(pin.retired for pin in regions) and sm.stats().reserved_bytes <= kept + (room or 192 * MIB)


def test_places_in_a_busy_chunk_give_way_to_the_budget(context):
    anchor = sm.empty(1)
    sm.configure(limit=sm.stats().reserved_bytes)
    for size in range(MIB // 2, MIB // 2 + 20):
        context.run(sm.empty(size, "uint8"))
    del anchor
    assert context.registrations == 20


def test_regions_that_are_no_longer_used_make_room_for_new_layouts(context):
    for rank in range(16):
        context.run(sm.empty((1,) * rank + (12 * MIB,), "uint8"))
    counts = []
    for _ in range(100):
        for dtype in ("uint8", "int8"):
            context.run(sm.empty(5 * MIB, dtype))
        counts.append(context.registrations)
    assert counts[-1] == counts[-20]
