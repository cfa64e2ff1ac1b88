"""sim against the refusals reported from devices, through QNN's own interface."""

import pytest

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._qnn.abi import Structs, ffi


@pytest.fixture
def register(sim):
    buffer, structs, made = sm.Buffer(8192, shareable=True), Structs(), []
    binary = sim._model.binaries[0]

    def call(*changes):
        descriptors, handles = ffi.new("memory_descriptor[]", len(changes)), ffi.new("handle[]", len(changes))
        for descriptor, change in zip(descriptors, changes, strict=True):
            asked = {"shape": [64], "kind": 2, "size": 8192, "fd": buffer.fd, "offset": 0, **change}
            descriptor.rank, descriptor.dimensions = len(asked["shape"]), structs.new("uint32_t[]", asked["shape"])
            descriptor.data_type, descriptor.memory_type = 0x232, asked["kind"]
            custom = structs.new("htp_memory *", (1, asked["size"], asked["fd"], asked["offset"]))
            descriptor.custom = ffi.cast("htp_memory *", buffer.fd) if asked["kind"] == 1 else custom
        status = binary.backend.api.memRegister(
            ffi.cast("handle", binary.handles.context), descriptors, len(changes), handles
        )
        made.extend(filter(None, handles))
        return status

    yield call
    for handle in made:
        assert binary.backend.api.memDeRegister([handle], 1) == 0
        assert binary.backend.api.memDeRegister([handle], 1) == 8001


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"offset": 256}, 0),
        ({}, 8002),
        ({"kind": 1}, 8002),
        ({"offset": 256, "size": 4096}, 8000),
        ({"offset": 8000}, 8000),
        ({"fd": 999}, 8003),
        ({"offset": 256, "shape": []}, 8004),
        ({"offset": 256, "shape": [0]}, 8004),
        ({"offset": 256, "kind": 3}, 8005),
    ],
)
def test_refusals_and_a_failed_batch_registers_nothing(register, counts, change, code):
    assert register({}, change) == code
    assert counts.live_handles == (0 if code else 2)


def test_a_handle_belongs_to_one_context(sim, adder_file):
    ours, theirs = sim.graph().bind(), qe.load(adder_file, "sim").graph().bind()
    our_input, their_input = (ffi.cast("tensor *", step._runners[0].calls[0].tensors) for step in (ours, theirs))
    our_input.memory = their_input.memory
    with pytest.raises(qe.QnnError, match="8001"):
        ours.run()
