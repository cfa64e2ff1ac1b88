import concurrent.futures
import json
import mmap
import os
import socket
import struct

import numpy as np
import pytest
from support import SAMPLES, memfd

import sharedmem as sm

pytestmark = pytest.mark.needs("fds")


@pytest.fixture
def sockets():
    left, right = socket.socketpair()
    with left, right:
        yield left, right


def test_adopting_the_providers_own_kind_of_fd():
    owner = sm.Buffer(8192, shareable=True)
    adopted = sm.Buffer.from_fd(owner.fd, 100, offset=4000)
    assert adopted.fd != owner.fd and (adopted.offset, adopted.nbytes) == (4000, 100)
    with owner.cpu_access():
        memoryview(owner)[4000:4003] = b"abc"
    owner.close()
    with adopted.cpu_access(write=False) as same:
        assert bytes(same[:3]) == b"abc"
    assert sm.locate(adopted.tensor(4, "uint8", 8)) == (adopted.fd, 4008, 4, 8192)


def test_the_fd_is_duplicated_and_closed_with_the_last_view():
    fd = memfd(b"0123456789")
    buffer = sm.Buffer.from_fd(fd)
    os.close(fd)
    duplicate, view = buffer.fd, memoryview(buffer)
    buffer.close()
    assert view[:3] == b"012"
    del view
    with pytest.raises(OSError, match="Bad file"):
        os.fstat(duplicate)


