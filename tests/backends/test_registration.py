import warnings

import numpy as np
import pytest
from graphs import adder, assert_close, doubler, noise, sim_library
from support import MIB

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._qnn import abi, backends, registrations


def test_registration_at_first_use_survives_reuse(sim, counts):
    graph = sim.graph()
    for seed in range(5):
        a, b = noise(64, seed=seed), noise(64, seed=9)
        assert_close(graph.run({"a": a, "b": b})["y"], a + b)
        del a, b
    assert (counts.register_calls, counts.registrations, counts.mapped_fds, counts.copied_bytes) == (3, 3, 1, 0)
    sim.close()
    assert (counts.deregistrations, counts.mapped_fds) == (3, 0)


def test_one_tensor_in_two_graphs_is_registered_once(counts):
    cache = noise(64)
    with qe.compile([adder("prefill"), adder("decode")], backend="sim") as context:
        out = {"y": noise(64)}
        steps = [context.graph(name).bind({"a": cache, "b": cache}, out) for name in context.graph_names]
        for step in steps * 3:
            assert_close(step.run()["y"], 2 * cache)
    assert counts.registrations == counts.deregistrations == 2  # the cache, and the output


def test_one_place_in_two_forms_never_reuses_a_handle(counts):
    as_bytes = qe.GraphBuilder("bytes")
    unit = qe.Quantization(1.0)
    x = as_bytes.input("x0", (16,), "uint8", unit)
    as_bytes.output(as_bytes.op("ElementWiseAdd", [x, x], (16,), name="y0", quantization=unit))
    place = sm.Buffer(16)
    with qe.compile([as_bytes, doubler("floats", shape=(4,))], backend="sim") as context:
        steps = [context.graph(name).bind({"x0": place}) for name in ("bytes", "floats")]
        for name, step in [*zip(context.graph_names, steps, strict=True)] * 2:
            x = step.inputs["x0"]
            x[...] = np.arange(len(x))
            assert_close(step.run()["y0"], 2 * x)
            assert_close(context.graph(name).run({"x0": x})["y0"], 2 * x)
        assert counts.deregistrations >= 5 and counts.copied_bytes == 0


def test_each_context_has_its_own_handle(adder_file, counts):
    between, x = noise(64), noise(64, seed=1)
    first, second = qe.load(adder_file, "sim"), qe.load(adder_file, "sim")
    writer = first.graph().bind({"a": x, "b": x}, {"y": between})
    reader = second.graph().bind({"a": between, "b": between})
    assert counts.live_handles == 4
    writer.run()
    first.close()
    assert_close(reader.run()["y"], 4 * x)


def test_an_arena_of_200_is_one_fd(sim, counts):
    arena = sm.Arena({f"t{index}": (64, "float32") for index in range(200)})
    sim.register(arena)
    sim.register(arena)
    for index in range(0, 198, 3):
        a, b, y = (arena[f"t{index + k}"].numpy() for k in range(3))
        a[:], b[:] = index, 1
        sim.graph().run({"a": a, "b": b}, {"y": y})
        assert_close(y, index + 1)
    assert (counts.register_calls, counts.registrations, counts.mapped_fds) == (200, 200, 1)


def test_described_tensors_are_registered_before_any_run(adder_file, manager, counts):
    block = sm.Buffer(2048)
    for position, shape in ((0, (64,)), (256, (64,)), (512, (8, 8))):
        manager.add_custom_mem_tensor_info(
            sm.CustomMemTensorInfo(block.address, block.address + position, position, 256, shape, "float32")
        )
    manager.add_custom_mem_tensor_addr(block.address + 1024, block.address)
    with qe.load(adder_file, "sim") as context:
        assert counts.registrations == 2
        a, b, y = (block.tensor(64, "float32", position) for position in (0, 256, 1024))
        context.graph().run({"a": a, "b": b}, {"y": y})
        assert counts.registrations == 3


def test_what_cannot_be_registered(sim):
    for bad, error, message in (
        (np.ones(3), sm.CopyError, "ordinary memory"),
        (sm.empty((4, 4)).T, sm.CopyError, "layout"),
        (sm.empty(0), ValueError, "cannot hold"),
        (sm.empty(3, "complex64"), ValueError, "cannot hold"),
        (sm.Buffer(8), TypeError, "shape and dtype"),
        ("name", TypeError, "str"),
    ):
        with pytest.raises(error, match=message):
            sim.register(bad)
    sim.register([sm.Tensor((), "int32"), {"nested": sm.empty(2, "bool")}])


def test_a_region_is_deregistered_and_then_freed(sim, counts):
    regions = sm.stats().regions
    shareable, large = sm.Tensor(64, "float32", shareable=True), sm.empty(8 * MIB, "uint8")
    sim.register([shareable, large])
    del shareable
    assert (counts.live_handles, sm.stats().regions) == (1, regions + 1)
    del large
    assert counts.live_handles == 1
    sm.trim()
    assert (counts.live_handles, counts.mapped_fds, sm.stats().regions) == (0, 0, regions)


def test_registrations_are_bounded_and_bindings_survive_eviction(sim, counts, monkeypatch):
    monkeypatch.setattr(registrations, "MAX_CACHED", 8)
    monkeypatch.setattr(registrations, "MAX_PERSISTENT", 2)
    graph, rows, ahead = sim.graph(), noise(40, 64), noise(64)
    sim.register(ahead)
    step = graph.bind({"a": rows[0], "b": rows[1]})
    for row in rows[2:]:
        assert_close(graph.run({"a": row, "b": row})["y"], 2 * row)
        assert counts.live_handles <= 9
    assert_close(step.run()["y"], rows[0] + rows[1])
    assert ahead.ctypes.data in sim._model.binaries[0].registrations
    with pytest.raises(ValueError, match="at most 2"):
        sim.register(list(noise(2, 64)))


