import copy
import pickle
import socket
import struct
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from support import SAMPLES, address, memfd

import sharedmem as sm

ROWS = [[1, 2, 3], [5, 6, 7]]


@pytest.fixture
def padded():
    buffer = sm.Buffer(16, shareable=True)
    memoryview(buffer)[:] = np.arange(8, dtype="<i2").tobytes()
    return buffer.tensor((2, 3), "<i2", offset=2, strides=(8, 2))


def through_a_socket(tensor):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sm.send(ours, tensor)
        (version,) = struct.unpack("<4xI", theirs.recv(8, socket.MSG_PEEK))
        return version, sm.recv(theirs)


def test_every_view_sees_the_same_padded_rows(padded):
    assert (padded.strides, padded.nbytes, padded.buffer.nbytes, sm.locate(padded)[1:3]) == ((8, 2), 12, 14, (2, 14))
    for view in (padded.numpy(), np.asarray(padded), np.from_dlpack(padded), np.asarray(memoryview(padded))):
        assert (view.tolist(), view.strides, address(view), view.flags.c_contiguous) == (
            ROWS,
            (8, 2),
            padded.address,
            False,
        )
    assert np.from_dlpack(padded, copy=True).tolist() == ROWS and bytes(padded) == np.int16(ROWS).tobytes()


@pytest.mark.needs("fds")
def test_strides_cross_processes_and_survive_copies(padded):
    version, received = through_a_socket(padded)
    shared = [received, ForkingPickler.loads(ForkingPickler.dumps(padded))]
    copies = [pickle.loads(pickle.dumps(padded)), copy.copy(padded)]
    assert version == 2 and all((each.numpy().tolist(), each.strides) == (ROWS, (8, 2)) for each in shared + copies)
    padded.numpy()[1, 2] = 9
    assert [each.numpy()[1, 2] for each in shared + copies] == [9, 9, 7, 7]


@pytest.mark.needs("fds")
def test_a_contiguous_tensor_is_still_written_as_version_1(padded):
    tensor = padded.buffer.tensor((2, 1, 3), "int16", strides=(6, 1000, 2))
    assert tensor.strides == (6, 6, 2) and tensor.__reduce__()[1][0] == through_a_socket(tensor)[0] == 1


@pytest.mark.needs("fds")
def test_the_samples_of_version_2_open():
    assert pickle.loads((SAMPLES / "strided-v2.pickle").read_bytes()).numpy().tolist() == ROWS
    message, data = (SAMPLES / "message-v2.bin").read_bytes(), np.arange(8, dtype="<i2").tobytes()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for sent in (message, message.replace(b"[8, 2]", b"[8, 4]")):
            socket.send_fds(ours, [sent], [memfd(data)])
        assert sm.recv(theirs).numpy().tolist() == ROWS
        with pytest.raises(ValueError, match="do not fit"):
            sm.recv(theirs)


def test_random_layouts_are_accepted_exactly_when_numpy_accepts_them():
    choose, buffer, accepted = np.random.default_rng(0), sm.Buffer(96), 0
    memoryview(buffer)[:] = bytes(range(96))
    for _ in range(1000):
        rank, dtype = choose.integers(4), np.dtype(choose.choice(["u1", "u2", "u4"]))
        shape, strides = choose.integers(0, 5, rank), choose.integers(0, 16, rank) * dtype.itemsize
        offset = choose.integers(24) * dtype.itemsize
        try:
            expected = np.ndarray(shape, dtype, bytes(buffer), offset, strides)
        except ValueError:
            with pytest.raises(ValueError, match="do not fit"):
                buffer.tensor(shape, dtype, offset, strides)
            continue
        tensor = buffer.tensor(shape, dtype, offset, strides)
        assert np.array_equal(tensor.numpy(), expected) and np.array_equal(np.from_dlpack(tensor), expected)
        accepted += 1
    assert 300 < accepted < 900


@pytest.mark.parametrize(
    ("strides", "error", "message"),
    [
        ((8,), ValueError, "needs 2 strides"),
        ((-8, 4), ValueError, "negative"),
        ((3, 1), ValueError, "in bytes"),
        ((2**62, 2**62), ValueError, "do not fit"),
        ((2**64, 4), ValueError, "too large"),
        ((8.0, 4), TypeError, "integer"),
        (8, TypeError, "sequence"),
    ],
)
def test_bad_strides(strides, error, message):
    with pytest.raises(error, match=message):
        sm.Buffer(64).tensor((3, 2), "float32", strides=strides)


def test_dlpack_refuses_strides_that_it_cannot_express():
    tensor = sm.Buffer(64).tensor(2, "complex64", strides=(12,))
    tensor.numpy()[:] = [1j, 2]
    with pytest.raises(BufferError, match="whole items"):
        np.from_dlpack(tensor)
    assert np.from_dlpack(tensor, copy=True).tolist() == [1j, 2]
