"""Work that must not grow with what is there already. It is counted in lines of Python; bench/ has the times."""

import sys

import pytest
from graphs import assert_close, doubler, noise
from support import MIB

import qnn_exec as qe
import sharedmem as sm


def lines_run_by(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return count


def test_freeing_a_region_among_many_registrations(sim, counts):
    def cost():
        tensors = [sm.Tensor(64, "float32", shareable=True)]
        sim.register(tensors)
        return lines_run_by(tensors.clear)

    among_none, many = cost(), sm.empty((5000, 64), "float32")
    sim.register(list(many))
    assert 0 < cost() <= 2 * among_none and counts.live_handles == 5000


def test_describing_a_tensor_between_binds(sim, manager, counts):
    block, graph = sm.Buffer(2001 * 256), sim.graph()

    def describe(index):
        at = 256 * index
        info = sm.CustomMemTensorInfo(block.address, block.address + at, at, 256, (64,), "float32")
        manager.add_custom_mem_tensor_info(info)
        return graph.bind

    first = lines_run_by(describe(0))
    for index in range(1, 2000):
        describe(index)
    graph.bind()
    assert lines_run_by(describe(2000)) <= 2 * first and counts.live_handles >= 2001


@pytest.mark.parametrize(
    "layouts",
    [
        [((1, 128), "float32"), ((1, 1000), "float32")],
        [((64,), "float32"), ((8, 8), "float32"), ((64,), "int32"), ((128,), "float16")],
    ],
)
@pytest.mark.parametrize("new_inputs", [False, True])
def test_warm_runs_register_nothing_however_graphs_alternate(layouts, new_inputs, counts):
    context = qe.compile([doubler(f"g{i}", 3, *layout) for i, layout in enumerate(layouts)], backend="sim")
    kept = [sm.asarray(noise(*shape) * 9, dtype) for shape, dtype in layouts]

    def alternate(rounds):
        for order in (1, -1) * rounds:
            for name, x in list(zip(context.graph_names, kept, strict=True))[::order]:
                inputs = {f"x{i}": sm.asarray(x, copy=new_inputs) for i in range(3)}
                assert_close(context.graph(name).run(inputs)["y2"], 2 * x)
                del inputs

    alternate(3)
    warm = (counts.registrations, counts.deregistrations)
    alternate(25)
    assert (counts.registrations, counts.deregistrations) == warm and counts.copied_bytes == 0


def test_nor_when_their_arrays_outgrow_the_usual_cache(counts):
    shapes = [(1, rows, 2048, 32) for rows in (1600, 3200)]  # 100 and 200 MiB
    graphs, first_row = [qe.GraphBuilder(f"g{i}") for i in range(2)], [[0, n, 1] for n in (1, 1, 2048, 32)]
    for b, shape in zip(graphs, shapes, strict=True):
        x = b.input("x", shape, "uint8")
        b.output(b.op("StridedSlice", [x], (1, 1, 2048, 32), name="y", params={"ranges": first_row}))

    def alternate(value):
        for name, shape in zip(context.graph_names, shapes, strict=True):
            for _ in range(2):
                (x := sm.empty(shape, "uint8"))[0, 0] = value
                assert (context.graph(name).run({"x": x})["y"] == value).all()

    with qe.compile(graphs, backend="sim") as context:
        alternate(1)
        warm = (counts.registrations, counts.deregistrations)
        alternate(2)
        assert (counts.registrations, counts.deregistrations) == warm and sm.stats().cached_bytes > 192 * MIB
    assert sm.stats().cached_bytes <= 192 * MIB


def test_nor_when_only_their_quantization_differs(counts):
    graphs = [qe.GraphBuilder(name) for name in ("plain", "quantized")]
    for b, steps in zip(graphs, (None, qe.Quantization(1.0)), strict=True):
        b.output(b.op("Reshape", [b.input("x", (64,), "uint8", steps)], (8, 8), name="y", quantization=steps))
    context, inputs = qe.compile(graphs, backend="sim"), [sm.asarray(range(64), "uint8") for _ in graphs]
    for name, x in [*zip(context.graph_names, inputs, strict=True)] * 10:
        assert context.graph(name).run({"x": x})["y"][7, 7] == 63
    assert (counts.registrations, counts.deregistrations) == (4, 0)