@pytest.mark.parametrize("nth", [1, 2, 3])
def test_a_refused_mapping_rolls_the_bind_back(sim, counts, nth):
    sim.register(held := sm.Tensor(8192, "uint8", shareable=True))
    a, b, y = (sm.Tensor(64, "float32", shareable=True) for _ in range(3))
    sim_library().qnn_sim_refuse_mapping(nth)
    with pytest.raises(
        qe.QnnError, match=r"8003 \(mapping failed\).*12288 bytes.* 3 fds.*already maps 8192 bytes.* 1 fds"
    ):
        sim.graph().bind({"a": a, "b": b}, {"y": y})
    assert (counts.live_handles, counts.mapped_fds, held.nbytes) == (1, 1, 8192)
    a.numpy()[:], b.numpy()[:] = 1, 2
    assert_close(sim.graph().bind({"a": a, "b": b}, {"y": y}).run()["y"], 3)


def test_a_wrong_offset_would_give_wrong_numbers(adder_file, spy):
    def shifted(register, context, descriptors, count, handles):
        descriptors[0].custom.offset += 256 * (descriptors[0].custom.offset == sm.locate(rows).offset)
        return register(context, descriptors, count, handles)

    spy("sim", memRegister=shifted)
    rows, zeros = noise(2, 64), sm.zeros(64, "float32")
    assert_close(qe.load(adder_file, "sim").graph().run({"a": rows[0], "b": zeros})["y"], rows[1])


def test_a_backend_that_registers_but_denies_it_gets_a_trial(monkeypatch, spy, counts):
    spy("sim", propertyHasCapability=lambda ask, key: 1000 if key == abi.CAN_TAKE_HANDLES else ask(key))
    backend = backends.get("sim")
    monkeypatch.setattr(backend, "_takes_handles", None)
    assert backend.takes_handles and counts.registrations == counts.deregistrations == 1


@pytest.mark.parametrize("call", ["bind", "run"])
def test_a_dsp_restart_says_what_to_do(adder_file, spy, call):
    spy("sim", memRegister=lambda *arguments: 1007)
    with pytest.raises(qe.QnnError, match="DSP restarted"):
        getattr(qe.load(adder_file, "sim").graph(), call)({"a": noise(64), "b": noise(64)})


def test_each_call_has_one_descriptor_or_handle(adder_file, spy):
    sizes = []
    spy(
        "sim",
        memRegister=lambda real, *given: sizes.append(given[2]) or real(*given),
        memDeRegister=lambda real, *given: sizes.append(given[1]) or real(*given),
    )
    with qe.load(adder_file, "sim") as context:
        context.graph().bind()
    assert sizes == [1] * 6


def strictly(graph, inputs):
    with sm.no_copies():
        graph.run(inputs)


@pytest.mark.parametrize("nth", [1, 2])
@pytest.mark.parametrize(
    "insist",
    [
        lambda context, inputs: context.graph().bind(inputs),
        lambda context, inputs: context.register(inputs),
        lambda context, inputs: context.graph().run(inputs, copy=False),
        lambda context, inputs: strictly(context.graph(), inputs),
    ],
)
def test_whoever_insists_on_registration_gets_the_refusal_and_no_handle(sim, counts, insist, nth):
    sim_library().qnn_sim_refuse_registration(nth)
    with pytest.raises(qe.QnnError, match="8003"):
        insist(sim, {"a": noise(64), "b": noise(64)})
    assert (counts.register_calls, counts.live_handles, counts.executions) == (nth, 0, 0)


@pytest.mark.parametrize(("nth", "name"), [(1, "a"), (3, "y")])
def test_a_plain_run_goes_on_by_address_with_one_warning(sim, counts, nth, name):
    with sm.profile() as profile, warnings.catch_warnings(record=True, action="always") as caught:
        for seed in range(3):
            a, b, y = (sm.Tensor(64, "float32", shareable=True).numpy() for _ in range(3))
            a[:], b[:] = np.arange(64) + seed, 1
            sim_library().qnn_sim_refuse_registration(nth)
            assert_close(sim.graph().run({"a": a, "b": b}, {"y": y})["y"], a + 1)
    assert [(w.category, w.filename, "8003" in str(w.message)) for w in caught] == [(RuntimeWarning, __file__, True)]
    assert [(row.tensor, row.route, row.reason) for row in profile.copies] == [(name, "by address", "mapping refused")]
    assert profile.by_address_bytes == counts.copied_bytes == 3 * 256 and profile.registrations == 6
    sim.graph().run({"a": a, "b": b}, {"y": y})
    assert counts.copied_bytes == 3 * 256


def test_registration_can_be_turned_off(adder_file, counts, monkeypatch):
    monkeypatch.setenv("QNN_EXEC_REGISTER", "0")
    a = noise(64)
    with qe.load(adder_file, "sim") as context, sm.profile() as profile:
        context.register(a)
        assert_close(context.graph().run({"a": a, "b": a})["y"], 2 * a)
        assert_close(context.graph().bind({"a": a}).run()["y"], a)
    assert not context.takes_handles and counts.register_calls == 0
    assert {(row.route, row.reason) for row in profile.tensors} == {("by address", "registration is turned off")}