@pytest.mark.parametrize("how", ["asked", "opened", "sealed"])
def test_read_only_memory(how):
    owner = memfd(b"abcd", os.MFD_ALLOW_SEALING)
    if how == "sealed":
        import fcntl

        fcntl.fcntl(owner, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
    fd = os.open(f"/proc/self/fd/{owner}", os.O_RDONLY) if how == "opened" else owner
    buffer = sm.Buffer.from_fd(fd, readonly=how == "asked")
    array = buffer.tensor(4, "uint8").numpy()
    assert buffer.readonly and memoryview(buffer).readonly and array.tobytes() == b"abcd"
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True
    if how != "sealed":
        os.pwrite(owner, b"z", 0)
        assert array.tobytes() == b"zbcd"


def test_bad_fds_and_ranges(tmp_path):
    fd, (pipe, _) = memfd(bytes(100)), os.pipe()
    for arguments, message in (
        ((fd, 101), "do not fit in 100"),
        ((fd, 50, 51), "do not fit"),
        ((fd, None, 101), "do not fit"),
        ((fd, -1), "negative"),
        ((fd, 2**62, 2**62), "do not fit"),
        ((-1,), "negative"),
        ((900,), "not an open"),
        ((2**40,), "not an open"),
        ((pipe,), "neither"),
        ((memfd(b""),), "empty"),
    ):
        with pytest.raises(ValueError, match=message):
            sm.Buffer.from_fd(*arguments)


def test_nobody_can_shrink_a_region():
    ours, theirs = sm.Buffer(8192, shareable=True), memfd(bytes(8192), os.MFD_ALLOW_SEALING)
    adopted = sm.Buffer.from_fd(theirs)
    for fd in (ours.fd, theirs):
        with pytest.raises(OSError):
            os.ftruncate(fd, 0)
    assert memoryview(adopted)[-1] == 0


def test_a_shareable_region_shows_nothing_else():
    for _ in range(2):
        buffer = sm.Buffer(100, shareable=True)
        with mmap.mmap(buffer.fd, os.fstat(buffer.fd).st_size) as whole:
            assert len(whole) == mmap.PAGESIZE and not any(whole[:])
        memoryview(buffer)[:6] = b"secret"
        buffer.close()


def test_each_kind_crosses_a_socket_without_a_copy(sockets):
    arena = sm.Arena({"a": (3, "int32"), "b": ((2, 2), "bfloat16")}, shareable=True)
    with sm.no_copies():
        for obj in (arena, arena["b"], arena.buffer[4:8]):
            sm.send(sockets[0], obj)
        other, tensor, buffer = (sm.recv(sockets[1]) for _ in range(3))
    other["a"].numpy()[:] = [1, 2, 3]
    tensor.numpy()[...] = 1.5
    assert arena["a"].numpy().tolist() == [1, 2, 3] and (arena["b"].numpy() == 1.5).all()
    assert np.frombuffer(buffer, "int32") == 2 and buffer.shareable


def test_what_cannot_be_sent(sockets):
    with pytest.raises(ValueError, match="shareable=True"):
        sm.send(sockets[0], sm.Buffer(10))
    with pytest.raises(TypeError, match="ndarray"):
        sm.send(sockets[0], sm.empty(3))
    sockets[0].close()
    with pytest.raises(EOFError):
        sm.recv(sockets[1])


def test_messages_of_format_1_open_and_are_checked(sockets):
    message = (SAMPLES / "message-v1.bin").read_bytes()
    socket.send_fds(sockets[0], [message], [memfd(np.arange(6, dtype="int16").tobytes())])
    assert sm.recv(sockets[1]).numpy().tolist() == [[0, 1, 2], [3, 4, 5]]
    socket.send_fds(sockets[0], [message], [memfd(b"short")])
    with pytest.raises(ValueError, match="do not fit"):
        sm.recv(sockets[1])
    sockets[0].sendall(b"GET / HTTP/1")
    with pytest.raises(ValueError, match="did not come from"):
        sm.recv(sockets[1])


def test_threads_send_and_receive_whole_messages(sockets):
    # Descriptions larger than the socket's buffer take many calls each.
    sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    for end in sockets:
        end.settimeout(60)
    arenas = [sm.Arena({letter * 30_000: (1, "uint8")}, shareable=True) for letter in "abcd"]
    for number, arena in enumerate(arenas):
        memoryview(arena.buffer)[0] = number
    with concurrent.futures.ThreadPoolExecutor(4) as senders, concurrent.futures.ThreadPoolExecutor(3) as receivers:
        sent = [senders.submit(sm.send, sockets[0], arena) for arena in arenas * 10]
        received = list(receivers.map(lambda _: sm.recv(sockets[1]), sent))
    contents = sorted((name, bytes(tensor)) for arena in received for name, tensor in arena.items())
    assert contents == sorted([(letter * 30_000, bytes([number])) for number, letter in enumerate("abcd")] * 10)


BAD_DTYPES = {
    "nested": '[["a", ' * 400 + '"u1"' + "]]" * 400,
    "too deep for JSON": "[" * 100_000 + "]" * 100_000,
    "unparsable": '"u1,(1 2)u1"',
    "long": json.dumps("u1," * 1_000_000),
    "unknown": '"float31"',
    "objects": '"O"',
    "huge items": '"V99999999999999999999"',
    "null": "null",
}


@pytest.mark.parametrize("kind", ['"tensor": [[1], %s]', '"arena": {"a": [[1], %s, 0]}'])
@pytest.mark.parametrize("dtype", BAD_DTYPES)
def test_a_bad_dtype_in_a_message_is_a_value_error(sockets, kind, dtype):
    text = f'{{"offset": 0, "nbytes": 8, "readonly": false, {kind % BAD_DTYPES[dtype]}}}'.encode()
    fd = memfd(bytes(8))
    socket.send_fds(sockets[0], [struct.pack("<4sII", b"SHMB", 1, len(text))], [fd])
    os.close(fd)
    with concurrent.futures.ThreadPoolExecutor(1) as thread, pytest.raises(ValueError, match="malformed") as caught:
        thread.submit(sockets[0].sendall, text)
        sm.recv(sockets[1])
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize("dtype", ["bool", ">i4", "complex64", "U3", "S5", "V7", "M8[25ms]", "float8_e4m3fn"])
def test_every_plain_dtype_crosses_a_socket(sockets, dtype):
    tensor = sm.Tensor(2, dtype, shareable=True)
    sm.send(sockets[0], tensor)
    assert sm.recv(sockets[1]).dtype == tensor.dtype
