import copy
import itertools
import pickle

import numpy as np
import pytest
from support import MIB, SAMPLES, address

import sharedmem as sm

VIEWS = {
    "memoryview": memoryview,
    "frombuffer": lambda buffer: np.frombuffer(buffer, "uint8"),
    "asarray": np.asarray,
    "ndarray": lambda buffer: np.ndarray(len(buffer), "uint8", buffer=buffer),
    "slice": lambda buffer: buffer[:],
    "tensor": lambda buffer: buffer.tensor(len(buffer), "uint8"),
    "numpy": lambda buffer: buffer.tensor(len(buffer), "uint8").numpy()[::1],
    "dlpack": lambda buffer: np.from_dlpack(buffer.tensor(len(buffer), "uint8")),
}


@pytest.mark.parametrize("make", [sm.Buffer, sm.Buffer.host], ids=["shared", "host"])
@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_outlives_close_and_trim(kind, make, live):
    buffer = make(5 * MIB)
    view = VIEWS[kind](buffer)
    memoryview(buffer)[-1] = 7
    buffer.close()
    sm.trim()
    assert live() == (make is sm.Buffer)
    assert memoryview(view)[-1] == 7
    del view, buffer
    assert live() == 0


def test_a_closed_buffer_frees_at_once_and_says_so(live):
    with sm.Buffer(64) as buffer:
        bytes(memoryview(buffer))
    assert (buffer.closed, live(), repr(buffer)) == (True, 0, "<Buffer closed>")
    buffer.close()
    for use in (memoryview, len, pickle.dumps, lambda b: b.address, lambda b: b[:1], lambda b: b.tensor(1, "uint8")):
        with pytest.raises(ValueError, match="closed"):
            use(buffer)
    assert not sm.is_shared(buffer)


def test_slices():
    buffer = sm.Buffer(1000)
    part = buffer[100:-100][10:20]
    assert (part.address, part.nbytes, part.fd, part.offset) == (
        buffer.address + 110,
        10,
        buffer.fd,
        buffer.offset + 110,
    )
    assert (len(buffer[900:5000]), len(buffer[5:2])) == (100, 0)
    with pytest.raises(ValueError, match="step"):
        buffer[::2]
    with pytest.raises(TypeError, match="slice"):
        buffer[0]


def test_host_buffers_are_not_shared():
    buffer = sm.Buffer.host(100)
    assert (buffer.fd, buffer.address % 4096, sm.locate(buffer.tensor(25, "int32"))) == (None, 0, None)
    with pytest.raises(MemoryError, match="host memory"):
        sm.Buffer.host(2**62)


def test_a_tensor_must_fit_its_buffer():
    buffer = sm.Buffer(64)
    assert buffer.tensor((2, 4), "float32", offset=32).address == buffer.address + 32
    for offset, message in ((36, "do not fit"), (2**62, "do not fit"), (-4, "negative"), (2, "unaligned")):
        with pytest.raises(ValueError, match=message):
            buffer.tensor((2, 4), "float32", offset)


def test_a_tensor_is_unmoved_by_its_views_and_buffer():
    tensor = sm.Tensor((2, 3), "int16")
    tensor.numpy()[...] = 5
    tensor.buffer.close()
    tensor.__init__()
    assert (tensor.shape, tensor.nbytes, tensor.buffer.address) == ((2, 3), 12, tensor.address)
    assert address(np.asarray(tensor)) == tensor.address
    assert memoryview(tensor).tolist() == [[5] * 3] * 2


def test_locate_finds_any_view():
    array = sm.empty((10, 10), "float32")
    fd, offset, nbytes, region_nbytes = sm.locate(array)
    assert nbytes == 400
    assert sm.locate(array[2:4]) == (fd, offset + 80, 80, region_nbytes)
    assert sm.locate(array[::-1, 1]) == (fd, offset + 4, 364, region_nbytes)
    assert sm.locate(memoryview(array)) == sm.locate(array.T) == sm.locate(array)
    assert not any(map(sm.is_shared, [np.ones(3), b"abc", [1], None, 5, "text", array.copy()]))


def test_asarray_copies_only_when_it_must():
    shared = sm.asarray([[1, 2], [3, 4]], "int32")
    assert sm.is_shared(shared) and shared.tolist() == [[1, 2], [3, 4]]
    assert sm.asarray(shared) is sm.asarray(shared, "int32", copy=False) is shared
    for duplicate in (
        sm.asarray(shared, copy=True),
        sm.asarray(shared, "float32"),
        sm.asarray(np.asfortranarray(shared)),
    ):
        assert sm.is_shared(duplicate) and not np.shares_memory(duplicate, shared)
        assert duplicate.flags.c_contiguous and np.array_equal(duplicate, shared)
    for arguments, reason in (((np.ones(2),), "ordinary memory"), ((shared, "int8"), "dtype"), (([1],), "ordinary")):
        with pytest.raises(sm.CopyError, match=reason):
            sm.asarray(*arguments, copy=False)
    assert issubclass(sm.CopyError, BufferError) and issubclass(sm.CopyError, ValueError)


def test_empty_like():
    like = sm.empty_like(np.ones((2, 3), "int8").T)
    assert (like.shape, like.dtype, sm.is_shared(like)) == ((3, 2), "int8", True)
    assert sm.empty_like(sm.Tensor(4, "uint8"), "float16").dtype == "float16"


def test_an_arena_is_aligned_zeroed_tensors_in_one_region(live):
    arena = sm.Arena({"a": (1, "uint8"), "b": ((3, 5), "float32"), "c": (65, "uint8")})
    assert (list(arena), live()) == (["a", "b", "c"], 1)
    assert [tensor.address - arena.buffer.address for tensor in arena.values()] == [0, 256, 512]
    assert not any(tensor.numpy().any() for tensor in arena.values())
    survivor = arena["b"].numpy()
    del arena
    assert live() == 1 and sm.is_shared(survivor)
    with pytest.raises(TypeError, match="shape, dtype"):
        sm.Arena({"a": 5})


def test_dropping_in_every_order_frees_once(live):
    for order in itertools.permutations(range(4)):
        buffer = sm.Buffer(64)
        tensor = buffer.tensor(16, "int32")
        holders = [buffer, tensor, tensor.numpy(), tensor.__dlpack__()]
        del buffer, tensor
        for position in order:
            assert live() == 1
            holders[position] = None
        assert live() == 0


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))])
@pytest.mark.parametrize("shareable", [False, True])
def test_pickling_and_copying_copy(duplicate, shareable):
    arena = sm.Arena({"a": (3, "int32"), "b": (2, "bfloat16")}, shareable=shareable)
    arena["a"].numpy()[:] = [1, 2, 3]
    tensor, buffer, other = duplicate(arena["a"]), duplicate(arena["a"].buffer), duplicate(arena)
    arena["a"].numpy()[:] = 0
    assert (
        tensor.numpy().tolist() == np.frombuffer(buffer, "int32").tolist() == other["a"].numpy().tolist() == [1, 2, 3]
    )
    assert sm.is_shared(tensor) and other["b"].dtype.name == "bfloat16"


def test_pickles_of_format_1_open():
    buffer, tensor, arena = pickle.loads((SAMPLES / "objects-v1.pickle").read_bytes())
    assert bytes(buffer) == b"abc"
    assert (tensor.dtype, tensor.numpy().tolist()) == ("int16", [[1, 2], [3, 4]])
    assert {name: t.numpy().tolist() for name, t in arena.items()} == {"k": [0.5], "v": [7, 8]}
